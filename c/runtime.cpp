// The part of the C interface that both libraries have.
#include <algorithm>

#include "handles.hpp"
#include "support/fail.hpp"
#include "wavesmith/runtime/bundle.hpp"

// NOLINTBEGIN(readability-identifier-naming): the names are in C's style.
struct wavesmith_stream {
  wavesmith::Stream stream;
};
struct wavesmith_graph {
  wavesmith::Device device;
  wavesmith::Graph graph;
};
struct wavesmith_bundle {
  wavesmith::Device device;
  wavesmith::Bundle bundle;
};
// NOLINTEND(readability-identifier-naming)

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

// The elements of a contiguous tensor.
Buffer elements_of(const Tensor& tensor, const std::string& name) {
  std::int64_t count = 1;
  for (std::size_t axis = tensor.extents.size(); axis-- > 0;) {
    const bool has_gaps = tensor.extents[axis] > 1 && tensor.strides[axis] != count;
    if (has_gaps || tensor.extents[axis] < 0 || __builtin_mul_overflow(count, tensor.extents[axis], &count))
      fail("\"{}\" must be contiguous; it has the extents {} and the strides {}.", name,
           joined(tensor.extents), joined(tensor.strides));
  }
  return tensor.buffer.slice(tensor.offset, count);
}

bool takes_buffer(const Parameter& parameter) {
  const auto* type = std::get_if<Type>(&parameter.type);
  return type != nullptr && type->is_pointer();
}

// It is empty for an argument that counts as not given.
std::optional<Argument> given_argument(const wavesmith_named_argument& argument) {
  const int kind =
      checked_choice(argument.kind, WAVESMITH_INTEGER, WAVESMITH_TENSOR, "a kind of bundle argument");
  if (kind == WAVESMITH_BUFFER && argument.buffer == nullptr) return std::nullopt;
  if (kind != WAVESMITH_TENSOR) return argument_of({kind, argument.integer, argument.real, argument.buffer});
  Tensor tensor = tensor_of(argument.tensor, argument.name);
  if (tensor.extents.empty()) return std::nullopt;
  return tensor;
}

std::vector<Argument> arguments_in_order(const Bundle& bundle,
                                         std::span<const wavesmith_named_argument> named) {
  const std::vector<Parameter>& parameters = bundle.parameters();
  std::vector<std::optional<Argument>> given(parameters.size());
  for (const wavesmith_named_argument& argument : named) {
    const std::string_view name = &required(argument.name, "name");
    std::optional<Argument> value = given_argument(argument);
    if (!value) continue;
    const auto parameter = std::ranges::find(parameters, name, &Parameter::name);
    if (parameter == parameters.end()) {
      fail("bundle \"{}\" has no parameter \"{}\". Its parameters are {}.", bundle.name(), name,
           joined(parameters, std::mem_fn(&Parameter::name)));
    }
    std::optional<Argument>& place = given[parameter - parameters.begin()];
    if (place) fail("\"{}\" is given twice.", name);
    place = std::move(value);
  }
  std::vector<Argument> list;
  list.reserve(parameters.size());
  for (const Parameter& parameter : parameters) {
    std::optional<Argument>& value = given[list.size()];
    if (!value && !takes_buffer(parameter))
      fail("bundle \"{}\" needs \"{}\".", bundle.name(), parameter.name);
    Argument& argument = list.emplace_back(std::move(value).value_or(Buffer()));
    if (const auto* tensor = std::get_if<Tensor>(&argument); tensor != nullptr && takes_buffer(parameter))
      argument = elements_of(*tensor, parameter.name);
    if (const auto* buffer = std::get_if<Buffer>(&argument); buffer != nullptr && !takes_buffer(parameter))
      argument = Tensor::dense(*buffer, {buffer->size()});
  }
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

wavesmith_status wavesmith_buffer_slice(const wavesmith_buffer* buffer, int64_t first, int64_t count,
                                        wavesmith_buffer** part) {
  return create(part,
                [&] { return wavesmith_buffer{required(buffer, "buffer").buffer.slice(first, count)}; });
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

wavesmith_status wavesmith_stream_create(const wavesmith_device* device, wavesmith_stream** stream) {
  return create(stream, [&] { return wavesmith_stream{required(device, "device").device.create_stream()}; });
}

void wavesmith_stream_free(wavesmith_stream* stream) { delete stream; }

void* wavesmith_stream_native(const wavesmith_stream* stream) {
  return stream != nullptr ? stream->stream.native_handle() : nullptr;
}

wavesmith_status wavesmith_graph_capture(const wavesmith_device* device, void* stream,
                                         wavesmith_status (*enqueue)(void*), void* context,
                                         wavesmith_graph** graph) {
  wavesmith_status of_enqueue = WAVESMITH_OK;
  const wavesmith_status status = create(graph, [&] {
    const wavesmith::Device& on = required(device, "device").device;
    required(enqueue, "enqueue");
    return wavesmith_graph{on, on.wrap_stream(stream).capture([&] {
                             of_enqueue = enqueue(context);
                             if (of_enqueue != WAVESMITH_OK) throw wavesmith::Error(last_error.data());
                           })};
  });
  return of_enqueue != WAVESMITH_OK ? of_enqueue : status;
}

wavesmith_status wavesmith_graph_launch(const wavesmith_graph* graph, void* stream) {
  return guarded([&] {
    const wavesmith_graph& recorded = required(graph, "graph");
    recorded.device.wrap_stream(stream).launch(recorded.graph);
  });
}

void wavesmith_graph_free(wavesmith_graph* graph) { delete graph; }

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

wavesmith_status wavesmith_bundle_run_named(const wavesmith_bundle* bundle,
                                            const wavesmith_named_argument* arguments, size_t count,
                                            const wavesmith_buffer* workspace, void* stream) {
  return guarded([&] {
    const wavesmith_bundle& loaded = required(bundle, "bundle");
    if (count > 0) required(arguments, "arguments");
    loaded.bundle.run({loaded.device.wrap_stream(stream), buffer_of(workspace)},
                      arguments_in_order(loaded.bundle, {arguments, count}));
  });
}
