#include "wavesmith/runtime/buffer.hpp"

#include <algorithm>

#include "runtime/backend.hpp"
#include "support/fail.hpp"

namespace wavesmith {

Buffer detail::RuntimeAccess::make_buffer(std::shared_ptr<Allocation> allocation, Scalar element,
                                          std::int64_t count) {
  Buffer buffer;
  buffer.address_ = allocation->address;
  buffer.allocation_ = std::move(allocation);
  buffer.size_ = count;
  buffer.element_ = element;
  return buffer;
}

const void* detail::RuntimeAccess::context_of(const Buffer& buffer) {
  return buffer.is_null() ? nullptr : buffer.allocation_->backend->context();
}

std::uint64_t detail::RuntimeAccess::alias_shift(const Buffer& buffer) {
  return buffer.is_null() ? 0 : buffer.allocation_->alias_shift;
}

bool detail::RuntimeAccess::is_on(const Backend& backend, const Buffer& buffer) {
  return buffer.is_null() || context_of(buffer) == backend.context();
}

Buffer Buffer::slice(std::int64_t first, std::int64_t count) const {
  if (first < 0 || count < 0 || count > size_ - first) {
    fail("a buffer of {} elements has no {} elements from index {}.", size_, count, first);
  }
  Buffer part = *this;
  part.address_ += first * byte_size(element_);
  part.size_ = count;
  return part;
}

Buffer Buffer::as(Scalar element) const {
  if (element == i1) fail("i1 has no form in memory.\n  Use u8.");
  const int size = byte_size(element);
  if (bytes() % size != 0 || address_ % size != 0) {
    fail("{} bytes at address {:#x} are not a whole number of aligned {}.", bytes(), address_,
         name_of(element));
  }
  Buffer view = *this;
  view.element_ = element;
  view.size_ = bytes() / size;
  return view;
}

void Buffer::require_element(Scalar wanted) const {
  if (wanted == element_) return;
  fail("this buffer holds {}, not {}.\n  Use `values` to convert, or `as` to see its bits.",
       name_of(element_), name_of(wanted));
}

void Buffer::write(std::span<const std::byte> bytes) const {
  if (std::ssize(bytes) != this->bytes())
    fail("cannot write {} bytes to a buffer of {}.", bytes.size(), this->bytes());
  if (bytes.empty()) return;
  allocation_->backend->synchronize();
  allocation_->backend->write(address_, bytes);
}

void Buffer::read(std::span<std::byte> bytes) const {
  if (std::ssize(bytes) != this->bytes())
    fail("cannot read {} bytes from a buffer of {}.", bytes.size(), this->bytes());
  if (bytes.empty()) return;
  allocation_->backend->synchronize();
  allocation_->backend->read(address_, bytes);
}

std::vector<double> Buffer::values() const {
  std::vector<std::byte> content(bytes());
  read(content);
  return decode(element_, content);
}

Tensor Tensor::dense(Buffer buffer, std::vector<std::int64_t> extents) {
  std::vector<std::int64_t> strides(extents.size(), 1);
  for (std::size_t axis = extents.size(); axis-- > 1;) {
    if (__builtin_mul_overflow(strides[axis], extents[axis], &strides[axis - 1])) {
      fail("a tensor of extents {} has more than 2^63 elements.", joined(extents));
    }
  }
  return {std::move(buffer), std::move(extents), std::move(strides)};
}

Tensor Tensor::transposed() const {
  if (extents.size() < 2 || strides.size() < 2) fail("only a tensor of two or more axes can be transposed.");
  Tensor swapped = *this;
  std::swap(swapped.extents.rbegin()[0], swapped.extents.rbegin()[1]);
  std::swap(swapped.strides.rbegin()[0], swapped.strides.rbegin()[1]);
  return swapped;
}

bool Tensor::is_empty() const { return std::ranges::count(extents, 0) > 0; }

bool Tensor::may_overlap_itself() const {
  return wavesmith::may_overlap_itself({.extents = extents, .strides = strides});
}

}  // namespace wavesmith
