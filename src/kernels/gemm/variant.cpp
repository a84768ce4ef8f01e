#include "kernels/gemm/variant.hpp"

#include <fmt/core.h>

#include "kernels/gemm/problem.hpp"

namespace wavesmith::kernels {
namespace {

// The kernels loop over tiles anyway, so a grid need not pass what every chip can launch.
constexpr std::int64_t max_workers = 1 << 22;
constexpr int cache_line = 128;

ViewMaker maker_of(const std::variant<BundleView, ImplicitMatrix>& operand) {
  const auto* implicit = std::get_if<ImplicitMatrix>(&operand);
  return implicit != nullptr ? implicit->view : nullptr;
}

Embedding embedding_of(const EmbeddedGemm* gemm) {
  if (gemm == nullptr) return {};
  return {gemm->name, maker_of(gemm->a), maker_of(gemm->b), maker_of(gemm->c), true};
}

class VariantWriter {
 public:
  // Unless it is `embedded`, the operands and the sizes are those of the operator "gemm".
  VariantWriter(BundleVariant& variant, const Target& target, const GemmSpec& given, const GemmConfig& config,
                const EmbeddedGemm* embedded)
      : target_(target),
        given_(given),
        spec_(packed_spec(target, given)),
        config_(config),
        embedded_(embedded),
        embedding_(embedding_of(embedded)),
        multiply_{build_gemm(target, spec_, config, embedding_)},
        variant_(variant) {}

  void write() {
    if (embedded_ != nullptr) {
      batches_ = define("batches", embedded_->batches);
      m_ = define("m", embedded_->m);
      n_ = define("n", embedded_->n);
      depth_ = define("depth", embedded_->k);
      bind(multiply_, "a", embedded_->a, {batches_, m_, depth_});
      bind(multiply_, "b", embedded_->b, {batches_, depth_, n_});
    }
    most_blocks_ = define("most_blocks", most_blocks());
    if (spec_.epilogue.gated && spec_.b_scaling == Scaling::block && !straddles_scale_blocks(spec_)) {
      variant_.requirements.push_back(
          {fmt::format("n % {} == 0", 2 * scale_block),
           fmt::format("this GEMM was made for a gated B whose halves are whole blocks of {} scaled columns, "
                       "and N is {{n}}.\n  Make another for that N.",
                       scale_block)});
    }
    if (spec_.c.element == i32) {
      variant_.requirements.push_back({fmt::format("alpha.bits == {}", encode(f32, 1)),
                                       "an i32 result is the exact product, so \"alpha\" must be 1.\n  For "
                                       "another, give the result a floating-point type."});
    }
    if (config_.options.fix_up == GemmFixUp::last_block) add_schedule_workspace();
    for (const Side side : {Side::a, Side::b}) {
      if (needs_packing(target_, given_, side)) add_packing(side);
    }
    multiply_.blocks = {blocks()};
    if (target_.chiplets > 1 && !spec_.grouped) multiply_.arguments["chiplets"] = "device.chiplets";
    if (config_.options.fix_up == GemmFixUp::second_kernel) {
      add_with_fix_up();
    } else {
      add_with_epilogue(multiply_);
    }
  }

 private:
  Formula define(const std::string& name, const Formula& value) {
    return variant_.definitions
        .emplace_back(embedded_ != nullptr ? embedding_.name + "_" + name : name, value)
        .first;
  }

  // See `operand_param`.
  static void bind(BundleLaunch& launch, const std::string& name,
                   const std::variant<BundleView, ImplicitMatrix>& operand,
                   const std::array<Formula, 3>& extents) {
    if (const auto* view = std::get_if<BundleView>(&operand)) {
      launch.arguments[name] = *view;
      return;
    }
    const LaunchArguments& own = std::get<ImplicitMatrix>(operand).arguments;
    launch.arguments.insert(own.begin(), own.end());
    for (int axis = 0; axis < 3; ++axis)
      launch.arguments[fmt::format("{}_{}", name, axis)] = extents.at(axis);
  }

  [[nodiscard]] BundleView whole_operand(const std::string& name) const {
    if (embedded_ != nullptr) return std::get<BundleView>(multiply_.arguments.at(name));
    BundleView whole{name};
    for (int axis = 0; axis < 3; ++axis) {
      whole.extents.push_back(fmt::format("{}.extents[{}]", name, axis));
      whole.strides.push_back(fmt::format("{}.strides[{}]", name, axis));
    }
    return whole;
  }

