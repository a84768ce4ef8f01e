/* Wavesmith for C, and for any language that can call C. Link one of two libraries:
 *
 *   wavesmith_runtime  GPUs, buffers, streams, graphs and bundles. It is small, and holds no compiler.
 *   wavesmith          All that, the simulated devices, and the operators and plans that follow the bundles.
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
/* Such as "gfx942" or "sm_90a"; "" for null. */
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
/* `count` elements from `first` on. The part keeps the whole alive. */
wavesmith_status wavesmith_buffer_slice(const wavesmith_buffer* buffer, int64_t first, int64_t count,
                                        wavesmith_buffer** part);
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

/* Streams and graphs, for a program that calls neither CUDA nor HIP itself */

typedef struct wavesmith_stream wavesmith_stream;

wavesmith_status wavesmith_stream_create(const wavesmith_device* device, wavesmith_stream** stream);
void wavesmith_stream_free(wavesmith_stream* stream);
/* What the other functions take as a stream. Null gives null. */
void* wavesmith_stream_native(const wavesmith_stream* stream);

typedef struct wavesmith_graph wavesmith_graph;

/* Records what `enqueue(context)` puts on the stream, which cannot be the default one, without running it. If
 * `enqueue` gives a status other than 0, the capture is dropped and fails with that status and with the last
 * error's text. The buffers and bundles that the graph uses must outlive it. */
wavesmith_status wavesmith_graph_capture(const wavesmith_device* device, void* stream,
                                         wavesmith_status (*enqueue)(void* context), void* context,
                                         wavesmith_graph** graph);
wavesmith_status wavesmith_graph_launch(const wavesmith_graph* graph, void* stream);
void wavesmith_graph_free(wavesmith_graph* graph);

/* Bundles */

/* The kinds of argument. Only a wavesmith_named_argument can be a choice. */
enum { WAVESMITH_INTEGER = 1, WAVESMITH_REAL, WAVESMITH_BUFFER, WAVESMITH_TENSOR, WAVESMITH_CHOICE };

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

/* A tensor or an attribute. A list of them may be in any order. `kind` says which other member counts:
 *
 *   WAVESMITH_TENSOR   `tensor`. One with no buffer and a rank of 0 counts as not given.
 *   WAVESMITH_BUFFER   `buffer`, as a contiguous tensor of one axis. Null counts as not given.
 *   WAVESMITH_INTEGER  `integer`, which also serves for a flag, as 0 or 1, and for a real number.
 *   WAVESMITH_REAL     `real`.
 *   WAVESMITH_CHOICE   `choice`, such as "gelu". */
typedef struct wavesmith_named_argument {
  const char* name;
  int32_t kind;
  int64_t integer;
  double real;
  const wavesmith_buffer* buffer;
  wavesmith_tensor tensor;
  const char* choice;
  /* Only a run needs memory. Elsewhere a tensor may have no buffer, and then this is its dtype. */
  wavesmith_scalar element;
} wavesmith_named_argument;

/* As wavesmith_bundle_run, with the arguments by name. A buffer that is not given is null; a tensor or a
 * number must be given. Where the bundle takes a buffer, a contiguous tensor will do. */
wavesmith_status wavesmith_bundle_run_named(const wavesmith_bundle* bundle,
                                            const wavesmith_named_argument* arguments, size_t count,
                                            const wavesmith_buffer* workspace, void* stream);

/* Operators by name, in the full library only. These functions serve every registered operator, including
 * those that your own C++ registers. `wavesmith ops` prints the signatures. */

/* The operators in alphabetical order, and an operator's arguments in the order of its signature. Both give
 * null past the last, and the second also for an unknown operator. The text lasts as long as the process. */
const char* wavesmith_operator_name(size_t index);
const char* wavesmith_operator_argument(const char* name, size_t index);

/* What the output called `output` must be for these arguments. `*result` becomes a tensor with no gaps and no
 * buffer, together with its name and its `element`. It is row-major, unless it is an image and an input is
 * channels-last. */
wavesmith_status wavesmith_operator_output(const char* name, const wavesmith_named_argument* arguments,
                                           size_t count, const char* output,
                                           wavesmith_named_argument* result);

/* Compiles the operator for a target such as "gfx942", and writes it into a folder that the small library can
 * open. It needs no GPU. The other parameters are those of wavesmith_operator_plan. */
wavesmith_status wavesmith_operator_save_bundle(const char* target, const char* name,
                                                const wavesmith_named_argument* like, size_t count,
                                                const char* configuration, const char* folder);

/* A compiled operator. It runs any tensors that have the dtypes and the alignment of those that it was made
 * for. Most sizes may differ from run to run; one that the kernels are specialised on, such as the head
 * dimension, is refused by name. */
typedef struct wavesmith_plan wavesmith_plan;

/* Required outputs may be left out of `like`, and are then taken to be as above. The plan remembers the
 * attributes, and keeps none of the tensors. `configuration` pins choices, as in "tile_m=128 tile_n=256";
 * with null, the plan takes the tuner's stored winner, or else the operator's own choice. */
wavesmith_status wavesmith_operator_plan(const wavesmith_device* device, const char* name,
                                         const wavesmith_named_argument* like, size_t count,
                                         const char* configuration, wavesmith_plan** plan);
/* Its runs must have finished, and its graphs be gone. */
void wavesmith_plan_free(wavesmith_plan* plan);
/* Every choice that wavesmith_operator_plan made, in the form that it takes; "" for any other plan, or null.
 * The text lasts as long as the plan. */
const char* wavesmith_plan_configuration(const wavesmith_plan* plan);
wavesmith_status wavesmith_plan_workspace_bytes(const wavesmith_plan* plan,
                                                const wavesmith_named_argument* arguments, size_t count,
                                                int64_t* bytes);
/* Checks the arguments, and queues the work. It never compiles. Give every tensor. A run-time number, such as
 * a scale, overrides the plan's for this run; any other attribute that you repeat must equal the plan's.
 *
 * With a null workspace a plan, like a bundle, keeps its own for each stream and for each captured graph.
 * Your own may have any content. */
wavesmith_status wavesmith_plan_run(const wavesmith_plan* plan, const wavesmith_named_argument* arguments,
                                    size_t count, const wavesmith_buffer* workspace, void* stream);

/* Typed plans, in the full library only. They run the same operators with a struct for the arguments, and
 * each is run by the function of its own name. The members mean what they do in C++: see kernels/gemm.hpp and
 * its neighbours. */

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

/* The tensors are [batch, heads, length, head_dim]. */
typedef struct wavesmith_attention_arguments {
  wavesmith_tensor q, k, v, o;
  const float* scale; /* On the host. Null is 1 / sqrt(head_dim). */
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

/* Q and O are [batch, heads, head_dim], and the KV cache is [pages, kv_heads, page_size, head_dim]. */
typedef struct wavesmith_paged_decode_arguments {
  wavesmith_tensor q, k, v, o;
  wavesmith_tensor page_table;
  const wavesmith_buffer* lengths;
  const float* scale;   /* On the host, like the next two. Null is 1 / sqrt(head_dim). */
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
