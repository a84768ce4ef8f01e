#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace wavesmith::cli {

// The sizes of a product: A is m×k, and B is k×n.
struct Shape {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t batches = 1;

  // These are doubles, so that no shape can overflow them.
  [[nodiscard]] double a_elements() const { return product(m, k); }
  [[nodiscard]] double b_elements() const { return product(k, n); }
  [[nodiscard]] double c_elements() const { return product(m, n); }
  [[nodiscard]] double flops() const { return 2 * c_elements() * static_cast<double>(k); }

  // "MxNxK".
  [[nodiscard]] std::string to_string() const;

 private:
  [[nodiscard]] double product(std::int64_t rows, std::int64_t columns) const {
    return static_cast<double>(batches) * static_cast<double>(rows) * static_cast<double>(columns);
  }
};

// Decimal digits and nothing else, below 2^63.
std::optional<std::int64_t> parse_count(std::string_view text);

// Counts with an `x` between them, as in "128x256". Empty if the text is anything else.
std::vector<std::int64_t> parse_extents(std::string_view text);

// Refuses an array of more elements than any memory holds, so the result is safe to multiply by a byte size.
std::int64_t element_count(std::span<const std::int64_t> extents);

// "(2, 3)", as NumPy prints a shape or an index.
std::string tuple_text(std::span<const std::int64_t> numbers);

// Refuses `what` if it takes more bytes than this computer has. Linux would grant them, and kill us later.
void require_host_memory(double bytes, std::string_view what);

}  // namespace wavesmith::cli
