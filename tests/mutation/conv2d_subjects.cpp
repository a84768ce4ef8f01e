#include "mutation/subjects.hpp"

namespace wavesmith::test {

// The GEMM's subjects have the other main loops.
std::vector<Subject> conv2d_subjects() {
  const Target& hopper = Target::named("sm_90a");
  // TMA's im2col mode cannot take 24 channels, so the producer gathers them.
  return {sample_subject(
              hopper, {"conv2d, gathering", "conv2d", "channels=24 height=12 filters=8",
                       "tile_m=64 tile_n=8 tile_k=64 stages=2 cluster_m=1 swapped=0 ping_pong=0 blocks=1"}),
          sample_subject(hopper, {"conv2d, direct", "conv2d",
                                  "channels=64 height=10 filters=64 groups=64 group_channels=1"})};
}

}  // namespace wavesmith::test
