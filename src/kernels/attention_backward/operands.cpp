#include "kernels/attention_backward/operands.hpp"

#include <fmt/core.h>

#include "wavesmith/builder/amd.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::kernels {

namespace {

bool rounds_in_software(const Target& target, Scalar element) {
  return element == bf16 && !target.has(Feature::bf16_conversions);
}

}  // namespace

Mma wave_product(const Builder& b, Scalar element, MmaShape shape, MmaOptions options) {
  for (const MatrixInstruction& candidate : b.target().matrix_instructions) {
    if (candidate.input != element || candidate.m != 16 || shape.k % candidate.k != 0) continue;
    options.instruction = candidate;
    return {b, element, shape, options};
  }
  throw Error(
      fmt::format("{} cannot multiply {} in steps of {}.", b.target().name, name_of(element), shape.k));
}

void accumulate_in_slices(const Mma& product, Accumulator& sums, const SharedTile& a, const SharedTile& w) {
  for (int slice = 0; slice < product.slices(); ++slice)
    product.accumulate(sums, product.read_slice(a, w, slice));
}

// Adding half of bf16's last place and cutting off the rest takes about half the instructions of `cast`. The
// addition is one of floats, which leaves NaN and infinity as they are.
RegisterTile as_operand(const Builder& b, const RegisterTile& tile, Scalar element) {
  if (!rounds_in_software(b.target(), element)) return cast(tile, element);
  const Type words = vector_of(u32, tile.slots());
  const Value powers = bitcast(bitcast(tile.values, words) & 0xFF800000U, tile.values.type());
  const Value bits = bitcast(fma(powers, 0x1p-8F, tile.values), words);
  std::vector<Value> pairs;
  for (int slot = 0; slot < tile.slots(); slot += 2)
    pairs.push_back(permute_bytes(bits[slot], bits[slot + 1], 0x7632));
  return tile.with(bitcast(concat(pairs), vector_of(bf16, tile.slots())));
}

HeldRows::HeldRows(const Builder& b, std::string_view name, const Mma& product, const MatrixView& view,
                   const Value& tile, bool in_registers)
    : product_(product), rows_(product.operand()) {
  if (in_registers) {
    rows_ = load_tile(b, view, {tile, 0}, product.operand());
    return;
  }
  const TileLoader loader(b, view, product.operand().layout.shape());
  const SharedTile shared(b, name, loader.format());
  if (loader.is_async()) {
    loader.start({tile, 0}, shared);
  } else {
    loader.commit(loader.fetch({tile, 0}), shared);
  }
  rows_ = shared;
}

RegisterTile HeldRows::times(const SharedTile& streamed, const Value& first) const {
  Accumulator sums =
      first.empty() ? product_.zeros() : product_.starting_from({product_.layout(), {}, first});
  if (shared() != nullptr) {
    accumulate_in_slices(product_, sums, *shared(), streamed);
  } else {
    product_.accumulate(sums, std::get<RegisterTile>(rows_), streamed);
  }
  return product_.finish(sums);
}

StreamedTiles::StreamedTiles(const Builder& b, std::string_view name, const MatrixView& like, Shape shape)
    : b_(b), loader_(b, like, shape), tiles_(b, name, loader_.format(), 2) {}

std::vector<Value> StreamedTiles::start(const MatrixView& view, const Value& tile, const Value& stage) const {
  const TileLoader loader(b_, view, loader_.format().shape);
  if (!loader.is_async()) return loader.fetch({tile, 0});
  loader.start({tile, 0}, at(stage));
  return {};
}

void StreamedTiles::commit(const std::vector<Value>& fetched, const Value& stage) const {
  if (!fetched.empty()) loader_.commit(fetched, at(stage));
}

GradientUnit::GradientUnit(const BackwardInputs& in, const Sequence& sequence, const Value& kv_head)
    : b_(in.b), element_(in.problem.element) {
  if (!in.units.empty())
    unit_ = uniform(in.b.load(in.units + (cast(sequence.index, i64) * in.kv_heads + kv_head)));
}

RegisterTile GradientUnit::rounded(const RegisterTile& gradients) const {
  return as_operand(b_, unit_.empty() ? gradients : gradients.with(gradients.values * unit_), element_);
}

RegisterTile GradientUnit::removed_from(const RegisterTile& sums) const {
  return unit_.empty() ? sums : sums.with(sums.values * (1 / unit_));
}

void await_tiles(const Builder& b) {
  if (!b.target().has(Feature::direct_to_lds)) return b.barrier();
  amd::wait_lds_copies(b, 0);
  b.barrier_keeping_copies();
}

void pin_order(const Builder& b) {
  if (b.target().has(Feature::scheduling_hints)) amd::schedule_barrier(b);
}

}  // namespace wavesmith::kernels
