#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "wavesmith/builder/math.hpp"
#include "wavesmith/tile/tiles.hpp"

namespace wavesmith::detail {
class TileData;
class TileVariable;
}  // namespace wavesmith::detail

// Tiles as values. docs/tile-values.md is the guide. All threads of the block make each of these calls.
namespace WAVESMITH_API wavesmith {

class TileOperand;

/// A matrix of any size, spread over the registers of the whole block. Like a Value it never changes, and can
/// be used in the body that made it and in those nested inside. Its layout is chosen when it is first needed.
class Tile {
 public:
  Tile() = default;
  /// The tile must be whole, and its team the block. A `shape` smaller than the layout's leaves the rest out.
  Tile(const RegisterTile& tile, std::optional<Shape> shape = {}, SourceLocation where = here());

  [[nodiscard]] bool empty() const { return data_ == nullptr; }
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] Scalar element() const;
  /// The layout that it has, or would take if nothing asked for another. It may overhang the shape, and may
  /// keep an element in several threads.
  [[nodiscard]] Layout layout() const;

  /// The same elements in a layout of the block's threads that covers the shape.
  [[nodiscard]] Tile convert(const Layout& layout, SourceLocation where = here()) const;
  /// This thread's slots, in `layout()` or in another. Those past the shape hold anything.
  [[nodiscard]] RegisterTile registers(const std::optional<Layout>& layout = {},
                                       SourceLocation where = here()) const;
  /// The element of a 1×1 tile, in every thread.
  [[nodiscard]] Value scalar(SourceLocation where = here()) const;

 private:
  friend class detail::TileData;

  std::shared_ptr<detail::TileData> data_;
  Value witness_;  // Stands for the tile in the checks on what may leave a body.
};

/// A variable that holds tiles of one shape and element type, made by `Builder::var`. It takes the layout
/// that its first use or assignment asks for, and converts what it is given afterwards.
class TileVar {
 public:
  TileVar(const TileVar&) = delete;
  TileVar(TileVar&&) = default;
  ~TileVar() = default;

  /// What is smaller is broadcast.
  TileVar& operator=(const TileOperand& value);
  TileVar& operator=(const TileVar& other);
  TileVar& operator+=(const TileOperand& value);
  TileVar& operator-=(const TileOperand& value);
  TileVar& operator*=(const TileOperand& value);

  [[nodiscard]] Shape shape() const;
  [[nodiscard]] Scalar element() const;
  /// What it holds at this point of the kernel.
  [[nodiscard]] Tile value(SourceLocation where = here()) const;
  operator Tile() const { return value(); }

 private:
  friend class Builder;
  TileVar(std::shared_ptr<detail::TileVariable> variable, Var token);

  std::shared_ptr<detail::TileVariable> variable_;
  Var token_;
};

/// A Tile or a TileVar, with the line that named it.
struct TileArgument {
  TileArgument(Tile value, SourceLocation line = here()) : tile(std::move(value)), where(line) {}
  TileArgument(const TileVar& var, SourceLocation line = here()) : tile(var.value(line)), where(line) {}

  Tile tile;
  SourceLocation where;
};

/// A tile, or a scalar that stands for each element: a number, or a Value that is the same in every thread.
class TileOperand {
 public:
  TileOperand(const TileArgument& tile) : content_(tile.tile), where_(tile.where) {}
  TileOperand(Tile tile, SourceLocation where = here()) : content_(std::move(tile)), where_(where) {}
  TileOperand(const TileVar& var, SourceLocation where = here()) : TileOperand(var.value(where), where) {}
  TileOperand(const Operand& scalar) : content_(scalar), where_(scalar.where()) {}
  TileOperand(const Value& value, SourceLocation where = here()) : TileOperand(Operand(value, where)) {}
  TileOperand(const Var& var, SourceLocation where = here()) : TileOperand(Operand(var, where)) {}
  template <typename T>
    requires std::is_arithmetic_v<T>
  TileOperand(T number, SourceLocation where = here()) : TileOperand(Operand(number, where)) {}

