// One call of an operator: how the flags choose it, how reports describe it, and running it once.
#pragma once

#include "devices.hpp"
#include "wavesmith/operator/plan.hpp"
#include "wavesmith/operator/samples.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith::cli {

struct Problem {
  // Unless the settings give a whole shape, they stand on the operator's first sample.
  static Problem of(const Operator& op, const Target& target, const Settings& settings);

  // The operator's name, the axes under "shape", the dtype variables, the flags and the choices.
  [[nodiscard]] Json json() const;
  // The shape and the other settings, as in "4x16x4096x128 causal=1".
  [[nodiscard]] std::string text() const;
  [[nodiscard]] Json configuration_json(const Settings& configuration) const;

  // Of all the tensors.
  [[nodiscard]] double bytes() const;
  // Refuses the problem unless the host has room for this many bytes, beside a simulator's tensors.
  void require_memory(const Device& device, double host_bytes) const;

  Call call;
  Settings settings;
};

std::string names_of(const std::vector<Scalar>& types, std::string_view separator = ", ");

bool gives_shape(const Operator& op, const Settings& settings);

// Runs a problem whose tensors have data, under the checker if the choice says so. With `verifying` it then
// compares the outputs with the reference, unless the check failed.
Report run_once(const Plan& plan, const Problem& problem, const DeviceChoice& choice,
                const std::optional<VerifyOptions>& verifying);

// Spoils the outputs of a call with sample data, has `launch` compute them, and describes a wrong element.
std::optional<std::string> find_error(const Device& device, const Call& call,
                                      const std::function<void()>& launch);

}  // namespace wavesmith::cli
