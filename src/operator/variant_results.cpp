#include "operator/variant_results.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include <fmt/core.h>

#include "wavesmith/support/error.hpp"

namespace wavesmith::detail {
namespace {

std::vector<std::byte> content_of(const Buffer& buffer) {
  std::vector<std::byte> bytes(buffer.bytes());
  buffer.read(bytes);
  return bytes;
}

// The median of the magnitudes that are finite and not 0. Unlike the largest, no outlier sets it.
double usual_magnitude(std::span<const double> values) {
  constexpr std::size_t most_samples = 1 << 16;
  std::vector<double> magnitudes;
  // An odd step, so that it does not keep to one column.
  for (std::size_t i = 0; i < values.size(); i += (values.size() / most_samples) | 1) {
    if (std::isfinite(values[i]) && values[i] != 0) magnitudes.push_back(std::abs(values[i]));
  }
  if (magnitudes.empty()) return 0;
  const auto middle = magnitudes.begin() + (std::ssize(magnitudes) - 1) / 2;
  std::ranges::nth_element(magnitudes, middle);
  return *middle;
}

bool are_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// One argument, as two variants leave it.
class ArgumentComparison {
 public:
  ArgumentComparison(const VariantResult& first, const VariantResult& other, std::size_t index,
                     double tolerance, const std::function<std::vector<Argument>()>& fresh_arguments)
      : first_(first),
        other_(other),
        index_(index),
        tolerance_(tolerance),
        fresh_arguments_(fresh_arguments) {}

  void require_same() const {
    const Scalar element = buffer_in(first_.arguments).element();
    const std::vector<std::byte> left = content_of(buffer_in(first_.arguments));
    const std::vector<std::byte> right = content_of(buffer_in(other_.arguments));
    if (left == right) return;
    if (!is_float(element)) refuse_integers(element, left, right);
    const std::vector<double> a = decode(element, left), b = decode(element, right);
    require_close(a, b);
    require_none_skipped(a, b);
  }

  // The argument may hold the right result already, as after an earlier run. If no kernel reads it, it may
  // hold anything, so both run again with every bit flipped. What is as it was both times is never written.
  void require_same_elements_written() const {
    const std::vector<std::byte> before = content_of(buffer_in(fresh_arguments_()));
    std::vector<std::byte> flipped = before;
    for (std::byte& byte : flipped) byte = ~byte;
    const std::size_t size = byte_size(buffer_in(first_.arguments).element());
    const auto find_unwritten = [&](const VariantResult& result) {
      const std::vector<std::byte> once = content_of(buffer_in(result.arguments));
      const std::vector<std::byte> again = content_of(run_again(result, flipped));
      std::vector<bool> unwritten(before.size() / size, true);
      for (std::size_t i = 0; i < before.size(); ++i) {
        if (once[i] != before[i] || again[i] != flipped[i]) unwritten[i / size] = false;
      }
      return unwritten;
    };
    const std::vector<bool> by_first = find_unwritten(first_), by_other = find_unwritten(other_);
    const auto place = std::mismatch(by_first.begin(), by_first.end(), by_other.begin()).first;
    if (place == by_first.end()) return;
    throw Error(
        fmt::format("variant \"{}\" never writes element {} of argument {}, and \"{}\" does.\n  Fix one, or "
                    "have its `when` refuse these arguments. If both are right, unset `tolerance`.",
                    (*place ? first_ : other_).variant, place - by_first.begin(), index_ + 1,
                    (*place ? other_ : first_).variant));
  }

 private:
  [[nodiscard]] Buffer buffer_in(std::span<const Argument> arguments) const {
    return memory_of(arguments[index_]).value_or(Tensor()).buffer;
  }

  [[nodiscard]] Buffer run_again(const VariantResult& result, std::span<const std::byte> content) const {
    const std::vector<Argument> arguments = fresh_arguments_();
    buffer_in(arguments).write(content);
    result.run(arguments);
    return buffer_in(arguments);
  }

  template <typename Number>
  [[noreturn]] void refuse(std::size_t element, Number a, Number b, std::string_view detail = "") const {
    throw Error(fmt::format(
        "variants \"{}\" and \"{}\" leave {} and {} in element {} of argument {}{}.\n  Fix one, or have its "
        "`when` refuse these arguments. If both are right, raise or unset `tolerance`.",
        first_.variant, other_.variant, a, b, element, index_ + 1, detail));
  }

