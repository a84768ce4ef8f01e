#include "operator/scratch_copies.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace wavesmith::detail {

Reach::Reach(const Tensor& tensor, std::string_view name) {
  if (tensor.is_empty()) throw Error(fmt::format("{} has no elements, so there is nothing to time.", name));
  const auto refuse = [&] {
    throw Error(fmt::format("{} does not fit its buffer of {} elements.", name, tensor.buffer.size()));
  };
  __int128 lowest = tensor.offset;
  __int128 highest = tensor.offset;
  if (tensor.strides.size() != tensor.extents.size()) refuse();
  for (std::size_t axis = 0; axis < tensor.extents.size(); ++axis) {
    (tensor.strides[axis] < 0 ? lowest : highest) +=
        (__int128{tensor.extents[axis]} - 1) * tensor.strides[axis];
    if (tensor.extents[axis] < 0 || lowest < 0 || highest >= tensor.buffer.size()) refuse();
  }
  first = static_cast<std::int64_t>(lowest);
  count = static_cast<std::int64_t>(highest - lowest + 1);
  bytes = static_cast<double>(count) * byte_size(tensor.buffer.element());
}

std::vector<Tensor> scratch_copies(const Device& device, const Tensor& like, std::string_view name,
                                   int copies) {
  constexpr std::int64_t alignment = 256;
  const Reach reach(like, name);
  const Scalar element = like.buffer.element();
  const auto lead =
      static_cast<std::int64_t>((like.buffer.address() / byte_size(element) + reach.first) % alignment);
  const std::int64_t pitch = ceil_div(lead + reach.count, alignment) * alignment;
  const Buffer all = device.allocate(element, pitch * copies);
  std::vector<std::byte> original(reach.count * byte_size(element));
  like.buffer.slice(reach.first, reach.count).read(original);
  std::vector<Tensor> tensors;
  for (int i = 0; i < copies; ++i) {
    tensors.push_back(
        {all.slice(i * pitch + lead, reach.count), like.extents, like.strides, like.offset - reach.first});
    tensors.back().buffer.write(original);
  }
  return tensors;
}

}  // namespace wavesmith::detail
