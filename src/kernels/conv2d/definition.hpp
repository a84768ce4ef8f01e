// The parts of the operator "conv2d", and those that its gradients share.
#pragma once

#include "kernels/conv2d/problem.hpp"

namespace wavesmith::kernels {

// Declares the strides, the padding, the dilations, `groups` and `tf32`, and states the shape rules. The
// signature must have the axes batch, channels, height, width, filters, group_channels, filter_height and
// filter_width. This defines out_height, out_width and pixels.
void declare_conv_geometry(Signature& s);

// The forward problem of a call with that geometry, without a bias or an activation. The names are those of
// the tensors that have the shapes of x, w and y.
ConvProblem conv_problem_of(const Call& call, std::string_view x, std::string_view w, std::string_view y);
// The fields of a specialization that holds it. `pixels` is the guide.
Settings conv_fields(const ConvProblem& problem);
// An `Operator::shared_plan` for such specializations.
Specialization shared_conv_plan(const Specialization& exact, std::int64_t pixels);

double conv_flops(const Call& call);
Reference conv2d_reference();

}  // namespace wavesmith::kernels
