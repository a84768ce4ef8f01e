#include "wavesmith/runtime/argument_errors.hpp"

#include <algorithm>

#include "support/fail.hpp"

namespace wavesmith {

void require_dtype(std::string_view argument, Scalar found, std::span<const Scalar> choices) {
  if (std::ranges::count(choices, found) > 0) return;
  std::string wanted = joined(choices.first(choices.size() - 1), [](Scalar one) { return name_of(one); });
  wanted += fmt::format("{}{}", wanted.empty() ? "" : " or ", name_of(choices.back()));
  fail("\"{}\" must hold {}, not {}.", argument, wanted, name_of(found));
}

void refuse_device(std::string_view argument, std::string_view device) {
  fail("\"{}\" is on another device than the call, which runs on {}.\n  Move it there.", argument, device);
}

}  // namespace wavesmith
