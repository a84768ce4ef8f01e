#pragma once

#include <optional>
#include <vector>

#include "wavesmith/tile/tiles.hpp"

namespace wavesmith::detail {
class Dot;
}

namespace WAVESMITH_API wavesmith {

struct MmaShape {
  int m = 0;
  int n = 0;
  int k = 0;
};

struct MmaOptions {
  Team team = {};
  /// How the team's waves, or for wgmma its warpgroups, divide the tile. By default it is the division that
  /// reads the least data.
  std::optional<Shape> waves = {};
  /// One of `Target::matrix_instructions`. Unset, it is wgmma where that takes the type, and otherwise the
  /// first that fits. NVIDIA's chips have none for f32, and use fused multiply-adds.
  std::optional<MatrixInstruction> instruction = {};
  /// In place of `waves`: gives each wave whole rows, as `TileRows` and an A in registers need.
  bool whole_rows = false;
  /// Lets f32 operands be cut to 10 mantissa bits, which is several times faster. gfx90a and gfx950 have no
  /// such instruction, and compute in f32.
  bool tf32 = false;
  /// The format of W's tiles, if they hold fp8 and the product is in 16 bits. Each wave widens what it has
  /// read, in registers, so this rules out wgmma. Only the element and `transposed` count.
  std::optional<SharedFormat> narrow_w = {};
  /// Says that W's tiles will be `transposed()`. A chip with no transposed reads then gives neighbouring
  /// columns to different instructions, so that one read serves several. That changes the `layout`.
  bool transposed_w = false;
};

/// `Team::sync`, after which an `Mma` may read what the team's threads have stored to shared memory. wgmma
/// needs a proxy fence as well as the barrier.
void matrix_barrier(const Builder& b, Team team = {}, SourceLocation where = here());

/// The accumulator of an `Mma`, whose type is `accumulator_for` its input. Like a `Var`, it may be updated in
/// loops and branches.
class Accumulator {
 private:
  friend class Mma;
  friend class detail::Dot;
  std::vector<Var> fragments_;
  Layout layout_;
  Value identity_;  // Tells if a body has swapped two accumulators, which touches none of their Vars.
};

/// A team's product of two tiles on the tensor cores: accumulator[m, n] += a[m, k] · w[n, k]ᵀ. So `w` is the
/// B operand with the shape N×K, like a layer's weights. A shared tile may be stored transposed or not.
class Mma {
 public:
  /// Operands that are in registers already.
  struct Fragments {
    std::vector<Value> a;
    std::vector<Value> b;

    // This leaves it no moves, so that a swap in a body assigns each Value, and is seen. To declare the copy
    // constructor too would make it no aggregate.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-copy"
    Fragments& operator=(const Fragments&) = default;
#pragma GCC diagnostic pop
  };

  Mma(const Builder& b, Scalar input, MmaShape shape, const MmaOptions& options = {},
      SourceLocation where = here());

  /// The layout of the accumulator.
  [[nodiscard]] const Layout& layout() const { return layout_; }

  [[nodiscard]] Accumulator zeros(SourceLocation where = here()) const;
  /// With wgmma this only starts the work, and the tiles stay in use until `finish` or a pipeline has waited
  /// for it.
  void accumulate(Accumulator& sums, const SharedTile& a, const SharedTile& w,
                  SourceLocation where = here()) const;
  /// Waits for the accumulator, and returns it as a tile. With wgmma, the `later` most recent products stay
  /// in flight.
  [[nodiscard]] RegisterTile finish(Accumulator& sums, int later = 0, SourceLocation where = here()) const;

  /// An accumulator that starts from these values, which must have this product's `layout`.
  [[nodiscard]] Accumulator starting_from(const RegisterTile& values, SourceLocation where = here()) const;
  /// Combines `zeros` and `accumulate`. With wgmma, it avoids zeroing the registers.
  [[nodiscard]] Accumulator multiply(const SharedTile& a, const SharedTile& w,
                                     SourceLocation where = here()) const;

  // These take A in registers, which needs `whole_rows`. A has the layout of `operand`, or is the accumulator
  // of another `Mma` with the same waves and instruction, cast to the input type. wgmma keeps reading A while
  // it runs, so in a loop the product is waited for at once, unless the same iteration waits for it later.
  [[nodiscard]] Accumulator multiply(const RegisterTile& a, const SharedTile& w,
                                     SourceLocation where = here()) const;
  void accumulate(Accumulator& sums, const RegisterTile& a, const SharedTile& w,
                  SourceLocation where = here()) const;
  /// An A operand of zeros, whose layout `load_tile` can use.
  [[nodiscard]] RegisterTile operand(SourceLocation where = here()) const;

