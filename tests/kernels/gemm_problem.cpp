#include "kernels/gemm_problem.hpp"

#include <cmath>

#include <fmt/format.h>

namespace wavesmith::test {
namespace {

// What an element holds that must be neither read nor kept.
double poison_for(Scalar element) { return is_float(element) ? NAN : 111; }

}  // namespace

HostMatrix::HostMatrix(const Device& device, Scalar element, std::array<std::int64_t, 3> extents,
                       Storage storage, const std::function<double()>& next) {
  const auto [batches, rows, columns] = extents;
  const std::int64_t outer = storage.transposed ? columns : rows;
  const std::int64_t inner = storage.transposed ? rows : columns;
  const std::int64_t pitch = inner * storage.step + storage.padding;
  const std::int64_t batch_stride = storage.one_batch ? 0 : outer * pitch;
  tensor = {.extents = {batches, rows, columns},
            .strides = {batch_stride, storage.backwards ? -pitch : pitch, storage.step},
            .offset = storage.offset + (storage.backwards ? (outer - 1) * pitch : 0)};
  if (storage.transposed) std::swap(tensor.strides[1], tensor.strides[2]);
  if (batches * rows * columns > 0) {
    values.resize(
        storage.offset + (batches - 1) * batch_stride + (outer - 1) * pitch + (inner - 1) * storage.step + 1,
        poison_for(element));
  }
  for (std::int64_t i = 0; i < batches * rows * columns; ++i)
    values[index(i / columns / rows, i / columns % rows, i % columns)] = next();
  tensor.buffer = device.upload(element, values);
}

std::string GemmProblem::describe() const {
  const auto stored = [](const Storage& s) {
    return fmt::format("{{{}, {}, {}, {}, {}, {}}}", s.transposed, s.padding, s.step, s.offset, s.backwards,
                       s.one_batch);
  };
  return fmt::format(
      "{}×({}×{}×{}) {} to {}, A {}, B {}, C {}, bias {}, alpha {}, beta {}, scalings {} and {}, fast {}, "
      "epilogue {}, gated {}, groups ({})",
      batches, m, n, k, name_of(input), name_of(output), stored(a), stored(b), stored(c),
      bias ? name_of(*bias) : "none", alpha, beta, static_cast<int>(a_scaling), static_cast<int>(b_scaling),
      fast_fp8_sums, has_epilogue, gated, fmt::join(group_sizes, ", "));
}

namespace {

// Stored with the operand's own axis first, like the weights.
struct HostScales {
  HostScales(const Device& device, Scaling kind, std::int64_t batches, std::int64_t rows, std::int64_t k,
             std::mt19937& random)
      : scaling(kind),
        matrix(device, f32,
               {batches, scaling <= Scaling::tensor ? 1 : ceil_div(rows, scaling == Scaling::block ? 128 : 1),
                scaling < Scaling::row_block ? 1 : ceil_div(k, 128)},
               {.transposed = random() % 2 == 0, .padding = 1},
               [&] { return scaling == Scaling::none ? 1 : 1 << random() % 3; }) {}

  [[nodiscard]] double at(std::int64_t batch, std::int64_t row, std::int64_t k) const {
    return matrix.values[matrix.index(
        batch, scaling <= Scaling::tensor ? 0 : row / (scaling == Scaling::block ? 128 : 1),
        scaling < Scaling::row_block ? 0 : k / 128)];
  }
  [[nodiscard]] GemmScales argument(bool of_b) const {
    return scaling == Scaling::none ? GemmScales{}
                                    : GemmScales{scaling, of_b ? matrix.tensor.transposed() : matrix.tensor};
  }

