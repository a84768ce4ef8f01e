#include "runtime/print_log.hpp"

#include <mutex>

#include <fmt/printf.h>

#include "ir/print_log.hpp"
#include "runtime/backend.hpp"
#include "support/bits.hpp"

namespace wavesmith::detail {
namespace {

std::string format_piece(const std::string& piece, Scalar type, std::uint64_t bits) {
  if (is_float(type)) return fmt::sprintf(piece, decode(type, bits));
  const bool shows_sign = is_signed_integer(type) && (piece.back() == 'd' || piece.back() == 'i');
  if (shows_sign) return fmt::sprintf(piece, static_cast<long long>(sign_extend(bits, bit_width(type))));
  // %d would show the largest unsigned values as negative.
  const std::string unsigned_piece = piece.back() == 'x' ? piece : piece.substr(0, piece.size() - 1) + 'u';
  return fmt::sprintf(unsigned_piece, static_cast<unsigned long long>(bits));
}

// On a stream of its own, which is allowed while the caller's is being captured.
void clear(Backend& backend, std::uint64_t address, std::uint64_t words) {
  const std::shared_ptr<void> stream = backend.create_stream();
  backend.fill(address, 8 * words, 0, stream.get());
  backend.wait_for_stream(stream.get());
}

}  // namespace

std::shared_ptr<const PrintLog> PrintLogs::open(Backend& backend, const Kernel& kernel) {
  constexpr std::uint64_t words = 1 + 2 * ir::print_log_words;
  const std::scoped_lock lock(mutex_);
  if (address_ == 0) {
    const std::uint64_t address = backend.allocate(8 * words);
    try {
      clear(backend, address, words);
    } catch (const Error&) {
      backend.release(address, false);
      throw;
    }
    address_ = address;
  }
  PrintLog log{address_};
  for (const ir::PrintFormat& format : ir::Function::of(kernel).print_formats) {
    std::shared_ptr<const PrintCall>& call = calls_[ir::print_tag(kernel.name(), format)];
    if (call == nullptr) call = std::make_shared<const PrintCall>(PrintCall{kernel.name(), format});
    log.calls.push_back(call);
  }
  return std::make_shared<const PrintLog>(std::move(log));
}

void PrintLogs::deliver(Backend& backend) {
  if (address_ == 0) return;
  std::string text;
  if (const std::scoped_lock lock(mutex_); address_ != 0) {
    // The programs that are gone before the wait have all their records in the log after it.
    std::vector<std::uint64_t> abandoned;
    for (const auto& [tag, call] : calls_) {
      if (call.use_count() == 1) abandoned.push_back(tag);
    }
    backend.wait_for_all();
    text = take_text(backend);
    for (const std::uint64_t tag : abandoned) calls_.erase(tag);
    if (calls_.empty()) release_all(backend);
  }
  if (text.empty()) return;
  if (print_) return print_(text);
  fmt::print("{}", text);
}

std::string PrintLogs::take_text(Backend& backend) const {
  constexpr std::uint64_t capacity = ir::print_log_words;
  std::uint64_t cursor = 0;
  backend.read(address_, std::as_writable_bytes(std::span(&cursor, 1)));
  const std::uint64_t asked = cursor & ir::print_count_mask;
  if (asked == 0) return {};
  // Other threads may be launching kernels that print. Those turn to the other half, and finish with this
  // one.
  const std::uint64_t half = cursor >> ir::print_half_bit;
  const std::uint64_t fresh_cursor = (1 - half) << ir::print_half_bit;
  backend.write(address_, std::as_bytes(std::span(&fresh_cursor, 1)));
  backend.wait_for_all();

  const std::uint64_t start = address_ + 8 * (1 + half * capacity);
  std::vector<std::uint64_t> words;
  std::string text;
  // They may have added records since the cursor was read.
  for (std::uint64_t count = asked + 2; words.size() < capacity; count *= 2) {
    words.resize(std::min(count, capacity));
    backend.read(start, std::as_writable_bytes(std::span(words)));
    text.clear();
    if (format_records(std::span(words).subspan(1), text)) break;
  }
  clear(backend, start, words.size());
  if (const auto lost = calls_.find(words[0]); lost != calls_.end())
    text += fmt::format("[kernel \"{}\" filled its printf log; the rest is lost]\n", lost->second->kernel);
  return text;
}

bool PrintLogs::format_records(std::span<const std::uint64_t> words, std::string& text) const {
  while (!words.empty()) {
    const auto call = calls_.find(words[0]);
    if (call == calls_.end()) return true;  // A zero follows the last record.
    const ir::PrintFormat& format = call->second->format;
    if (words.size() <= format.types.size()) break;
    for (std::size_t i = 0; i < format.types.size(); ++i)
      text += format_piece(format.pieces[i], format.types[i], words[i + 1]);
    text += fmt::sprintf(format.pieces.back());
    words = words.subspan(format.types.size() + 1);
  }
  return false;
}

void PrintLogs::release_all(Backend& backend) noexcept {
  if (const std::uint64_t address = address_.exchange(0); address != 0) backend.release(address, false);
}

}  // namespace wavesmith::detail
