// The part of cuBLASLt's C interface that we call, declared here so that building needs no CUDA headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <dlfcn.h>

#include "messages.hpp"

namespace wavesmith::cli::cublaslt {

using Handle = void*;
using Status = int;

constexpr Status status_not_supported = 15;
constexpr int type_f32 = 0;  // cudaDataType_t
constexpr int type_f16 = 2;
constexpr int type_bf16 = 14;
constexpr int type_e4m3 = 28;
constexpr int type_e5m2 = 29;
constexpr int compute_f32 = 68;           // cublasComputeType_t
constexpr int attribute_transpose_a = 3;  // cublasLtMatmulDescAttributes_t; an int32_t, 1 to transpose
constexpr int attribute_transpose_b = 4;
constexpr int preference_workspace_bytes = 1;  // cublasLtMatmulPreferenceAttributes_t; a uint64_t
constexpr int preference_reduction_mask = 3;   // A uint32_t.
constexpr std::uint32_t reduce_in_compute_type = 2;

struct Algorithm {
  std::array<std::uint64_t, 8> data;
};

struct Heuristic {
  Algorithm algorithm;
  std::size_t workspace_bytes;
  Status state;
  float waves;
  std::array<int, 4> reserved;
};
static_assert(sizeof(Heuristic) == 96);

template <typename Signature>
Signature* find_function(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) refuse("the NVIDIA libraries lack {}.", name);
  return reinterpret_cast<Signature*>(symbol);
}

// Throws unless the call gives 0.
template <typename... Parameters>
struct Function {
  Function(void* library, const char* symbol)
      : name(symbol), unchecked(find_function<Status(Parameters...)>(library, symbol)) {}

  void operator()(Parameters... arguments) const { check(unchecked(arguments...)); }
  void check(Status status) const {
    if (status != 0) refuse("{} gave status {}.", name, status);
  }

  const char* name;
  Status (*unchecked)(Parameters...);
};

struct Api {
  void* library;

  std::size_t (*version)() = find_function<std::size_t()>(library, "cublasLtGetVersion");
  Function<Handle*> create{library, "cublasLtCreate"};
  Function<Handle> destroy{library, "cublasLtDestroy"};
  // Type, rows, columns and leading dimension.
  Function<Handle*, int, std::uint64_t, std::uint64_t, std::int64_t> create_layout{
      library, "cublasLtMatrixLayoutCreate"};
  Function<Handle> destroy_layout{library, "cublasLtMatrixLayoutDestroy"};
  // Compute type, and the type of alpha and beta.
  Function<Handle*, int, int> create_operation{library, "cublasLtMatmulDescCreate"};
  Function<Handle> destroy_operation{library, "cublasLtMatmulDescDestroy"};
  Function<Handle, int, const void*, std::size_t> set_operation{library, "cublasLtMatmulDescSetAttribute"};
  Function<Handle*> create_preference{library, "cublasLtMatmulPreferenceCreate"};
  Function<Handle> destroy_preference{library, "cublasLtMatmulPreferenceDestroy"};
  Function<Handle, int, const void*, std::size_t> set_preference{library,
                                                                 "cublasLtMatmulPreferenceSetAttribute"};
  // Library, operation, the layouts of A, B, C and D, preference, count wanted, results, count found.
  Function<Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, Heuristic*, int*> heuristics{
      library, "cublasLtMatmulAlgoGetHeuristic"};
  // Library, operation, alpha, A and its layout, B and its, beta, C and its, D and its, algorithm, workspace
  // and its size, stream.
  Function<Handle, Handle, const void*, const void*, Handle, const void*, Handle, const void*, const void*,
           Handle, void*, Handle, const Algorithm*, void*, std::size_t, Handle>
      multiply{library, "cublasLtMatmul"};
};

}  // namespace wavesmith::cli::cublaslt