  [[nodiscard]] const Tile* tile() const { return std::get_if<Tile>(&content_); }
  [[nodiscard]] const Operand* scalar() const { return std::get_if<Operand>(&content_); }
  [[nodiscard]] SourceLocation where() const { return where_; }

 private:
  std::variant<Tile, Operand> content_;
  SourceLocation where_;
};

/// The builder of the kernel that a tile or a Value belongs to. A number has none.
std::optional<Builder> owner_of(const TileOperand& operand);

// ---- Making tiles. These cost nothing in any layout.

/// Each element is its own i32 row or column.
Tile iota(const Builder& b, Shape shape, Axis axis, SourceLocation where = here());
Tile full(const Builder& b, Shape shape, const Operand& value, std::optional<Scalar> element = {});
Tile zeros(const Builder& b, Shape shape, Scalar element = f32, SourceLocation where = here());

// ---- Element by element. Shapes broadcast as in NumPy, and types are as for Values.

/// Gets a vector for each tile, all of one length, and each scalar as it was given.
using ElementFunction = std::function<Value(const std::vector<Operand>&)>;

struct MapOptions {
  /// A promise that the function depends on its arguments alone and owns what it captures. It may then run
  /// later, and once for each layout that is asked for, which can save a conversion.
  bool is_pure = false;
  /// The operand that must be 1 in the slots past the shape, since the function divides by it.
  std::optional<int> divisor = {};
};

/// Applies a function of Values to each element.
Tile map(const std::vector<TileOperand>& operands, const ElementFunction& function, MapOptions options = {});
Tile map(const TileArgument& x, Value (*function)(const Operand&));

#define WAVESMITH_TILE_BINARY(name)                       \
  Tile name(const TileArgument& a, const TileOperand& b); \
  Tile name(const Operand& a, const TileArgument& b);
WAVESMITH_TILE_BINARY(operator+)
WAVESMITH_TILE_BINARY(operator-)
WAVESMITH_TILE_BINARY(operator*)
WAVESMITH_TILE_BINARY(operator/)
WAVESMITH_TILE_BINARY(operator%)
WAVESMITH_TILE_BINARY(operator&)
WAVESMITH_TILE_BINARY(operator|)
WAVESMITH_TILE_BINARY(operator^)
WAVESMITH_TILE_BINARY(operator<<)
WAVESMITH_TILE_BINARY(operator>>)
WAVESMITH_TILE_BINARY(operator==)
WAVESMITH_TILE_BINARY(operator!=)
WAVESMITH_TILE_BINARY(operator<)
WAVESMITH_TILE_BINARY(operator<=)
WAVESMITH_TILE_BINARY(operator>)
WAVESMITH_TILE_BINARY(operator>=)
WAVESMITH_TILE_BINARY(operator&&)
WAVESMITH_TILE_BINARY(operator||)
WAVESMITH_TILE_BINARY(min)
WAVESMITH_TILE_BINARY(max)
WAVESMITH_TILE_BINARY(pow)
WAVESMITH_TILE_BINARY(mul_hi)
WAVESMITH_TILE_BINARY(fast_divide)
#undef WAVESMITH_TILE_BINARY
Tile operator-(const TileArgument& x);
Tile operator~(const TileArgument& x);
Tile operator!(const TileArgument& x);

