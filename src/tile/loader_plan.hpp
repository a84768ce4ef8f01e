#pragma once

#include "tile/global_access.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/tile/loader.hpp"

namespace wavesmith::detail {

// What a loader decided when it was made.
struct LoaderPlan {
  static const LoaderPlan& of(const TileLoader& loader) { return *loader.plan_; }

  Builder b;
  MatrixView view;
  LoaderOptions options;
  Shape stored;  // The tile, the way round that the view stores it.
  CopyInstruction instruction = CopyInstruction::load;
  int width = 0;
  SharedFormat format = {};
  hopper::TensorMap map = {};
  int box_rows = 0;
  // For copies into LDS: the team's thread in lane 0. LLVM would not move it out of a loop.
  Value wave_start = {};
  // A strip over `gathered_rows` has a copy of its loader's plan, with the row of each pass described.
  std::shared_ptr<const LoaderPlan> original = nullptr;
  std::vector<std::vector<Value>> described_rows = {};

  [[nodiscard]] const LoaderPlan* identity() const { return original ? original.get() : this; }
  [[nodiscard]] const std::vector<Value>* described_row(int pass) const {
    return original ? &described_rows[pass] : nullptr;
  }
  [[nodiscard]] int sharers() const { return options.multicast.blocks; }
  // Where a rank stands in its multicast group, and a bit for each rank of that group.
  template <typename Int>
  [[nodiscard]] Int place_in_group(const Int& rank) const {
    return remainder(quotient(rank, options.multicast.stride), sharers());
  }
  template <typename Int>
  [[nodiscard]] Int group_of(const Int& rank) const {
    int first_group = 0;
    for (int place = 0; place < sharers(); ++place) first_group |= 1 << (place * options.multicast.stride);
    if (sharers() == b.options().cluster) return number_like(rank, first_group);
    return number_like(rank, first_group) << (rank - place_in_group(rank) * options.multicast.stride);
  }
  [[nodiscard]] Chunks chunks() const {
    return {stored, width / byte_size(format.element), options.team.size(b)};
  }
};

LoaderPlan plan_loader(const Builder& b, const SourceScope& scope, const MatrixView& view, Shape shape,
                       const LoaderOptions& options);

// The TMA copies of one tile, issued by the calling thread.
void issue_tma(const LoaderPlan& plan, const TileIndex& index, const SharedTile& to, const Value& mbarrier);

}  // namespace wavesmith::detail
