#include <utility>

#include <fmt/core.h>

#include "mutation/mutants.hpp"
#include "mutation/subjects.hpp"

namespace wavesmith::test {
namespace {

using ir::Opcode;

struct Structure {
  const char* target;
  const char* name;
  Opcode mark;  // An operation that shows that the library chose this structure.

  Shape tile;
  int stages;
  int cluster = 1;
  Scalar output = f32;
  bool takes_turns = false;

  [[nodiscard]] int step_k() const { return mark == Opcode::tma_load ? 64 : 32; }
};

// Hopper's tiles have 128 rows, so that two warpgroups can race. A staged store takes an f32 tile of 96
// columns in three chunks, so that it comes back to a buffer.
constexpr auto structures = std::to_array<Structure>({
    {"gfx942", "registers", Opcode::store, {64, 64}, 2},
    {"gfx950", "direct copies", Opcode::buffer_load_to_lds, {64, 64}, 4},
    {"gfx950", "ping-pong", Opcode::set_priority, {256, 256}, 4},
    {"sm_90a", "specialised", Opcode::tma_load, {128, 96}, 3},
    {"sm_90a", "cluster", Opcode::tma_load, {128, 64}, 3, 2, bf16},
});

struct Schedule {
  const char* name;
  GemmSchedule schedule;
  Reduction reduction;
  int tiles;
  int workers;
  int cluster_splits = 0;  // The parts of a tile that a cluster adds up.
};

// With 7 tiles among 3 workers, each takes a whole one and then a run, and the middle run shares both its
// ends.
constexpr auto schedules = std::to_array<Schedule>({
    {"whole tiles", GemmSchedule::persistent, Reduction::ordered, 2, 1},
    {"stream-k ordered", GemmSchedule::stream_k, Reduction::ordered, 7, 3},
    {"stream-k atomic", GemmSchedule::stream_k, Reduction::atomic, 7, 3},
});

Subject gemm_subject(const Structure& structure, const Schedule& schedule) {
  const std::int64_t m = structure.tile.rows * structure.cluster - 8;
  const std::int64_t n = structure.tile.columns * schedule.tiles - 8;
  // More steps than stages wrap the ring, and end ragged. A lone step takes the paths for short runs.
  const std::int64_t long_k =
      (structure.stages + 1) * structure.step_k() * std::max(schedule.cluster_splits, 1) + 8;
  const std::int64_t short_k = 16;
  const int blocks = schedule.workers * structure.cluster;
  const std::string name = fmt::format("{} {}, {}", structure.target, structure.name, schedule.name);
  const Kernel kernel =
      gemm_kernel(Target::named(structure.target), GemmSpec::dense(m, n, long_k, bf16, structure.output),
                  {.schedule = schedule.schedule,
                   .reduction = schedule.reduction,
                   .blocks = schedule.cluster_splits > 0 ? 0 : blocks,
                   .splits = schedule.cluster_splits,
                   .fix_up = schedule.cluster_splits > 0 ? GemmFixUp::cluster : GemmFixUp::automatic,
                   .tile_m = structure.tile.rows,
                   .tile_n = structure.tile.columns,
                   .tile_k = structure.step_k(),
                   .stages = structure.stages,
                   .cluster_m = structure.cluster,
                   .cluster_n = 1,
                   .swapped = false,
                   .ping_pong = structure.takes_turns});
  if (!uses(kernel, structure.mark)) throw Error(name + " is not the structure that its name says.");

  const auto launch = [=](const Device& device, const Program& program) {
    const std::int64_t sums = 2 * blocks * structure.tile.rows * structure.tile.columns;
    for (const std::int64_t k : {long_k, short_k}) {
      std::vector<Argument> arguments = {Tensor::dense(zeros(device, bf16, m * k), {1, m, k}),
                                         Tensor::dense(zeros(device, bf16, n * k), {1, n, k}).transposed(),
                                         Tensor::dense(device.allocate(structure.output, m * n), {1, m, n}),
                                         Buffer(),
                                         1.0F,
                                         0.0F};
      if (schedule.schedule == GemmSchedule::stream_k && schedule.cluster_splits == 0) {
        arguments.emplace_back(zeros(device, i32, blocks));
        arguments.emplace_back(zeros(device, f32, sums));
      }
      if (device.chiplets() > 1) arguments.emplace_back(device.chiplets());
      program.launch({.blocks = blocks}, std::span(std::as_const(arguments)));
    }
  };
  return {name, kernel, launch};
}

// One of AMD's loops by quadrants, in which one block takes two tiles. The longest K reaches the steady loop,
// and with MX a second window of scales. The others start in the loop for the last steps.
Subject quadrant_subject(const Target& target, const char* name, const std::string& settings,
                         const std::string& tile, const std::vector<int>& depths) {
  std::vector<Subject> parts;
  for (const int k : depths) {
    parts.push_back(sample_subject(
        target,
        {name, "gemm", fmt::format("m=40 n=264 k={} out_dtype=bf16 {}", k, settings), tile + " blocks=1"}));
  }
  return {parts[0].name, parts[0].kernel, [parts](const Device& device, const Program& program) {
            for (const Subject& part : parts) part.launch(device, program);
          }};
}

void add_quadrant_subjects(const Target& target, std::vector<Subject>& subjects) {
  const std::string scaled = "a_scales=1 b_scales=1 transposed=b,b_scales ";
  subjects.push_back(
      quadrant_subject(target, "quadrants", "transposed=b", "tile_m=256 tile_n=256 tile_k=64", {264, 72, 8}));
  subjects.push_back(quadrant_subject(target, "scaled quadrants",
                                      scaled + "dtype=fp8 a_scaling=row_block b_scaling=block",
                                      "tile_m=128 tile_n=256 tile_k=128", {528, 144, 16}));
  if (!target.has(Feature::mx_products)) return;
  subjects.push_back(quadrant_subject(target, "MX quadrants",
                                      scaled + "dtype=u8 scale_dtype=u8 a_scaling=mx_e2m1 b_scaling=mx_e2m1",
                                      "tile_m=256 tile_n=256 tile_k=256", {1280, 272, 16}));
}

}  // namespace

std::vector<Subject> gemm_subjects() {
  std::vector<Subject> subjects;
  for (const Structure& structure : structures) {
    for (const Schedule& schedule : schedules) subjects.push_back(gemm_subject(structure, schedule));
  }
  // These go with one schedule each. With four tiles, each warpgroup comes back for a second turn.
  subjects.push_back(gemm_subject({"sm_90a", "ping-pong", Opcode::tma_load, {64, 96}, 3, 1, f32, true},
                                  {"whole tiles", GemmSchedule::persistent, Reduction::ordered, 4, 1}));
  subjects.push_back(gemm_subject({"sm_90a", "specialised", Opcode::tma_load, {128, 64}, 2},
                                  {"cluster fix-up", GemmSchedule::stream_k, Reduction::ordered, 1, 2, 2}));
  for (const Target& target : Target::all()) {
    if (target.has(Feature::scheduling_hints) && target.has(Feature::fp8_products))
      add_quadrant_subjects(target, subjects);
  }
  subjects.push_back(gemm_subject({"sm_80", "multistage", Opcode::copy_async, {64, 64}, 3}, schedules[0]));
  return subjects;
}

}  // namespace wavesmith::test
