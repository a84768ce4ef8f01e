#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

namespace wavesmith {

static_assert(std::endian::native == std::endian::little, "GPU memory images are little-endian");

constexpr std::uint64_t low_bits(int count) { return count >= 64 ? ~0ULL : (1ULL << count) - 1; }

constexpr std::int64_t sign_extend(std::uint64_t bits, int width) {
  return static_cast<std::int64_t>(bits << (64 - width)) >> (64 - width);
}

constexpr bool is_power_of_two(std::int64_t value) { return value > 0 && (value & (value - 1)) == 0; }

template <typename T>
constexpr T round_up(T value, T multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// The alignment that an access of this size needs on every target.
constexpr int access_alignment(int bytes) { return std::min(bytes & -bytes, 16); }

// Fixed sizes let the compiler use one move; the simulator does this for every element.
inline std::uint64_t read_bits(const std::byte* from, int bytes) {
  std::uint64_t bits = 0;
  switch (bytes) {
    case 1: std::memcpy(&bits, from, 1); break;
    case 2: std::memcpy(&bits, from, 2); break;
    case 4: std::memcpy(&bits, from, 4); break;
    default: std::memcpy(&bits, from, 8);
  }
  return bits;
}

inline void write_bits(std::byte* to, int bytes, std::uint64_t bits) {
  switch (bytes) {
    case 1: std::memcpy(to, &bits, 1); break;
    case 2: std::memcpy(to, &bits, 2); break;
    case 4: std::memcpy(to, &bits, 4); break;
    default: std::memcpy(to, &bits, 8);
  }
}

inline float as_float(std::uint64_t bits) { return std::bit_cast<float>(static_cast<std::uint32_t>(bits)); }
inline std::uint64_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
inline std::uint64_t bits_of(double value) { return std::bit_cast<std::uint64_t>(value); }

}  // namespace wavesmith
