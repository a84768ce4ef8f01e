#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "wavesmith/support/scalar.hpp"

namespace wavesmith::detail {
struct Allocation;
struct RuntimeAccess;
}  // namespace wavesmith::detail

namespace WAVESMITH_API wavesmith {

/// An array in a device's memory. Copies share it, and the last one frees it. The default is a null pointer,
/// which suits a parameter of any element type.
class Buffer {
 public:
  Buffer() = default;

  [[nodiscard]] bool is_null() const { return allocation_ == nullptr; }
  [[nodiscard]] Scalar element() const { return element_; }
  /// The number of elements.
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::int64_t bytes() const { return size_ * byte_size(element_); }
  /// The device's pointer to the first element.
  [[nodiscard]] std::uint64_t address() const { return address_; }

  [[nodiscard]] Buffer slice(std::int64_t first, std::int64_t count) const;
  /// The same bytes as elements of another type.
  [[nodiscard]] Buffer as(Scalar element) const;

  // These first wait for all the device's work. The sizes must match.
  void write(std::span<const std::byte> bytes) const;
  void read(std::span<std::byte> bytes) const;

  /// The elements, whose type must be T's. For f16, bf16 and fp8, use `values`.
  template <typename T>
  [[nodiscard]] std::vector<T> download() const {
    require_element(scalar_of<T>());
    std::vector<T> elements(size_);
    read(std::as_writable_bytes(std::span(elements)));
    return elements;
  }
  /// The elements, of any type, as doubles.
  [[nodiscard]] std::vector<double> values() const;

 private:
  friend struct detail::RuntimeAccess;
  void require_element(Scalar wanted) const;

  std::shared_ptr<detail::Allocation> allocation_;
  std::uint64_t address_ = 0;
  std::int64_t size_ = 0;
  Scalar element_ = u8;
};

/// A strided view of a buffer. Axes run outermost first, as in NumPy, but strides count elements. A launch
/// checks that the whole view lies inside the buffer.
struct Tensor {
  Buffer buffer;
  std::vector<std::int64_t> extents;
  std::vector<std::int64_t> strides;
  std::int64_t offset = 0;  ///< The position in the buffer of the element whose indices are all 0.

  /// A contiguous, row-major view.
  static Tensor dense(Buffer buffer, std::vector<std::int64_t> extents);
  /// With the last two axes swapped.
  [[nodiscard]] Tensor transposed() const;

  [[nodiscard]] bool is_empty() const;
  /// The device's pointer to the element whose indices are all 0.
  [[nodiscard]] std::uint64_t address() const {
    return buffer.address() + static_cast<std::uint64_t>(offset) * byte_size(buffer.element());
  }
  /// Whether two different indices refer to the same element. See runtime/overlap.hpp.
  [[nodiscard]] bool may_overlap_itself() const;
};

}  // namespace wavesmith
