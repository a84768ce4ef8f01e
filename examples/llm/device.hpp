// Wavesmith's C interface with destructors and exceptions.
#pragma once

#include <functional>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <vector>

#include <wavesmith/wavesmith.h>

namespace llm {

using Int = std::int64_t;
using Shape = std::vector<Int>;

inline void check(wavesmith_status status) {
  if (status != WAVESMITH_OK) throw std::runtime_error(wavesmith_last_error());
}

// Calls a function whose last parameter receives a new handle.
template <typename Handle>
std::shared_ptr<Handle> own(void (*free)(Handle*), auto create, auto... arguments) {
  Handle* handle = nullptr;
  check(create(arguments..., &handle));
  return {handle, free};
}

inline Int product(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), Int{1}, std::multiplies());
}

// A view of device memory. The default stands for an argument that is not given.
struct Array {
  // The same memory, row-major in another shape, from the same first element.
  [[nodiscard]] Array shaped(const Shape& shape) const {
    Array other = {buffer, {buffer.get(), static_cast<int>(shape.size()), {}, {}, view.offset}};
    for (Int axis = std::ssize(shape), stride = 1; axis-- > 0; stride *= shape[axis]) {
      other.view.extents[axis] = shape[axis];
      other.view.strides[axis] = stride;
    }
    return other;
  }
  [[nodiscard]] Array narrowed(int axis, Int first, Int count) const {
    Array other = *this;
    other.view.offset += first * view.strides[axis];
    other.view.extents[axis] = count;
    return other;
  }
  [[nodiscard]] Array transposed() const {
    return {buffer, {buffer.get(), 2, {view.extents[1], view.extents[0]}, {1, view.strides[0]}, view.offset}};
  }

  // Some of a contiguous view's elements.
  [[nodiscard]] std::shared_ptr<wavesmith_buffer> part(Int first, Int count) const {
    return own(wavesmith_buffer_free, wavesmith_buffer_slice, buffer.get(), view.offset + first, count);
  }
  // It waits for the device, as a write does.
  template <typename T>
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(view.extents[0] * view.strides[0]);
    check(wavesmith_buffer_read(part(0, std::ssize(values)).get(), values.data(), values.size() * sizeof(T)));
    return values;
  }

  std::shared_ptr<wavesmith_buffer> buffer;
  wavesmith_tensor view{};
};

// `"x"_is(x)` is the argument x.
using Argument = wavesmith_named_argument;
struct Name {
  Argument operator()(const Array& array) const {
    return {name, WAVESMITH_TENSOR, 0, 0, nullptr, array.view};
  }
  Argument operator()(Int number) const { return {name, WAVESMITH_INTEGER, number}; }
  Argument operator()(double number) const { return {name, WAVESMITH_REAL, 0, number}; }
  const char* name;
};
inline Name operator""_is(const char* name, std::size_t /*length*/) { return {name}; }

// A device with one stream.
struct Device {
  explicit Device(const char* name)
      : handle(own(wavesmith_device_free, wavesmith_device_open, name)),
        stream(own(wavesmith_stream_free, wavesmith_stream_create, handle.get())) {}

  [[nodiscard]] Array allocate(wavesmith_scalar element, const Shape& shape) const {
    auto buffer =
        own(wavesmith_buffer_free, wavesmith_buffer_allocate, handle.get(), element, product(shape));
    return Array{buffer}.shaped(shape);
  }
  [[nodiscard]] Array upload(const std::vector<int>& values) const {
    Array array = allocate(WAVESMITH_I32, {std::ssize(values)});
    check(wavesmith_buffer_write(array.buffer.get(), values.data(), values.size() * sizeof(int)));
    return array;
  }
  [[nodiscard]] void* queue() const { return wavesmith_stream_native(stream.get()); }
  void synchronize() const { check(wavesmith_device_synchronize(handle.get())); }

  [[nodiscard]] std::shared_ptr<wavesmith_graph> capture(std::function<void()> enqueue) const {
    const auto call = [](void* function) {
      try {
        (*static_cast<std::function<void()>*>(function))();
        return WAVESMITH_OK;
      } catch (const std::exception&) {
        return WAVESMITH_INVALID;  // The library still has the message.
      }
    };
    return own(wavesmith_graph_free, wavesmith_graph_capture, handle.get(), queue(), +call, &enqueue);
  }

  std::shared_ptr<wavesmith_device> handle;
  std::shared_ptr<wavesmith_stream> stream;
};

}  // namespace llm
