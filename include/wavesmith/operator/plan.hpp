#pragma once

#include <memory>

#include "wavesmith/operator/operator.hpp"

namespace WAVESMITH_API wavesmith {

/// A compiled operator. Copies share it, and any number of threads and streams may run it at once.
class Plan {
 public:
  /// With nothing pinned, it takes the default tuning file's winner if there is one.
  Plan(const Device& device, const Specialization& spec, const Settings& pinned = {});
  /// For calls like this one, whose tensors need no memory.
  Plan(const Device& device, const Call& like, const Settings& pinned = {})
      : Plan(device, specialize(like), pinned) {}

  /// Queues the work. It never compiles: arguments or attributes that the plan was not made for are an Error.
  void run(const Call& call, const BundleRunOptions& options = {}) const;
  /// The quickest way: the tensors and the run-time numbers, in the signature's order. The other attributes
  /// are the plan's own, and a number whose default is computed must be given.
  void run(std::span<const ArgumentRef> arguments, const BundleRunOptions& options = {}) const;

  [[nodiscard]] std::int64_t workspace_bytes(const Call& call) const;
  [[nodiscard]] std::int64_t workspace_bytes(std::span<const ArgumentRef> arguments) const;

  [[nodiscard]] const Device& device() const;
  [[nodiscard]] const Specialization& specialization() const;
  [[nodiscard]] const Implementation& implementation() const;
  /// With every choice made.
  [[nodiscard]] const Settings& configuration() const;
  /// Its kernels, with the rules for launching them.
  [[nodiscard]] const BundleSpec& recipe() const;

 private:
  friend struct detail::OperatorAccess;
  struct State;
  std::shared_ptr<State> state_;
};

/// What a plan with this configuration would load. It needs no device.
BundleSpec plan_recipe(const Target& target, const Specialization& spec, const Settings& configuration);
/// Each kernel once, those of the last variant first. That variant is the general case.
std::vector<Kernel> kernels_of(const BundleSpec& recipe);

/// For `save_bundle`. Its arguments are the specialisation's tensors and run-time numbers, in the signature's
/// order, and it checks them as a plan does.
BundleSpec operator_bundle(const Target& target, const Specialization& spec, const Settings& pinned = {});
/// The same, with the winners that the file has for this kind of device.
BundleSpec operator_bundle(const TunedOn& tuned, const Specialization& spec);
/// A call's arguments for such a bundle, whose parameters these are.
std::vector<Argument> bundle_arguments(const std::vector<Parameter>& parameters, const Call& call);

}  // namespace wavesmith
