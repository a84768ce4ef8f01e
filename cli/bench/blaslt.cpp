#include "bench/blaslt.hpp"

#include <bit>

#include "bench/blaslt_api.hpp"

namespace wavesmith::cli {
namespace {

using namespace blaslt;
using Owned = std::shared_ptr<void>;

constexpr std::uint64_t workspace_bytes = 64 << 20;
constexpr int most_heuristics = 8;

// The libraries are never closed: the drivers' own exit handlers live in them.
void* open_library(std::span<const char* const> names) {
  for (const char* name : names) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  refuse("cannot open {}, or another version of it. Put its folder on LD_LIBRARY_PATH.", names.front());
}

template <const Vendor& vendor>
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
    default: refuse("the vendor's library has no {}.", name_of(element));
  }
}

// The libraries are column-major, so they see each of our matrices transposed.
Owned make_layout(const Api& api, const Tensor& matrix, bool stored_transposed) {
  const std::int64_t contiguous = matrix.extents[stored_transposed ? 0 : 1];
  const std::int64_t strided = matrix.extents[stored_transposed ? 1 : 0];
  return make(api.create_layout, api.destroy_layout, type_of(matrix.buffer.element()), contiguous, strided,
              contiguous);
}

void* pointer_of(const Buffer& buffer) { return std::bit_cast<void*>(buffer.address()); }

}  // namespace

BlasLt::BlasLt(const Device& device, Stream stream)
    : api_(device.target().is_amd() ? api_of<blaslt::amd>() : api_of<nvidia>()),
      stream_(std::move(stream)),
      workspace_(device.allocate(u8, workspace_bytes)) {
  if (device.target().is_amd()) {
    // A handle belongs to the GPU that is current, and a Device never changes that.
    Function<int>(api_.library, "hipSetDevice")(std::stoi(device.name().substr(device.name().find(':') + 1)));
    handle_ = make(api_.create, api_.destroy);
    int version = 0;
    Function<Handle, int*>(api_.library, "hipblasLtGetVersion")(handle_.get(), &version);
    name_ = fmt::format("hipBLASLt {}.{}.{}", version / 100000, version / 100 % 1000, version % 100);
  } else {
    enter_context_of(stream_);
    handle_ = make(api_.create, api_.destroy);
    const std::size_t version = find_function<std::size_t()>(api_.library, "cublasLtGetVersion")();
    name_ = fmt::format("cuBLASLt {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  }
}

// It computes Cᵀ = Bᵀ·Aᵀ, so our B is its first operand.
std::vector<Multiply> BlasLt::candidates(const GemmArguments& product, std::string_view layout,
                                         bool fast_fp8_sums) const {
  const Vendor& vendor = api_.vendor;
  const std::int32_t transpose_first = vendor.operations[layout[1] == 't' ? 1 : 0];
  const std::int32_t transpose_second = vendor.operations[layout[0] == 't' ? 1 : 0];
  const Owned first = make_layout(api_, product.b, layout[1] == 't');
  const Owned second = make_layout(api_, product.a, layout[0] == 't');
  const Owned result = make_layout(api_, product.c, false);

  const Owned operation = make(api_.create_operation, api_.destroy_operation, vendor.compute_f32, type_f32);
  api_.set_operation(operation.get(), vendor.attribute_transpose_a, &transpose_first,
                     sizeof(transpose_first));
  api_.set_operation(operation.get(), vendor.attribute_transpose_b, &transpose_second,
                     sizeof(transpose_second));
  if (fast_fp8_sums && &vendor == &nvidia) {
    const std::int8_t on = 1;
    api_.set_operation(operation.get(), attribute_fast_accumulation, &on, sizeof(on));
  }
  const Owned preference = make(api_.create_preference, api_.destroy_preference);
  api_.set_preference(preference.get(), preference_workspace_bytes, &workspace_bytes,
                      sizeof(workspace_bytes));
  if (&vendor == &nvidia) {
    api_.set_preference(preference.get(), preference_reduction_mask, &reduce_in_compute_type,
                        sizeof(reduce_in_compute_type));
  }

  const std::size_t algorithm_words = vendor.algorithm_bytes / 8;
  const std::size_t result_words = algorithm_words + 4;
  std::vector<std::uint64_t> results(most_heuristics * result_words);
  int count = 0;
  const Status status =
      api_.heuristics.unchecked(handle_.get(), operation.get(), first.get(), second.get(), result.get(),
                                result.get(), preference.get(), most_heuristics, results.data(), &count);
  if (status == vendor.status_not_supported) return {};
  api_.heuristics.check(status);

  std::vector<Multiply> found;
  for (int i = 0; i < count; ++i) {
    const std::span words = std::span(results).subspan(i * result_words, result_words);
    if (static_cast<Status>(words[algorithm_words + 1]) != 0) continue;
    const std::vector algorithm(words.begin(), words.end());
    found.emplace_back([=, this](const GemmArguments& arguments) {
      void* c = pointer_of(arguments.c.buffer);
      const auto alpha = static_cast<float>(arguments.alpha);
      const auto beta = static_cast<float>(arguments.beta);
      api_.multiply(handle_.get(), operation.get(), &alpha, pointer_of(arguments.b.buffer), first.get(),
                    pointer_of(arguments.a.buffer), second.get(), &beta, c, result.get(), c, result.get(),
                    algorithm.data(), pointer_of(workspace_), workspace_bytes, stream_.native_handle());
    });
  }
  return found;
}

}  // namespace wavesmith::cli
