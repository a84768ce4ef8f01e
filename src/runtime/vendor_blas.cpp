#include "wavesmith/runtime/vendor_blas.hpp"

#include <bit>

#include "runtime/vendor_blas_api.hpp"

namespace wavesmith::blaslt {
namespace {

using Owned = std::shared_ptr<void>;

constexpr std::uint64_t workspace_bytes = 64 << 20;
constexpr int most_heuristics = 8;

// The libraries are never closed: the drivers' own exit handlers live in them.
void* open_library(std::span<const char* const> names) {
  for (const char* name : names) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  fail("cannot open {}, or another version of it. Put its folder on LD_LIBRARY_PATH.", names.front());
}

template <const Library& vendor>
const Api& api_of() {
  static const Api opened = {vendor, open_library(vendor.files)};
  return opened;
}

// cuBLASLt works in the thread's current context, and a Device never leaves one set.
void enter_context_of(const Stream& stream) {
  void* driver = open_library(std::array{"libcuda.so.1"});
  const Function<Handle, Handle*> context_of(driver, "cuStreamGetCtx");
  const Function<Handle> set_current(driver, "cuCtxSetCurrent");
  Handle context = nullptr;
  context_of(stream.native_handle(), &context);
  set_current(context);
}

template <typename Create, typename... Arguments>
Owned make(const Create& create, const Function<Handle>& destroy, Arguments... arguments) {
  Handle handle = nullptr;
  create(&handle, arguments...);
  return {handle, destroy.unchecked};
}

int type_of(Scalar element) {
  switch (element) {
    case f32: return type_f32;
    case f16: return type_f16;
    case bf16: return type_bf16;
    case e4m3: return type_e4m3;
    case e5m2: return type_e5m2;
    case e4m3fnuz: return type_e4m3fnuz;
    case e5m2fnuz: return type_e5m2fnuz;
    default: fail("the vendor's library has no {}.", name_of(element));
  }
}

// A matrix of one row or column is stored both ways at once, and then counts as `usual`.
bool is_transposed(const Tensor& matrix, bool usual) {
  for (const bool transposed : {usual, !usual}) {
    if (matrix.extents.size() != 2 || matrix.strides.size() != 2 || matrix.offset != 0) break;
    const Tensor rows = transposed ? matrix.transposed() : matrix;
    if ((rows.extents[1] == 1 || rows.strides[1] == 1) &&
        (rows.extents[0] == 1 || rows.strides[0] == rows.extents[1]))
      return transposed;
  }
  fail(
      "the vendor's GEMM takes matrices of two axes, with no gaps and no offset; this one has extents ({}) "
      "and strides ({}).",
      joined(matrix.extents), joined(matrix.strides));
}

// The libraries are column-major, so they see each of our matrices transposed.
Owned make_layout(const Api& api, const Tensor& matrix, bool stored_transposed) {
  const std::int64_t contiguous = matrix.extents[stored_transposed ? 0 : 1];
  const std::int64_t strided = matrix.extents[stored_transposed ? 1 : 0];
  return make(api.create_layout, api.destroy_layout, type_of(matrix.buffer.element()), contiguous, strided,
              contiguous);
}

const Api& api_for(const Device& device) {
  if (device.is_simulated()) fail("{} is simulated, so it has no vendor's library.", device.name());
  return device.target().is_amd() ? api_of<hipblas>() : api_of<cublas>();
}

void* pointer_of(const Buffer& buffer) { return std::bit_cast<void*>(buffer.address()); }

// Gives the address of a buffer that must hold a matrix like this one.
auto address_for(const Tensor& like) {
  return [element = like.buffer.element(), rows = like.extents[0],
          columns = like.extents[1]](const Buffer& buffer) {
    if (buffer.element() != element || static_cast<__int128>(rows) * columns > buffer.size())
      fail("this GEMM was found for {}x{} {}, and a buffer holds {} of {}.", rows, columns, name_of(element),
           buffer.size(), name_of(buffer.element()));
    return pointer_of(buffer);
  };
}

}  // namespace
}  // namespace wavesmith::blaslt

