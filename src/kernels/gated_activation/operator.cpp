// The operator "gated_activation": SwiGLU, GeGLU and their relatives, on the output of a projection. And its
// gradient, "gated_activation_backward".
#include <bit>
#include <numeric>

#include "kernels/gated_activation/gate.hpp"
#include "kernels/gated_activation/halves.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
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

Declaration& gated_matrix(Declaration& tensor) {
  return tensor.contiguous_rows().at_least(1).merging_leading_axes();
}

Signature gated_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  gated_matrix(s.input("x", {"rows", "columns"}, "dtype", "The gate, followed by the up projection."));
  gated_matrix(s.output("y", {"rows", {"columns", "width"}}, "dtype", "The result."))
      .in_place_with({"x", "up"});
  gated_matrix(s.input("up", {"rows", "columns"}, "dtype", "The up projection, if x is the gate alone."))
      .optional();
  declare_halves(s, "1");
  declare_gate(s);
  s.shardings = {{{"rows"}}, {{"columns"}, "has_up"}};
  return s;
}

Signature gated_backward_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  gated_matrix(s.input("dy", {"rows", {"columns", "width"}}, "dtype", "The gradient of the result."));
  gated_matrix(s.input("x", {"rows", "columns"}, "dtype", "The gate, followed by the up projection."));
  gated_matrix(s.output("dx", {"rows", "columns"}, "dtype", "The gradient of x.")).in_place_with({"x"});
  gated_matrix(s.input("up", {"rows", "columns"}, "dtype", "The up projection, if x is the gate alone."))
      .optional();
  gated_matrix(s.output("dup", {"rows", "columns"}, "dtype", "The gradient of up."))
      .optional()
      .only_with("up")
      .in_place_with({"up"});
  declare_halves(s, "1");
  declare_gate(s);
  s.shardings = {{{"rows"}}, {{"columns"}, "has_up"}};
  return s;
}

