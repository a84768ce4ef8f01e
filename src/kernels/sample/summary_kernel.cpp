// The first kernel reads every logit once, and writes a `GroupSummary` of each group. Its waves are
// independent.
#include "kernels/sample/row.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

Value largest_in_wave(const Value& vector) {
  return wave_reduce(largest_element(vector), [](const Value& x, const Value& y) { return max(x, y); });
}

void summarize(const SampleParameters& in, const SampledRow& row, const Value& group, const Value& stored) {
  const Builder& b = in.b;
  const Value first = row.first_token(group);
  const Value logits = row.clean(stored, first);
  const Value largest = largest_in_wave(logits);
  // The first lane that has the best score writes.
  const auto write = [&](const Value& mass, const Value& scores, const Value& best) {
    const Value has_best = largest_element(scores) == best;
    const GroupSummary summary{largest, mass, best, first + first_index_of(b, scores, best)};
    b.store_if(has_best && (ballot(has_best) & earlier_lanes(b)) == 0 && group < in.groups,
               row.summary_at(group), summary.pack());
  };
  // With top-k the whole group's mass and winner are of little use, so they are not worth their cost.
  b.when(
      row.is_greedy || row.has_top_k, [&] { write(b.constant(f32, 0), logits, largest); },
      [&] {
        const Value exponents = row.exponents(logits, largest);
        const Value scores = exponents + row.noise(first);
        write(wave_reduce(sum_of_elements(fast_exp2(exponents)), std::plus<>()), scores,
              largest_in_wave(scores));
      });
}

}  // namespace

Kernel build_sample_summary(const Target& target, const Specialization& spec, int threads,
                            int groups_per_wave) {
  const Builder b("sample_summary", target, {.threads = threads});
  const SampleParameters in(b, spec);
  const int groups_per_block = threads / target.wave_size * groups_per_wave;
  const Value block = cast(b.block_id(), u32);
  const Value blocks_per_row = ceil_div(cast(in.groups, u32), groups_per_block);
  const Value row_index = block / blocks_per_row;
  const Value first_group =
      cast(block - row_index * blocks_per_row, i32) * groups_per_block + b.wave_id() * groups_per_wave;
  // This kernel can be shorter than the next one's launch, so that starts first.
  follow_previous_kernel(b, NextKernel::before_wait);
  const SampledRow row(in, row_index);
  std::vector<Value> stored;
  for (int i = 0; i < groups_per_wave; ++i) stored.push_back(row.load(row.first_token(first_group + i)));
  for (int i = 0; i < groups_per_wave; ++i) summarize(in, row, first_group + i, stored[i]);
  return b.finish();
}

}  // namespace wavesmith::kernels
