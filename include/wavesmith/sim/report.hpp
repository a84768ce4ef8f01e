#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "wavesmith/support/error.hpp"

namespace WAVESMITH_API wavesmith {

/// A fault that the checker found. There is one for each kind and pair of lines, however often it happens.
struct Finding {
  enum class Kind {
    race,         ///< Two accesses, one of them a write, that nothing orders. Asynchronous ones count too.
    proxy_fence,  ///< TMA or wgmma reads the data of an ordinary write, with no proxy fence between them.
    mbarrier,     ///< An mbarrier's byte count is wrong, or a waiter could miss its phase.
    early_exit,   ///< A block may exit while another block of its cluster can still access it.
    unwritten,    ///< A read of uninitialised memory.
    stopped,     ///< The launch could not go on: a bad address, a divergent barrier, a deadlock and the like.
    wait_count,  ///< Machine code uses a register before the `s_waitcnt` that covers its load.
    wait_states,  ///< Two machine instructions are closer than the chip allows.
  };
  struct Event {
    SourceLocation where;
    std::string what;  ///< "wave 1 starts an async copy into it"
    /// On the emulator: "0x1a40: ds_read_b32 v1, v0". `where` is then empty, unless the kernel is ours.
    std::string instruction = {};
  };

  Kind kind = Kind::race;
  std::string kernel;
  std::string summary;  ///< `race on shared "a_tile" [row 8, columns 0-7] in block 3`
  std::string buffer;   ///< The name of the shared array or the parameter, if one is involved.
  std::vector<Event> events;
  std::string missing;  ///< What should have come between the events.

  [[nodiscard]] std::string to_string() const;
};

std::string_view name_of(Finding::Kind kind);

/// What one source line of one kernel did, summed over all its waves.
struct LineProfile {
  std::string kernel;
  SourceLocation where;
  std::int64_t shared_instructions = 0;
  std::int64_t shared_phases = 0;   ///< The cycles that the banks would need without conflicts.
  std::int64_t bank_conflicts = 0;  ///< The extra cycles that conflicts cost.
  bool phases_assumed = false;  ///< The chip's grouping of lanes is unmeasured for one of these instructions.
  std::int64_t global_bytes_used = 0;
  std::int64_t global_bytes_moved = 0;  ///< In whole sectors, for each instruction on its own.
  std::int64_t matrix_instructions = 0;
  /// How a tile changes its layout here, if one does: "registers", "shuffles" or "shared memory".
  std::string conversion = {};
};

struct CheckReport {
  std::vector<Finding> findings;
  std::vector<LineProfile> profile;  ///< By kernel, file and line.

  [[nodiscard]] bool is_clean() const { return findings.empty(); }
};

// These let a test framework print findings and reports.
std::ostream& operator<<(std::ostream& stream, const Finding& finding);
std::ostream& operator<<(std::ostream& stream, const CheckReport& report);

}  // namespace wavesmith