Specialization specialize_gated(const Call& call) {
  const std::int64_t width = call.axis("width");
  int bytes = 16;
  for (const Declaration& tensor : call.signature().declarations) {
    if (tensor.is_tensor() && call.has(tensor.name)) bytes = std::min(bytes, call.row_alignment(tensor.name));
  }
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

// A block's tile of the result, and its tiles of the gate and the up projection.
class GatedBlock {
 public:
  // `result` is the tensor with the result's shape.
  GatedBlock(const Target& target, const Specialization& given, const Settings& configuration,
             const char* result)
      : b_(given.op().name, target, {.threads = configuration.get<int>("threads")}),
        spec_(given.as<GatedSpec>()),
        element_(given.dtype("x")),
        is_interleaved_(given.flag("interleaved")),
        shape_(gated_tile(spec_, b_.options().threads * 16 / byte_size(element_))),
        across_(std::max<std::int64_t>(ceil_div(spec_.width, shape_.columns), 1)),
        index_{b_.block_id() / across_, b_.block_id() % across_},
        result_(parameter(result)) {}

  [[nodiscard]] const Builder& builder() const { return b_; }

  [[nodiscard]] TensorParam parameter(const char* name) const {
    return b_.tensor_param(name, {.element = element_,
                                  .alignment = spec_.vector * byte_size(element_),
                                  .extent_multiple = spec_.vector});
  }

  // The tensors that hold the gate and the up projection. If they are interleaved, there is one.
  [[nodiscard]] std::vector<TensorParam> halves(const char* first, const char* second, bool are_apart) const {
    std::vector<TensorParam> tensors = {parameter(first)};
    if (is_interleaved_) return tensors;
    if (!are_apart) {
      tensors.push_back(tensors[0]);
      tensors[1].data = tensors[0].data + spec_.width;
    } else if (second != nullptr) {
      tensors.push_back(parameter(second));
    }
    // The shapes agree, so one set of masks serves them all.
    for (TensorParam& half : tensors) half.extents = result_.extents;
    return tensors;
  }

  [[nodiscard]] std::vector<Tile> load_halves(const std::vector<TensorParam>& from) const {
    if (is_interleaved_)
      return split(load(b_, from[0], index_, {shape_.rows, 2 * shape_.columns}), 2, Axis::column);
    return {load(b_, from[0], index_, shape_), load(b_, from[1], index_, shape_)};
  }

  void store_halves(const std::vector<TensorParam>& to, const std::vector<Tile>& tiles) const {
    if (is_interleaved_) return store(b_, to[0], index_, interleave(tiles, Axis::column));
    for (std::size_t i = 0; i < to.size(); ++i) store(b_, to[i], index_, tiles[i]);
  }

  [[nodiscard]] Tile load_result() const { return load(b_, result_, index_, shape_); }
  void store_result(const Tile& tile) const { store(b_, result_, index_, tile); }

  [[nodiscard]] std::vector<BundleVariant> finish() const {
    const Formula blocks = "ceil_div(rows, " + std::to_string(shape_.rows) + ") * " + std::to_string(across_);
    return {{.name = "usual", .launches = {{b_.finish(), {blocks}}}}};
  }

 private:
  Builder b_;
  GatedSpec spec_;
  Scalar element_;
  bool is_interleaved_;
  Shape shape_;
  std::int64_t across_;
  TensorIndex index_;
  TensorParam result_;
};

std::vector<BundleVariant> build_gated(const Target& target, const Specialization& given,
                                       const Settings& configuration) {
  const GatedBlock block(target, given, configuration, "y");
  const std::vector<TensorParam> inputs = block.halves("x", "up", given.has("up"));
  follow_previous_kernel(block.builder(), NextKernel::before_wait);
  const std::vector<Tile> halves = block.load_halves(inputs);
  block.store_result(
      map({halves[0], halves[1]}, [gate = Gate::of(given)](const std::vector<Operand>& operands) {
        return gate(*operands[0].value(), *operands[1].value());
      }));
  return block.finish();
}

std::vector<BundleVariant> build_gated_backward(const Target& target, const Specialization& given,
                                                const Settings& configuration) {
  const GatedBlock block(target, given, configuration, "dy");
  const std::vector<TensorParam> inputs = block.halves("x", "up", given.has("up"));
  const std::vector<TensorParam> outputs =
      block.halves("dx", given.has("dup") ? "dup" : nullptr, given.has("up"));
  follow_previous_kernel(block.builder(), NextKernel::before_wait);
  const std::vector<Tile> halves = block.load_halves(inputs);
  const Tile dy = cast(block.load_result(), f32);
  // The builder records what the two have in common once.
  const auto gradient = [&](bool is_of_up) {
    const auto slope = [gate = Gate::of(given), is_of_up](const std::vector<Operand>& operands) {
      const auto [by_gate, by_up] = gate.slopes(*operands[0].value(), *operands[1].value());
      return is_of_up ? by_up : by_gate;
    };
    return cast(map({halves[0], halves[1]}, slope) * dy, given.dtype("dx"));
  };
  block.store_halves(outputs, {gradient(false), gradient(true)});
  return block.finish();
}

void compare_gated(const Call& call, Comparison& comparison) {
  const std::int64_t width = call.axis("width");
  const auto chosen = comparison.choose({call.axis("rows")}, 100.0 * static_cast<double>(width));
  for (const std::int64_t row : chosen[0]) {
    const std::vector<Expected> y = gated_exactly(call, comparison, {row});
    for (std::int64_t i = 0; i < width; ++i) comparison.expect("y", {row, i}, y[i]);
  }
}

void compare_gated_backward(const Call& call, Comparison& comparison) {
  const Gate gate = Gate::of(call);
  const std::int64_t width = call.axis("width");
  const bool has_up = call.has("up"), is_interleaved = call.flag("interleaved");
  const bool stores_up = !has_up || call.has("dup");
  const HostTensor &x = comparison.input("x"), &up = comparison.input(has_up ? "up" : "x");
  const auto chosen = comparison.choose({call.axis("rows")}, 200.0 * static_cast<double>(width));
  for (const std::int64_t row : chosen[0]) {
    for (std::int64_t i = 0; i < width; ++i) {
      const std::int64_t of_gate = is_interleaved ? 2 * i : i;
      const std::int64_t of_up = has_up ? i : of_gate + (is_interleaved ? 1 : width);
      const auto times_dy = [dy = comparison.input("dy")(row, i)](const Expected& slope) {
        const long double value = slope.value * dy;
        return Expected{value, slope.error * std::abs(dy) + 0x1p-22L * std::abs(value) + 0x1p-126L};
      };
      const auto [by_gate, by_up] = gate.exact_slopes(x(row, of_gate), up(row, of_up));
      comparison.expect("dx", {row, of_gate}, times_dy(by_gate));
      if (stores_up) comparison.expect(has_up ? "dup" : "dx", {row, of_up}, times_dy(by_up));
    }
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

Operator define_gated_activation_backward() {
  return {.name = "gated_activation_backward",
          .description = "The gradients of `gated_activation` for its gate and its up projection.",
          .signature = gated_backward_signature(),
          .specialize = specialize_gated,
          .implementations = {{.name = "tile for each block",
                               .rank = among({"threads=256", "threads=128", "threads=512"}),
                               .build = build_gated_backward}},
          .reference = {
              .compute = compare_gated_backward,
              .samples = {"rows=3 columns=400", "rows=3 columns=64 up=1 dup=1 activation=gelu dtype=f16",
                          "rows=2 columns=38 activation=gelu_tanh dtype=f32",
                          "rows=3 columns=96 activation=gpt_oss interleaved=1 limit=1"}}};
}

const OperatorRegistration gated_activation_registration("gated_activation", define_gated_activation);
const OperatorRegistration gated_backward_registration("gated_activation_backward",
                                                       define_gated_activation_backward);

}  // namespace
}  // namespace wavesmith::kernels
