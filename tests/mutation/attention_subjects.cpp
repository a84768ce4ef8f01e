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
  program.launch({.blocks = blocks.value_or(tiles)}, rows(query_starts.back()), rows(key_starts.back()),
                 rows(key_starts.back()), rows(query_starts.back()), Buffer(), device.upload(query_starts),
                 device.upload(key_starts), zeros(device, i32, 4), lengths.size(), tiles, key_starts.back(),
                 1, 1.0F, Buffer());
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
    attend(device, program, {empty, empty, empty, empty, tiny, tiny}, 2);
  };
  return {fmt::format("{} attention{}", target.name, alignment == 16 ? "" : ", unaligned"), kernel, launch};
}

}  // namespace

std::vector<Subject> attention_subjects() {
  std::vector<Subject> subjects;
  for (const Target& target : Target::all()) subjects.push_back(forward_subject(target, 16));
  subjects.push_back(forward_subject(Target::named("sm_90a"), 8));
  return subjects;
}

}  // namespace wavesmith::test
