#include "kernels/gated_activation/halves.hpp"

#include "kernels/gated_activation/gate.hpp"

namespace wavesmith::kernels {

void declare_halves(Signature& s, const Formula& is_gated) {
  s.flag("interleaved", false, "The even columns of x are the gate, and the odd ones the up projection.");
  const Formula is_halved = "(" + is_gated + ") && !has_up";
  s.define("width", is_halved + " ? columns / 2 : columns");
  s.require("!(" + is_halved + ") || columns % 2 == 0",
            "\"x\" holds the gate and the up projection, so its axis \"columns\" must be even, and it is "
            "{columns}.");
  s.require("!(has_up && interleaved)", "give \"up\" or \"interleaved\", not both.");
}

std::vector<Expected> gated_exactly(const Call& call, const Comparison& comparison,
                                    std::initializer_list<std::int64_t> row) {
  std::vector<double> both = comparison.input("x").row(row);
  if (call.has("up")) {
    const std::vector<double> up = comparison.input("up").row(row);
    both.insert(both.end(), up.begin(), up.end());
  }
  const Gate gate = Gate::of(call);
  const std::size_t width = both.size() / 2, step = call.flag("interleaved") ? 2 : 1;
  std::vector<Expected> result(width);
  for (std::size_t i = 0; i < width; ++i)
    result[i] = gate.exactly({both[i * step]}, {both[i * step + (step == 2 ? 1 : width)]});
  return result;
}

}  // namespace wavesmith::kernels