  // Doubles would lose the low bits of large integers.
  [[noreturn]] void refuse_integers(Scalar element, std::span<const std::byte> left,
                                    std::span<const std::byte> right) const {
    const int size = byte_size(element), unused_bits = 64 - 8 * size;
    const std::size_t place = (std::ranges::mismatch(left, right).in1 - left.begin()) / size;
    std::uint64_t a = 0, b = 0;
    std::memcpy(&a, &left[place * size], size);
    std::memcpy(&b, &right[place * size], size);
    if (!is_signed_integer(element)) refuse(place, a, b);
    refuse(place, static_cast<std::int64_t>(a << unused_bits) >> unused_bits,
           static_cast<std::int64_t>(b << unused_bits) >> unused_bits);
  }

  // An element that cancels to nearly 0 has the error of its terms, which its neighbours' size stands for.
  void require_close(std::span<const double> a, std::span<const double> b) const {
    constexpr std::size_t neighbours = 64;
    const double usual = std::min(usual_magnitude(a), usual_magnitude(b));
    for (std::size_t i = 0; i < a.size(); ++i) {
      if (are_same(a[i], b[i])) continue;
      const double gap = std::abs(a[i] - b[i]);
      if (!std::isfinite(gap)) refuse(i, a[i], b[i]);
      if (gap <= tolerance_ * std::max({std::abs(a[i]), std::abs(b[i]), usual})) continue;
      const std::size_t start = i - i % neighbours;
      if (gap > tolerance_ * usual_magnitude(a.subspan(start, std::min(neighbours, a.size() - start))))
        refuse(i, a[i], b[i]);
    }
  }

  // A small element that one variant left as it was may have been skipped, or computed to be just that. A
  // second run, with NaN there, tells which.
  void require_none_skipped(std::span<const double> a, std::span<const double> b) const {
    const Buffer original = buffer_in(fresh_arguments_());
    const std::vector<double> before = original.values();
    std::vector<double> marked = before, changes(a.size());
    std::vector<std::size_t> suspects;
    for (std::size_t i = 0; i < a.size(); ++i) {
      changes[i] = std::max(std::abs(a[i] - before[i]), std::abs(b[i] - before[i]));
      if (are_same(a[i], b[i]) || (a[i] != before[i] && b[i] != before[i])) continue;
      suspects.push_back(i);
      marked[i] = NAN;
    }
    if (suspects.empty()) return;
    const std::vector<std::byte> content = encode(original.element(), marked);
    const std::vector<double> a_again = run_again(first_, content).values(),
                              b_again = run_again(other_, content).values();
    const double usual_change = usual_magnitude(changes);
    const auto is_one_rounding = [&](std::size_t i) {
      const std::array midway = {(a[i] + b[i]) / 2};
      const double rounded = decode(original.element(), encode(original.element(), midway)).front();
      return rounded == a[i] || rounded == b[i];
    };
    for (const std::size_t i : suspects) {
      // NaN stays in both if they update it in place. Then it is the changes that must agree.
      const bool differs = std::isnan(a_again[i]) && std::isnan(b_again[i])
                               ? changes[i] > tolerance_ * usual_change && !is_one_rounding(i)
                               : std::isnan(a_again[i]) != std::isnan(b_again[i]);
      if (differs) refuse(i, a[i], b[i], ", which only one of them changes");
    }
  }

  const VariantResult& first_;
  const VariantResult& other_;
  std::size_t index_;
  double tolerance_;
  const std::function<std::vector<Argument>()>& fresh_arguments_;
};

}  // namespace

std::optional<Tensor> memory_of(const Argument& argument) {
  std::optional<Tensor> memory;
  if (const auto* tensor = std::get_if<Tensor>(&argument)) memory = *tensor;
  if (const auto* buffer = std::get_if<Buffer>(&argument)) memory = Tensor::dense(*buffer, {buffer->size()});
  return memory && !memory->is_empty() ? memory : std::nullopt;
}

void require_same_results(const VariantResult& first, const VariantResult& other, double tolerance,
                          const std::function<std::vector<Argument>()>& fresh_arguments,
                          const std::vector<bool>& is_read) {
  for (std::size_t index = 0; index < first.arguments.size(); ++index) {
    if (!memory_of(first.arguments[index])) continue;
    const ArgumentComparison comparison(first, other, index, tolerance, fresh_arguments);
    comparison.require_same();
    if (!is_read[index]) comparison.require_same_elements_written();
  }
}

}  // namespace wavesmith::detail