  // The two halves of `accumulate`, for scheduling the reads and the products separately. They do not apply
  // to wgmma, which reads shared memory itself.
  [[nodiscard]] Fragments read(const SharedTile& a, const SharedTile& w, SourceLocation where = here()) const;
  [[nodiscard]] Fragments read(const RegisterTile& a, const SharedTile& w,
                               SourceLocation where = here()) const;
  void accumulate(Accumulator& sums, const Fragments& fragments, SourceLocation where = here()) const;
  /// `read` in this many slices along K, so that one slice can be read while another is multiplied.
  [[nodiscard]] int slices() const;
  [[nodiscard]] Fragments read_slice(const SharedTile& a, const SharedTile& w, int slice,
                                     SourceLocation where = here()) const;
  /// One side of `read`, for an operand that serves several products.
  [[nodiscard]] std::vector<Value> read_a(const SharedTile& a, SourceLocation where = here()) const;
  [[nodiscard]] std::vector<Value> read_w(const SharedTile& w, SourceLocation where = here()) const;

 private:
  friend class detail::Dot;
  enum class Method : std::uint8_t { wave, wgmma, fma };
  // ldmatrix moves pairs of bytes, so it gives a lane an fp8 W in another order along its contiguous axis.
  enum class Permuted : std::uint8_t { nothing, k, n };

  [[nodiscard]] bool uses_wgmma() const { return method_ == Method::wgmma; }
  [[nodiscard]] Scalar accumulator() const { return accumulator_for(instruction_.input); }
  void choose_division(const SourceScope& scope, const MmaOptions& options);
  void check_tiles(const SourceScope& scope, const SharedTile& a, const SharedTile& w) const;
  void claim(Accumulator& sums) const;
  void check_sums(const SourceScope& scope, const Accumulator& sums) const;
  // An accumulator that has no fragments yet is overwritten. A is `a_tile`, or else `a_fragments`.
  void start_wgmma(const SourceScope& scope, Accumulator& sums, const SharedTile* a_tile,
                   const std::vector<Value>& a_fragments, const SharedTile& w) const;
  // One wave's operand, as it is best read. It may serve two instructions.
  [[nodiscard]] Layout read_layout(bool is_a) const;
  [[nodiscard]] std::vector<Value> read_side(const SharedTile& tile, const Layout& operand, bool is_a) const;
  // The same for the columns [begin, end) of the tile.
  [[nodiscard]] std::vector<Value> read_columns(const SharedTile& tile, const Layout& operand, bool is_a,
                                                int begin, int end) const;
  [[nodiscard]] std::vector<Value> read_interleaved(const SharedTile& w, const Layout& operand) const;
  [[nodiscard]] std::vector<Value> read_alone(const SharedTile& tile, bool is_a, SourceLocation where) const;
  [[nodiscard]] std::vector<Value> read_byte_pairs(const SharedTile& w) const;
  [[nodiscard]] Layout whole_operand(const SourceScope& scope, const Layout& operand) const;
  void multiply_by_fma(Accumulator& sums, const SharedTile& a, const SharedTile& w) const;
  // For wgmma it has no fragments of W.
  [[nodiscard]] Fragments fragments_of(const SourceScope& scope, const RegisterTile& a,
                                       const SharedTile& w) const;
  void multiply_registers(const SourceScope& scope, Accumulator& sums, const RegisterTile& a,
                          const SharedTile& w) const;
  // How many instructions a wave's part of the tile takes, along M and along N.
  [[nodiscard]] Shape blocks() const;
  [[nodiscard]] Cell<Value> wave_corner() const;

  Builder b_;
  MmaShape shape_;
  Team team_;
  Method method_ = Method::wave;
  MatrixInstruction instruction_;
  Scalar w_element_;
  Permuted permuted_ = Permuted::nothing;
  int interleaved_ = 1;  // How many instructions take neighbouring columns in turn.
  Shape waves_;
  Cell<Value> corner_;  // Of this wave's part.
  Layout layout_;
};

}  // namespace wavesmith
