#include "mutation/survivors.hpp"

#include <array>

namespace wavesmith::test {

std::span<const KnownSurvivor> known_survivors() {
  static constexpr auto survivors = std::to_array<KnownSurvivor>({

      {"sm_90a (specialised|cluster)", "wgmma_wait 3/3 one higher",
       "the wait in Mma::finish, after SplitPipeline::consume has waited for every wgmma, so its count does "
       "not matter. It stays because the sums pass through it, which keeps the compiler from using them "
       "earlier; its removal is reported."},
      {"sm_90a stream-k example", "barrier 1/4 removed",
       "the barrier after a Pipeline initialises its mbarriers. Until the first step's barrier, only the "
       "thread that initialised them uses them. It stays because it costs one barrier a launch, and keeps "
       "the ring's set-up right whoever uses it next, as a SplitPipeline's consumers do at once."},
  });
  return survivors;
}

}  // namespace wavesmith::test
