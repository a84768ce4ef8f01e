// A libhipblaslt that multiplies on the host. The types, operations and statuses are those of AMD's headers.
// No package that the tests install has hipblaslt.h, so the rest restates it.
#include <map>
#include <type_traits>

#include <hip/library_types.h>
#include <hipblas-common/hipblas-common.h>

#include "hip/stand_in.hpp"

namespace {

namespace ws = wavesmith;

// Column-major.
struct Layout {
  ws::Scalar element;
  std::int64_t rows, columns, pitch;

  [[nodiscard]] ws::Buffer at(const void* pointer) const {
    return stand_in::memory_at(pointer).slice(0, pitch * columns * ws::byte_size(element)).as(element);
  }
};

struct Operation {
  std::array<bool, 2> transposes{};
};

struct Algorithm {
  std::array<std::uint8_t, 16> data;
  std::size_t max_workspace_bytes;
};

struct Heuristic {
  Algorithm algorithm;
  std::size_t workspace_bytes;
  hipblasStatus_t state;
  float waves;
  std::array<int, 4> reserved;
};

constexpr std::uint8_t good_algorithm = 42;

hipblasStatus_t status_of(bool valid) {
  return valid ? HIPBLAS_STATUS_SUCCESS : HIPBLAS_STATUS_INVALID_VALUE;
}

template <typename T>
hipblasStatus_t destroy(T* object) {
  delete object;
  return HIPBLAS_STATUS_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are hipBLASLt's.
extern "C" {

hipblasStatus_t hipblasLtCreate(int** gpu) { return status_of(hipGetDevice(*gpu = new int) == hipSuccess); }
hipblasStatus_t hipblasLtDestroy(int* gpu) { return destroy(gpu); }

hipblasStatus_t hipblasLtGetVersion(const int* gpu, int* version) {
  *version = 101203;
  return status_of(gpu != nullptr);
}

hipblasStatus_t hipblasLtMatrixLayoutCreate(Layout** layout, hipDataType type, std::int64_t rows,
                                            std::int64_t columns, std::int64_t pitch) {
  const std::map<hipDataType, ws::Scalar> types = {{HIP_R_32F, ws::f32},
                                                   {HIP_R_16F, ws::f16},
                                                   {HIP_R_16BF, ws::bf16},
                                                   {HIP_R_8F_E4M3, ws::e4m3},
                                                   {HIP_R_8F_E5M2, ws::e5m2},
                                                   {HIP_R_8F_E4M3_FNUZ, ws::e4m3fnuz},
                                                   {HIP_R_8F_E5M2_FNUZ, ws::e5m2fnuz}};
  if (!types.contains(type) || pitch < rows) return HIPBLAS_STATUS_INVALID_VALUE;
  *layout = new Layout{types.at(type), rows, columns, pitch};
  return HIPBLAS_STATUS_SUCCESS;
}
hipblasStatus_t hipblasLtMatrixLayoutDestroy(Layout* layout) { return destroy(layout); }

hipblasStatus_t hipblasLtMatmulDescCreate(Operation** operation, hipblasComputeType_t compute,
                                          hipDataType scale) {
  *operation = new Operation;
  return status_of(compute == HIPBLAS_COMPUTE_32F && scale == HIP_R_32F);
}
hipblasStatus_t hipblasLtMatmulDescDestroy(Operation* operation) { return destroy(operation); }

hipblasStatus_t hipblasLtMatmulDescSetAttribute(Operation* operation, unsigned which,
                                                const std::int32_t* value, std::size_t bytes) {
  if (which > 1 || bytes != 4) return HIPBLAS_STATUS_INVALID_VALUE;
  operation->transposes.at(which) = *value == HIPBLAS_OP_T;
  return status_of(*value == HIPBLAS_OP_T || *value == HIPBLAS_OP_N);
}

hipblasStatus_t hipblasLtMatmulPreferenceCreate(int** preference) {
  return status_of((*preference = new int) != nullptr);
}
hipblasStatus_t hipblasLtMatmulPreferenceDestroy(int* preference) { return destroy(preference); }

hipblasStatus_t hipblasLtMatmulPreferenceSetAttribute(int* /*preference*/, int which, const void* /*value*/,
                                                      std::size_t bytes) {
  return status_of(which == 1 && bytes == 8);
}

// It has nothing for e5m2. Otherwise the second of its three answers is a failed one.
hipblasStatus_t hipblasLtMatmulAlgoGetHeuristic(int* /*gpu*/, Operation* /*operation*/, Layout* a,
                                                Layout* /*b*/, Layout* /*c*/, Layout* /*d*/,
                                                int* /*preference*/, int wanted, Heuristic* results,
                                                int* count) {
  if (a->element == ws::e5m2 || a->element == ws::e5m2fnuz) return HIPBLAS_STATUS_NOT_SUPPORTED;
  *count = std::min(wanted, 3);
  for (int i = 0; i < *count; ++i) {
    results[i] = {{{good_algorithm}, 1}, 1, HIPBLAS_STATUS_SUCCESS, 1, {1, 1, 1, 1}};
    if (i == 1) results[i] = {.state = HIPBLAS_STATUS_NOT_SUPPORTED};
  }
  return HIPBLAS_STATUS_SUCCESS;
}

hipblasStatus_t hipblasLtMatmul(const int* gpu, const Operation* operation, const float* alpha, const void* a,
                                const Layout* a_layout, const void* b, const Layout* b_layout,
                                const float* beta, const void* /*c*/, const Layout* /*c_layout*/, void* d,
                                const Layout* d_layout, const Algorithm* algorithm, void* /*workspace*/,
                                std::size_t /*workspace_bytes*/, hipStream_t stream) {
  int current = -1;
  if (hipGetDevice(&current) != hipSuccess || current != *gpu || algorithm->data[0] != good_algorithm ||
      *alpha != 1 || *beta != 0) {
    return HIPBLAS_STATUS_INVALID_VALUE;
  }
  const auto multiply = [=, transposes = operation->transposes, first = *a_layout, second = *b_layout,
                         result = *d_layout] {
    const std::vector<double> left = first.at(a).values();
    const std::vector<double> right = second.at(b).values();
    std::vector<double> sums(result.pitch * result.columns);
    for (std::int64_t n = 0; n < result.columns; ++n) {
      for (std::int64_t m = 0; m < result.rows; ++m) {
        for (std::int64_t k = 0; k < (transposes[0] ? first.rows : first.columns); ++k) {
          sums[m + n * result.pitch] += left.at(transposes[0] ? k + m * first.pitch : m + k * first.pitch) *
                                        right.at(transposes[1] ? n + k * second.pitch : k + n * second.pitch);
        }
      }
    }
    result.at(d).write(ws::encode(result.element, sums));
  };
  return status_of(stand_in::enqueue(stream, multiply) == hipSuccess);
}
}
// NOLINTEND(readability-identifier-naming)
