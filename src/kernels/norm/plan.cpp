// What a norm's arguments must be, what they let a kernel assume, and the launch.
#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "kernels/norm/config.hpp"
#include "wavesmith/runtime/overlap.hpp"

namespace wavesmith {
namespace {

// A launch checks that a view lies in its buffer. Until then its numbers may be anything.
using Wide = __int128;

constexpr std::int64_t max_rows = (1LL << 31) - 1;

// One of the arguments that are present. A weight or a bias has one axis.
struct View {
  std::string_view name;
  Tensor tensor;
  bool is_output = false;

  [[nodiscard]] int element_bytes() const { return byte_size(tensor.buffer.element()); }
  [[nodiscard]] std::int64_t rows() const { return tensor.extents.size() == 2 ? tensor.extents[0] : 1; }
  // These are in bytes.
  [[nodiscard]] Wide start() const { return tensor.buffer.address() + Wide{tensor.offset} * element_bytes(); }
  [[nodiscard]] Wide pitch() const { return rows() > 1 ? Wide{tensor.strides[0]} * element_bytes() : 0; }
};

void check_outputs(const std::vector<View>& views) {
  for (const View& output : views) {
    if (!output.is_output) continue;
    const StridedMemory written = StridedMemory::of(output.tensor);
    check_output(output.name, written);
    for (const View& other : views) {
      if (&other == &output) continue;
      check_output(output.name, written, other.name, StridedMemory::of(other.tensor),
                   other.is_output ? InPlace::refused : InPlace::allowed);
    }
  }
}

void check_matrix(const View& view, const Tensor& x) {
  const Tensor& tensor = view.tensor;
  if (tensor.extents.size() != 2 || tensor.strides.size() != 2) {
    throw Error(
        fmt::format("{} has {} extents and {} strides, and needs two of each.\n  View all the axes "
                    "before the last as one axis of rows.",
                    view.name, tensor.extents.size(), tensor.strides.size()));
  }
  if (tensor.extents != x.extents) {
    throw Error(fmt::format("{} is {} and x is {}; they must be alike.", view.name,
                            fmt::join(tensor.extents, "×"), fmt::join(x.extents, "×")));
  }
  const std::int64_t rows = tensor.extents[0];
  const std::int64_t columns = tensor.extents[1];
  if (rows < 0 || rows > max_rows || columns < 0 || columns > kernels::max_norm_columns) {
    throw Error(fmt::format("a norm takes 0 to {} rows of 0 to {} columns, not {}×{}.", max_rows,
                            kernels::max_norm_columns, rows, columns));
  }
  if (rows == 0 || columns == 0) return;
  if (tensor.buffer.is_null())
    throw Error(fmt::format("{} is {}×{}, and has no buffer.", view.name, rows, columns));
  if (tensor.buffer.element() != x.buffer.element()) {
    throw Error(fmt::format("{} holds {} and x holds {}; they must be alike.", view.name,
                            name_of(tensor.buffer.element()), name_of(x.buffer.element())));
  }
  if (columns > 1 && tensor.strides[1] != 1) {
    throw Error(fmt::format("each row of {} must be contiguous, and its columns are {} elements apart.",
                            view.name, tensor.strides[1]));
  }
}

bool is_empty(const Tensor& x) { return x.extents[0] == 0 || x.extents[1] == 0; }

// In the order of the kernel's parameters.
std::vector<View> checked_views(const NormArguments& arguments) {
  std::vector<View> views = {{"x", arguments.x}, {"y", arguments.y, true}};
  if (arguments.residual) views.push_back({"the residual", *arguments.residual});
  if (arguments.sum) views.push_back({"the sum", *arguments.sum, true});
  for (const View& view : views) check_matrix(view, arguments.x);

  const std::int64_t columns = arguments.x.extents[1];
  for (const auto& [name, buffer] :
       {std::pair("the weight", arguments.weight), {"the bias", arguments.bias}}) {
    if (buffer.is_null()) continue;
    if (buffer.size() != columns)
      throw Error(fmt::format("{} has {} elements, and a row has {}.", name, buffer.size(), columns));
    views.push_back({name, Tensor::dense(buffer, {columns})});
  }
  if (!std::isfinite(arguments.epsilon) || arguments.epsilon < 0)
    throw Error(fmt::format("epsilon must be finite and not negative; it is {}.", arguments.epsilon));
  if (!is_empty(arguments.x)) check_outputs(views);
  return views;
}

void check_presence(std::string_view what, bool is_planned, bool is_given) {
  if (is_planned == is_given) return;
  throw Error(fmt::format("this plan was made {} a {}.\n  Make another from `NormSpec::of` these arguments.",
                          is_planned ? "for" : "without", what));
}

}  // namespace

NormSpec NormSpec::of(Norm kind, const NormArguments& arguments) {
  const std::vector<View> views = checked_views(arguments);
  const auto type_of = [](const Buffer& buffer) {
    return buffer.is_null() ? std::nullopt : std::optional(buffer.element());
  };
  const Scalar element = type_of(arguments.x.buffer).value_or(bf16);
  const std::int64_t columns = arguments.x.extents[1];
  int vector = static_cast<int>(std::gcd<std::int64_t>(16 / byte_size(element), columns));
  for (const View& view : views) {
    while (vector > 1 && (view.start() | view.pitch()) % std::min(16, vector * view.element_bytes()) != 0)
      vector /= 2;
  }
  return {.kind = kind,
          .columns = columns,
          .element = element,
          .vector = vector,
          .weight = type_of(arguments.weight),
          .bias = type_of(arguments.bias),
          .adds_residual = arguments.residual.has_value(),
          .stores_sum = arguments.sum.has_value()};
}

struct NormPlan::State {
  NormSpec spec;
  NormOptions options;
  Program program;
};

NormPlan::NormPlan(const Device& device, const NormSpec& spec, const NormOptions& options)
    : state_(std::make_shared<State>(State{spec,
                                           {kernels::choose_norm_config(spec, options).threads_per_row},
                                           device.load(norm_kernel(device.target(), spec, options))})) {}

const NormOptions& NormPlan::options() const { return state_->options; }
const Kernel& NormPlan::kernel() const { return state_->program.kernel(); }

void NormPlan::run(const NormArguments& arguments, const std::optional<Stream>& stream) const {
  const NormSpec& spec = state_->spec;
  std::vector<View> views = checked_views(arguments);
  if (is_empty(arguments.x)) return;
  if (arguments.x.extents[1] > spec.columns) {
    throw Error(fmt::format(
        "this plan was made for rows of up to {} columns, and these have {}.\n  Raise `columns` in its spec.",
        spec.columns, arguments.x.extents[1]));
  }
  check_presence("weight", spec.weight.has_value(), !arguments.weight.is_null());
  check_presence("bias", spec.bias.has_value(), !arguments.bias.is_null());
  check_presence("residual", spec.adds_residual, arguments.residual.has_value());
  check_presence("sum", spec.stores_sum, arguments.sum.has_value());

  std::vector<Argument> list = {arguments.epsilon};
  for (View& view : views) list.emplace_back(std::move(view.tensor));
  // AMD's grid has under 2³² threads along an axis, so many blocks are folded into two.
  const std::int64_t blocks =
      ceil_div(arguments.x.extents[0], kernel().options().threads / options().threads_per_row);
  const std::int64_t folds = ceil_div(blocks, 1 << 16);
  state_->program.launch({.blocks = {ceil_div(blocks, folds), folds}, .stream = stream}, list);
}

void norm(const Device& device, Norm kind, const NormArguments& arguments, const NormOptions& options) {
  NormPlan(device, NormSpec::of(kind, arguments), options).run(arguments);
  device.synchronize();
}

}  // namespace wavesmith
