// What the reader and the writer of launch.json share. docs/bundles.md describes the format.
#pragma once

#include <array>
#include <filesystem>
#include <span>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

namespace wavesmith::detail::manifest {

using Json = nlohmann::json;

inline constexpr const char* file_name = "launch.json";
inline constexpr std::string_view kind = "wavesmith bundle";
// A bundle is saved in the earliest format that can describe it, so that earlier releases open what they can
// run, and refuse the rest.
inline constexpr int first_format = 1;
inline constexpr int im2col_format = 2;
inline constexpr int latest_format = im2col_format;
inline constexpr std::uintmax_t max_bytes = 16 << 20;
inline constexpr std::uintmax_t max_binary_bytes = 256 << 20;

// In the order of `ir::ArgumentSlot::Field`. No bundle has a print log.
inline constexpr std::array<std::string_view, 5> fields = {"value", "data", "extent", "stride", "tensor_map"};

// FNV-1a, in 64 bits. It finds accidents, and is no defence against a forger.
inline std::string checksum(std::span<const std::byte> bytes) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const std::byte byte : bytes) hash = (hash ^ static_cast<std::uint64_t>(byte)) * 0x100000001B3;
  return fmt::format("{:016x}", hash);
}

// Of all but the checksum itself, with the keys sorted and no spaces. So saving the file from an editor, or
// with other line ends, does it no harm.
inline std::string checksum_of(Json json) {
  json.erase("checksum");
  const std::string text = json.dump();
  return checksum(std::as_bytes(std::span(text)));
}

// A folder's launch.json, if it is that of a bundle of any format. The error's text follows the bundle's
// name.
Json read(const std::filesystem::path& folder);

}  // namespace wavesmith::detail::manifest
