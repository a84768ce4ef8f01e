#include "wavesmith/operator/estimate.hpp"

#include "operator/viewed_input.hpp"
#include "support/fail.hpp"
#include "wavesmith/operator/samples.hpp"

namespace wavesmith {
namespace {

// The timing model needs no content in a tensor that holds neither indices nor lengths, and filling a large
// one would take longer than the estimate.
void allocate_without_content(const Device& device, Call& call) {
  for (int index = 0; index < std::ssize(call.signature().declarations); ++index) {
    const Tensor* given = call.given_tensor(index);
    if (given == nullptr || !given->buffer.is_null() || given->is_empty()) continue;
    if (detail::viewed_input(call, index)) continue;  // It gets the other's memory later.
    const Scalar element = call.dtype(index);
    if (!is_float(element) && byte_size(element) > 1) continue;
    double span = 1;
    for (std::size_t axis = 0; axis < given->extents.size(); ++axis)
      span += static_cast<double>(given->extents[axis] - 1) * static_cast<double>(given->strides[axis]);
    if (span > 0x1p52)
      fail("no device holds the {} elements of \"{}\".", span, call.signature().declarations[index].name);
    Tensor tensor = *given;
    tensor.offset = 0;
    tensor.buffer = device.allocate(element, static_cast<std::int64_t>(span));
    call.set(index, std::move(tensor));
  }
}

}  // namespace

Estimate estimate(const Plan& plan, Call call, const EstimateOptions& options) {
  return estimate(
      plan.device(),
      [&] {
        call.declare_outputs().check();
        if (!options.computes) allocate_without_content(plan.device(), call);
        plan.run(with_sample_data(plan.device(), call));
      },
      options);
}

}  // namespace wavesmith
