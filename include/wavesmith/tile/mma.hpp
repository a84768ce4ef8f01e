#pragma once

#include <optional>
#include <vector>

#include "wavesmith/tile/tiles.hpp"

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
  /// One of `Target::matrix_instructions`. The default is wgmma on Hopper, and on AMD the first MFMA that
  /// fits.
  std::optional<MatrixInstruction> instruction = {};
};

/// The f32 accumulator of an `Mma`. Like a `Var`, it may be updated in loops and branches.
class Accumulator {
 private:
  friend class Mma;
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

  /// An accumulator that starts from these f32 values, which must have this product's `layout`.
  [[nodiscard]] Accumulator starting_from(const RegisterTile& values, SourceLocation where = here()) const;
  /// Combines `zeros` and `accumulate`. With wgmma, it avoids zeroing the registers.
  [[nodiscard]] Accumulator multiply(const SharedTile& a, const SharedTile& w,
                                     SourceLocation where = here()) const;

  // These take A in registers, which needs a 16-bit type and `waves` of {n, 1}, so that each wave has whole
  // rows. A has the layout of `operand`, or is the accumulator of another `Mma` with the same waves and
  // instruction, cast to the input type. wgmma keeps reading A while it runs, so in a loop the product is
  // waited for at once, unless the same iteration waits for it later.
  [[nodiscard]] Accumulator multiply(const RegisterTile& a, const SharedTile& w,
                                     SourceLocation where = here()) const;
  void accumulate(Accumulator& sums, const RegisterTile& a, const SharedTile& w,
                  SourceLocation where = here()) const;
  /// An A operand of zeros, whose layout `load_tile` can use.
  [[nodiscard]] RegisterTile operand(SourceLocation where = here()) const;

  // The two halves of `accumulate`, for scheduling the reads and the products separately. They do not apply
  // to wgmma, which reads shared memory itself.
  [[nodiscard]] Fragments read(const SharedTile& a, const SharedTile& w, SourceLocation where = here()) const;
  void accumulate(Accumulator& sums, const Fragments& fragments, SourceLocation where = here()) const;

 private:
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
  [[nodiscard]] Layout whole_operand(const SourceScope& scope, const Layout& operand) const;
  void multiply_registers(const SourceScope& scope, Accumulator& sums, const RegisterTile& a,
                          const SharedTile& w) const;
  // How many instructions a wave's part of the tile takes, along M and along N.
  [[nodiscard]] Shape blocks() const;
  [[nodiscard]] Cell<Value> wave_corner() const;

  Builder b_;
  MmaShape shape_;
  Team team_;
  bool uses_wgmma_;
  MatrixInstruction instruction_;
  Shape waves_;
  Cell<Value> corner_;  // Of this wave's part.
  Layout layout_;
};

}  // namespace wavesmith
