#include "kernels/pack_weights/layout.hpp"

#include <cmath>
#include <cstring>
#include <numeric>

#include <fmt/format.h>

namespace wavesmith::kernels {
namespace {

// Raise it with any change to the layout, so that weights that were packed earlier are refused.
constexpr int layout_version = 1;

std::int64_t whole_lines(std::int64_t bytes) { return (bytes + 127) / 128 * 128; }

std::uint64_t little_endian(const std::byte* from, int bytes) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, from, bytes);
  return bits;
}

double e2m1_value(int code) {
  constexpr std::array magnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return code < 8 ? magnitudes[code] : -magnitudes[code - 8];
}

}  // namespace

PackedLayout::PackedLayout(const Target& target, const PackedFormat& of, std::int64_t rows,
                           std::int64_t columns)
    : format(of),
      n(rows),
      k(columns),
      has_spread_pairs(target.has(Feature::mma_sync)),
      has_plain_nibbles(of.code == WeightCode::mxfp4 && !has_spread_pairs) {}

std::int64_t PackedLayout::scales_offset() const {
  return codes_offset + padded_rows() / group_rows * row_group_bytes();
}

std::int64_t PackedLayout::order_offset() const {
  return scales_offset() + whole_lines(steps() * padded_rows() * step_scale_bytes());
}

std::int64_t PackedLayout::bytes() const {
  return order_offset() + (format.has_order ? steps() * step * 4 : 0);
}

int PackedLayout::position_in_run(int quarter, int element) const {
  return has_spread_pairs ? element / 2 * 8 + quarter * 2 + element % 2 : quarter * 8 + element;
}

int PackedLayout::place_of(int element) const {
  return bits() == 8 || has_plain_nibbles ? element : element / 2 + element % 2 * 4;
}

std::array<std::int32_t, 4> PackedLayout::tag() const {
  constexpr int magic = 0x57505700;
  const int options = int{format.has_zero_points} | int{format.has_order} << 1 | int{has_spread_pairs} << 2 |
                      int{has_plain_nibbles} << 3;
  return {magic + layout_version,
          static_cast<int>(format.code) << 24 | format.group << 16 | static_cast<int>(format.scale) << 8 |
              options,
          static_cast<std::int32_t>(n), static_cast<std::int32_t>(k)};
}

void declare_packed_format(Signature& s, std::vector<std::string> other_formats) {
  other_formats.insert(other_formats.end(), {"int4", "int8", "mxfp4"});
  s.choice("weight_format", std::move(other_formats), "How the weights are held.");
  s.integer(
       "group_size", 128,
       "The weights along K that share an integer format's scale: a multiple of 32, or 0 for all of them.")
      .within(0, 1 << 30);
  s.choice("scale_dtype", {"bf16", "f16", "f32"},
           "The type of an integer format's scales in the checkpoint.");
  s.flag("zero_points", false, "Whether the packed weights have zero points.");
  s.flag("act_order", false, "Whether the packed weights have an order of their own along K.");
  s.require("group_size % 32 == 0", "\"group_size\" must be a multiple of 32, or 0, and it is {group_size}.");
  s.require("!weight_format_is_mxfp4 || !zero_points && !act_order",
            "MXFP4 weights have neither zero points nor act-order.");
  s.define("step_scale_bytes",
           "weight_format_is_mxfp4 ? 4 : (group_size % 128 == 0 ? 1 : group_size % 64 == 0 ? 2 : 4) * "
           "(scale_dtype_is_f32 ? 4 : 2) * (1 + zero_points)");
}

std::optional<PackedFormat> packed_format_of(const Bindings& bindings) {
  const std::string& name = bindings.choice("weight_format");
  if (name == "mxfp4") return PackedFormat{.code = WeightCode::mxfp4, .group = 32, .scale = u8};
  if (name != "int4" && name != "int8") return std::nullopt;
  return PackedFormat{.code = name == "int4" ? WeightCode::int4 : WeightCode::int8,
                      .group = static_cast<int>(std::gcd(bindings.integer("group_size"), PackedLayout::step)),
                      .scale = scalar_named(bindings.choice("scale_dtype")),
                      .has_zero_points = bindings.flag("zero_points"),
                      .has_order = bindings.flag("act_order")};
}

Formula packed_words(const Formula& n, const Formula& k) {
  return fmt::format(
      "32 + {0} * {1} * (weight_format_is_int8 ? 32 : 16) + ceil_div({0} * {1} * step_scale_bytes, 128) * 32 "
      "+ "
      "act_order * {1} * 128",
      fmt::format("ceil_div({}, 16) * 16", n), fmt::format("ceil_div({}, 128)", k));
}

