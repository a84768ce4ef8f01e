// Stand-ins for a user's arguments, so that tuning writes none of them.
#pragma once

#include "wavesmith/runtime/device.hpp"

namespace wavesmith::detail {

// The elements of its buffer that a view reaches. The name is for errors.
struct Reach {
  Reach(const Tensor& tensor, std::string_view name);

  std::int64_t first = 0;
  std::int64_t count = 0;
  double bytes = 0;
};

// Tensors with the strides and the content of `like`, which start at the same place in a cache line.
std::vector<Tensor> scratch_copies(const Device& device, const Tensor& like, std::string_view name,
                                   int copies);

}  // namespace wavesmith::detail
