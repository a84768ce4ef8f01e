#pragma once

#include "arrays.hpp"

namespace wavesmith::python {

/// Copies of host arrays on a device, with the same strides and alignment. Arrays that share memory on the
/// host share it there too. It touches no Python object, and the arrays, each with an axis, must outlive it.
class HostMirror {
 public:
  HostMirror(const Device& device, std::span<const Array> arrays);

  [[nodiscard]] const Tensor& tensor(std::size_t index) const { return tensors_[index]; }
  /// Waits for the device, and copies what has changed back into the arrays that may be written.
  void copy_back() const;

 private:
  // A run of host memory that some arrays cover, and its copy.
  struct Span {
    std::byte* begin;
    std::byte* end;
    std::vector<std::size_t> members;
    Buffer copy = {};
    std::vector<std::byte> uploaded = {};
  };

  void upload(const Device& device, Span& span);

  std::span<const Array> arrays_;
  std::vector<Span> spans_;
  std::vector<Tensor> tensors_;
};

}  // namespace wavesmith::python
