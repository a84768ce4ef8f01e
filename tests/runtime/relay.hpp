#pragma once

#include "wavesmith/wavesmith.hpp"

namespace wavesmith::test {

// Its arguments are `out`, `value` and `words`. One kernel leaves the value in a workspace of that many
// words, and the next takes it to `out` after `delay` steps. So runs that overlap and share a workspace go
// wrong.
inline BundleSpec relay(const Target& target, int delay = 0) {
  const Builder put("put", target, {.threads = 1});
  const Value slot = put.param("slot", pointer_to(i32));
  put.store(slot, put.param("value", i32));
  const Builder take("take", target, {.threads = 1});
  const Value from = take.param("slot", pointer_to(i32));
  take.for_range(0, delay, [&](const Value&) { take.atomic_load(from); });
  take.store(take.param("out", pointer_to(i32)), take.atomic_load(from));
  const BundleView last_word{.offset_bytes = "4 * (words - 1)"};
  return {"relay",
          {{.name = "only",
            .launches = {{put.finish(), {"1"}, {{"slot", last_word}}},
                         {take.finish(), {"1"}, {{"slot", last_word}}}},
            .workspace_bytes = "4 * words"}},
          {{"out", pointer_to(i32)}, {"value", i32}, {"words", i32}}};
}

}  // namespace wavesmith::test
