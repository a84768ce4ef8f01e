#include "verify.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "error_bound.hpp"
#include "shape.hpp"
#include "wavesmith/support/conversion.hpp"

namespace wavesmith::cli {
namespace {

using Index = std::array<std::int64_t, 3>;

// It has the range for any product of two doubles, and 11 more bits than they have.
using Wide = long double;

NpyArray download(const Buffer& buffer) {
  NpyArray array{{.element = buffer.element()}, std::string(buffer.bytes(), '\0')};
  buffer.read(std::as_writable_bytes(std::span(array.data)));
  return array;
}

// An array's elements, as they lie in a tensor.
struct HostTensor {
  [[nodiscard]] Wide at(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    const std::vector<std::int64_t>& strides = tensor.strides;
    return array.value(tensor.offset + batch * strides[0] + row * strides[1] + column * strides[2]);
  }

  template <typename Number>
  [[nodiscard]] std::vector<Number> row(std::int64_t batch, std::int64_t row) const {
    std::vector<Number> values(tensor.extents[2]);
    for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = static_cast<Number>(at(batch, row, i));
    return values;
  }

  const NpyArray& array;
  Tensor tensor;
};

struct DotProduct {
  Wide sum = 0;
  Wide magnitude = 0;
  Wide reach = 0;  // As ErrorBound defines it.
};

DotProduct dot_product(const std::vector<double>& a, const std::vector<double>& b) {
  DotProduct dot;
  Wide lowest = 0;
  Wide highest = 0;
  Wide largest_chunk = 0;
  for (std::size_t first = 0; first < a.size(); first += ErrorBound::chunk) {
    Wide chunk = 0;
    for (std::size_t i = first; i < std::min(a.size(), first + ErrorBound::chunk); ++i) {
      const Wide term = static_cast<Wide>(a[i]) * b[i];
      dot.sum += term;
      chunk += std::abs(term);
    }
    dot.magnitude += chunk;
    lowest = std::min(lowest, dot.sum);
    highest = std::max(highest, dot.sum);
    largest_chunk = std::max(largest_chunk, chunk);
  }
  dot.reach = std::min(dot.magnitude, highest - lowest + 2 * largest_chunk);
  return dot;
}

bool agrees(Wide found, const DotProduct& dot, Wide bound, Scalar accumulator, Scalar output) {
  if (std::isnan(dot.sum)) return std::isnan(found);
  if (std::isinf(dot.sum)) return found == dot.sum;
  // A sum that leaves the accumulator's range on the way never comes back.
  if (!std::isfinite(found) && dot.magnitude + bound > largest_value(accumulator)) return true;
  // Rounding keeps order, so this allows for C's precision, its subnormals and its overflow alike.
  const auto rounded = [&](Wide value) { return decode(output, encode(output, static_cast<double>(value))); };
  return rounded(dot.sum - bound) <= found && found <= rounded(dot.sum + bound);
}

// What a GPU's fp8 instruction may lose, as a part of Σ|a·b|. It aligns up to 128 products with the largest,
// and truncates them: Hopper to about 14 bits of their sum, and gfx950 to 13 bits below the largest's
// exponent.
double lost_by_fp8(const Device& device) {
  if (device.is_simulated() || device.target().chip == Chip::gfx942) return 0;
  return device.target().is_amd() ? 0x1p-6 : 0x1p-7;
}

Index affordable_sample(Index counts, std::int64_t k) {
  constexpr double most_multiplications = 1 << 30;
  constexpr double cost_of_decoding = 12;
  const auto cost = [&] {
    const auto rows = static_cast<double>(counts[1]);
    const auto columns = static_cast<double>(counts[2]);
    return static_cast<double>(counts[0]) * (static_cast<double>(k) + 4 * cost_of_decoding) *
           (rows * columns + cost_of_decoding * (rows + columns));
  };
  while (cost() > most_multiplications && std::ranges::max(counts) > 2) {
    std::int64_t& largest = *std::ranges::max_element(counts);
    largest -= ceil_div(largest, 7);  // Not a half, or the sample would fall in step with the tiles.
  }
  return counts;
}

// The `i`th of `count` indices that are spread from 0 to `extent` - 1.
std::int64_t spread(std::int64_t i, std::int64_t count, std::int64_t extent) {
  if (count == extent) return i;
  return std::llround(static_cast<double>(i) / static_cast<double>(count - 1) *
                      static_cast<double>(extent - 1));
}

}  // namespace

Verification verify_product(const Device& device, const GemmArguments& product,
                            std::span<const NpyArray> originals) {
  const Index extents = {product.c.extents[0], product.c.extents[1], product.c.extents[2]};
  const std::int64_t k = product.a.extents[2];
  Verification result = {.elements = element_count(extents)};
  if (result.elements == 0) return result;
  result.sample = affordable_sample(extents, k);
  result.compared = element_count(result.sample);

  const std::array arrays = {download(product.a.buffer), download(product.b.buffer),
                             download(product.c.buffer)};
  const HostTensor a{arrays[0], product.a};
  const HostTensor b_transposed{arrays[1], product.b.transposed()};
  const HostTensor c{arrays[2], product.c};
  const Scalar accumulator = GemmSpec::of(product).accumulator();
  ErrorBound error_bound(k, accumulator);
  if (is_fp8(product.a.buffer.element()) && accumulator == f32)
    error_bound.per_magnitude += lost_by_fp8(device);
  const auto pick = [&](int axis, std::int64_t i) {
    return spread(i, result.sample.at(axis), extents.at(axis));
  };
  // Calls `visit` with each sampled index, and with its row of A and its column of B.
  const auto for_each_sample = [&]<typename Number>(Number /*type*/, const HostTensor& left,
                                                    const HostTensor& right, const auto& visit) {
    for (std::int64_t h = 0; h < result.sample[0]; ++h) {
      const std::int64_t batch = pick(0, h);
      std::vector<std::vector<Number>> rows(result.sample[1]);
      for (std::int64_t i = 0; i < result.sample[1]; ++i) rows[i] = left.row<Number>(batch, pick(1, i));
      for (std::int64_t j = 0; j < result.sample[2]; ++j) {
        const std::vector<Number> column = right.row<Number>(batch, pick(2, j));
        for (std::int64_t i = 0; i < result.sample[1]; ++i)
          visit(Index{batch, pick(1, i), pick(2, j)}, rows[i], column);
      }
    }
  };
  const auto measure = [&](const Index& index, Wide exact) {
    if (!std::isfinite(exact)) return;
    const auto error = static_cast<double>(std::abs(c.at(index[0], index[1], index[2]) - exact));
    result.largest_error = std::max(result.largest_error, std::isnan(error) ? HUGE_VAL : error);
  };

  for_each_sample(0.0, a, b_transposed, [&](const Index& index, const auto& row, const auto& column) {
    const DotProduct dot = dot_product(row, column);
    if (originals.empty()) measure(index, dot.sum);
    const Wide found = c.at(index[0], index[1], index[2]);
    const Wide bound = error_bound.of(dot.reach, dot.magnitude);
    if (agrees(found, dot, bound, accumulator, product.c.buffer.element()) || result.wrong++ > 0) return;
    result.first_wrong = {index, static_cast<double>(found), static_cast<double>(dot.sum),
                          static_cast<double>(bound)};
  });
  if (originals.empty()) return result;
  for_each_sample(Wide(), {originals[0], a.tensor}, {originals[1], b_transposed.tensor},
                  [&](const Index& index, const auto& row, const auto& column) {
                    measure(index, std::inner_product(row.begin(), row.end(), column.begin(), Wide()));
                  });
  return result;
}

}  // namespace wavesmith::cli