Tile abs(const TileArgument& x);
Tile popcount(const TileArgument& x);
Tile floor(const TileArgument& x);
Tile round_even(const TileArgument& x);
Tile sqrt(const TileArgument& x);
Tile exp2(const TileArgument& x);
Tile exp(const TileArgument& x);
Tile log(const TileArgument& x);
Tile rsqrt(const TileArgument& x);
Tile tanh(const TileArgument& x);
Tile erf(const TileArgument& x);
Tile sin(const TileArgument& x);
Tile cos(const TileArgument& x);
Tile fast_exp2(const TileArgument& x);
Tile fast_sigmoid(const TileArgument& x);
Tile clz(const TileArgument& x);
Tile isnan(const TileArgument& x);
Tile isinf(const TileArgument& x);
Tile ceil(const TileArgument& x);
Tile log2(const TileArgument& x);
Tile fast_exp(const TileArgument& x);
Tile fast_log2(const TileArgument& x);
Tile fast_log(const TileArgument& x);
Tile fast_sqrt(const TileArgument& x);
Tile fast_rsqrt(const TileArgument& x);
Tile fast_reciprocal(const TileArgument& x);
Tile fma(const TileArgument& a, const TileOperand& b, const TileOperand& c);

/// `select`, where at least one of the three is a tile.
Tile where(const TileOperand& condition, const TileOperand& if_true, const TileOperand& if_false);
Tile cast(const TileArgument& x, Scalar to);
/// To an element type of the same width.
Tile bitcast(const TileArgument& x, Scalar to);

// ---- Moving elements about.

Tile broadcast(const TileArgument& x, Shape shape);
Tile transpose(const TileArgument& x);
/// The same elements in row-major order.
Tile reshape(const TileArgument& x, Shape shape);
Tile slice(const TileArgument& x, Cell<int> first, Shape shape);
/// One after another along `axis`.
Tile join(const std::vector<Tile>& parts, Axis axis, SourceLocation where = here());
/// Element i along `axis` comes from part i % n, as when bytes are unpacked into two 4-bit numbers each.
Tile interleave(const std::vector<Tile>& parts, Axis axis, SourceLocation where = here());
/// The inverse of `interleave`.
std::vector<Tile> split(const TileArgument& x, int parts, Axis axis);

/// Each integer becomes its 4-bit numbers, lowest first, side by side along `axis`.
Tile unpack4(const TileArgument& packed, Format4 format, Scalar to, Axis axis = Axis::column);
/// Each two neighbours along `axis` become a u8.
Tile pack4(const TileArgument& values, Format4 format, Axis axis = Axis::column);

// ---- Memory.

/// An entry for each axis of a tensor. Along the tile's two axes a scalar counts whole tiles, and along the
/// others it counts elements. A tile gives each element its own coordinate, which gathers or scatters.
using TensorIndex = std::vector<TileOperand>;

/// Elements outside the tensor are always masked.
struct TileAccessOptions {
  /// What a load gives for a masked element.
  Operand fill = 0;
  /// Of i1. One that varies along the contiguous axis makes each access a single element.
  TileOperand mask = true;
  /// Moves the tile by this many elements.
  Cell<Operand> shift = {0, 0};
  /// The tensor's axes along which the tile's rows and columns are counted. Unset, they are the last two. A
  /// tensor of one axis is a row, or a column for a tile of one column.
  std::optional<Cell<int>> axes = {};
};

Tile load(const Builder& b, const TensorParam& tensor, const TensorIndex& index, Shape shape,
          const TileAccessOptions& options = {}, SourceLocation where = here());
/// Casts to the tensor's element type. It is ordered after loads of the same shape, so it may work in place.
/// Other accesses to the same memory need a barrier.
void store(const Builder& b, const TensorParam& tensor, const TensorIndex& index, const TileArgument& tile,
           const TileAccessOptions& options = {});
/// Updates each element once, and gives the old values.
Tile atomic(const Builder& b, AtomicOp op, const TensorParam& tensor, const TensorIndex& index,
            const TileArgument& tile, const TileAccessOptions& options = {}, AtomicOptions ordering = {});

// At `pointer + offsets`, in global or shared memory. Only `mask` and `fill` apply.
Tile load(const Builder& b, const Value& pointer, const TileArgument& offsets,
          const TileAccessOptions& options = {});
void store(const Builder& b, const Value& pointer, const TileArgument& offsets, const TileOperand& values,
           const TileAccessOptions& options = {});
