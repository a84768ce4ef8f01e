// GemmOptions as the command line spells them.
#pragma once

#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith::cli {

// One option that `gemm`, `compile gemm` and `bench gemm` share.
struct Setting {
  const char* option;
  const char* value_name;
  const char* help;
  void (*apply)(GemmOptions& options, std::string_view text);
};

std::span<const Setting> settings();

// Each of `bases` with each of the values.
std::vector<GemmOptions> combinations(const std::vector<GemmOptions>& bases, const Setting& setting,
                                      const std::vector<std::string>& values);

// The value of an option that counts something.
std::int64_t option_count(std::string_view option, std::string_view text,
                          std::int64_t most = std::numeric_limits<int>::max());

// What `to_string` writes as the value of the only member that is set.
std::string word_of(const GemmOptions& one_member, std::string_view unset);

}  // namespace wavesmith::cli
