#include "sim/timing/terms.hpp"

#include <algorithm>
#include <array>

#include "support/fail.hpp"

namespace wavesmith::sim::timing {
namespace {

struct TermRow {
  const char* name;
  double Terms::* member;
  double gfx942;
  double gfx950;
  const char* unit;
  const char* origin;
};

// `tests/aiter/validate_timing.py --fit` prints the fitted ones.
constexpr std::array term_rows = std::to_array<TermRow>({
    {"mfma_start", &Terms::mfma_start, 4, 8, "cycles", "published"},
    {"transcendental", &Terms::transcendental, 16, 8, "cycles", "published"},
    {"branch_latency", &Terms::branch_latency, 16, 16, "cycles", "assumed"},
    {"barrier_latency", &Terms::barrier_latency, 8, 8, "cycles", "assumed"},
    {"lds_latency", &Terms::lds_latency, 52, 52, "cycles", "published"},
    {"scalar_latency", &Terms::scalar_latency, 48, 48, "cycles", "published"},
    {"l1_latency", &Terms::l1_latency, 116, 116, "cycles", "published"},
    {"l2_latency", &Terms::l2_latency, 288, 288, "cycles", "published"},
    {"fabric_latency", &Terms::fabric_latency, 291, 291, "ns", "published"},
    {"fabric_bandwidth", &Terms::fabric_bandwidth, 5.77, 7.47, "TB/s", "fitted"},
    {"memory_bandwidth", &Terms::memory_bandwidth, 3.88, 4.72, "TB/s", "fitted"},
    {"launch_latency", &Terms::launch_latency, 2990, 3020, "ns", "fitted"},
    {"dispatch_latency", &Terms::dispatch_latency, 514, 577, "ns", "fitted"},
    {"matrix_power", &Terms::matrix_power, 2.54, 1.33, "of the limit", "fitted"},
    {"vector_power", &Terms::vector_power, 0.58, 0.674, "of the limit", "fitted"},
    {"lds_power", &Terms::lds_power, 0.528, 0.555, "of the limit", "fitted"},
    {"l2_power", &Terms::l2_power, 0.489, 2.94, "of the limit", "fitted"},
    {"fabric_power", &Terms::fabric_power, 2, 3.4, "of the limit", "fitted"},
    {"clock_exponent", &Terms::clock_exponent, 0.589, 0.474, "", "fitted"},
});

// Nothing was fitted for CDNA2. It borrows CDNA3's terms, but has no cache between L2 and its memory, and
// matrix units that do half as much in a cycle.
void adapt_to_cdna2(const Target& target, Terms& terms) {
  terms.fabric_bandwidth = terms.memory_bandwidth = target.rates.terabytes_per_second;
  terms.matrix_power /= 2;
  terms.is_borrowed = true;
}

}  // namespace

Terms Terms::of(const Target& target, const TermScales& scales) {
  if (!target.is_amd()) fail("the timing model knows only AMD's chips, not {}.", target.name);
  Terms terms{};
  for (const TermRow& row : term_rows)
    terms.*row.member = target.chip == Chip::gfx950 ? row.gfx950 : row.gfx942;
  if (target.chip == Chip::gfx90a) adapt_to_cdna2(target, terms);
  for (const auto& [name, factor] : scales) {
    const auto* row = std::ranges::find(term_rows, name, &TermRow::name);
    if (row == term_rows.end()) {
      fail("the timing model has no term \"{}\".\n  It has {}.", name,
           joined(term_rows, [](const TermRow& known) { return known.name; }));
    }
    const bool is_sensible = factor >= 0.01 && factor <= 100;
    if (!is_sensible) fail("the term \"{}\" can be scaled by 0.01 to 100, not by {}.", name, factor);
    terms.*row->member *= factor;
  }
  return terms;
}

std::vector<TimingTerm> Terms::list() const {
  std::vector<TimingTerm> terms;
  for (const TermRow& row : term_rows)
    terms.push_back({row.name, this->*row.member, row.unit, is_borrowed ? "assumed" : row.origin});
  return terms;
}

}  // namespace wavesmith::sim::timing
