// Random compositions of the tile helpers. Each is a matrix product of small integers, so it must be exact.
#pragma once

#include <optional>
#include <string>

#include "wavesmith/wavesmith.hpp"

namespace wavesmith::test {

// A and W repeat along K with this period. It is a prime, so no two steps of a run are alike, and yet the
// reference costs no more for a long K.
inline constexpr int depth_period = 61;

// Element (row, k) of A, which kernels can compute too.
template <typename Int>
Int element_of_a(const Int& row, const Int& k) {
  const Int phase = k % depth_period;
  return (row * 7 + phase * phase + row * phase / 3) % 3 - 1;
}

// The choices that make up one kernel.
struct TileRecipe {
  enum class View : std::uint8_t { tensor, strided, gathered };
  enum class Loop : std::uint8_t { plain, pipeline, ping_pong, split, split_in_turn };
  // Where A is when it is multiplied, and if in registers, how it gets there.
  enum class PlaceOfA : std::uint8_t { shared, loaded, fetched_ahead, computed, product };
  enum class Sums : std::uint8_t { carried, added_each_step, restarted_each_step };
  enum class Store : std::uint8_t { direct, long_runs, through_shared, staged };

  struct Matrix {
    View view = View::tensor;
    bool transposed = false;
    bool promises_limit = false;
    LoaderOptions loader = {};
  };

  // Some recipes are refused by a helper: a swizzle may not suit the tile, or the stages may not fit.
  static TileRecipe random(const Target& target, std::uint64_t seed, int attempt);
  [[nodiscard]] std::string to_string() const;
  [[nodiscard]] bool is_split() const { return loop == Loop::split || loop == Loop::split_in_turn; }

  Scalar input = f16;
  Scalar output = f32;
  MmaShape tile;
  MmaOptions mma;
  int threads = 0;
  int run = 1;  // Every extent is a multiple of this, and rows are aligned to it.
  Matrix a, w, c;
  Loop loop = Loop::plain;
  int stages = 2;
  PlaceOfA place_of_a = PlaceOfA::shared;
  Sums sums = Sums::carried;
  Store store = Store::direct;
  SchedulePolicy schedule;
};

// Takes the tensors a, w and c, of which c has batches that all get the same product, and a schedule's
// workspace.
Kernel build_tile_kernel(const Target& target, const TileRecipe& recipe);

struct RandomTiles {
  // The first of the seed's recipes that no helper refuses.
  RandomTiles(const Target& target, std::uint64_t its_seed);

  // Describes the first wrong element. Empty if there is none. A GPU gets a problem that fills it.
  [[nodiscard]] std::string first_error(const Device& device) const;

  std::uint64_t seed;
  TileRecipe recipe;
  std::optional<Kernel> kernel;
};

}  // namespace wavesmith::test