  Scaling scaling;
  HostMatrix matrix;
};

Epilogue telling_epilogue(bool gated) {
  const auto function = [](const EpilogueValues& v) {
    const Value sum = v.x + v.inputs[0] + cast(v.row % 3 + 4 * (v.column % 5), v.x.type().element);
    return v.up.empty() ? sum : sum - 2.0F * v.up;
  };
  return {function, 1, gated};
}

Tensor without_batch_axis(Tensor tensor) {
  tensor.extents.erase(tensor.extents.begin());
  tensor.strides.erase(tensor.strides.begin());
  return tensor;
}

// The same shapes in other memory, which holds zeros and starts `shift` bytes into its allocation.
GemmArguments elsewhere(const Device& device, GemmArguments arguments, int shift) {
  std::vector buffers = {&arguments.a.buffer,
                         &arguments.b.buffer,
                         &arguments.c.buffer,
                         &arguments.bias,
                         &arguments.a_scales.values.buffer,
                         &arguments.b_scales.values.buffer,
                         &arguments.group_sizes};
  for (Tensor& input : arguments.inputs) buffers.push_back(&input.buffer);
  for (Buffer* buffer : buffers) {
    if (buffer->is_null()) continue;
    const Buffer zeros = device.upload(std::vector<std::uint8_t>(shift + buffer->bytes()));
    *buffer = zeros.slice(shift, buffer->bytes()).as(buffer->element());
  }
  return arguments;
}

}  // namespace

testing::AssertionResult GemmProblem::is_exact_on(const Device& device) const {
  std::mt19937 random(seed);
  // Hopper's fp8 sums keep 14 bits or so.
  const int reach = fast_fp8_sums ? 1 : 3;
  const auto small = [&] { return static_cast<double>(random() % (2 * reach + 1)) - reach; };
  const bool grouped = !group_sizes.empty();
  const std::int64_t outer = grouped ? 1 : batches, width = gated ? n / 2 : n;
  const HostMatrix left(device, input, {outer, m, k}, a, small);
  const HostMatrix right(device, input, {batches, k, n}, b, small);
  HostMatrix result(device, output, {outer, m, width}, c,
                    [&] { return beta != 0 ? small() : poison_for(output); });
  const HostMatrix shift(device, bias.value_or(f32), {grouped ? batches : 1, 1, n}, {},
                         [&] { return bias ? small() : 0; });
  const HostMatrix extra(device, bf16, {outer, has_epilogue ? m : 0, width}, {.padding = c.padding}, small);
  const HostScales left_scales(device, a_scaling, outer, m, k, random),
      right_scales(device, b_scaling, batches, n, k, random);
  const auto like_c = [&](const Tensor& tensor) { return grouped ? without_batch_axis(tensor) : tensor; };
  GemmArguments arguments{like_c(left.tensor),
                          right.tensor,
                          like_c(result.tensor),
                          bias ? shift.tensor.buffer : Buffer(),
                          alpha,
                          beta,
                          left_scales.argument(false),
                          right_scales.argument(true)};
  if (has_epilogue) arguments.inputs = {like_c(extra.tensor)};
  if (grouped) arguments.group_sizes = device.upload(group_sizes);
  GemmOptions chosen = options;
  const auto failure = [&] {
    return testing::AssertionFailure() << describe() << "\n" << chosen.to_string() << "\n";
  };
  try {
    GemmSpec spec = GemmSpec::of(arguments, has_epilogue ? telling_epilogue(gated) : Epilogue());
    spec.fast_fp8_sums = fast_fp8_sums;
    spec.tf32 = tf32;
    if (run) {
      run(spec, options, arguments);
    } else {
      const std::vector<GemmCandidate> candidates =
          rank_gemm(device.target(), spec, options, device.compute_units()).candidates;
      chosen = candidates.at(choose ? choose(candidates.size()) : 0).options;
      const GemmPlan plan(device, spec, chosen);
      if (plan.options() != chosen) return failure() << "the plan took " << plan.options().to_string();
      if (first_run_shift) {
        const GemmArguments first = elsewhere(device, arguments, *first_run_shift);
        plan.run(first);
        device.synchronize();
      }
      plan.run(arguments);
    }
    device.synchronize();
  } catch (const Error& error) {
    return failure() << error.what();
  }

  const auto linear = [&](std::int64_t batch, std::int64_t group, std::int64_t row, std::int64_t column) {
    const std::int64_t a_step = left.tensor.strides[2], b_step = right.tensor.strides[1];
    double total = 0;
    for (std::int64_t first = 0; first < k; first += 128) {
      const double* from_a = &left.values[left.index(batch, row, first)];
      const double* from_b = &right.values[right.index(group, first, column)];
      double sum = 0;
      for (std::int64_t j = 0, count = std::min<std::int64_t>(128, k - first); j < count; ++j)
        sum += from_a[j * a_step] * from_b[j * b_step];
      total += sum * left_scales.at(batch, row, first) * right_scales.at(group, column, first);
    }
    return alpha * total + shift.values[(grouped ? group * n : 0) + column];
  };
  std::int64_t first_row = 0;
  for (std::int64_t group = 0; group < batches; ++group) {
    const std::int64_t batch = grouped ? 0 : group, rows = grouped ? group_sizes[group] : m;
    for (std::int64_t i = 0; i < rows * width; ++i) {
      const std::int64_t row = first_row + i / width, column = i % width;
      double& cell = result.values[result.index(batch, row, column)];
      double value = linear(batch, group, row, column) + (beta != 0 ? beta * cell : 0);
      if (gated) value -= 2 * linear(batch, group, row, width + column);
      if (has_epilogue)
        value +=
            extra.values[extra.index(batch, row, column)] + static_cast<double>(row % 3 + 4 * (column % 5));
      cell = decode(output, encode(output, value));
    }
    if (grouped) first_row += rows;
  }
  const std::vector<double> actual = result.tensor.buffer.values();
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == result.values[i] || (std::isnan(actual[i]) && std::isnan(result.values[i]))) continue;
    return failure() << "element " << i << " of C's buffer is " << actual[i] << ", not " << result.values[i];
  }
  return testing::AssertionSuccess();
}

Tensor filled(const Device& device, Scalar element, std::int64_t rows, std::int64_t columns, double value) {
  return Tensor::dense(device.upload(element, std::vector(rows * columns, value)), {rows, columns});
}

Tensor normal_random(const Device& device, std::int64_t rows, std::int64_t columns, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  std::vector<double> values(rows * columns);
  for (double& value : values) value = normal(random);
  return Tensor::dense(device.upload(bf16, values), {rows, columns});
}

testing::AssertionResult all_equal(const Buffer& buffer, double expected) {
  const std::vector<double> values = buffer.values();
  if (values.empty()) return testing::AssertionFailure() << "the buffer is empty";
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] != expected)
      return testing::AssertionFailure() << "element " << i << " is " << values[i] << ", not " << expected;
  }
  return testing::AssertionSuccess();
}

}  // namespace wavesmith::test
