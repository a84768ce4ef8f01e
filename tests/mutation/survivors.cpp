#include "mutation/survivors.hpp"

#include <array>

namespace wavesmith::test {

std::span<const KnownSurvivor> known_survivors() {
  static constexpr auto survivors = std::to_array<KnownSurvivor>({
      {"gfx.* stream-k", "fence 1/1 (removed|at block scope)",
       "each AMD wave's release before Stream-K's counter. In the memory model, which the checker follows, "
       "the barrier and the first thread's release cover the team's stores. It must stay, and the checker "
       "cannot show it: without it no wave waits for its stores before the barrier, and that release waits "
       "only for its own wave's."},
      {"sm_90a", "wgmma_fence 1/2 removed",
       "the fence in Mma::zeros. The one before each step's wgmmas orders the zeros too. It stays because "
       "ptxas otherwise serialises the wgmmas of a pipelined kernel (C7515)."},
      {"sm_90a", "wgmma_fence 2/2 removed",
       "the fence before each step's wgmmas. Here only wgmmas of one shape touch the sums after the fence in "
       "Mma::zeros, and those need none between them. It stays because a caller of Mma::accumulate may have "
       "read the sums, and ptxas would put one back anyway (C7519)."},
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
