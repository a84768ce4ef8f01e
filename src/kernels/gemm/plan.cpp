// Loads a GEMM's kernels, and launches them.
#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "kernels/gemm/problem.hpp"
#include "kernels/tuning_file.hpp"
#include "kernels/workspaces.hpp"

namespace wavesmith {

using namespace kernels;

namespace {

// The kernels loop over tiles anyway, so a grid need not pass what every chip can launch.
constexpr std::int64_t max_workers = 1 << 22;
constexpr std::int64_t cache_line = 128;

std::int64_t rounded_up(std::int64_t count, std::int64_t unit) { return ceil_div(count, unit) * unit; }

std::int64_t tiles_of(std::int64_t batches, std::int64_t rows, std::int64_t columns, Shape tile) {
  const std::int64_t in_a_batch = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns);
  if (in_a_batch > INT32_MAX / batches) {
    throw Error(
        fmt::format("{} batches of {}×{} make 2^31 or more tiles of {}×{}.\n  Multiply fewer in one launch.",
                    batches, rows, columns, tile.rows, tile.columns));
  }
  return in_a_batch * batches;
}

struct SideProgram {
  SideProgram(const Device& device, const SideKernel& side)
      : program(device.load(side.kernel)), tile(side.tile) {}

  void launch(const Tensor& written, const std::optional<Stream>& stream,
              std::span<const Argument> arguments) const {
    const std::int64_t tiles = tiles_of(written.extents[0], written.extents[1], written.extents[2], tile);
    program.launch({std::min(tiles, max_workers), stream}, arguments);
  }

  Program program;
  Shape tile;
};

// A batch of matrices in the workspace, whose rows start on cache lines.
struct Scratch {
  Scratch(Scalar type, std::int64_t batches, std::int64_t rows, std::int64_t columns, std::int64_t& next_byte)
      : element(type), extents{batches, rows, rounded_up(columns, 16 / byte_size(type))}, start(next_byte) {
    pitch = rounded_up(extents[2], cache_line / byte_size(type));
    constexpr double most_bytes = 0x1p50;
    if (static_cast<double>(batches) * static_cast<double>(rows) * static_cast<double>(pitch) > most_bytes)
      throw Error(fmt::format("a workspace for {}×{}×{} elements is larger than any device.", batches, rows,
                              columns));
    next_byte += batches * rows * pitch * byte_size(type);
  }

  [[nodiscard]] Tensor in(const Buffer& workspace) const {
    const Buffer memory =
        workspace.is_null()
            ? Buffer()
            : workspace.slice(start, extents[0] * extents[1] * pitch * byte_size(element)).as(element);
    return {memory, {extents.begin(), extents.end()}, {extents[1] * pitch, pitch, 1}};
  }

  Scalar element;
  std::array<std::int64_t, 3> extents;
  std::int64_t start;
  std::int64_t pitch = 0;
};

struct WorkspaceLayout {
  std::int64_t bytes = 0;
  std::optional<Scratch> a, w, parts;
};

std::optional<SideProgram> load_packing(const Device& device, const GemmSpec& spec, Side side) {
  if (!needs_packing(device.target(), spec, side)) return {};
  TensorFormat from = side == Side::a ? spec.a : spec.b;
  if (side == Side::b && from.contiguous_axis.value_or(0) % 3 != 0)
    from.contiguous_axis = 3 - (*from.contiguous_axis + 3) % 3;
  return SideProgram(device, build_packing(device.target(), side, from));
}

void check_against(const GemmSpec& spec, const GemmArguments& arguments) {
  const auto require_same = [](bool planned, bool given, const char* what) {
    if (planned == given) return;
    throw Error(fmt::format("this plan was made {} {}.\n  Make another from `GemmSpec::of` these arguments.",
                            planned ? "for" : "without", what));
  };
  require_same(spec.bias.has_value(), !arguments.bias.is_null(), "a bias");
  require_same(spec.grouped, !arguments.group_sizes.is_null(), "groups");
  require_same(true,
               spec.a_scaling == arguments.a_scales.scaling && spec.b_scaling == arguments.b_scales.scaling,
               "other scales");
  require_same(true, spec.inputs.size() == arguments.inputs.size(), "another number of inputs");
  if (arguments.beta != 0 && !spec.reads_c)
    throw Error(fmt::format("beta is {}, and this plan never reads C.\n  Set `reads_c` in its spec.",
                            arguments.beta));
}

}  // namespace

