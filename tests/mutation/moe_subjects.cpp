#include "mutation/subjects.hpp"

namespace wavesmith::test {

std::vector<Subject> moe_subjects() {
  const Target& hopper = Target::named("sm_90a");
  // Each block takes several tiles, and each tile goes round the stages.
  const std::string layer = "tokens=40 hidden=192 top_k=1 experts=2 gate_up_rows=384";
  const std::string tiles = "method=specialized tile_tokens=16 stages=2";
  std::vector<Subject> subjects = {
      sample_subject(hopper, {"moe, gathering", "moe", layer, tiles, "moe_gate_up", true}),
      sample_subject(hopper, {"moe, down", "moe", layer, tiles, "moe_down", true})};
  for (const Target& target : Target::all()) {
    subjects.push_back(
        sample_subject(target, {"moe, sort", "moe", "tokens=36 hidden=8 top_k=2 experts=70 gate_up_rows=16",
                                "method=streamed", "moe_sort"}));
  }
  return subjects;
}

}  // namespace wavesmith::test
