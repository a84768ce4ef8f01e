// The part of cuBLASLt's and hipBLASLt's C interfaces that we call, declared here so that building needs
// neither's headers. They have the same functions, and differ in their constants.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include <dlfcn.h>

#include "support/fail.hpp"

namespace wavesmith::blaslt {

using Handle = void*;
using Status = int;

// cudaDataType_t and hipDataType. Only HIP has the last two.
constexpr int type_f32 = 0;
constexpr int type_f16 = 2;
constexpr int type_bf16 = 14;
constexpr int type_e4m3 = 28;
constexpr int type_e5m2 = 29;
constexpr int type_e4m3fnuz = 1000;
constexpr int type_e5m2fnuz = 1001;
constexpr int preference_workspace_bytes = 1;  // A uint64_t.
constexpr std::uint32_t reduce_in_compute_type = 2;

struct Library {
  const char* name;
  const char* prefix;
  std::array<const char*, 3> files;
  Status status_not_supported;
  int compute_f32;
  int attribute_transpose_a;  // An int32_t: one of `operations`.
  int attribute_transpose_b;
  std::array<std::int32_t, 2> operations;  // As it is, and transposed.
  // A heuristic's result is an algorithm of this size, its workspace's size, a status, and 20 bytes more.
  std::size_t algorithm_bytes;
  // Unset where the library lacks them.
  std::optional<int> attribute_fast_accumulation = {};  // An int8_t.
  std::optional<int> preference_reduction_mask = {};    // A uint32_t.
};

// clang-format off
inline constexpr Library cublas = {
    .name = "cuBLASLt", .prefix = "cublasLt", .files = {"libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so"},
    .status_not_supported = 15, .compute_f32 = 68, .attribute_transpose_a = 3, .attribute_transpose_b = 4,
    .operations = {0, 1}, .algorithm_bytes = 64, .attribute_fast_accumulation = 25, .preference_reduction_mask = 3};
inline constexpr Library hipblas = {
    .name = "hipBLASLt", .prefix = "hipblasLt",
    .files = {"libhipblaslt.so.1", "libhipblaslt.so.0", "/opt/rocm/lib/libhipblaslt.so"},
    .status_not_supported = 7, .compute_f32 = 2, .attribute_transpose_a = 0, .attribute_transpose_b = 1,
    .operations = {111, 112}, .algorithm_bytes = 24};
// clang-format on

template <typename Signature>
Signature* find_function(void* library, const std::string& name) {
  void* symbol = dlsym(library, name.c_str());
  if (symbol == nullptr) fail("the vendor's libraries lack {}.", name);
  return reinterpret_cast<Signature*>(symbol);
}

// Throws unless the call gives 0.
template <typename... Parameters>
struct Function {
  Function(void* library, std::string symbol)
      : name(std::move(symbol)), unchecked(find_function<Status(Parameters...)>(library, name)) {}

  void operator()(Parameters... arguments) const { check(unchecked(arguments...)); }
  void check(Status status) const {
    if (status != 0) fail("{} gave status {}.", name, status);
  }

  std::string name;
  Status (*unchecked)(Parameters...);
};

struct Api {
  const Library& vendor;
  void* library;
  std::string prefix = vendor.prefix;

  Function<Handle*> create{library, prefix + "Create"};
  Function<Handle> destroy{library, prefix + "Destroy"};
  // Type, rows, columns and leading dimension.
  Function<Handle*, int, std::uint64_t, std::uint64_t, std::int64_t> create_layout{
      library, prefix + "MatrixLayoutCreate"};
  Function<Handle> destroy_layout{library, prefix + "MatrixLayoutDestroy"};
  // Compute type, and the type of alpha and beta.
  Function<Handle*, int, int> create_operation{library, prefix + "MatmulDescCreate"};
  Function<Handle> destroy_operation{library, prefix + "MatmulDescDestroy"};
  Function<Handle, int, const void*, std::size_t> set_operation{library, prefix + "MatmulDescSetAttribute"};
  Function<Handle*> create_preference{library, prefix + "MatmulPreferenceCreate"};
  Function<Handle> destroy_preference{library, prefix + "MatmulPreferenceDestroy"};
  Function<Handle, int, const void*, std::size_t> set_preference{library,
                                                                 prefix + "MatmulPreferenceSetAttribute"};
  // Library, operation, the layouts of A, B, C and D, preference, count wanted, results, count found.
  Function<Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, void*, int*> heuristics{
      library, prefix + "MatmulAlgoGetHeuristic"};
  // Library, operation, alpha, A and its layout, B and its, beta, C and its, D and its, algorithm, workspace
  // and its size, stream.
  Function<Handle, Handle, const void*, const void*, Handle, const void*, Handle, const void*, const void*,
           Handle, void*, Handle, const void*, void*, std::size_t, Handle>
      multiply{library, prefix + "Matmul"};
};

}  // namespace wavesmith::blaslt
