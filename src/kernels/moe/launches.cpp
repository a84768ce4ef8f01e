// The launches of one configuration, and the workspace that joins them.
#include <fmt/core.h>

#include "kernels/moe/routing.hpp"

namespace wavesmith::kernels::moe {
namespace {

class VariantWriter {
 public:
  VariantWriter(const Experts& experts, const MoeConfig& config) : experts_(experts), config_(config) {}

  BundleVariant write() {
    variant_.name = choices_of(config_.method)[static_cast<int>(config_.method)];
    define("rows", fmt::format("slots + min(slots, experts) * {}", config_.granule() - 1));
    const BundleView activated = matrix("activated", experts_.dtype, "rows", experts_.intermediate);
    const BundleView products = matrix("products", experts_.dtype, "rows", experts_.hidden);
    if (config_.method != Method::unsorted) {
      define("most_tiles", fmt::format("min(slots, slots / {} + experts)", config_.tile_tokens));
      add_list("counters", "2");
      add_list("tiles", fmt::format("(most_tiles + 1) * {}", TileList::entry_words));
      add_list("token_of_row", "rows");
      add_list("row_of_slot", "slots");
      add(sort_launch(experts_, config_), {});
    }
    add_projection(experts_.gate_up(), "x", activated);
    add_projection(experts_.down(), activated, products);
    add(combine_launch(experts_, config_), {{"products", products}});
    return variant_;
  }

 private:
  void define(const std::string& name, const Formula& value) {
    variant_.definitions.emplace_back(name, value);
  }

  BundleView reserve(const std::string& name, const Formula& bytes) {
    const BundleView view{.offset_bytes = variant_.workspace_bytes};
    variant_.workspace_bytes = name + "_end";
    define(variant_.workspace_bytes, fmt::format("{} + round_up({}, 256)", view.offset_bytes, bytes));
    return view;
  }

  void add_list(const std::string& name, const Formula& length) {
    BundleView view = reserve(name, "4 * " + length);
    view.extents = {length};
    view.strides = {"1"};
    shared_[name] = view;
  }

  // Rows of activations start on cache lines.
  BundleView matrix(const std::string& name, Scalar element, const Formula& rows, int columns) {
    const int line = element == f32 ? 1 : 128 / byte_size(element);
    const std::int64_t stride = std::int64_t{divided_up(columns, line)} * line;
    BundleView view = reserve(name, fmt::format("{} * {}", rows, stride * byte_size(element)));
    view.extents = {rows, std::to_string(columns)};
    view.strides = {std::to_string(stride), "1"};
    return view;
  }

  void add(BundleLaunch launch, const LaunchArguments& arguments) {
    launch.arguments.insert(arguments.begin(), arguments.end());
    for (const Parameter& parameter : launch.kernel.parameters()) {
      if (const auto found = shared_.find(parameter.name); found != shared_.end())
        launch.arguments.insert(*found);
    }
    variant_.launches.push_back(std::move(launch));
  }

  void add_projection(const Projection& projection, const LaunchArguments::mapped_type& input,
                      const BundleView& output) {
    LaunchArguments arguments = {{"input", input}, {"output", output}};
    if (experts_.multiplies_fp8()) {
      const Formula rows = projection.is_gated ? "tokens" : "rows";
      const BundleView rounded = matrix(projection.name + "_input", experts_.operand, rows, projection.k);
      const BundleView scales =
          matrix(projection.name + "_input_scales", f32, rows, divided_up(projection.k, weight_block));
      add(quantize_launch(experts_, projection),
          {{"input", input}, {"output", rounded}, {"output_scales", scales}});
      arguments["input"] = rounded;
      arguments["input_scales"] = scales;
    }
    switch (config_.method) {
      case Method::unsorted:
      case Method::streamed: return add(streaming_launch(experts_, projection, config_), arguments);
      case Method::pipelined: return add(pipelined_launch(experts_, projection, config_), arguments);
      case Method::specialized: return add(specialized_launch(experts_, projection, config_), arguments);
    }
  }

  const Experts& experts_;
  const MoeConfig& config_;
  BundleVariant variant_;
  LaunchArguments shared_;  // For whichever kernel has a parameter of the name.
};

}  // namespace

BundleVariant build_variant(const Experts& experts, const MoeConfig& config) {
  return VariantWriter(experts, config).write();
}

}  // namespace wavesmith::kernels::moe
