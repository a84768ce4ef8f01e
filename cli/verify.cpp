#include "verify.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "error_bound.hpp"
#include "shape.hpp"

namespace wavesmith::cli {
namespace {

using Index = std::array<std::int64_t, 3>;

class HostTensor {
 public:
  explicit HostTensor(Tensor tensor) : tensor_(std::move(tensor)), bytes_(tensor_.buffer.bytes()) {
    tensor_.buffer.read(bytes_);
  }

  [[nodiscard]] double at(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    const std::vector<std::int64_t>& strides = tensor_.strides;
    const std::int64_t position =
        tensor_.offset + batch * strides[0] + row * strides[1] + column * strides[2];
    const int size = byte_size(tensor_.buffer.element());
    std::uint64_t bits = 0;
    std::memcpy(&bits, &bytes_[position * size], size);
    return decode(tensor_.buffer.element(), bits);
  }

  // A float holds every input type exactly.
  [[nodiscard]] std::vector<float> row(std::int64_t batch, std::int64_t row) const {
    std::vector<float> values(tensor_.extents[2]);
    for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>(at(batch, row, i));
    return values;
  }

 private:
  Tensor tensor_;
  std::vector<std::byte> bytes_;
};

struct DotProduct {
  double sum = 0;
  double magnitude = 0;
  double reach = 0;  // As ErrorBound defines it.
};

DotProduct dot_product(const std::vector<float>& a, const std::vector<float>& b) {
  DotProduct dot;
  double lowest = 0;
  double highest = 0;
  double largest_chunk = 0;
  for (std::size_t first = 0; first < a.size(); first += ErrorBound::chunk) {
    double chunk = 0;
    for (std::size_t i = first; i < std::min(a.size(), first + ErrorBound::chunk); ++i) {
      const double term = static_cast<double>(a[i]) * b[i];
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

bool agrees(double found, const DotProduct& dot, double bound, Scalar output) {
  if (std::isnan(dot.sum)) return std::isnan(found);
  if (std::isinf(dot.sum)) return found == dot.sum;
  // A sum that leaves f32's range on the way never comes back.
  if (!std::isfinite(found) && dot.magnitude + bound > std::numeric_limits<float>::max()) return true;
  // Rounding keeps order, so this allows for C's precision, its subnormals and its overflow alike.
  const auto rounded = [&](double value) { return decode(output, encode(output, value)); };
  return rounded(dot.sum - bound) <= found && found <= rounded(dot.sum + bound);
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

Verification verify_product(const Device& device, const GemmArguments& product) {
  const Index extents = {product.c.extents[0], product.c.extents[1], product.c.extents[2]};
  const std::int64_t k = product.a.extents[2];
  Verification result = {.elements = element_count(extents)};
  if (result.elements == 0) return result;
  result.sample = affordable_sample(extents, k);
  result.compared = element_count(result.sample);

  const HostTensor a(product.a);
  const HostTensor b_transposed(product.b.transposed());
  const HostTensor c(product.c);
  ErrorBound error_bound(k);
  // The chip truncates each fp8 product of a block of 128 to about 14 bits of the block's sum.
  if (is_fp8(product.a.buffer.element()) && !device.target().is_amd() && !device.is_simulated())
    error_bound.per_magnitude += 0x1p-7;
  const auto pick = [&](int axis, std::int64_t i) {
    return spread(i, result.sample.at(axis), extents.at(axis));
  };
  const auto compare = [&](const Index& index, const DotProduct& dot) {
    const double found = c.at(index[0], index[1], index[2]);
    const double bound = error_bound.of(dot.reach, dot.magnitude);
    if (const double error = std::abs(found - dot.sum); std::isfinite(error))
      result.largest_error = std::max(result.largest_error, error);
    if (agrees(found, dot, bound, product.c.buffer.element())) return;
    if (result.wrong++ == 0) result.first_wrong = {index, found, dot.sum, bound};
  };

  for (std::int64_t h = 0; h < result.sample[0]; ++h) {
    const std::int64_t batch = pick(0, h);
    std::vector<std::vector<float>> rows(result.sample[1]);
    for (std::int64_t i = 0; i < result.sample[1]; ++i) rows[i] = a.row(batch, pick(1, i));
    for (std::int64_t j = 0; j < result.sample[2]; ++j) {
      const std::vector<float> column = b_transposed.row(batch, pick(2, j));
      for (std::int64_t i = 0; i < result.sample[1]; ++i)
        compare({batch, pick(1, i), pick(2, j)}, dot_product(rows[i], column));
    }
  }
  return result;
}

}  // namespace wavesmith::cli