  // The warp-specialised kernel leaves room for a second block on an SM to the next kernel, which starts
  // early.
  [[nodiscard]] Formula most_blocks() const {
    if (config_.options.blocks > 0) return std::to_string(config_.options.blocks);
    Formula resident = embedding_.name + ".resident_blocks";
    if (!is_warp_specialized(target_, spec_)) return resident;
    return fmt::format("min({0}, max(compute_units / {1}, 1) * {1})", resident, config_.cluster());
  }

  Formula count_tiles(const std::string& name, const Formula& batches, const Formula& rows,
                      const Formula& columns, Shape tile) {
    const Formula in_a_batch =
        define(name + "_in_a_batch",
               fmt::format("ceil_div({}, {}) * ceil_div({}, {})", rows, tile.rows, columns, tile.columns));
    variant_.requirements.push_back({fmt::format("{} <= {} / max({}, 1)", in_a_batch, INT32_MAX, batches),
                                     fmt::format("{{{}}} batches of {{{}}}×{{{}}} make 2^31 or more tiles of "
                                                 "{}×{}.\n  Multiply fewer in one launch.",
                                                 batches, rows, columns, tile.rows, tile.columns)});
    return define(name, fmt::format("{} * {}", in_a_batch, batches));
  }

  // As `SchedulePolicy::workers`.
  Formula blocks() {
    const GemmOptions& options = config_.options;
    const Shape tile{options.tile_m * options.cluster_m, options.tile_n * options.cluster_n};
    // Each group may end in a tile of its own.
    Formula tiles =
        spec_.grouped
            ? count_tiles("tiles", "1", fmt::format("m + min(batches, m) * {}", tile.rows - 1), "n", tile)
            : count_tiles("tiles", fmt::format("{} * {}", batches_, config_.parts()), m_, n_, tile);
    if (options.blocks > 0) return most_blocks_;
    // A cluster adds up one tile in its life.
    if (options.fix_up == GemmFixUp::cluster) return tiles;
    const SchedulePolicy policy = config_.policy();
    Formula pieces = fmt::format("max(ceil_div({}, {}), 1)", depth_, options.tile_k);
    if (policy.partition == Partition::whole_tiles) pieces = "1";
    if (policy.partition == Partition::aligned) pieces = fmt::format("min({}, {})", pieces, policy.splits);
    const Formula limit = options.schedule == GemmSchedule::tiles
                              ? std::to_string(max_workers)
                              : fmt::format("{} / {}", most_blocks_, config_.cluster());
    return fmt::format("{} * min({} * {}, {})", config_.cluster(), tiles, pieces, limit);
  }

  void add_schedule_workspace() {
    const GemmOptions& options = config_.options;
    const Formula counters =
        define("counter_bytes", fmt::format("round_up(4 * most_blocks, {})", cache_line));
    variant_.workspace_bytes =
        define("schedule_bytes",
               fmt::format("{} + most_blocks * {}", counters,
                           byte_size(spec_.accumulator()) *
                               config_.policy().partial_sums(1, {options.tile_m, options.tile_n})));
    variant_.zeroed_bytes = options.reduction == Reduction::atomic ? variant_.workspace_bytes : counters;
    multiply_.arguments["counters"] = BundleView();
    multiply_.arguments["partial_sums"] = BundleView{.offset_bytes = counters};
  }

  // A batch of matrices at the end of the workspace, whose rows start on cache lines.
  BundleView add_scratch(const std::string& name, Scalar element, const Formula& batches, const Formula& rows,
                         const Formula& columns) {
    const int size = byte_size(element);
    const Formula pitch =
        define(name + "_pitch", fmt::format("round_up({}, {})", columns, cache_line / size));
    const Formula step = define(name + "_step", fmt::format("{} * {}", rows, pitch));
    variant_.requirements.push_back(
        {fmt::format("{} <= {} / max({}, 1)", step, 1LL << 50, batches),
         fmt::format("a workspace for {{{}}}×{{{}}}×{{{}}} elements is larger than any device.", batches,
                     rows, columns)});
    BundleView view{.offset_bytes = variant_.workspace_bytes,
                    .extents = {batches, rows, fmt::format("round_up({}, {})", columns, 16 / size)},
                    .strides = {step, pitch, "1"}};
    variant_.workspace_bytes =
        define(name + "_end", fmt::format("{} + {} * {} * {}", view.offset_bytes, batches, step, size));
    return view;
  }

