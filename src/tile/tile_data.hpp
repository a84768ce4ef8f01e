// What stands behind a Tile. Most tiles are recipes, which are recorded only when a layout is asked of them.
// So a load, and the arithmetic on it, happen in the layout that their user wants.
#pragma once

#include "builder/timeline.hpp"
#include "tile/distribution.hpp"
#include "tile/helpers.hpp"
#include "wavesmith/tile/tile.hpp"

namespace wavesmith::detail {

// The arguments of a `load` from a tensor.
struct TileSource {
  TensorParam tensor;
  TensorIndex index;
  TileAccessOptions options;
};

class TileData : public std::enable_shared_from_this<TileData> {
 public:
  // Gives this thread's slots in a layout that covers the tile.
  using Recipe = std::function<Value(const Distribution&)>;

  // What asking for another layout costs. An operation on several tiles follows the one that is last here.
  enum class Cost : std::uint8_t {
    nothing,     // It is a function of its cell, or a variable that has no layout yet.
    reload,      // It comes from memory, which can be read again.
    conversion,  // It is in registers.
  };

  struct Plan {
    Shape shape;
    Scalar element = f32;
    Cost cost = Cost::nothing;
    Recipe recipe;
    // The layout to take if none is asked for. Unset, it is the default for the shape.
    std::function<Distribution()> preferred = nullptr;
    // Whether another layout than that would cost more, so that the tile's users should follow it.
    bool insists = false;
    // Whether the recipe reads memory, and so must be recorded at the point where the tile was made.
    bool reads_memory = false;
    // Of the longest chain of recipes that ends in this one.
    int depth = 1;
  };

  // The caller's SourceScope gives these their line.
  static Tile deferred(const Builder& b, Plan plan);
  static Tile in_registers(const Distribution& layout, Shape shape, const Value& slots);

  // Refuses a tile that is empty, or that may not be used here.
  static const std::shared_ptr<TileData>& of(const Tile& tile, SourceLocation where);
  static const TileData& peek(const Tile& tile);

  TileData(Builder builder, Plan plan);

  [[nodiscard]] Shape shape() const { return plan_.shape; }
  [[nodiscard]] Scalar element() const { return plan_.element; }
  [[nodiscard]] Cost cost() const { return plan_.cost; }
  // Whether it is in registers already, in `layout()`.
  [[nodiscard]] bool is_placed() const { return plan_.cost != Cost::nothing && !versions_.empty(); }
  [[nodiscard]] Distribution layout() const;
  // How strongly it asks for `layout()`. With 0, any will do.
  [[nodiscard]] int insistence() const;
  [[nodiscard]] int depth() const { return plan_.depth; }
  // A plan for a tile that is made of this one, and asks for the same layout.
  [[nodiscard]] Plan derived_plan();

  // This thread's slots, as a vector. Those past the shape hold anything. They are recorded outside the loops
  // that began after the tile was made.
  Value slots(const Distribution& layout);
  // The same for a tile of the larger `shape`, to which this one is broadcast.
  Value slots(const Distribution& layout, Shape shape);

  Builder b;
  SourceLocation where;
  Timeline::Mark mark;               // Where it was made.
  std::optional<TileSource> source;  // If it is a load from a tensor, and nothing more.

 private:
  struct Version {
    Distribution layout;
    ir::ValueId slots;
    int time;  // From when it can be used.
  };

  [[nodiscard]] const Version* usable_version(const Distribution* layout) const;
  [[nodiscard]] Value make(const Distribution& layout);

  Plan plan_;
  std::vector<Version> versions_;
};

using TilePointer = std::shared_ptr<TileData>;

inline const TilePointer& data_of(const TileArgument& argument) {
  return TileData::of(argument.tile, argument.where);
}

// The shape to which all of these broadcast.
Shape common_shape(const SourceScope& scope, const std::vector<TilePointer>& tiles);
// Of those that have the whole shape, the one whose layout the others should take, if any asks for one.
TilePointer leader_of(const std::vector<TilePointer>& tiles, Shape shape);
// A scalar as a tile of this shape and type, or a tile broadcast to the shape.
Tile as_tile(const Builder& b, const TileOperand& operand, Shape shape, Scalar literal_type);

// Coalesced along the columns, and the same for all of a kernel's tiles of one shape.
Distribution default_layout(const Builder& b, Shape shape);
// Asks that the default layout keep `length` adjacent columns in a thread, as a vector access wants.
void request_run(const Builder& b, Shape shape, int length);

// Refuses a shape that is empty, or too large for the block's registers.
void check_shape(const Builder& b, Shape shape, Scalar element);
std::string describe(Shape shape);

// Shared memory through which a helper passes data between threads: write it, `publish`, read it, and let
// this go out of scope. The barrier that must part the writes from the last user's reads is there only if no
// other does that. Ask tiles for their slots first, as they may need scratch memory themselves.
class Scratch {
 public:
  // Aligned to 1024 bytes if it has that many, and else to 16.
  Scratch(const Builder& b, int bytes);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] Value pointer(Scalar element, int byte_offset = 0) const;
  [[nodiscard]] SharedTile tile(const SharedFormat& format, int byte_offset = 0) const;
  void publish() const { b_.barrier_keeping_copies(); }

 private:
  Builder b_;
  int array_ = 0;
  int offset_ = 0;
  int outer_use_ = 0;
};

}  // namespace wavesmith::detail
