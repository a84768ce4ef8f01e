// Philox4x32-10 on the host, for the references of the operators that draw random numbers.
#pragma once

#include <array>
#include <cstdint>

namespace wavesmith::kernels {

constexpr std::array<std::uint32_t, 4> host_philox(std::array<std::uint32_t, 4> x, std::uint64_t seed) {
  using Word = std::uint32_t;
  std::array key = {static_cast<Word>(seed), static_cast<Word>(seed >> 32)};
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * x[0], second = std::uint64_t{0xCD9E8D57} * x[2];
    x = {static_cast<Word>(second >> 32) ^ x[1] ^ key[0], static_cast<Word>(second),
         static_cast<Word>(first >> 32) ^ x[3] ^ key[1], static_cast<Word>(first)};
    key = {key[0] + 0x9E3779B9, key[1] + 0xBB67AE85};
  }
  return x;
}

}  // namespace wavesmith::kernels
