#include <cmath>
#include <utility>

#include <fmt/core.h>

#include "mutation/subjects.hpp"

namespace wavesmith::test {
namespace {

constexpr int head_size = 64;
constexpr int tile_queries = 128;
constexpr int tile_keys = 32;

Tensor zero_tensor(const Device& device, const std::vector<std::int64_t>& extents) {
  std::int64_t count = 1;
  for (const std::int64_t extent : extents) count *= extent;
  return Tensor::dense(zeros(device, bf16, count), extents);
}

// The first query then takes the fallback.
Tensor with_first_not_finite(const Tensor& queries) {
  queries.buffer.slice(0, 1).write(encode(bf16, std::vector<double>{INFINITY}));
  return queries;
}

// Each sequence's queries and keys. Hopper takes them from the last to the first.
using Lengths = std::vector<std::pair<int, int>>;

void attend(const Device& device, const Program& program, const Lengths& lengths, std::optional<int> blocks) {
  std::vector<int> query_starts = {0};
  std::vector<int> key_starts = {0};
  for (const auto& [queries, keys] : lengths) {
    query_starts.push_back(query_starts.back() + queries);
    key_starts.push_back(key_starts.back() + keys);
  }
  const int tiles = query_starts.back() / tile_queries + static_cast<int>(lengths.size());
  const auto rows = [&](int count) { return zero_tensor(device, {1, 1, count + 1, head_size}); };
  std::vector<Argument> arguments = {with_first_not_finite(rows(query_starts.back())),
                                     rows(key_starts.back()),
                                     rows(key_starts.back()),
                                     rows(query_starts.back()),
                                     Buffer(),
                                     device.upload(query_starts),
                                     device.upload(key_starts),
                                     zeros(device, i32, 4),
                                     lengths.size(),
                                     tiles,
                                     key_starts.back(),
                                     1,
                                     1.0F,
                                     Buffer()};
  if (device.target().chiplets > 1) arguments.emplace_back(device.chiplets());
  program.launch({.blocks = blocks.value_or(tiles)}, std::span(std::as_const(arguments)));
}

// A packed batch, as only that clears the rows past a sequence's keys.
Subject forward_subject(const Target& target, int alignment) {
  const Kernel kernel =
      attention_kernel(target, {.head_size = head_size, .packed = true, .alignment = alignment},
                       {.tile_queries = tile_queries, .tile_keys = tile_keys});
  const auto launch = [=](const Device& device, const Program& program) {
    // The first wraps the ring, and ends ragged.
    constexpr std::pair many_blocks(100, 5 * tile_keys + 8), one_block(100, 8), tiny(1, 8), empty(0, 0);
    if (device.target().is_amd() || alignment < 16)
      return attend(device, program, {many_blocks, one_block}, {});
    attend(device, program, {many_blocks, one_block, one_block, one_block}, 1);
    attend(device, program, {tiny, tiny, tiny, many_blocks}, 1);
    // The last ticket of two blocks is drawn at each of the three places.
    attend(device, program, {empty, empty, empty}, 2);
    attend(device, program, {tiny, tiny}, 2);
    Lengths mostly_empty(60, empty);
    mostly_empty.insert(mostly_empty.end(), 2, tiny);
    attend(device, program, mostly_empty, 2);
  };
  return {fmt::format("{} attention{}", target.name, alignment == 16 ? "" : ", unaligned"), kernel, launch};
}

// Gives a paged batch these sequences.
std::function<void(Call&)> with_lengths(const Lengths& lengths) {
  return [=](const Call& call) {
    std::vector<double> starts = {0}, keys;
    for (const auto& [queries, length] : lengths) {
      starts.push_back(starts.back() + queries);
      keys.push_back(length);
    }
    if (call.has("q_starts")) call.tensor("q_starts").buffer.write(encode(i32, starts));
    call.tensor("kv_lengths").buffer.write(encode(i32, keys));
    with_first_not_finite(call.tensor("q"));
    const Buffer table = call.tensor("page_table").buffer;
    table.write(encode(i32, std::vector<double>(table.size(), 1)));
  };
}

void fill_bias(const Call& call) {
  with_first_not_finite(call.tensor("q"));
  const Buffer bias = call.tensor("mask").buffer;
  bias.write(encode(bf16, std::vector<double>(bias.size(), 1)));
}

std::vector<SampleSubject> serving_samples(const Target& target) {
  const bool has_producer = target.has(Feature::tma);
  const std::string pages = "pages=2 kv_heads=1 ";
  const std::string mixed = pages + "batch=5 tokens=76 q_starts=1 heads=1 head_dim=16 max_pages=12 ";
  const std::string short_ring = "tile_keys=32 stages=2 splits=1";
  const auto mixed_lengths = with_lengths({{72, 192}, {1, 150}, {1, 8}, {1, 8}, {1, 8}});
  std::vector<SampleSubject> samples = {
      {"paged, mixed", "paged_attention", mixed, short_ring, "", has_producer, mixed_lengths},
      // Two waves, and more keys than their window of the page table holds.
      {"paged, decode", "paged_attention",
       pages + "batch=1 heads=17 head_dim=64 cache_dtype=fp8 page_size=1 max_pages=1100", "splits=1", "",
       false, with_lengths({{1, 1100}})},
      {"paged, MLA", "paged_attention",
       pages + "batch=3 heads=1 head_dim=384 value_dim=264 view=v_pages,k_pages max_pages=12", "splits=1", "",
       has_producer, with_lengths({{1, has_producer ? 190 : 60}, {1, 8}, {1, 8}})},
      {"paged, schedule", "paged_attention",
       pages + "batch=520 tokens=2 q_starts=1 heads=1 head_dim=8 max_pages=1", "", "attention_schedule"},
      {"mask summary", "attention", "batch=1 heads=1 queries=128 kv_length=8 head_dim=8 mask=u8", "",
       "attention_mask_summary"}};
  if (target.has(Feature::scheduling_hints)) {
    samples.push_back({"attention, taking turns", "attention",
                       "batch=1 heads=1 queries=512 kv_length=300 head_dim=64 causal=1",
                       "tile_queries=256 tile_keys=64 stages=4 splits=1", "", false,
                       [](const Call& call) { with_first_not_finite(call.tensor("q")); }});
    // More keys than the window of the page table holds, and waves with rows and without.
    samples.push_back({"paged, taking turns", "paged_attention",
                       pages + "batch=2 tokens=141 q_starts=1 heads=1 head_dim=64 page_size=1 max_pages=1100",
                       "splits=1", "", false, with_lengths({{140, 1100}, {1, 8}})});
  }
  if (has_producer) {
    samples.push_back(
        {"paged, fp8", "paged_attention", mixed + "cache_dtype=fp8", short_ring, "", true, mixed_lengths});
    samples.push_back({"queued bias", "attention",
                       "batch=1 heads=4 queries=70 kv_length=192 head_dim=8 mask=bf16",
                       "tile_keys=64 stages=3", "", true, fill_bias});
  }
  return samples;
}

}  // namespace

std::vector<Subject> attention_subjects() {
  std::vector<Subject> subjects;
  for (const Target& target : Target::all()) subjects.push_back(forward_subject(target, 16));
  subjects.push_back(forward_subject(Target::named("sm_90a"), 8));
  for (const Target& target : Target::all()) {
    for (const SampleSubject& sample : serving_samples(target))
      subjects.push_back(sample_subject(target, sample));
  }
  return subjects;
}

}  // namespace wavesmith::test
