// What the lessons after the first share: opening a device, and making and checking numbers.
#pragma once

#include <algorithm>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include <wavesmith/wavesmith.hpp>

namespace ws = wavesmith;

// Runs `lesson` on the device that the first argument names. A simulator that is named has its checker on.
inline int run_lesson(int argc, char** argv, const std::function<bool(const ws::Device&)>& lesson) try {
  const std::string name = argc > 1 ? argv[1] : "auto";
  const auto device =
      ws::Device::open(name, {.sim = {.check = name.starts_with("sim:") || name.starts_with("emu:")}});
  const bool right = lesson(device);
  std::printf("on %s: %s\n", device.name().c_str(), right ? "right" : "WRONG");
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// From -2 to 2. Their sums are exact in any order, so results can be compared with ==.
inline std::vector<double> small_integers(std::int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<double> values(count);
  std::ranges::generate(values, [&] { return static_cast<int>(random() % 5) - 2; });
  return values;
}

// A·Wᵀ on the host, for rows of length k, rounded once to `type`.
inline std::vector<double> product(const std::vector<double>& a, const std::vector<double>& w, std::int64_t k,
                                   ws::Scalar type) {
  const std::int64_t n = std::ssize(w) / k;
  std::vector<double> c(std::ssize(a) / k * n);
  for (std::int64_t i = 0; i < std::ssize(c); ++i) {
    for (std::int64_t j = 0; j < k; ++j) c[i] += a[i / n * k + j] * w[i % n * k + j];
  }
  return ws::decode(type, ws::encode(type, c));
}
