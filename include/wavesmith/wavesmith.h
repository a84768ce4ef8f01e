/* Wavesmith for C, and for any language that can call C. Link one of two libraries:
 *
 *   wavesmith_runtime  GPUs, buffers and bundles. It is small, and holds no compiler.
 *   wavesmith          All that, the simulated devices, and the plans at the end of this header.
 *
 * A function that fails gives a status other than 0, and a null handle if it was to make one. Any number of
 * threads may use a handle at once. Handles may be freed in any order, and freeing null does nothing. In a
 * struct, 0 or null asks for the default. A stream is a CUstream or a hipStream_t, and null is the default
 * stream. */
#ifndef WAVESMITH_WAVESMITH_H
#define WAVESMITH_WAVESMITH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)
/* NOLINTBEGIN(readability-identifier-naming): the names are in C's style. */

typedef enum wavesmith_status {
  WAVESMITH_OK = 0,
  WAVESMITH_INVALID = 1,    /* The request cannot be met. Bad arguments queue nothing. */
  WAVESMITH_FAULT = 2,      /* A kernel did something wrong while it ran. */
  WAVESMITH_HOST_ERROR = 3, /* The host lacked memory, or failed in another way. */
} wavesmith_status;

/* Of the library, as in "0.1.0". */
const char* wavesmith_version(void);

/* Why this thread's last failing call failed. The text lasts until its next one. */
const char* wavesmith_last_error(void);

/* Devices */

typedef struct wavesmith_device wavesmith_device;

/* "auto", "cuda[:N]" or "hip[:N]"; in the full library also "sim:gfx950", "emu:gfx942" and the like. */
wavesmith_status wavesmith_device_open(const char* name, wavesmith_device** device);
void wavesmith_device_free(wavesmith_device* device);
/* "gfx942", "gfx950" or "sm_90a"; "" for null. */
const char* wavesmith_device_target(const wavesmith_device* device);
/* Waits for all its work, and reports any kernel's fault. */
wavesmith_status wavesmith_device_synchronize(const wavesmith_device* device);

/* Memory */

typedef int32_t wavesmith_scalar;
enum {
  /* clang-format off */
  WAVESMITH_I8 = 1, WAVESMITH_I16, WAVESMITH_I32, WAVESMITH_I64,
  WAVESMITH_U8, WAVESMITH_U16, WAVESMITH_U32, WAVESMITH_U64,
  WAVESMITH_F16, WAVESMITH_BF16, WAVESMITH_F32, WAVESMITH_F64,
  WAVESMITH_E4M3, WAVESMITH_E5M2, WAVESMITH_E4M3FNUZ, WAVESMITH_E5M2FNUZ,
  /* clang-format on */
};

typedef struct wavesmith_buffer wavesmith_buffer;

wavesmith_status wavesmith_buffer_allocate(const wavesmith_device* device, wavesmith_scalar element,
                                           int64_t count, wavesmith_buffer** buffer);
/* Your own device memory, which stays yours to free. It calls no driver, so it is cheap enough for each
 * launch. */
wavesmith_status wavesmith_buffer_wrap(const wavesmith_device* device, void* pointer,
                                       wavesmith_scalar element, int64_t count, wavesmith_buffer** buffer);
void wavesmith_buffer_free(wavesmith_buffer* buffer);
/* These wait for all the device's work first. `bytes` is the size of the whole buffer. */
wavesmith_status wavesmith_buffer_write(const wavesmith_buffer* buffer, const void* from, size_t bytes);
wavesmith_status wavesmith_buffer_read(const wavesmith_buffer* buffer, void* to, size_t bytes);

/* A strided view of a buffer. Axes run outermost first. Strides and the offset count elements. */
typedef struct wavesmith_tensor {
  const wavesmith_buffer* buffer;
  int32_t rank; /* 1 to 5; or 0 with no buffer, for no tensor. */
  int64_t extents[5];
  int64_t strides[5];
  int64_t offset;
} wavesmith_tensor;

/* Bundles */

enum { WAVESMITH_INTEGER = 1, WAVESMITH_REAL, WAVESMITH_BUFFER, WAVESMITH_TENSOR };

/* `kind` says which one of the other members counts. */
typedef struct wavesmith_argument {
  int32_t kind;
  int64_t integer;
  double real;
  const wavesmith_buffer* buffer;
  wavesmith_tensor tensor;
} wavesmith_argument;

typedef struct wavesmith_bundle wavesmith_bundle;

/* One that is damaged, for another chip, or of a later format is refused. Its machine code runs unchecked, so
 * open only bundles that you trust. */
wavesmith_status wavesmith_bundle_open(const wavesmith_device* device, const char* folder,
                                       wavesmith_bundle** bundle);
/* Its runs must have finished, and its graphs be gone. */
void wavesmith_bundle_free(wavesmith_bundle* bundle);
/* The name of a parameter, or null past the last. */
const char* wavesmith_bundle_parameter(const wavesmith_bundle* bundle, size_t index);
wavesmith_status wavesmith_bundle_workspace_bytes(const wavesmith_bundle* bundle,
                                                  const wavesmith_argument* arguments, size_t count,
                                                  int64_t* bytes);
/* Checks the arguments, and queues the work. An output, or a workspace, that overlaps another argument is
 * refused. With a null workspace the bundle keeps its own for each stream and for each captured graph. */
wavesmith_status wavesmith_bundle_run(const wavesmith_bundle* bundle, const wavesmith_argument* arguments,
                                      size_t count, const wavesmith_buffer* workspace, void* stream);

