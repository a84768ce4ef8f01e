// A run's launches as the device takes them, with what it needs to be moved to other memory.
#pragma once

#include <vector>

#include "runtime/backend.hpp"
#include "runtime/bundle/recipe.hpp"

namespace wavesmith::detail {

struct PackedRun {
  // A formula that read an address, and what it gave. The run cannot move to where it gives anything else.
  struct Guard {
    Formulas::Id formula;
    std::int64_t value;
  };

  // A kernel's buffer or tensor, which lies in one of the bundle's or in the workspace.
  struct Memory {
    const LoadedProgram* program;
    int parameter;  // The kernel's.
    std::byte* block;
    std::optional<int> source;  // The bundle's parameter, if it is not the workspace.
    std::int64_t offset_bytes;  // From the source.
    ArgumentView view;

    // Puts `view` at `offset_bytes` from `offset`.
    void step_from(std::int64_t offset, const Recipe& recipe);
  };

  struct alignas(argument_alignment) Line {
    std::array<std::byte, argument_alignment> bytes;
  };

  // Its parts point into `blocks`.
  PackedRun() = default;
  PackedRun(PackedRun&&) = default;
  PackedRun& operator=(PackedRun&&) = default;

  // Takes the places of new arguments, which differ in nothing else from those that were packed. Gives
  // whether the recipe would do the same with them. If so `move` must follow, and if not, packing afresh.
  [[nodiscard]] bool try_places_of(const Recipe& recipe, std::span<const Argument> moved);
  // Checks the new places as packing would, and writes them.
  void move(const Recipe& recipe, const Buffer& workspace);

  bool is_valid = false;
  std::size_t variant = 0;
  std::int64_t workspace_bytes = 0;
  std::vector<ArgumentView> arguments;      // The bundle's.
  std::vector<OverlapRule::Reach> reaches;  // One for each argument.
  std::vector<Guard> guards;
  std::vector<Memory> memories;
  std::vector<KernelLaunch> launches;
  std::vector<Line> blocks;  // The arguments of all the launches, end to end.
};

}  // namespace wavesmith::detail
