#pragma once

#include <memory>
#include <vector>

#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/tile/tiles.hpp"

namespace WAVESMITH_API wavesmith {
namespace hopper {

struct QueueOptions {
  int stages = 2;
  Team consumers = {.first_thread = 128};
  /// How many i32s travel with each tile, to tell the consumers what the producer has chosen. At most 16.
  int note_length = 0;
};

/// A TMA pipeline over one tensor, for kernels that do not fit a `SplitPipeline`. One producer thread pushes
/// tiles, and the consumers read and pop them explicitly. Create it outside any loop or branch.
class TileQueue {
 public:
  /// The tiles span the tensor's last two axes, of which the last is contiguous.
  TileQueue(const Builder& b, const TensorParam& tensor, Shape shape, const QueueOptions& options = {},
            SourceLocation where = here());

  /// Waits for a free stage, and starts loading it. `corner` is in elements, along each of the tensor's axes.
  /// Elements outside the tensor arrive as zero. Exactly one thread calls this, and it must not be a
  /// consumer.
  void push(const std::vector<Operand>& corner, const Value& note = {}, SourceLocation where = here());
  /// Pushes a note without a tile, for example to signal that the work is finished.
  void push_note(const Operand& note);

  /// Both of these wait for the oldest entry that this thread has not popped.
  [[nodiscard]] SharedTile front(SourceLocation where = here()) const;
  [[nodiscard]] Value note(SourceLocation where = here()) const;
  /// Frees that entry. Any wgmma that reads it must have been waited for.
  void pop(SourceLocation where = here());

 private:
  void claim_stage(const SourceScope& scope, const Value& note, int bytes);
  void advance();

  Builder b_;
  QueueOptions options_;
  SharedTile tiles_;
  TensorMap map_;
  Value barriers_;  // For each stage, one that says that it is full; then one that it is empty.
  Value notes_;
  Var stage_;
  Var parity_;
};

/// A ping-pong schedule. The team's warpgroups take turns, so that one uses the tensor cores while the others
/// do other arithmetic, such as a softmax. All must make the same calls, with a `pass` after every `take`. It
/// uses one named barrier for each warpgroup, numbered after the team's own.
class Turns {
 public:
  Turns(const Builder& b, Team team, SourceLocation where = here());

  void take(SourceLocation where = here()) const;
  void pass(SourceLocation where = here()) const;
  /// Call this last. It restores the barriers to their initial state.
  void finish(SourceLocation where = here()) const;

 private:
  Builder b_;
  int count_;
  int first_barrier_;
  Value warpgroup_;
};

}  // namespace hopper
}  // namespace wavesmith
