#pragma once

#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "wavesmith/tile/pipeline.hpp"
#include "wavesmith/tile/tile.hpp"

// Matrix products of tiles, and the loop that feeds them. All threads of the block make each of these calls.
namespace WAVESMITH_API wavesmith {

/// A tile in registers or in shared memory, with the line that named it.
struct DotOperand {
  DotOperand(Tile value, SourceLocation line = here()) : tile(std::move(value)), where(line) {}
  DotOperand(const TileVar& var, SourceLocation line = here()) : tile(var.value(line)), where(line) {}
  /// Ordinary stores to it need a `matrix_barrier` before the product.
  DotOperand(SharedTile value, SourceLocation line = here()) : tile(std::move(value)), where(line) {}

  std::variant<Tile, SharedTile> tile;
  SourceLocation where;
};

struct DotOptions {
  bool tf32 = false;  ///< As in `MmaOptions`.
};

/// a[M, K] · b[K, N], of any size, in `accumulator_for` their element type. That is the same for both: f16,
/// bf16, the chip's own fp8, i8, f32 or f64.
Tile dot(const DotOperand& a, const DotOperand& b, DotOptions options = {});
/// The same, added to `accumulator`, which is broadcast to M×N.
Tile dot(const DotOperand& a, const DotOperand& b, const TileArgument& accumulator, DotOptions options = {});

/// In the index of `tiles`, the axis that the loop's step counts.
inline constexpr std::nullopt_t each_step = std::nullopt;

/// The tiles that a `pipelined` loop takes from one tensor.
struct TileSequence {
  MatrixView view;
  Shape shape;
  Axis along;   ///< The index that the steps count.
  Value fixed;  ///< The other one.
};

/// `index` is as for `load`, with `each_step` for one of the last two axes. Elements outside the tensor
/// arrive as zero.
TileSequence tiles(const TensorParam& tensor, const std::vector<std::optional<Operand>>& index, Shape shape,
                   SourceLocation where = here());

/// Gets the i32 step, and its tile from each sequence. It may be recorded more than once.
using PipelinedBody = std::function<void(Value step, const std::vector<SharedTile>& tiles)>;

/// A loop over `steps` that loads later steps' tiles into shared memory while `body` computes. It holds up to
/// `stages` steps, and fewer where those would not fit. Its memory is free again when it ends.
void pipelined(const Builder& b, const Steps& steps, const std::vector<TileSequence>& sequences, int stages,
               const PipelinedBody& body, SourceLocation where = here());

}  // namespace wavesmith
