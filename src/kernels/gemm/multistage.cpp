// The main loop for mma.sync. A step is multiplied in slices along K, and each slice's fragments are read
// while the slice before it is multiplied. That goes on across the barrier: a step begins by multiplying the
// last slice of the step before, which is already in registers.
#include <fmt/core.h>

#include "kernels/gemm/problem.hpp"

namespace wavesmith::kernels {
namespace {

// One slice's fragments for each half of W's tile, carried from step to step. They start as zeros.
class CarriedSlice {
 public:
  CarriedSlice(const Builder& b, const std::vector<Mma::Fragments>& model) {
    const auto zeros = [&](const std::vector<Value>& like) {
      std::vector<Var> words;
      for (const Value& fragment : like) words.push_back(b.var(b.constant(words_of(fragment.type()), 0)));
      return words;
    };
    a_type_ = model[0].a[0].type();
    w_type_ = model[0].b[0].type();
    a_ = zeros(model[0].a);
    for (const Mma::Fragments& half : model) w_.push_back(zeros(half.b));
  }

  [[nodiscard]] std::vector<Mma::Fragments> get() const {
    std::vector<Mma::Fragments> halves(w_.size());
    for (std::size_t half = 0; half < w_.size(); ++half) {
      for (const Var& words : a_) halves[half].a.push_back(bitcast(words, a_type_));
      for (const Var& words : w_[half]) halves[half].b.push_back(bitcast(words, w_type_));
    }
    return halves;
  }

  void set(const std::vector<Mma::Fragments>& halves) {
    for (std::size_t i = 0; i < a_.size(); ++i) a_[i] = bitcast(halves[0].a[i], words_of(a_type_));
    for (std::size_t half = 0; half < w_.size(); ++half) {
      for (std::size_t i = 0; i < w_[half].size(); ++i)
        w_[half][i] = bitcast(halves[half].b[i], words_of(w_type_));
    }
  }

 private:
  // As narrow elements, they would be unpacked and packed again in every step.
  static Type words_of(Type fragment) { return vector_of(u32, fragment.bytes() / 4); }

  Type a_type_, w_type_;
  std::vector<Var> a_;
  std::vector<std::vector<Var>> w_;
};

}  // namespace

void multiply_multistage(const Problem& problem) {
  const Builder& b = problem.b;
  const GemmConfig& config = problem.config;
  const GemmOptions& options = config.options;
  const std::vector<TileLoader> loaders = problem.loaders();
  const Pipeline pipeline(b, loaders, options.stages);
  const auto product_in = [&](const Builder& kernel) {
    return Mma(kernel, problem.spec.a.element,
               {options.tile_m, options.tile_n / config.halves, options.tile_k},
               {.tf32 = uses_tf32(problem.spec)});
  };
  const auto read = [&](const Mma& product, const std::vector<SharedTile>& tiles, int slice) {
    std::vector<Mma::Fragments> halves;
    for (int half = 0; half < config.halves; ++half)
      halves.push_back(product.read_slice(tiles[0], tiles[1 + half], slice));
    halves.back().a = halves.front().a;
    return halves;
  };
  const Mma mma = product_in(b);

  // A kernel that is thrown away tells what a slice consists of.
  const Builder trial("trial", b.target(), b.options());
  std::vector<SharedTile> trial_tiles;
  for (const TileLoader& loader : loaders)
    trial_tiles.emplace_back(trial, fmt::format("tile{}", trial_tiles.size()), loader.format());
  const std::vector<Mma::Fragments> model = read(product_in(trial), trial_tiles, 0);

  problem.for_each_piece([&](const Piece& piece) {
    Sums sums(problem, mma, piece);
    const auto multiply = [&](const std::vector<Mma::Fragments>& halves) {
      for (int half = 0; half < config.halves; ++half) sums.add(half, halves[half]);
    };
    CarriedSlice carried(b, model);
    pipeline.run_interleaved(piece.steps, problem.strips(loaders, piece),
                             [&](const auto& tiles, const auto& start_loads) {
                               std::vector<Mma::Fragments> current = carried.get();
                               for (int slice = 0; slice < mma.slices(); ++slice) {
                                 std::vector<Mma::Fragments> next = read(mma, tiles, slice);
                                 if (slice < std::ssize(loaders)) start_loads(slice);
                                 multiply(current);
                                 current = std::move(next);
                               }
                               carried.set(current);
                             });
    multiply(carried.get());
    problem.complete(piece, sums.finish());
  });
}

}  // namespace wavesmith::kernels
