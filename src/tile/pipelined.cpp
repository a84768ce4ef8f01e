// A `Pipeline` that needs no setting up: it lives in the tiles' scratch memory, for one run.
#include <algorithm>

#include "tile/ring.hpp"
#include "tile/tile_data.hpp"
#include "tile/tile_rules.hpp"
#include "wavesmith/tile/dot.hpp"

namespace wavesmith {

using namespace detail;

namespace {

constexpr int tile_alignment = 1024;
// Left for the barriers, and for the small arrays of reductions.
constexpr int spare_bytes = 4096;

int ring_bytes(std::span<const TileLoader> loaders, int stages) {
  int bytes = 0;
  for (const TileLoader& loader : loaders)
    bytes += round_up(stages * loader.format().bytes(), tile_alignment);
  return bytes;
}

int stages_that_fit(const Builder& b, const SourceScope& scope, std::span<const TileLoader> loaders,
                    int most) {
  const Timeline& timeline = Timeline::of(b);
  const ir::Function& function = Recorder::of(b).function();
  int room = b.target().shared_bytes - function.shared_bytes() - timeline.scratch_in_use;
  if (timeline.scratch_array) room += function.shared_arrays[*timeline.scratch_array].bytes;
  require(scope, ring_bytes(loaders, 2) <= room,
          "a pipelined loop holds at least 2 steps, which take {} bytes of shared memory here, and {} has {} "
          "left.\n  Use smaller tiles.",
          ring_bytes(loaders, 2), b.target().name, room);
  // Loads that pass through registers end within their own step, so further stages would gain nothing.
  if (std::ranges::none_of(loaders, &TileLoader::is_async) && !b.target().has(Feature::wgmma)) return 2;
  int stages = most;
  while (stages > 2 && ring_bytes(loaders, stages) > room - spare_bytes) --stages;
  return stages;
}

}  // namespace

TileSequence tiles(const TensorParam& tensor, const std::vector<std::optional<Operand>>& index, Shape shape,
                   SourceLocation where) {
  const Builder b = builder_of({tensor.data, where});
  const SourceScope scope(b, where);
  require(
      scope, tensor.format.rank >= 2,
      "`tiles` needs a tensor of 2 or more axes, not {}.\n  Read this one with `load`, in the loop's body.",
      tensor.format.rank);
  require(scope, std::ssize(index) == tensor.format.rank,
          "this tensor has {} axes, and the index {} entries.", tensor.format.rank, index.size());
  const std::optional<Operand>& row = index[index.size() - 2];
  const std::optional<Operand>& column = index.back();
  require(
      scope, std::ranges::count(index, false, &std::optional<Operand>::has_value) == 1 && !(row && column),
      "the steps count tiles along one of the tensor's last two axes.\n  Put `each_step`, or in Python None, "
      "at that entry of the index and at no other.");
  for (const std::optional<Operand>& entry : index) {
    if (entry) require_uniform(b, *entry, "index");
  }
  std::vector<Operand> leading;
  for (const std::optional<Operand>& entry : std::span(index).first(index.size() - 2))
    leading.push_back(entry.value());
  return {MatrixView(tensor, leading), shape, row ? Axis::column : Axis::row,
          Call(b, where).get(row ? *row : column.value())};
}

void pipelined(const Builder& b, const Steps& steps, const std::vector<TileSequence>& sequences, int stages,
               const PipelinedBody& body, SourceLocation where) {
  const SourceScope scope(b, where);
  require(scope, !sequences.empty(), "a pipelined loop needs the `tiles` of at least one tensor.");
  require(scope, stages >= 2 && stages <= 32, "a pipeline has 2 to 32 stages, not {}.", stages);
  std::vector<TileLoader> loaders;
  std::vector<TileStrip> strips;
  for (const TileSequence& sequence : sequences) {
    const TileLoader& loader = loaders.emplace_back(b, sequence.view, sequence.shape);
    strips.push_back({loader, sequence.along, sequence.fixed, 0});
  }
  stages = stages_that_fit(b, scope, loaders, stages);

  Timeline& timeline = Timeline::of(b);
  const bool may_repeat = !Recorder::of(b).is_at_top_level();
  const Scratch scratch(b, ring_bytes(loaders, stages));
  std::vector<SharedTile> first_tiles;
  for (std::size_t i = 0; i < loaders.size(); ++i)
    first_tiles.push_back(scratch.tile(loaders[i].format(), ring_bytes(std::span(loaders).first(i), stages)));
  const auto ring = std::make_shared<Ring>(b, loaders, stages, first_tiles);
  if (ring->tma_bytes > 0) {
    // TMA must not overtake the threads' own earlier accesses to this memory. Even if there are none yet, an
    // earlier load can still be recorded, with a conversion.
    hopper::fence_async_proxy(b);
    timeline.record_in(0, [&] {
      ring->allocate_barriers(
          fmt::format("full_barriers_{}", Recorder::of(b).function().shared_arrays.size()));
      // Loaders that were made in a loop or a branch cannot be used outside it.
      ring->initialize_barriers(nullptr, false, !may_repeat);
    });
    // Otherwise the barrier that ends the initialisation follows the fence.
    if (may_repeat) b.barrier_keeping_copies();
  }

  const Pipeline pipeline = Ring::pipeline_of(ring);
  pipeline.run(steps, strips, [&](const std::vector<SharedTile>& step_tiles) {
    const SourceScope again(b, where);
    call_back(b, body, pipeline.step(), step_tiles);
  });
  if (ring->may_use_wgmma()) hopper::wgmma_wait(b, 0);
  if (may_repeat) ring->rewind_barriers();
}

}  // namespace wavesmith
