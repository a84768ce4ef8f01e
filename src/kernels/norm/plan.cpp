// The norms' typed front door.
#include "kernels/norm/config.hpp"

namespace wavesmith {
namespace {

// In the order of the signature.
template <typename Use>
auto with_norm_references(Norm kind, const NormArguments& given, const Use& use) {
  if (kind != Norm::softmax)
    return use(std::array<ArgumentRef, 7>{given.x, given.y, given.weight, given.bias, given.residual,
                                          given.sum, given.epsilon});
  if (!given.weight.is_null() || !given.bias.is_null())
    throw Error("softmax takes no weight and no bias.\n  To add a mask, pass it as the residual.");
  return use(std::array<ArgumentRef, 4>{given.x, given.y, given.residual, given.sum});
}

Specialization specialization_of(const NormSpec& spec) {
  kernels::check_norm_spec(spec);
  Call like(kernels::norm_operator(spec.kind));
  like.declare("x", spec.element);
  if (spec.weight) like.declare("weight", *spec.weight);
  if (spec.bias) like.declare("bias", *spec.bias);
  if (spec.adds_residual) like.declare("residual", spec.element);
  if (spec.stores_sum) like.declare("sum", spec.element);
  return kernels::norm_specialization(like, spec);
}

}  // namespace

NormSpec NormSpec::of(Norm kind, const NormArguments& arguments) {
  return with_norm_references(kind, arguments, [&](std::span<const ArgumentRef> list) {
    return specialize(Call(kernels::norm_operator(kind), list)).as<NormSpec>();
  });
}

NormPlan::NormPlan(const Device& device, const NormSpec& spec, const NormOptions& options)
    : plan_(device, specialization_of(spec), Settings::chosen_in(options)),
      options_(plan_.configuration().as<NormOptions>()) {}

const Kernel& NormPlan::kernel() const { return plan_.recipe().variants.back().launches.front().kernel; }

void NormPlan::run(const NormArguments& arguments, const std::optional<Stream>& stream) const {
  with_norm_references(plan_.specialization().as<NormSpec>().kind, arguments,
                       [&](std::span<const ArgumentRef> list) { plan_.run(list, {stream}); });
}

void norm(const Device& device, Norm kind, const NormArguments& arguments, const NormOptions& options) {
  const NormPlan plan(device, NormSpec::of(kind, arguments), options);
  plan.run(arguments);
  device.synchronize();
}

}  // namespace wavesmith
