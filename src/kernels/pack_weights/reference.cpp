// The exact words that `pack_weights` must write, and checkpoints to try it on.
#include <cmath>
#include <numeric>

#include "kernels/pack_weights/checkpoint.hpp"

namespace wavesmith::kernels {
namespace {

// Packs one expert on the host, a weight at a time.
class HostPacking {
 public:
  HostPacking(const Call& call, const Comparison& comparison, std::int64_t expert)
      : checkpoint_(call),
        layout_(comparison.device().target(), checkpoint_.packed, checkpoint_.n, checkpoint_.k),
        comparison_(comparison),
        expert_(expert),
        order_(checkpoint_.k),
        words_(layout_.bytes() / 4) {
    std::iota(order_.begin(), order_.end(), 0);
    if (!layout_.format.has_order) return;
    const std::vector<double> groups = comparison.input("g_idx").row({expert});
    std::ranges::sort(order_, {}, [&](std::int32_t input) { return std::pair(groups[input], input); });
  }

  std::vector<std::int32_t> words() && {
    std::ranges::copy(layout_.tag(), words_.begin());
    if (layout_.format.has_order) std::ranges::copy(order_, words_.begin() + layout_.order_offset() / 4);
    for (std::int64_t row = 0; row < layout_.n; ++row) {
      for (std::int64_t first = 0; first < layout_.k; first += PackedLayout::run) put_codes(row, first);
      for (std::int64_t first = 0; first < layout_.k; first += layout_.format.group) put_scale(row, first);
    }
    return std::move(words_);
  }

 private:
  [[nodiscard]] double element(const HostTensor& tensor, std::int64_t along_n, std::int64_t along_k) const {
    return checkpoint_.is_n_major() ? tensor(expert_, along_n, along_k) : tensor(expert_, along_k, along_n);
  }

  [[nodiscard]] std::uint64_t code_in(double word, std::int64_t index, std::uint32_t offset = 0) const {
    constexpr std::array awq_nibbles = {0, 4, 1, 5, 2, 6, 3, 7};
    constexpr std::array awq_bytes = {0, 2, 1, 3};
    std::int64_t place = index % checkpoint_.codes_per_word();
    if (checkpoint_.format == CheckpointFormat::awq)
      place = checkpoint_.bits == 4 ? awq_nibbles[place] : awq_bytes[place];
    const std::uint32_t bits = static_cast<std::uint32_t>(static_cast<std::int64_t>(word)) + offset;
    return (bits >> (place * checkpoint_.bits)) % (1U << checkpoint_.bits);
  }

  void put(std::int64_t bit, std::uint64_t value) {
    words_[bit / 32] |= static_cast<std::int32_t>(value << (bit % 32));
  }

  void put_codes(std::int64_t row, std::int64_t first) {
    using L = PackedLayout;
    const HostTensor& qweight = comparison_.input("qweight");
    const std::int64_t per_word = checkpoint_.codes_per_word(), bits = layout_.bits();
    const std::int64_t per_chunk = L::step / layout_.chunks_per_step();
    const std::int64_t start = L::codes_offset + row / L::group_rows * layout_.row_group_bytes() +
                               first / per_chunk * L::chunk_bytes + row % L::group_rows * L::row_bytes +
                               first % per_chunk / L::run * bits;
    for (int i = 0; i < L::run; ++i) {
      const std::int64_t position = first + layout_.position_in_run(i / 8, i % 8);
      if (position >= layout_.k) continue;
      const std::int64_t input = order_[position];
      put((start + std::int64_t{i / 8} * 16) * 8 + layout_.place_of(i % 8) * bits,
          checkpoint_.format == CheckpointFormat::awq
              ? code_in(element(qweight, row / per_word, input), row)
              : code_in(element(qweight, row, input / per_word), input));
    }
  }

  void put_scale(std::int64_t row, std::int64_t first) {
    const PackedFormat& format = layout_.format;
    const std::int64_t group = first / checkpoint_.group_size;
    const std::int64_t entry =
        layout_.scales_offset() +
        (first / PackedLayout::step * layout_.padded_rows() + row) * layout_.step_scale_bytes() +
        first % PackedLayout::step / format.group * layout_.entry_bytes();
    put(entry * 8, encode(format.scale, element(comparison_.input("scales"), row, group)));
    if (!format.has_zero_points) return;
    const double word = element(comparison_.input("qzeros"), row / checkpoint_.codes_per_word(), group);
    put((entry + byte_size(format.scale)) * 8, code_in(word, row, checkpoint_.zero_word_offset()));
  }

  Checkpoint checkpoint_;
  PackedLayout layout_;
  const Comparison& comparison_;
  std::int64_t expert_;
  std::vector<std::int32_t> order_;
  std::vector<std::int32_t> words_;
};

}  // namespace

void compare_packed_weights(const Call& call, Comparison& comparison) {
  const Checkpoint checkpoint(call);
  const auto chosen =
      comparison.choose({call.axis("experts")}, 20 * static_cast<double>(checkpoint.n * checkpoint.k));
  for (const std::int64_t expert : chosen[0]) {
    const std::vector<std::int32_t> words = HostPacking(call, comparison, expert).words();
    for (std::int64_t i = 0; i < std::ssize(words); ++i)
      comparison.expect("packed", {expert, i}, {.value = static_cast<long double>(words[i])});
  }
}

std::optional<std::vector<double>> generate_checkpoint(const Call& call, std::string_view input,
                                                       std::mt19937_64& random) {
  const Scalar type = call.dtype(input);
  if (is_float(type)) return std::nullopt;
  const std::vector<std::int64_t> extents = call.tensor(input).extents;
  std::vector<double> values(std::reduce(extents.begin(), extents.end(), std::int64_t{1}, std::multiplies()));
  if (input != "g_idx") {
    std::ranges::generate(values, [&] { return decode(type, random() >> (64 - bit_width(type))); });
    return values;
  }
  const Checkpoint checkpoint(call);
  for (std::int64_t first = 0; first < std::ssize(values); first += checkpoint.k) {
    const std::span groups = std::span(values).subspan(first, checkpoint.k);
    for (std::int64_t i = 0; i < checkpoint.k; ++i)
      groups[i] = std::floor(static_cast<double>(i) / static_cast<double>(checkpoint.group_size));
    std::ranges::shuffle(groups, random);
  }
  return values;
}

}  // namespace wavesmith::kernels
