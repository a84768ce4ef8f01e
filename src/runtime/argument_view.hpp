#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "wavesmith/runtime/overlap.hpp"
#include "wavesmith/runtime/program.hpp"

namespace wavesmith::detail {

inline constexpr int max_rank = 5;

// An argument of a launch, flat, so that making another from it allocates nothing. It owns no memory.
struct ArgumentView {
  enum class Kind : std::uint8_t { number, buffer, tensor };  // As in `Argument`.

  ArgumentView() = default;
  explicit ArgumentView(const Argument& argument);
  explicit ArgumentView(const Buffer& buffer);
  explicit ArgumentView(const Tensor& tensor);

  static Kind kind_of(const Parameter& parameter);
  static const char* describe(Kind kind) {
    return std::array{"a number", "a Buffer", "a Tensor"}.at(static_cast<int>(kind));
  }

  [[nodiscard]] bool is_null() const { return context == nullptr; }
  [[nodiscard]] std::uint64_t address() const {
    return start + static_cast<std::uint64_t>(offset) * byte_size(element);
  }
  // The address by which overlaps are found.
  [[nodiscard]] std::uint64_t place() const { return address() + alias_shift; }
  // These four need a `rank` of at most `max_rank`.
  [[nodiscard]] std::span<const std::int64_t> own_extents() const { return std::span(extents).first(rank); }
  [[nodiscard]] std::span<const std::int64_t> own_strides() const { return std::span(strides).first(rank); }
  [[nodiscard]] bool is_empty() const { return std::ranges::count(own_extents(), 0) > 0; }
  [[nodiscard]] StridedMemory memory() const {
    const std::int64_t run_length = kind == Kind::buffer ? size : 1;
    return {place(), byte_size(element), own_extents(), own_strides(), is_null() ? 0 : run_length};
  }

  // Puts axes of one element in front. Axes that are too many are dropped, so that the view is safe to read
  // until it is refused.
  void fit_to_rank(std::size_t wanted);

  Kind kind = Kind::number;
  Literal number = 0;

  const void* context = nullptr;  // Of the device that has the buffer.
  Scalar element = u8;
  std::uint64_t start = 0;
  std::int64_t size = 0;
  std::uint64_t alias_shift = 0;  // See `Allocation`.

  std::int64_t offset = 0;
  std::size_t rank = 0;
  std::size_t stride_count = 0;
  std::size_t given_rank = 0;  // Before `fit_to_rank`.
  std::array<std::int64_t, max_rank> extents{};
  std::array<std::int64_t, max_rank> strides{};

 private:
  void take(const Buffer& buffer);
  void take(const Tensor& tensor);
};

}  // namespace wavesmith::detail
