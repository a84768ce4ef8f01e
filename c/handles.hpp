// What lies behind the C interface's handles, and how its values become C++'s.
#pragma once

#include <fmt/core.h>

#include "wavesmith/runtime/device.hpp"
#include "wavesmith/wavesmith.h"

// NOLINTBEGIN(readability-identifier-naming): the names are in C's style.
struct wavesmith_device {
  wavesmith::Device device;
};
struct wavesmith_buffer {
  wavesmith::Buffer buffer;
};
// NOLINTEND(readability-identifier-naming)

namespace wavesmith::c {

// Notes the exception that is being handled, for `wavesmith_last_error`.
wavesmith_status note_failure() noexcept;

// No exception may cross into C.
template <typename Work>
wavesmith_status guarded(const Work& work) noexcept {
  try {
    work();
    return WAVESMITH_OK;
  } catch (...) {
    return note_failure();
  }
}

template <typename T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw Error(fmt::format("`{}` is null.", name));
  return *pointer;
}

template <typename Handle, typename Make>
wavesmith_status create(Handle** result, const Make& make) {
  return guarded([&] {
    if (result == nullptr) throw Error("the place for the new handle is null.");
    *result = nullptr;
    *result = new Handle(make());
  });
}

// C lets any number stand for an enumeration.
inline int checked_choice(std::int32_t value, int first, int last, std::string_view what) {
  if (value < first || value > last)
    throw Error(fmt::format("{} is not {}; those in wavesmith.h are {} to {}.", value, what, first, last));
  return value;
}

inline Buffer buffer_of(const wavesmith_buffer* handle) {
  return handle != nullptr ? handle->buffer : Buffer();
}
// `name` is for the message, where the argument has one.
Tensor tensor_of(const wavesmith_tensor& tensor, const char* name = nullptr);
Scalar element_from(wavesmith_scalar element);

}  // namespace wavesmith::c
