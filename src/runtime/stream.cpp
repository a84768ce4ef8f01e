#include "wavesmith/runtime/stream.hpp"

#include "runtime/backend.hpp"
#include "support/fail.hpp"

namespace wavesmith {

Stream detail::RuntimeAccess::make_stream(std::shared_ptr<Backend> backend, std::shared_ptr<void> handle) {
  Stream stream;
  stream.backend_ = std::move(backend);
  stream.handle_ = std::move(handle);
  return stream;
}

void* detail::RuntimeAccess::handle_on(const Backend& backend, const Stream& stream) {
  if (stream.backend_->context() != backend.context()) {
    fail("the stream belongs to another device than this {}.", backend.info.name);
  }
  return stream.native_handle();
}

void Stream::synchronize() const { backend_->wait_for_stream(native_handle()); }

void Stream::fill(const Buffer& buffer, std::uint8_t byte) const {
  if (!detail::RuntimeAccess::is_on(*backend_, buffer))
    fail("the buffer is on another device than the stream.");
  if (buffer.size() > 0) backend_->fill(buffer.address(), buffer.bytes(), byte, native_handle());
}

Graph Stream::capture(const std::function<void()>& enqueue) const {
  if (native_handle() == nullptr)
    fail("the default stream cannot be captured.\n  Use one from `create_stream`.");
  Graph graph;
  graph.backend_ = backend_;
  graph.launch_ = backend_->capture(native_handle(), enqueue);
  return graph;
}

void Stream::launch(const Graph& graph) const {
  graph.launch_(detail::RuntimeAccess::handle_on(*graph.backend_, *this));
}

double Stream::time(const std::function<void()>& enqueue) const {
  return backend_->time(native_handle(), enqueue);
}

}  // namespace wavesmith