struct GemmPlan::State {
  State(const Device& device, const GemmSpec& problem, const GemmOptions& options)
      : config(choose_config(device.target(), device.compute_units(), problem, options)),
        spec(packed_spec(device.target(), problem)),
        program(device.load(build_gemm(device.target(), spec, config))),
        pack_a(load_packing(device, problem, Side::a)),
        pack_w(load_packing(device, problem, Side::b)),
        most_blocks(config.options.blocks > 0 ? config.options.blocks : resident_blocks(device)),
        counter_bytes(config.options.fix_up == GemmFixUp::last_block ? rounded_up(4 * most_blocks, cache_line)
                                                                     : 0),
        schedule_bytes(counter_bytes + 4 * config.policy().partial_sums(
                                               most_blocks, {config.options.tile_m, config.options.tile_n})),
        workspaces(device, config.options.reduction == Reduction::atomic ? schedule_bytes : counter_bytes) {
    if (config.options.fix_up == GemmFixUp::second_kernel)
      fix_up.emplace(device, build_fix_up(device.target(), spec));
  }

  // On Hopper, room for a second block on an SM is left to the next kernel, which starts early.
  [[nodiscard]] int resident_blocks(const Device& device) const {
    if (device.target().is_amd()) return program.resident_blocks();
    return std::min(program.resident_blocks(),
                    std::max(device.compute_units() / config.cluster(), 1) * config.cluster());
  }

  [[nodiscard]] std::int64_t blocks_for(const GemmTensors& tensors) const {
    const GemmOptions& options = config.options;
    if (options.blocks > 0) return options.blocks;
    const Shape tile{options.tile_m * options.cluster_m, options.tile_n * options.cluster_n};
    // Each group may end in a tile of its own.
    const std::int64_t tiles =
        spec.grouped
            ? tiles_of(1, tensors.m + std::min(tensors.batches, tensors.m) * (tile.rows - 1), tensors.n, tile)
            : tiles_of(tensors.batches * config.parts(), tensors.m, tensors.n, tile);
    // A cluster adds up one tile in its life.
    if (options.fix_up == GemmFixUp::cluster) return tiles;
    const std::int64_t limit =
        options.schedule == GemmSchedule::tiles ? max_workers : most_blocks / config.cluster();
    return config.cluster() * config.policy().workers(tiles, ceil_div(tensors.k, options.tile_k), limit);
  }

  [[nodiscard]] WorkspaceLayout lay_out(const GemmTensors& tensors) const {
    WorkspaceLayout layout{.bytes = schedule_bytes};
    const auto distinct = [](const Tensor& tensor) { return tensor.strides[0] == 0 ? 1 : tensor.extents[0]; };
    if (pack_a)
      layout.a.emplace(spec.a.element, distinct(tensors.a), tensors.m, tensors.a.extents[2], layout.bytes);
    if (pack_w)
      layout.w.emplace(spec.b.element, distinct(tensors.b), tensors.n, tensors.b.extents[1], layout.bytes);
    for (const auto& [copy, format] : {std::pair(&layout.a, &spec.a), {&layout.w, &spec.b}}) {
      if (*copy && (*copy)->pitch > format->max_pitch.value_or(INT64_MAX)) {
        throw Error(
            fmt::format("this plan copies operands whose K is up to {}, and K is {}.\n  Make another from "
                        "`GemmSpec::of` these arguments.",
                        usual_pitch_limit, tensors.k));
      }
    }
    if (fix_up)
      layout.parts.emplace(f32, tensors.batches * config.parts(), tensors.m, tensors.n, layout.bytes);
    return layout;
  }

  // Gives the copy of an operand whose columns count K.
  static Tensor pack(const SideProgram& packing, Tensor from, Tensor to,
                     const std::optional<Stream>& stream) {
    const std::int64_t batches = std::exchange(from.extents[0], to.extents[0]);
    packing.launch(to, stream, std::array<Argument, 2>{std::move(from), to});
    if (to.extents[0] < batches) to.strides[0] = 0;
    to.extents[0] = batches;
    return to;
  }