Value has_tag(const Builder& b, const PackedLayout& layout, const Value& expert) {
  const Value found = b.load(expert, 4);
  const std::array<std::int32_t, 4> tag = layout.tag();
  Value is_right = found[0] == tag[0];
  for (int i = 1; i < 4; ++i) is_right = is_right && found[i] == tag[i];
  b.expect(
      is_right,
      "these weights were not packed for this call.\n  Pack them with `pack_weights` for this chip and this "
      "release, and pass the same sizes and attributes here.");
  return is_right;
}

std::vector<double> dequantized_row(const PackedLayout& layout, const HostTensor& packed, std::int64_t expert,
                                    std::int64_t row) {
  using L = PackedLayout;
  const PackedFormat& format = layout.format;
  const std::byte* start = packed.bytes->data() + (packed.offset + expert * packed.strides[0]) * 4;
  std::vector<double> weights(layout.k, NAN);
  if (std::memcmp(start, layout.tag().data(), sizeof layout.tag()) != 0) return weights;

  const int bits = layout.bits(), scale_bytes = byte_size(format.scale), runs_per_chunk = 16 / bits;
  const std::byte* codes = start + L::codes_offset + row / L::group_rows * layout.row_group_bytes() +
                           row % L::group_rows * L::row_bytes;
  for (std::int64_t first = 0; first < layout.k; first += L::run) {
    const std::byte* entry = start + layout.scales_offset() +
                             (first / L::step * layout.padded_rows() + row) * layout.step_scale_bytes() +
                             first % L::step / format.group * layout.entry_bytes();
    const std::uint64_t scale_bits = little_endian(entry, scale_bytes);
    double scale = decode(format.scale, scale_bits);
    if (format.code == WeightCode::mxfp4) scale = scale_bits == 255 ? NAN : std::exp2(scale - 127);
    const int zero = format.has_zero_points ? static_cast<int>(entry[scale_bytes]) : 1 << (bits - 1);
    const std::int64_t run = first / L::run;
    for (int i = 0; i < L::run; ++i) {
      const int quarter = i / 8, element = i % 8;
      const std::int64_t position = first + layout.position_in_run(quarter, element);
      if (position >= layout.k) continue;
      const std::uint64_t held = little_endian(codes + run / runs_per_chunk * L::chunk_bytes +
                                                   std::int64_t{quarter} * 16 + run % runs_per_chunk * bits,
                                               bits);
      const int code = static_cast<int>(held >> (layout.place_of(element) * bits)) & ((1 << bits) - 1);
      const std::uint64_t column =
          format.has_order ? little_endian(start + layout.order_offset() + position * 4, 4) : position;
      weights.at(column) = (format.code == WeightCode::mxfp4 ? e2m1_value(code) : code - zero) * scale;
    }
  }
  return weights;
}

std::vector<double> random_packed_words(const PackedLayout& layout, std::int64_t experts,
                                        std::mt19937_64& random) {
  const PackedFormat& format = layout.format;
  const std::int64_t count = layout.bytes() / 4;
  const int scale_bytes = byte_size(format.scale), levels = 1 << layout.bits();
  std::vector<double> all;
  std::vector<std::int32_t> words(count);
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    std::ranges::generate(words, [&] { return static_cast<std::int32_t>(random()); });
    std::ranges::copy(layout.tag(), words.begin());
    const std::span bytes = std::as_writable_bytes(std::span(words));
    for (std::int64_t at = layout.scales_offset(); at < layout.order_offset(); at += layout.entry_bytes()) {
      const std::uint64_t scale =
          format.code == WeightCode::mxfp4
              ? 122 + random() % 4
              : encode(format.scale, std::uniform_real_distribution(0.25, 1.0)(random) / levels);
      const std::uint64_t entry = scale | random() % levels << (8 * scale_bytes);
      std::memcpy(&bytes[at], &entry, layout.entry_bytes());
    }
    if (format.has_order) {
      const std::span order = std::span(words).subspan(layout.order_offset() / 4);
      std::ranges::fill(order, 0);
      std::iota(order.begin(), order.begin() + layout.k, 0);
      std::ranges::shuffle(order.first(layout.k), random);
    }
    all.insert(all.end(), words.begin(), words.end());
  }
  return all;
}

}  // namespace wavesmith::kernels