namespace wavesmith {

VendorBlas::VendorBlas(const Device& device, Stream stream)
    : api_(&blaslt::api_for(device)),
      stream_(std::move(stream)),
      workspace_(device.allocate(u8, blaslt::workspace_bytes)) {
  using namespace blaslt;
  if (device.target().is_amd()) {
    // A handle belongs to the GPU that is current, and a Device never changes that.
    Function<int>(api_->library,
                  "hipSetDevice")(std::stoi(device.name().substr(device.name().find(':') + 1)));
    handle_ = make(api_->create, api_->destroy);
    int version = 0;
    Function<Handle, int*>(api_->library, "hipblasLtGetVersion")(handle_.get(), &version);
    name_ = fmt::format("hipBLASLt {}.{}.{}", version / 100000, version / 100 % 1000, version % 100);
  } else {
    enter_context_of(stream_);
    handle_ = make(api_->create, api_->destroy);
    const std::size_t version = find_function<std::size_t()>(api_->library, "cublasLtGetVersion")();
    name_ = fmt::format("cuBLASLt {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  }
}

// It computes Cᵀ = Bᵀ·Aᵀ, so our B is its first operand.
std::vector<VendorBlas::Gemm> VendorBlas::gemm_candidates(const Tensor& a, const Tensor& b, const Tensor& c,
                                                          bool fast_fp8_accumulation) const {
  using namespace blaslt;
  const bool a_transposed = is_transposed(a, false);
  const bool b_transposed = is_transposed(b, true);
  if (is_transposed(c, false) || a.extents[1] != b.extents[0] ||
      c.extents != std::vector{a.extents[0], b.extents[1]})
    fail("the vendor's GEMM takes an MxK A, a KxN B and a row-major MxN C.");
  const Library& vendor = api_->vendor;
  const std::int32_t transpose_first = vendor.operations[b_transposed ? 1 : 0];
  const std::int32_t transpose_second = vendor.operations[a_transposed ? 1 : 0];
  const Owned first = make_layout(*api_, b, b_transposed);
  const Owned second = make_layout(*api_, a, a_transposed);
  const Owned result = make_layout(*api_, c, false);

  const Owned operation = make(api_->create_operation, api_->destroy_operation, vendor.compute_f32, type_f32);
  api_->set_operation(operation.get(), vendor.attribute_transpose_a, &transpose_first,
                      sizeof(transpose_first));
  api_->set_operation(operation.get(), vendor.attribute_transpose_b, &transpose_second,
                      sizeof(transpose_second));
  if (fast_fp8_accumulation && vendor.attribute_fast_accumulation) {
    const std::int8_t on = 1;
    api_->set_operation(operation.get(), *vendor.attribute_fast_accumulation, &on, sizeof(on));
  }
  const Owned preference = make(api_->create_preference, api_->destroy_preference);
  api_->set_preference(preference.get(), preference_workspace_bytes, &workspace_bytes,
                       sizeof(workspace_bytes));
  if (vendor.preference_reduction_mask) {
    api_->set_preference(preference.get(), *vendor.preference_reduction_mask, &reduce_in_compute_type,
                         sizeof(reduce_in_compute_type));
  }

  const std::size_t algorithm_words = vendor.algorithm_bytes / 8;
  const std::size_t result_words = algorithm_words + 4;
  std::vector<std::uint64_t> results(most_heuristics * result_words);
  int count = 0;
  const Status status =
      api_->heuristics.unchecked(handle_.get(), operation.get(), first.get(), second.get(), result.get(),
                                 result.get(), preference.get(), most_heuristics, results.data(), &count);
  if (status == vendor.status_not_supported) return {};
  api_->heuristics.check(status);

  std::vector<Gemm> found;
  for (int i = 0; i < count; ++i) {
    const std::span words = std::span(results).subspan(i * result_words, result_words);
    if (static_cast<Status>(words[algorithm_words + 1]) != 0) continue;
    const std::vector algorithm(words.begin(), words.end());
    found.emplace_back([=, *this, a_at = address_for(a), b_at = address_for(b), c_at = address_for(c)](
                           const Buffer& left, const Buffer& right, const Buffer& product) {
      const float alpha = 1;
      const float beta = 0;
      api_->multiply(handle_.get(), operation.get(), &alpha, b_at(right), first.get(), a_at(left),
                     second.get(), &beta, c_at(product), result.get(), c_at(product), result.get(),
                     algorithm.data(), pointer_of(workspace_), workspace_bytes, stream_.native_handle());
    });
  }
  return found;
}

}  // namespace wavesmith