  BundleLaunch side_launch(const std::string& name, const SideKernel& side,
                           const std::vector<Formula>& written) {
    const Formula tiles = count_tiles(name + "_tiles", written[0], written[1], written[2], side.tile);
    return {side.kernel, {fmt::format("min({}, {})", tiles, max_workers)}};
  }

  void add_packing(Side side) {
    const std::string name = side == Side::a ? "a" : "b";
    // The copy has K along its columns, so B is seen transposed.
    const auto turned = [&](BundleView view) {
      if (side == Side::b) {
        std::swap(view.extents[1], view.extents[2]);
        std::swap(view.strides[1], view.strides[2]);
      }
      return view;
    };
    const BundleView whole = whole_operand(name);
    BundleView from = turned(whole);
    from.extents[0] =
        define(name + "_copies", fmt::format("{} == 0 ? 1 : {}", whole.strides[0], whole.extents[0]));

    TensorFormat format = side == Side::a ? given_.a : given_.b;
    if (const int axis = contiguous_axis_of(format); side == Side::b && axis != 0)
      format.contiguous_axis = 3 - axis;
    BundleView to = add_scratch(name, format.element, from.extents[0], from.extents[1], from.extents[2]);
    if (const auto limit = (side == Side::a ? spec_.a : spec_.b).max_pitch) {
      variant_.requirements.push_back({fmt::format("{} <= {}", to.strides[1], *limit),
                                       fmt::format("this GEMM copies operands whose K is up to {}, and K is "
                                                   "{{{}}}.\n  Make another for that K.",
                                                   *limit, depth_)});
    }
    BundleLaunch launch = side_launch(name, build_packing(target_, side, format), to.extents);
    launch.arguments = {{launch.kernel.parameters().front().name, from}, {"to", to}};
    variant_.launches.push_back(launch);

    to.extents[0] = whole.extents[0];
    to.strides[0] = fmt::format("{} == 0 ? 0 : {}", whole.strides[0], to.strides[0]);
    multiply_.arguments[name] = turned(to);
  }

  void add_with_epilogue(BundleLaunch launch) {
    if (embedded_ != nullptr) {
      bind(launch, "c", embedded_->c, {batches_, m_, n_});
      launch.arguments["bias"] = embedded_->bias;
      launch.arguments["alpha"] = "1";
    }
    if (!spec_.bias) launch.arguments["bias"] = "null";
    if (!spec_.reads_c) launch.arguments["beta"] = "0";
    variant_.launches.push_back(std::move(launch));
  }

  void add_with_fix_up() {
    const BundleView parts =
        add_scratch("parts", f32, fmt::format("{} * {}", batches_, config_.parts()), m_, n_);
    multiply_.arguments["c"] = parts;
    variant_.launches.push_back(multiply_);
    BundleLaunch fix_up = side_launch("fix_up", build_fix_up(target_, spec_, embedding_), {batches_, m_, n_});
    fix_up.arguments = {{"parts", parts},
                        {"count", fmt::format("{} == 0 ? 0 : {}", depth_, config_.parts())}};
    add_with_epilogue(fix_up);
  }

  const Target& target_;
  const GemmSpec& given_;
  GemmSpec spec_;
  const GemmConfig& config_;
  const EmbeddedGemm* embedded_;
  Embedding embedding_;
  BundleLaunch multiply_;
  BundleVariant& variant_;
  Formula batches_ = "batches", m_ = "m", n_ = "n", depth_ = "depth", most_blocks_;
};

}  // namespace

BundleVariant gemm_variant(const Target& target, const GemmSpec& spec, const GemmConfig& config) {
  BundleVariant variant{config.options.to_string()};
  VariantWriter(variant, target, spec, config, nullptr).write();
  return variant;
}

void add_gemm_launches(BundleVariant& variant, const Target& target, const GemmSpec& spec,
                       const GemmConfig& config, const EmbeddedGemm& gemm) {
  VariantWriter(variant, target, spec, config, &gemm).write();
}

}  // namespace wavesmith::kernels
