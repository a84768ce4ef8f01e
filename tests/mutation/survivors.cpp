#include "mutation/survivors.hpp"

#include <array>

namespace wavesmith::test {
namespace {

constexpr const char* queue_set_up =
    "the set-up of a queue. The last queue's fence and barrier cover all of them, a queue is first used "
    "after a tile "
    "from the thread that initialised it, and only TMA needs the fence.";
constexpr const char* implied_wait =
    "a queue's wait that is implied: by its first lap, by `note` on the same entry, or by a wait on a queue "
    "that "
    "moves in step with it.";
constexpr const char* implied_fence =
    "the proxy fence of a queue's `front`, where another one precedes the wgmma, or no wgmma reads the tile.";
constexpr const char* no_copies_yet = "a barrier at which no copy is in flight.";
constexpr const char* after_a_fault =
    "NEEDED: it serves the report of a bad page or start, and the checker stops the launch before that.";

}  // namespace

std::span<const KnownSurvivor> known_survivors() {
  static constexpr auto survivors = std::to_array<KnownSurvivor>({
      {"sm_90a (specialised|cluster|ping-pong|conv2d)", "wgmma_wait 3/3 one higher",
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
      {"gfx9.. (attention|paged)", "wait_lds_copies 1/. .*",
       "the wait for the queries' loads. LLVM would add one anyway, but inside the loop."},
      {"attention, unaligned", "(wgmma_wait|fence_async_proxy) .*",
       "what a Pipeline adds in case its body uses wgmma. This body uses mma.sync."},
      {"sm_90a attention$", "copy_wait 1/1 .*",
       "the wait for cp.async in Team::sync. This kernel has no such copies."},
      {"sm_90a (attention$|paged|queued)", "barrier ./. keeps copies", no_copies_yet, "producer.cpp"},
      {"paged", "barrier [0-9]+/[0-9]+ keeps copies", no_copies_yet, "cache_tiles.hpp"},

      {"sm_90a (attention$|queued)", "fence_mbarrier_init (1/.|2/.|3/4) removed|barrier ./. removed",
       queue_set_up},
      {"sm_90a paged, mixed", "(fence_mbarrier_init|barrier) [12]/3 removed", queue_set_up},
      {"sm_90a paged, (MLA|fp8)", "fence_mbarrier_init .*|barrier (1/.|2/3) removed", queue_set_up},

      {"sm_90a attention$", "mbarrier_wait (1|2|9|12|16)/19 removed", implied_wait},
      {"sm_90a paged, mixed", "mbarrier_wait (1|2|7|12|14|16|20)/23 removed", implied_wait},
      {"sm_90a paged, fp8", "mbarrier_wait (1|2|5|9|11|12|13|17|19)/20 removed", implied_wait},
      {"sm_90a paged, MLA", "mbarrier_wait (1|2|7)/9 removed", implied_wait},
      {"sm_90a queued bias", "mbarrier_wait (1|2|3|6|7|11|12|14|16|21|22)/25 removed", implied_wait},
      {"sm_90a paged, MLA", "mbarrier_await_copies [13]/3 removed",
       "the wait for the queries' copies, which the wait for the first keys' copies covers."},

      {"sm_90a paged, mixed", "fence_async_proxy (3|4|5|8)/11 removed", implied_fence},
      {"sm_90a paged, fp8", "fence_async_proxy 5/6 removed", implied_fence},
      {"sm_90a paged, MLA", "fence_async_proxy 1/3 removed", implied_fence},

      {"sm_90a (attention$|paged|queued)", "named_barrier (7/7|9/9) removed",
       "the last turn, which leaves the named barriers as they were found. Nothing uses them afterwards."},
      {"sm_90a queued bias", "named_barrier 3/7 removed",
       "a turn on the tensor cores, which orders no access to memory."},
      {"gfx950 (attention|paged), taking turns", "wait_lds_copies (3/5|[37]/9) .*",
       "the ping-pong's wait for a run of one step. Attention has a step more than it has blocks of keys."},
      {"gfx942 attention, taking turns", "barrier [35]/6 removed",
       "the barrier between a step's halves. With loads through registers and a stage to spare, it only "
       "keeps the waves in opposite phases."},
      {"gfx942 paged, MLA", "barrier 4/4 removed",
       "the barrier after the page window is filled again, where the next block of keys starts with one "
       "too."},
      {"quadrants", "(barrier 13/13|wait_lds_copies 9/9) .*",
       "the end of a run without steps, whose masked copies nothing reads."},
      {"quadrants", "wait_lds_copies [68]/9 one higher",
       "a wait for all copies in the last steps. The newest copy is of a tile that a later wait covers."},

      {"(moe|conv2d), gathering", "barrier 1/1 keeps copies", no_copies_yet},
      {"moe, (gathering|down)", "tma_store_wait .*|named_barrier (2/3|1/4) removed",
       "what a StagedStore does before a tile's first chunk. These stores use no TMA, and the stages order "
       "one "
       "tile's reads of the buffer before the next one's writes."},

      // These are needed.
      {"(moe|conv2d), gathering", "wave_barrier .*",
       "NEEDED: it orders a warp's copies before one lane's arrival, which the checker takes for the "
       "warp's."},
      {"moe, (gathering|down)", "mbarrier_wait 2/4 removed",
       "NEEDED: the wait for a free stage for the last note. The simulator's consumers never fall so far "
       "behind."},
      {"moe, down", "atomic_load .* at block scope",
       "NEEDED: the device's scope keeps an early load out of L1, and the simulator has no caches."},
      {"sm_90a", "wave_barrier .*",
       "NEEDED: it orders a warp's accesses before one lane's arrival. The checker takes that arrival for "
       "the "
       "whole warp's.",
       "producer.cpp"},
      {"paged", "atomic_store .* at block scope", after_a_fault, "inputs.cpp"},
      {"paged, schedule", "barrier 1/6 removed", after_a_fault},
      {"gfx942 paged, mixed|gfx950 paged, (mixed|MLA)", "barrier 4/4 removed",
       "NEEDED: the barrier after the page window is filled again, which only the decode subject is long "
       "enough "
       "to reach."},
  });
  return survivors;
}

}  // namespace wavesmith::test