/* Plans, in the full library only. Making one compiles it for arguments like those given. It then runs others
 * of the same types and alignment, in any size. The members mean what they do in C++: see kernels/gemm.hpp
 * and its neighbours.
 *
 * With a null workspace a plan, like a bundle, keeps its own for each stream and for each captured graph.
 * Your own may have any content. */

typedef struct wavesmith_plan wavesmith_plan;

/* Its runs must have finished, and its graphs be gone. */
void wavesmith_plan_free(wavesmith_plan* plan);

/* WAVESMITH_RESIDUAL adds the `residual`. WAVESMITH_SWIGLU takes a B with twice C's columns. */
enum { WAVESMITH_GELU = 1, WAVESMITH_GELU_TANH, WAVESMITH_SILU, WAVESMITH_RESIDUAL, WAVESMITH_SWIGLU };
enum {
  /* clang-format off */
  WAVESMITH_SCALE_TENSOR = 1, WAVESMITH_SCALE_ROW, WAVESMITH_SCALE_ROW_BLOCK, WAVESMITH_SCALE_BLOCK,
  WAVESMITH_SCALE_MX_FP8, WAVESMITH_SCALE_MX_E2M3, WAVESMITH_SCALE_MX_E3M2, WAVESMITH_SCALE_MX_E2M1,
  /* clang-format on */
};

/* C = epilogue(alpha * A B + bias + beta * C) */
typedef struct wavesmith_gemm_arguments {
  wavesmith_tensor a, b, c;
  const wavesmith_buffer* bias;
  const float* alpha; /* On the host. Null is 1. */
  float beta;
  int32_t a_scaling, b_scaling;
  wavesmith_tensor a_scales, b_scales;
  wavesmith_tensor residual;
  const wavesmith_buffer* group_sizes;
  const wavesmith_buffer* workspace;
} wavesmith_gemm_arguments;

wavesmith_status wavesmith_gemm_plan(const wavesmith_device* device, const wavesmith_gemm_arguments* like,
                                     int32_t epilogue, wavesmith_plan** plan);
wavesmith_status wavesmith_gemm_workspace_bytes(const wavesmith_plan* plan,
                                                const wavesmith_gemm_arguments* arguments, int64_t* bytes);
wavesmith_status wavesmith_gemm_run(const wavesmith_plan* plan, const wavesmith_gemm_arguments* arguments,
                                    void* stream);
/* The same, for a product in f64: this alpha and this beta take the place of those in `arguments`. A beta
 * other than 0 needs a plan that was made with one. */
wavesmith_status wavesmith_gemm_run_f64(const wavesmith_plan* plan, const wavesmith_gemm_arguments* arguments,
                                        double alpha, double beta, void* stream);

enum { WAVESMITH_CAUSAL_LAST_KEY = 1, WAVESMITH_CAUSAL_FIRST_KEY };

/* The tensors are [batch, heads, length, head size]. */
typedef struct wavesmith_attention_arguments {
  wavesmith_tensor q, k, v, o;
  const float* scale; /* On the host. Null is 1 / sqrt(head size). */
  const wavesmith_buffer* log_sum_exp;
  const wavesmith_buffer* query_starts;
  const wavesmith_buffer* key_starts;
  const wavesmith_buffer* workspace;
} wavesmith_attention_arguments;

wavesmith_status wavesmith_attention_plan(const wavesmith_device* device,
                                          const wavesmith_attention_arguments* like, int32_t causal,
                                          wavesmith_plan** plan);
wavesmith_status wavesmith_attention_workspace_bytes(const wavesmith_plan* plan,
                                                     const wavesmith_attention_arguments* arguments,
                                                     int64_t* bytes);
wavesmith_status wavesmith_attention_run(const wavesmith_plan* plan,
                                         const wavesmith_attention_arguments* arguments, void* stream);

/* Q and O are [batch, heads, head size], and K and V [pages, key heads, page size, head size]. */
typedef struct wavesmith_paged_decode_arguments {
  wavesmith_tensor q, k, v, o;
  wavesmith_tensor page_table;
  const wavesmith_buffer* lengths;
  const float* scale;   /* On the host, like the next two. Null is 1 / sqrt(head size). */
  const float* k_scale; /* Null is 1. */
  const float* v_scale;
  const wavesmith_buffer* log_sum_exp;
  const wavesmith_buffer* workspace;
} wavesmith_paged_decode_arguments;

wavesmith_status wavesmith_paged_decode_plan(const wavesmith_device* device,
                                             const wavesmith_paged_decode_arguments* like,
                                             wavesmith_plan** plan);
wavesmith_status wavesmith_paged_decode_workspace_bytes(const wavesmith_plan* plan,
                                                        const wavesmith_paged_decode_arguments* arguments,
                                                        int64_t* bytes);
wavesmith_status wavesmith_paged_decode_run(const wavesmith_plan* plan,
                                            const wavesmith_paged_decode_arguments* arguments, void* stream);

enum { WAVESMITH_RMS_NORM = 1, WAVESMITH_LAYER_NORM, WAVESMITH_SOFTMAX };

/* The tensors are rows by columns. A plan runs rows up to the length that it was made for. */
typedef struct wavesmith_norm_arguments {
  wavesmith_tensor x, y;
  const wavesmith_buffer* weight;
  const wavesmith_buffer* bias;
  wavesmith_tensor residual, sum;
  const float* epsilon; /* On the host. Null is 1e-5. */
} wavesmith_norm_arguments;

wavesmith_status wavesmith_norm_plan(const wavesmith_device* device, const wavesmith_norm_arguments* like,
                                     int32_t kind, wavesmith_plan** plan);
wavesmith_status wavesmith_norm_run(const wavesmith_plan* plan, const wavesmith_norm_arguments* arguments,
                                    void* stream);

/* NOLINTEND(readability-identifier-naming) */
#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
