#include "mutation/survivors.hpp"

#include <array>

namespace wavesmith::test {

std::span<const KnownSurvivor> known_survivors() {
  static constexpr auto survivors = std::to_array<KnownSurvivor>({
      {"sm_90a (specialised|cluster|ping-pong)", "wgmma_wait 3/3 one higher",
       "the wait in Mma::finish, after SplitPipeline::consume has waited for every wgmma, so its count does "
       "not matter. It stays because the sums pass through it, which keeps the compiler from using them "
       "earlier; its removal is reported."},
      {"sm_90a stream-k example", "barrier 1/4 removed",
       "the barrier after a Pipeline initialises its mbarriers. Until the first step's barrier, only the "
       "thread that initialised them uses them. It stays because it costs one barrier a launch, and keeps "
       "the ring's set-up right whoever uses it next, as a SplitPipeline's consumers do at once."},
      {"cluster fix-up", "barrier 1/1 removed",
       "the barrier after a SplitPipeline initialises its mbarriers, which ClusterSum's own barrier follows "
       "at "
       "once. Neither helper knows of the other."},
      {"cluster fix-up", "wgmma_wait 2/3 .*",
       "the wait before a SplitPipeline frees a run's last stage. A block of this kernel has one run, so "
       "nothing "
       "refills that stage."},
      {"gfx9.. attention", "wait_lds_copies 1/. .*",
       "the wait for the queries' loads. LLVM would add one anyway, but inside the loop."},
      {"sm_90a attention$", "fence_mbarrier_init [12]/3 removed|barrier ./3 removed",
       "the set-up of each TileQueue. The third's fence covers all three. Any two of the barriers suffice, "
       "as "
       "the values are first used after a tile from the thread that initialised their queue."},
      {"sm_90a attention$", "mbarrier_wait (1|2|3|10|13|17)/20 removed",
       "a TileQueue's waits where they are implied: 1 and 2 on the first lap, 3 by the wait to push the "
       "values "
       "before it, and the others by `note` on the same entry."},
      {"sm_90a attention$", "copy_wait 1/1 .*",
       "the wait for cp.async in Team::sync. This kernel has no such copies."},
      {"sm_90a attention$", "named_barrier 7/7 removed",
       "Turns::finish, which leaves the barriers as they were found. Nothing uses them afterwards."},
      {"attention, unaligned", "(wgmma_wait|fence_async_proxy) .*",
       "what a Pipeline adds in case its body uses wgmma. This body uses mma.sync."},
  });
  return survivors;
}

}  // namespace wavesmith::test