  // In the order of `Output`'s parameters.
  void append_output(std::vector<Argument>& list, Tensor c, const GemmTensors& tensors,
                     const GemmArguments* epilogue) const {
    list.emplace_back(std::move(c));
    if (spec.a_scaling != Scaling::none) list.emplace_back(tensors.a_scales);
    if (spec.b_scaling != Scaling::none) list.emplace_back(tensors.b_scales);
    if (epilogue == nullptr) return;
    list.insert(list.end(), {epilogue->bias, epilogue->alpha, epilogue->beta});
    list.insert(list.end(), tensors.inputs.begin(), tensors.inputs.end());
  }

  GemmConfig config;
  GemmSpec spec;
  Program program;
  std::optional<SideProgram> pack_a, pack_w, fix_up;
  std::int64_t most_blocks;
  std::int64_t counter_bytes;
  std::int64_t schedule_bytes;
  Workspaces workspaces;
};

GemmPlan::GemmPlan(const Device& device, const GemmSpec& spec, const GemmOptions& options)
    : state_(std::make_shared<State>(device, spec, or_tuned(device, spec, options))) {}

const GemmOptions& GemmPlan::options() const { return state_->config.options; }
const Kernel& GemmPlan::kernel() const { return state_->program.kernel(); }

std::int64_t GemmPlan::workspace_bytes(const GemmArguments& arguments) const {
  return state_->lay_out(GemmTensors(arguments, state_->spec.epilogue.gated)).bytes;
}

void GemmPlan::run(const GemmArguments& arguments, const std::optional<Stream>& stream) const {
  State& plan = *state_;
  GemmTensors tensors(arguments, plan.spec.epilogue.gated);
  if (tensors.is_empty()) return;
  check_against(plan.spec, arguments);
  const WorkspaceLayout layout = plan.lay_out(tensors);
  const Workspaces::Lease lease = layout.bytes > 0
                                      ? plan.workspaces.take(arguments.workspace, layout.bytes, stream)
                                      : Workspaces::Lease{};
  const Buffer& workspace = lease.memory;
  if (layout.a) tensors.a = State::pack(*plan.pack_a, tensors.a, layout.a->in(workspace), stream);
  if (layout.w)
    tensors.b =
        State::pack(*plan.pack_w, tensors.b.transposed(), layout.w->in(workspace), stream).transposed();

  std::vector<Argument> list;
  list.reserve(plan.program.kernel().parameters().size());
  list.emplace_back(std::move(tensors.a));
  list.emplace_back(std::move(tensors.b));
  plan.append_output(list, layout.parts ? layout.parts->in(workspace) : std::move(tensors.c), tensors,
                     layout.parts ? nullptr : &arguments);
  if (plan.spec.grouped) list.emplace_back(arguments.group_sizes);
  if (plan.counter_bytes > 0) {
    list.emplace_back(workspace.slice(0, plan.counter_bytes).as(i32));
    list.emplace_back(workspace.slice(plan.counter_bytes, plan.schedule_bytes - plan.counter_bytes).as(f32));
  }
  plan.program.launch({plan.blocks_for(tensors), stream}, std::span<const Argument>(list));
  if (!layout.parts) return;

  list = {layout.parts->in(workspace), plan.config.parts()};
  plan.append_output(list, tensors.c, tensors, &arguments);
  plan.fix_up->launch(tensors.c, stream, list);
}

Kernel gemm_kernel(const Target& target, const GemmSpec& spec, const GemmOptions& options) {
  const GemmConfig config = choose_config(target, target.compute_units, spec, options);
  return build_gemm(target, packed_spec(target, spec), config);
}

void gemm(const Device& device, const GemmArguments& arguments, const GemmOptions& options,
          Epilogue epilogue) {
  const GemmPlan plan(device, GemmSpec::of(arguments, std::move(epilogue)), options);
  plan.run(arguments);
  device.synchronize();
}

}  // namespace wavesmith