Tile atomic(const Builder& b, AtomicOp op, const Value& pointer, const TileArgument& offsets,
            const TileOperand& values, const TileAccessOptions& options = {}, AtomicOptions ordering = {});

// The whole of a shared tile. Barriers must part these from other threads' accesses.
Tile load(const Builder& b, const SharedTile& from, SourceLocation where = here());
void store(const Builder& b, const SharedTile& to, const TileArgument& tile);

/// Prints the tile row by row, through `Builder::printf`.
void print(const Builder& b, std::string_view label, const TileArgument& tile);

// ---- Collectives. `Axis::column` combines the columns of each row. A reduction keeps its axis, with a size
// of 1, and without an axis it gives a 1×1 tile. The order of the operations is fixed by the layout.

/// Narrow floats sum in f32, and narrow integers and i1 in i32.
Tile sum(const TileArgument& x, std::optional<Axis> axis = {});
// NaN loses to a number, as between Values.
Tile max(const TileArgument& x, std::optional<Axis> axis = {});
Tile min(const TileArgument& x, std::optional<Axis> axis = {});
// The i32 index of the first element that equals `max` or `min`.
Tile argmax(const TileArgument& x, Axis axis);
Tile argmin(const TileArgument& x, Axis axis);

/// Combines two tuples of scalars into one of the same types.
using TupleCombine = std::function<std::vector<Value>(const std::vector<Value>&, const std::vector<Value>&)>;

/// Reduces tiles together, as one tile of tuples. `combine` must be associative and commutative.
std::vector<Tile> reduce(const std::vector<Tile>& tiles, std::optional<Axis> axis,
                         const TupleCombine& combine, SourceLocation where = here());

enum class Direction { forward, reverse };

/// An inclusive scan. `combine(earlier, later)` must be associative, and need not commute. In reverse, the
/// higher index is the earlier.
std::vector<Tile> scan(const std::vector<Tile>& tiles, Axis axis, const TupleCombine& combine,
                       Direction direction = Direction::forward, SourceLocation where = here());
/// In the type of `sum`.
Tile cumsum(const TileArgument& x, Axis axis, Direction direction = Direction::forward);

enum class SortOrder { ascending, descending };

// In these, NaN is above every number and -0 below +0, and equal keys keep their order.
Tile sort(const TileArgument& keys, Axis axis, SortOrder order = SortOrder::ascending);
/// The sorted keys, and then each payload in the keys' order.
std::vector<Tile> sort(const TileArgument& keys, const std::vector<Tile>& payloads, Axis axis,
                       SortOrder order = SortOrder::ascending);

struct TopK {
  Tile values;   ///< The largest first.
  Tile indices;  ///< i32
};
TopK top_k(const TileArgument& x, int k, Axis axis);

/// How many integers along `axis` equal each of 0 to `bins` - 1, as i32. Others are not counted. Without an
/// axis, it is one row for the whole tile.
Tile histogram(const TileArgument& x, int bins, std::optional<Axis> axis = {});

/// The tile that each block of the cluster passes, in the order of their ranks. All of them make the call. It
/// is meant for partial results, as each block's shared memory gets a copy of every tile.
std::vector<Tile> gather_cluster(const TileArgument& x);

// ---- Random numbers.

/// Philox4x32-10, of u32 scalars or vectors.
std::array<Value, 4> philox(const std::array<Value, 4>& counter, const std::array<Value, 2>& key,
                            SourceLocation where = here());

// A tile of the endless random matrix that an integer `seed` names. As in `load`, `index` counts whole tiles,
// so an element does not depend on the shape, the layout or the chip.
/// u32
Tile randint(const Builder& b, const Operand& seed, const Cell<Operand>& index, Shape shape);
/// f32, uniform in [0, 1).
Tile rand(const Builder& b, const Operand& seed, const Cell<Operand>& index, Shape shape);
/// f32, standard normal.
Tile randn(const Builder& b, const Operand& seed, const Cell<Operand>& index, Shape shape);

}  // namespace wavesmith
