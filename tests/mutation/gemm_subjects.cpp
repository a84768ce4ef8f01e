#include <fmt/core.h>

#include "mutation/mutants.hpp"
#include "mutation/subjects.hpp"

namespace wavesmith::test {
namespace {

using ir::Opcode;

struct Structure {
  const char* target;
  const char* name;
  Opcode mark;      // An operation that shows that the library chose this structure.
  int last_step_k;  // The ragged end of K. It sets the alignment of the rows, and so how they are loaded.
  Shape tile;
  int stages;
  int cluster = 1;
  Scalar output = f32;

  [[nodiscard]] int step_k() const { return mark == Opcode::tma_load ? 64 : 32; }
};

// Hopper's tiles have 128 rows, so that two warpgroups can race. A staged store takes an f32 tile of 64
// columns in two chunks and a bf16 one in one, and odd and even counts wait differently.
constexpr auto structures = std::to_array<Structure>({
    {"gfx942", "registers", Opcode::store, 8, {64, 64}, 2},
    {"gfx942", "direct copies", Opcode::buffer_load_to_lds, 2, {64, 64}, 2},
    {"gfx950", "registers", Opcode::store, 1, {64, 64}, 2},
    {"gfx950", "direct copies", Opcode::buffer_load_to_lds, 8, {64, 64}, 4},
    {"gfx950", "ping-pong", Opcode::set_priority, 8, {256, 256}, 4},
    {"sm_90a", "registers", Opcode::store, 1, {128, 64}, 4},
    {"sm_90a", "cp.async", Opcode::copy_async, 4, {128, 64}, 4},
    {"sm_90a", "specialised", Opcode::tma_load, 8, {128, 64}, 3},
    {"sm_90a", "cluster", Opcode::tma_load, 8, {128, 64}, 3, 2, bf16},
});

struct Schedule {
  const char* name;
  GemmSchedule schedule;
  Reduction reduction;
  int tiles;
  int workers;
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
  const std::int64_t long_k = (structure.stages + 1) * structure.step_k() + structure.last_step_k;
  const std::int64_t short_k = 8 + structure.last_step_k;
  const int blocks = schedule.workers * structure.cluster;
  const std::string name = fmt::format("{} {}, {}", structure.target, structure.name, schedule.name);
  const Kernel kernel =
      gemm_kernel(Target::named(structure.target), GemmSpec::dense(m, n, long_k, bf16, structure.output),
                  {.schedule = schedule.schedule,
                   .reduction = schedule.reduction,
                   .blocks = blocks,
                   .tile_m = structure.tile.rows,
                   .tile_n = structure.tile.columns,
                   .stages = structure.stages,
                   .cluster = structure.cluster});
  if (!uses(kernel, structure.mark)) throw Error(name + " is not the structure that its name says.");

  const auto launch = [=](const Device& device, const Program& program) {
    const std::int64_t sums = 2 * blocks * structure.tile.rows * structure.tile.columns;
    for (const std::int64_t k : {long_k, short_k}) {
      program.launch({.blocks = blocks}, Tensor::dense(zeros(device, bf16, m * k), {1, m, k}),
                     Tensor::dense(zeros(device, bf16, n * k), {1, n, k}).transposed(),
                     Tensor::dense(device.allocate(structure.output, m * n), {1, m, n}), Buffer(), 1.0F, 0.0F,
                     zeros(device, i32, blocks), zeros(device, f32, sums));
    }
  };
  return {name, kernel, launch};
}

}  // namespace

std::vector<Subject> gemm_subjects() {
  std::vector<Subject> subjects;
  for (const Structure& structure : structures) {
    for (const Schedule& schedule : schedules) subjects.push_back(gemm_subject(structure, schedule));
  }
  return subjects;
}

}  // namespace wavesmith::test
