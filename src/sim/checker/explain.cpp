// Puts a race into words, and works out what is missing.
#include <fmt/core.h>

#include "sim/checker/wave_checker.hpp"

namespace wavesmith::sim {
namespace {

std::string_view verb(AccessKind kind) {
  switch (kind) {
    case AccessKind::read: return "reads it";
    case AccessKind::mbarrier_use: return "uses it as an mbarrier";
    case AccessKind::copy_read: return "starts an async copy from it";
    case AccessKind::tma_read: return "starts a TMA store from it";
    case AccessKind::wgmma_read: return "starts a wgmma that reads it";
    case AccessKind::atomic_read: return "reads it atomically";
    case AccessKind::atomic_write: return "updates it atomically";
    case AccessKind::write: return "writes it";
    case AccessKind::mbarrier_init: return "initialises it as an mbarrier";
    case AccessKind::copy_write: return "starts an async copy into it";
    default: return "starts a TMA copy into it";
  }
}

std::string capitalized(std::string text) {
  text[0] = static_cast<char>(std::toupper(text[0]));
  return text;
}

}  // namespace

Place WaveChecker::place_of(const Touch& touch) const {
  if (touch.owner == nullptr) return checker_.global_place(touch.address, touch.bytes);
  return checker_.shared_place(*touch.owner, static_cast<int>(touch.address), touch.bytes);
}

Finding::Event WaveChecker::event(const Access& access, const Block* beside) const {
  return checker_.event(access.site,
                        fmt::format("{} {}", checker_.wave_name(access, beside), verb(access.kind)));
}

std::string WaveChecker::what_is_missing_between_blocks(const Access& earlier) const {
  const auto covers = [&](const Clock& clock) {
    return clock.of(earlier.cluster, earlier.agent).global >= earlier.time;
  };
  std::string text =
      "Nothing orders the two blocks. That takes a release by the first and an acquire by the second, both "
      "of "
      "the device's scope.";
  if (covers(cluster_->not_acquired)) {
    return text +
           " The release is there. The thread whose atomic reads it must acquire, by that atomic's "
           "order or by a fence after it, and before any barrier.";
  }
  for (const auto& [atomic, early] : checker_.early_fences) {
    if (atomic.first != earlier.cluster || !covers(early.known) || covers(early.released)) continue;
    return fmt::format(
        "The fence at {} comes before the barrier at {}, so the atomic at {} does not release what other "
        "waves did. Move the fence after the barrier, in the thread that makes the atomic.",
        checker_.name_of(early.fence), checker_.name_of(early.barrier), checker_.name_of(atomic.second));
  }
  return text;
}

std::string WaveChecker::what_is_missing(const Access& earlier, const Touch& touch) const {
  const std::string first = capitalized(checker_.wave_name(earlier, touch.owner));
  const std::string second = capitalized(checker_.wave_name(current_, touch.owner));
  if (earlier.kind == AccessKind::tma_write) {
    return touch.owner == nullptr
               ? "What a TMA store writes is complete only when the kernel ends."
               : second + " has not waited for the mbarrier phase on which that copy finishes.";
  }
  const std::string_view work = earlier.kind == AccessKind::wgmma_read ? "wgmma"
                                : earlier.kind == AccessKind::tma_read ? "store"
                                : is_async(earlier.kind)               ? "copy"
                                                                       : "access";
  if (earlier.barrier_passed != 0) {
    return fmt::format("{} does not wait for that {} before the barrier at {}.", first, work,
                       checker_.name_of(earlier.barrier_passed));
  }
  if (earlier.time == Access::in_flight) {
    return fmt::format("{} must wait for that {}{} first.", first, work,
                       is_own(earlier) ? "" : ", and then pass a barrier,");
  }
  if (is_atomic(earlier.kind) && is_atomic(current_.kind))
    return "An atomic of the block's scope is not atomic for other blocks.";
  if (earlier.cluster != current_.cluster && runs_machine_code_) {
    if (checker_.launch().target.chip == Chip::gfx90a) {
      return "Nothing orders the two blocks. The first needs a wait for its stores before its atomic, and "
             "the "
             "second a wait for its own atomic and then `buffer_wbinvl1_vol`.";
    }
    return "Nothing orders the two blocks. The first needs `buffer_wbl2 sc1` and a wait for it before its "
           "atomic, and the second a wait for its own atomic and then `buffer_inv sc1`. LLVM 22 can drop the "
           "first wait.";
  }
  if (earlier.cluster != current_.cluster) return what_is_missing_between_blocks(earlier);
  if (!same_block(earlier)) return "No cluster barrier or mbarrier comes between them.";
  if (!runs_machine_code_ && clock_.of(earlier.agent).shared >= earlier.time)
    return "On AMD, `barrier_keeping_copies` orders shared memory alone. Use `barrier`.";
  return "No barrier that both waves take part in comes between them.";
}

Finding WaveChecker::describe_race(const Access& earlier, std::uint8_t earlier_lane,
                                   const Touch& touch) const {
  const Place place = place_of(touch);
  Finding finding{.summary = "race on " + place.description,
                  .buffer = place.buffer,
                  .events = {event(earlier, touch.owner), event(current_, touch.owner)}};
  if (!is_own(earlier) || earlier.time != now() || earlier.agent != earlier.wave) {
    finding.missing = what_is_missing(earlier, touch);
  } else {
    finding.missing = fmt::format(
        "That is {} and then lane {} of one wave, and no `wave_barrier` comes between them.",
        earlier_lane == several_lanes ? "several lanes" : fmt::format("lane {}", earlier_lane), touch.lane);
  }
  return finding;
}

}  // namespace wavesmith::sim
