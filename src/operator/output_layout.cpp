#include "wavesmith/operator/output_layout.hpp"

namespace wavesmith {
namespace {

// An image's axes, from the innermost to the outermost.
std::vector<std::size_t> channels_last_order(std::size_t rank) {
  if (rank == 3) return {0, 2, 1};
  if (rank == 4) return {1, 3, 2, 0};
  return {};
}

}  // namespace

bool is_image(const Declaration& tensor) {
  return tensor.axes.size() == 4 && tensor.strides == Declaration::Strides::any &&
         tensor.axes[2].name.ends_with("height") && tensor.axes[3].name.ends_with("width");
}

bool is_channels_last(std::span<const std::int64_t> extents, std::span<const std::int64_t> strides) {
  const std::vector<std::size_t> order = channels_last_order(extents.size());
  if (order.empty() || strides.size() != extents.size() || strides[order[0]] <= 0) return false;
  std::int64_t least = 0;
  for (const std::size_t axis : order) {
    // Where only the batch has several elements, both layouts are the same, and it counts as row-major.
    const bool is_undecided = axis == order.back() && order.size() == 4 && least == strides[order[0]];
    if (extents[axis] <= 0 || strides[axis] < least || is_undecided) return false;
    if (__builtin_mul_overflow(strides[axis], extents[axis], &least)) return false;
  }
  return true;
}

std::vector<std::int64_t> channels_last_strides(std::span<const std::int64_t> extents) {
  const std::vector<std::size_t> order = channels_last_order(extents.size());
  if (order.empty()) throw Error("an image has three or four axes.");
  std::vector<std::int64_t> stored, strides(extents.size());
  for (const std::size_t axis : order) stored.insert(stored.begin(), extents[axis]);
  const Tensor dense = Tensor::dense({}, stored);
  for (std::size_t i = 0; i < order.size(); ++i) strides[order[i]] = dense.strides[order.size() - 1 - i];
  return strides;
}

std::vector<std::int64_t> output_strides(const Call& call, int output) {
  const std::vector<Declaration>& declarations = call.signature().declarations;
  const std::vector<std::int64_t> extents = call.output_extents(output);
  for (int index = 0; is_image(declarations[output]) && index < std::ssize(declarations); ++index) {
    const Tensor* input = declarations[index].is_output() ? nullptr : call.given_tensor(index);
    if (input != nullptr && extents.size() >= 3 && is_image(declarations[index]) &&
        is_channels_last(input->extents, input->strides))
      return channels_last_strides(extents);
  }
  return Tensor::dense({}, extents).strides;
}

}  // namespace wavesmith
