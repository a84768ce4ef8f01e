// Which of a bundle's arguments are written, and the check that those share memory with no others.
#pragma once

#include "runtime/argument_view.hpp"
#include "wavesmith/runtime/bundle.hpp"

namespace wavesmith::detail {

enum class ParameterUse : std::uint8_t { read, written };

// For each of a kernel's parameters: whether some such access has an address that comes from it. A kernel
// from a bundle's folder has no body, so it shows none.
std::vector<bool> accessed_parameters(const Kernel& kernel, ParameterUse use);

class OverlapRule {
 public:
  OverlapRule() = default;
  OverlapRule(const std::vector<Parameter>& parameters, std::vector<BundleOutput> outputs);

  [[nodiscard]] const std::vector<BundleOutput>& outputs() const { return outputs_; }

  // The bytes that an argument spans, as offsets from its address. They stay the same when it moves.
  struct Reach {
    std::int64_t first = 0;
    std::int64_t end = 0;
  };

  // Checks each output against itself, and gives the reach of each argument.
  void check_shapes(std::span<const ArgumentView> arguments, std::vector<Reach>& reaches) const;
  // Checks the outputs, and the caller's workspace if there is one, against the other arguments.
  void check_places(std::span<const ArgumentView> arguments, std::span<const Reach> reaches,
                    const Buffer& workspace) const;

 private:
  struct Pair {
    int output;
    int other;
    InPlace in_place;
  };

  std::vector<BundleOutput> outputs_;
  std::vector<std::string> names_;  // Of the parameters, in quotes.
  std::vector<int> written_;
  std::vector<Pair> pairs_;
};

}  // namespace wavesmith::detail
