// The part of the C interface that both libraries have.
#include <algorithm>

#include "handles.hpp"
#include "wavesmith/runtime/bundle.hpp"

struct wavesmith_bundle {  // NOLINT(readability-identifier-naming)
  wavesmith::Device device;
  wavesmith::Bundle bundle;
};

namespace wavesmith::c {
namespace {

// Of a fixed size, so that noting a failure cannot fail.
thread_local std::array<char, 4096> last_error{};

wavesmith_status note(std::string_view message, wavesmith_status status) {
  std::size_t length = std::min(message.size(), last_error.size() - 1);
  const auto continues_a_character = [&] {
    return length < message.size() && (message[length] & 0xC0) == 0x80;
  };
  while (length > 0 && continues_a_character()) --length;
  last_error[message.copy(last_error.data(), length)] = '\0';
  return status;
}

static_assert(WAVESMITH_I8 == static_cast<int>(i8) && WAVESMITH_F16 == static_cast<int>(f16) &&
              WAVESMITH_E5M2FNUZ == static_cast<int>(e5m2fnuz));

Argument argument_of(const wavesmith_argument& argument) {
  switch (checked_choice(argument.kind, WAVESMITH_INTEGER, WAVESMITH_TENSOR, "a kind of bundle argument")) {
    case WAVESMITH_INTEGER: return argument.integer;
    case WAVESMITH_REAL: return argument.real;
    case WAVESMITH_BUFFER: return buffer_of(argument.buffer);
    default: return tensor_of(argument.tensor);
  }
}

std::vector<Argument> arguments_of(const wavesmith_argument* arguments, std::size_t count) {
  if (count > 0) required(arguments, "arguments");
  std::vector<Argument> list;
  list.reserve(count);
  for (const wavesmith_argument& argument : std::span(arguments, count))
    list.push_back(argument_of(argument));
  return list;
}

}  // namespace

wavesmith_status note_failure() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return note(error.what(), error.kind() == Error::Kind::fault ? WAVESMITH_FAULT : WAVESMITH_INVALID);
  } catch (const std::exception& error) {
    return note(error.what(), WAVESMITH_HOST_ERROR);
  } catch (...) {
    return note("an exception of an unknown type", WAVESMITH_HOST_ERROR);
  }
}

Scalar element_from(wavesmith_scalar element) {
  return static_cast<Scalar>(checked_choice(element, WAVESMITH_I8, WAVESMITH_E5M2FNUZ, "a wavesmith_scalar"));
}

Tensor tensor_of(const wavesmith_tensor& tensor, const char* name) {
  const auto most = std::ssize(tensor.extents);
  if (tensor.rank < 0 || tensor.rank > most || (tensor.rank == 0 && tensor.buffer != nullptr)) {
    const std::string which = name != nullptr ? fmt::format("\"{}\" cannot be read: ", name) : "";
    throw Error(fmt::format("{}a tensor has 1 to {} axes, not {}.", which, most, tensor.rank));
  }
  return {buffer_of(tensor.buffer),
          {tensor.extents, tensor.extents + tensor.rank},
          {tensor.strides, tensor.strides + tensor.rank},
          tensor.offset};
}

}  // namespace wavesmith::c

using namespace wavesmith::c;

const char* wavesmith_version() { return WAVESMITH_VERSION; }

const char* wavesmith_last_error() { return last_error.data(); }

wavesmith_status wavesmith_device_open(const char* name, wavesmith_device** device) {
  return create(device, [&] { return wavesmith_device{wavesmith::Device::open(&required(name, "name"))}; });
}

void wavesmith_device_free(wavesmith_device* device) { delete device; }

const char* wavesmith_device_target(const wavesmith_device* device) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are string literals.
  return device != nullptr ? device->device.target().name.data() : "";
}

wavesmith_status wavesmith_device_synchronize(const wavesmith_device* device) {
  return guarded([&] { required(device, "device").device.synchronize(); });
}

wavesmith_status wavesmith_buffer_allocate(const wavesmith_device* device, wavesmith_scalar element,
                                           int64_t count, wavesmith_buffer** buffer) {
  return create(buffer, [&] {
    return wavesmith_buffer{required(device, "device").device.allocate(element_from(element), count)};
  });
}

wavesmith_status wavesmith_buffer_wrap(const wavesmith_device* device, void* pointer,
                                       wavesmith_scalar element, int64_t count, wavesmith_buffer** buffer) {
  return create(buffer, [&] {
    return wavesmith_buffer{required(device, "device").device.wrap(pointer, element_from(element), count)};
  });
}

void wavesmith_buffer_free(wavesmith_buffer* buffer) { delete buffer; }

wavesmith_status wavesmith_buffer_write(const wavesmith_buffer* buffer, const void* from, size_t bytes) {
  return guarded([&] {
    const auto* start = static_cast<const std::byte*>(from);
    if (bytes > 0) required(start, "from");
    required(buffer, "buffer").buffer.write({start, bytes});
  });
}

wavesmith_status wavesmith_buffer_read(const wavesmith_buffer* buffer, void* to, size_t bytes) {
  return guarded([&] {
    auto* start = static_cast<std::byte*>(to);
    if (bytes > 0) required(start, "to");
    required(buffer, "buffer").buffer.read({start, bytes});
  });
}

wavesmith_status wavesmith_bundle_open(const wavesmith_device* device, const char* folder,
                                       wavesmith_bundle** bundle) {
  return create(bundle, [&] {
    const wavesmith::Device& on = required(device, "device").device;
    return wavesmith_bundle{on, wavesmith::Bundle::open(on, &required(folder, "folder"))};
  });
}

void wavesmith_bundle_free(wavesmith_bundle* bundle) { delete bundle; }

const char* wavesmith_bundle_parameter(const wavesmith_bundle* bundle, size_t index) {
  if (bundle == nullptr || index >= bundle->bundle.parameters().size()) return nullptr;
  return bundle->bundle.parameters()[index].name.c_str();
}

wavesmith_status wavesmith_bundle_workspace_bytes(const wavesmith_bundle* bundle,
                                                  const wavesmith_argument* arguments, size_t count,
                                                  int64_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") =
        required(bundle, "bundle").bundle.workspace_bytes(arguments_of(arguments, count));
  });
}

wavesmith_status wavesmith_bundle_run(const wavesmith_bundle* bundle, const wavesmith_argument* arguments,
                                      size_t count, const wavesmith_buffer* workspace, void* stream) {
  return guarded([&] {
    const wavesmith_bundle& loaded = required(bundle, "bundle");
    loaded.bundle.run({loaded.device.wrap_stream(stream), buffer_of(workspace)},
                      arguments_of(arguments, count));
  });
}
