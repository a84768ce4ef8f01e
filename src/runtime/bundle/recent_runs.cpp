#include "runtime/bundle/recent_runs.hpp"

#include <bit>
#include <ranges>

#include "runtime/bundle/formula.hpp"
#include "runtime/per_thread.hpp"

namespace wavesmith::detail {
namespace {

// Words from which the things added could be read back.
class RunKey {
 public:
  static constexpr std::size_t most_words(std::size_t arguments) {
    // A tensor takes most: its place in `Argument`, its device and type, and two lists with their lengths.
    constexpr std::size_t of_a_tensor = 3 + 2 * (1 + max_rank);
    return (arguments + 1) * of_a_tensor;
  }

  explicit RunKey(std::uint64_t* room) : first_(room), end_(room) {}

  void add(std::uint64_t word) {
    *end_++ = word;
    hash_ = std::rotl(hash_, 7) + word;
  }

  void add_kind(const Buffer& buffer) {
    add(std::bit_cast<std::uintptr_t>(RuntimeAccess::context_of(buffer)));
    add(static_cast<std::uint64_t>(buffer.element()));
  }

  // Formulas may read a buffer's size, but not that of a tensor's.
  void add(const Buffer& buffer) {
    add_kind(buffer);
    add(buffer.size());
  }

  void add(const Tensor& tensor) {
    add_kind(tensor.buffer);
    for (const std::vector<std::int64_t>* sizes : {&tensor.extents, &tensor.strides}) {
      add(sizes->size());
      // A run with more axes is refused, so it need not be told from others.
      for (const std::int64_t size : *sizes | std::views::take(max_rank)) add(size);
    }
  }

  // Kernels and formulas see a number only as its parameter's type has it, and whether it underflowed.
  void add(const Literal& number, const Parameter* parameter) {
    const Type* type = parameter != nullptr ? std::get_if<Type>(&parameter->type) : nullptr;
    const std::optional<std::uint64_t> bits = type != nullptr ? number.bits_as(type->element) : std::nullopt;
    add(bits ? 1 + rounds_to_zero(number, type->element, *bits) : 0);
    add(bits.value_or(0));
  }

  [[nodiscard]] std::size_t index(int bits) const { return hash_ * 0x9E3779B97F4A7C15 >> (64 - bits); }

  [[nodiscard]] std::span<const std::uint64_t> words() const { return {first_, end_}; }

 private:
  std::uint64_t* first_;
  std::uint64_t* end_;
  std::uint64_t hash_ = 0;
};

}  // namespace

PackedRun& recent_run(std::uint64_t bundle, const std::vector<Parameter>& parameters,
                      std::span<const Argument> arguments, const Buffer& workspace) {
  constexpr int index_bits = 10;
  struct Entry {
    std::vector<std::uint64_t> key;
    PackedRun run;
  };
  struct OfThread {
    std::array<Entry, 1 << index_bits> entries;
    std::vector<std::uint64_t> room;
  };
  auto& [entries, room] = per_thread<OfThread>();
  room.resize(std::max(room.size(), RunKey::most_words(arguments.size())));
  RunKey key(room.data());
  key.add(bundle);
  key.add_kind(workspace);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    key.add(arguments[i].index());
    if (const auto* number = std::get_if<Literal>(&arguments[i]))
      key.add(*number, i < parameters.size() ? &parameters[i] : nullptr);
    if (const auto* buffer = std::get_if<Buffer>(&arguments[i])) key.add(*buffer);
    if (const auto* tensor = std::get_if<Tensor>(&arguments[i])) key.add(*tensor);
  }
  Entry& entry = entries[key.index(index_bits)];
  if (!std::ranges::equal(entry.key, key.words())) {
    entry.run.is_valid = false;
    entry.key.assign(key.words().begin(), key.words().end());
  }
  return entry.run;
}

}  // namespace wavesmith::detail
