#include "bench/cublaslt.hpp"

#include <bit>

#include "bench/cublaslt_api.hpp"

namespace wavesmith::cli {
namespace {

using namespace cublaslt;
using Owned = std::shared_ptr<void>;

constexpr std::uint64_t workspace_bytes = 64 << 20;
constexpr int most_heuristics = 8;

// The libraries are never closed: CUDA's own exit handlers live in them.
void* open_library(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  refuse("cannot open {}, or another version of it. Put its folder on LD_LIBRARY_PATH.", *names.begin());
}

const Api& api() {
  static const Api opened = {open_library({"libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so"})};
  return opened;
}

// cuBLASLt works in the thread's current context, and a Device never leaves one set.
void enter_context_of(const Stream& stream) {
  void* driver = open_library({"libcuda.so.1"});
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
    default: refuse("cuBLASLt has no {}.", name_of(element));
  }
}

// cuBLASLt is column-major, so it sees each of our matrices transposed.
Owned make_layout(const Tensor& matrix, bool stored_transposed) {
  const std::int64_t contiguous = matrix.extents[stored_transposed ? 0 : 1];
  const std::int64_t strided = matrix.extents[stored_transposed ? 1 : 0];
  return make(api().create_layout, api().destroy_layout, type_of(matrix.buffer.element()), contiguous,
              strided, contiguous);
}

void* pointer_of(const Buffer& buffer) { return std::bit_cast<void*>(buffer.address()); }

}  // namespace

CublasLt::CublasLt(const Device& device, Stream stream) : stream_(std::move(stream)) {
  const std::size_t version = api().version();
  name_ = fmt::format("cuBLASLt {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  workspace_ = device.allocate(u8, workspace_bytes);
  enter_context_of(stream_);
  handle_ = make(api().create, api().destroy);
}

// It computes Cᵀ = Bᵀ·Aᵀ, so our B is its first operand.
std::vector<Multiply> CublasLt::candidates(const GemmArguments& product, std::string_view layout) const {
  const std::int32_t transpose_first = layout[1] == 't' ? 1 : 0;
  const std::int32_t transpose_second = layout[0] == 't' ? 1 : 0;
  const Owned first = make_layout(product.b, transpose_first != 0);
  const Owned second = make_layout(product.a, transpose_second != 0);
  const Owned result = make_layout(product.c, false);

  const Owned operation = make(api().create_operation, api().destroy_operation, compute_f32, type_f32);
  api().set_operation(operation.get(), attribute_transpose_a, &transpose_first, sizeof(transpose_first));
  api().set_operation(operation.get(), attribute_transpose_b, &transpose_second, sizeof(transpose_second));
  const Owned preference = make(api().create_preference, api().destroy_preference);
  api().set_preference(preference.get(), preference_workspace_bytes, &workspace_bytes,
                       sizeof(workspace_bytes));
  api().set_preference(preference.get(), preference_reduction_mask, &reduce_in_compute_type,
                       sizeof(reduce_in_compute_type));

  std::array<Heuristic, most_heuristics> heuristics{};
  int count = 0;
  const Status status =
      api().heuristics.unchecked(handle_.get(), operation.get(), first.get(), second.get(), result.get(),
                                 result.get(), preference.get(), most_heuristics, heuristics.data(), &count);
  if (status == status_not_supported) return {};
  api().heuristics.check(status);

  std::vector<Multiply> found;
  for (const Heuristic& heuristic : std::span(heuristics).first(count)) {
    if (heuristic.state != 0) continue;
    found.emplace_back([=, this](const GemmArguments& arguments) {
      void* c = pointer_of(arguments.c.buffer);
      api().multiply(handle_.get(), operation.get(), &arguments.alpha, pointer_of(arguments.b.buffer),
                     first.get(), pointer_of(arguments.a.buffer), second.get(), &arguments.beta, c,
                     result.get(), c, result.get(), &heuristic.algorithm, pointer_of(workspace_),
                     workspace_bytes, stream_.native_handle());
    });
  }
  return found;
}

}  // namespace wavesmith::cli
