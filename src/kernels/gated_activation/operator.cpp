// The operator "gated_activation": SwiGLU, GeGLU and their relatives, on the output of a projection.
#include <bit>
#include <numeric>

#include "kernels/gated_activation/gate.hpp"
#include "kernels/gated_activation/halves.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

struct GatedSpec {
  std::int64_t width = 0;
  int vector = 1;  // Elements to an access.

  void fields(auto visit) {
    visit("width", width);
    visit("vector", vector);
  }
};

Signature gated_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  const auto matrix = [](Declaration& tensor) -> Declaration& {
    return tensor.contiguous_rows().at_least(1).merging_leading_axes();
  };
  matrix(s.input("x", {"rows", "columns"}, "dtype", "The gate, followed by the up projection."));
  matrix(s.output("y", {"rows", {"columns", "width"}}, "dtype", "The result.")).in_place_with({"x", "up"});
  matrix(s.input("up", {"rows", "columns"}, "dtype", "The up projection, if x is the gate alone."))
      .optional();
  declare_halves(s, "1");
  declare_gate(s);
  s.shardings = {{{"rows"}}, {{"columns"}, "has_up"}};
  return s;
}

Specialization specialize_gated(const Call& call) {
  const std::int64_t width = call.axis("width");
  int bytes = std::min(call.row_alignment("x"), call.row_alignment("y"));
  if (call.has("up")) bytes = std::min(bytes, call.row_alignment("up"));
  return {
      call,
      GatedSpec{width, static_cast<int>(std::gcd(width, std::max(bytes / byte_size(call.dtype("x")), 1)))}};
}

// The widest tile of so many elements that overhangs the rows by at most an eighth.
Shape gated_tile(const GatedSpec& spec, int elements) {
  int columns = elements;
  while (columns > spec.vector && ceil_div(spec.width, columns) * columns > spec.width + spec.width / 8)
    columns /= 2;
  return {elements / columns, columns};
}

std::vector<BundleVariant> build_gated(const Target& target, const Specialization& given,
                                       const Settings& configuration) {
  const auto& spec = given.as<GatedSpec>();
  const Scalar element = given.dtype("x");
  const int threads = configuration.get<int>("threads");
  const Shape shape = gated_tile(spec, threads * 16 / byte_size(element));
  const std::int64_t across = std::max<std::int64_t>(ceil_div(spec.width, shape.columns), 1);

  const Builder b("gated_activation", target, {.threads = threads});
  const TensorFormat format{
      .element = element, .alignment = spec.vector * byte_size(element), .extent_multiple = spec.vector};
  const TensorParam x = b.tensor_param("x", format), y = b.tensor_param("y", format);
  TensorParam up = given.has("up") ? b.tensor_param("up", format) : x;
  if (target.has(Feature::programmatic_dependent_launch)) {
    hopper::let_next_kernel_start(b);
    hopper::wait_for_previous_kernel(b);
  }
  const TensorIndex index = {b.block_id() / across, b.block_id() % across};
  std::vector<Tile> halves;
  if (given.flag("interleaved")) {
    halves = split(load(b, x, index, {shape.rows, 2 * shape.columns}), 2, Axis::column);
  } else {
    if (!given.has("up")) up.data = x.data + spec.width;
    // The shapes agree, so one set of masks serves them all.
    for (TensorParam half : {x, up}) {
      half.extents = y.extents;
      halves.push_back(load(b, half, index, shape));
    }
  }
  const Gate gate = Gate::of(given);
  store(b, y, index, map({halves[0], halves[1]}, [gate](const std::vector<Operand>& operands) {
          return gate(*operands[0].value(), *operands[1].value());
        }));
  const Formula blocks = "ceil_div(rows, " + std::to_string(shape.rows) + ") * " + std::to_string(across);
  return {{.name = "usual", .launches = {{b.finish(), {blocks}}}}};
}

void compare_gated(const Call& call, Comparison& comparison) {
  const std::int64_t width = call.axis("width");
  const auto chosen = comparison.choose({call.axis("rows")}, 100.0 * static_cast<double>(width));
  for (const std::int64_t row : chosen[0]) {
    const std::vector<Expected> y = gated_exactly(call, comparison, {row});
    for (std::int64_t i = 0; i < width; ++i) comparison.expect("y", {row, i}, y[i]);
  }
}

Operator define_gated_activation() {
  return {.name = "gated_activation",
          .description = "y = activation(gate) · up, as in SwiGLU and GeGLU.",
          .signature = gated_signature(),
          .specialize = specialize_gated,
          .implementations = {{.name = "tile for each block",
                               .rank = among({"threads=256", "threads=128", "threads=512"}),
                               .build = build_gated}},
          .reference = {.compute = compare_gated,
                        .samples = {"rows=5 columns=1200", "rows=3 columns=64 up=1 activation=gelu dtype=f16",
                                    "rows=2 columns=38 activation=gelu_tanh dtype=f32",
                                    "rows=3 columns=96 activation=gpt_oss interleaved=1 limit=1",
                                    "rows=2 columns=12 limit=0.5 alpha=2"}}};
}

const OperatorRegistration gated_activation_registration("gated_activation", define_gated_activation);

}  // namespace
}  // namespace wavesmith::kernels
