#include "attention/problem.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "messages.hpp"
#include "shape.hpp"

namespace wavesmith::cli {
namespace {

constexpr std::int64_t most_compared_heads = 16;
constexpr std::int64_t most_products = 1 << 27;

// Up to `most` of the numbers below `count`, the first and the last among them.
std::vector<std::int64_t> spread(std::int64_t count, std::int64_t most) {
  const std::int64_t taken = std::min(count, std::max<std::int64_t>(most, 2));
  std::vector<std::int64_t> numbers(taken);
  for (std::int64_t i = 1; i < taken; ++i) numbers[i] = i * (count - 1) / (taken - 1);
  return numbers;
}

std::vector<double> head_of(const Tensor& tensor, std::int64_t head) {
  const std::int64_t elements = tensor.extents[2] * tensor.extents[3];
  return elements == 0 ? std::vector<double>() : tensor.buffer.slice(head * elements, elements).values();
}

std::vector<double> head_of(const NpyArray& array, std::int64_t head) {
  std::vector<double> values(array.header.extents[2] * array.header.extents[3]);
  for (std::int64_t i = 0; i < std::ssize(values); ++i)
    values[i] = static_cast<double>(array.value(head * std::ssize(values) + i));
  return values;
}

struct ExactRow {
  std::vector<double> values;
  std::vector<double> bounds;
};

// One query's output. The bound allows for the f32 sums behind the scores, for rounding each weight and then
// the output to the element type, and for f16's weights below its normal range.
ExactRow exact_row(std::span<const double> query, std::span<const double> keys,
                   std::span<const double> values, double scale, Scalar element) {
  const std::size_t size = query.size();
  std::vector<double> weights(keys.size() / size);
  double largest = -std::numeric_limits<double>::infinity();
  double score_error = 0;
  for (std::size_t key = 0; key < weights.size(); ++key) {
    double magnitude = 0;
    for (std::size_t i = 0; i < size; ++i) {
      const double product = query[i] * keys[key * size + i] * scale;
      weights[key] += product;
      magnitude += std::abs(product);
    }
    largest = std::max(largest, weights[key]);
    score_error = std::max(score_error, 0x1p-21 * magnitude);
  }
  double sum = 0;
  for (double& weight : weights) sum += weight = std::exp(weight - largest);

  const double roundoff = element == bf16 ? 0x1p-8 : 0x1p-11;
  const double smallest = element == bf16 ? 0x1p-126 : 0x1p-25;
  const double relative = roundoff + std::expm1(2 * score_error) + 0x1p-16;
  ExactRow row{std::vector<double>(size), std::vector<double>(size, smallest)};
  for (std::size_t key = 0; key < weights.size(); ++key) {
    for (std::size_t i = 0; i < size; ++i) {
      const double value = values[key * size + i] / sum;
      row.values[i] += weights[key] * value;
      row.bounds[i] += (weights[key] * relative + smallest) * std::abs(value);
    }
  }
  for (std::size_t i = 0; i < size; ++i) row.bounds[i] += roundoff * std::abs(row.values[i]);
  return row;
}

}  // namespace

double AttentionShape::elements() const {
  const auto real = [](std::int64_t count) { return static_cast<double>(count); };
  return 2 * real(batch) * real(head_size) * (real(heads) * real(queries) + real(key_heads) * real(keys));
}

AttentionSpec AttentionProblem::spec() const {
  element_count(shape.query_extents());
  element_count(shape.key_extents());
  const Tensor q = Tensor::dense({}, shape.query_extents());
  const Tensor k = Tensor::dense({}, shape.key_extents());
  AttentionSpec result = AttentionSpec::of({q, k, k, q});
  result.element = element;
  return result;
}

AttentionArguments AttentionProblem::random_arguments(const Device& device, const RandomFill& random,
                                                      int set) const {
  const auto input = [&](const std::vector<std::int64_t>& extents, int which) {
    return Tensor::dense(random.make(element_count(extents), 3 * set + which), extents);
  };
  return {
      input(shape.query_extents(), 0), input(shape.key_extents(), 1), input(shape.key_extents(), 2),
      Tensor::dense(device.allocate(element, element_count(shape.query_extents())), shape.query_extents())};
}

double AttentionProblem::flops() const {
  const auto queries = static_cast<double>(shape.queries);
  const auto keys = static_cast<double>(shape.keys);
  const double side = std::min(queries, keys);
  const double scores = is_causal() ? side * keys - side * side / 2 : queries * keys;
  return 4 * scores * static_cast<double>(shape.batch * shape.heads * shape.head_size);
}

std::string AttentionProblem::shape_text() const {
  std::string text = fmt::format("{}x{}x{}x{}", shape.batch, shape.heads, shape.queries, shape.head_size);
  if (shape.key_heads != shape.heads) text += fmt::format(", key heads {}", shape.key_heads);
  if (shape.keys != shape.queries) text += fmt::format(", keys {}", shape.keys);
  return is_causal() ? text + ", causal" : text;
}

std::string AttentionProblem::configuration_text() const {
  return fmt::format("tile {}x{}, stages {}", options.tile_queries, options.tile_keys, options.stages);
}

std::string AttentionVerification::Mismatch::to_string() const {
  return fmt::format("element {} is {}, and should be {} within {:.3g}", tuple_text(index), found, exact,
                     bound);
}

AttentionVerification verify_attention(const AttentionProblem& problem, const AttentionArguments& arguments,
                                       std::span<const NpyArray> originals) {
  const AttentionShape& shape = problem.shape;
  const std::int64_t size = shape.head_size;
  const double scale = arguments.scale.value_or(1 / std::sqrt(static_cast<double>(size)));
  const std::int64_t affordable_rows = most_products / std::max<std::int64_t>(shape.keys * size, size);
  const bool affords_all = shape.batch * shape.heads * shape.queries <= affordable_rows;
  const std::vector<std::int64_t> heads = spread(shape.queries > 0 ? shape.batch * shape.heads : 0,
                                                 affords_all ? affordable_rows : most_compared_heads);
  AttentionVerification result{.elements = element_count(shape.query_extents())};
  for (const std::int64_t head : heads) {
    const std::int64_t key_head = head / (shape.heads / shape.key_heads);
    const std::vector<double> q = head_of(arguments.q, head), o = head_of(arguments.o, head);
    const std::vector<double> k = head_of(arguments.k, key_head), v = head_of(arguments.v, key_head);
    std::vector<std::vector<double>> given;
    for (const NpyArray& array : originals) given.push_back(head_of(array, given.empty() ? head : key_head));
    for (const std::int64_t query : spread(shape.queries, affordable_rows / std::ssize(heads))) {
      const std::int64_t seen = problem.is_causal()
                                    ? std::max<std::int64_t>(query + 1 + shape.keys - shape.queries, 0)
                                    : shape.keys;
      const auto row_of = [&](std::span<const double> queries, std::span<const double> keys,
                              std::span<const double> values) {
        return exact_row(queries.subspan(query * size, size), keys.first(seen * size), values, scale,
                         problem.element);
      };
      const ExactRow row = row_of(q, k, v);
      const std::vector<double> wanted =
          given.empty() ? row.values : row_of(given[0], given[1], given[2]).values;
      for (std::int64_t i = 0; i < size; ++i, ++result.compared) {
        const double found = o[query * size + i];
        if (const double missed_by = std::abs(found - wanted[i]); std::isfinite(missed_by))
          result.largest_error = std::max(result.largest_error, missed_by);
        const double error = std::abs(found - row.values[i]);
        if (std::isfinite(row.values[i]) ? error <= row.bounds[i] : !std::isfinite(found)) continue;
        if (result.wrong++ == 0)
          result.first_wrong = {
              {head / shape.heads, head % shape.heads, query, i}, found, row.values[i], row.bounds[i]};
      }
    }
  }
  return result;
}

}  // namespace wavesmith::cli
