#include "wavesmith/kernels/gemm_options.hpp"
#include "wavesmith/operator/settings.hpp"

namespace wavesmith {

std::vector<std::string_view> choices_of(GemmSchedule /*kind*/) {
  return {"auto", "tiles", "persistent", "stream-k"};
}
std::vector<std::string_view> choices_of(GemmFixUp /*kind*/) {
  return {"auto", "last-block", "cluster", "second-kernel"};
}
std::vector<std::string_view> choices_of(Reduction /*kind*/) { return {"ordered", "atomic"}; }

std::string GemmOptions::to_string() const { return Settings::chosen_in(*this).to_string(); }
GemmOptions GemmOptions::parse(std::string_view text) { return Settings::parse(text).as<GemmOptions>(); }

}  // namespace wavesmith
