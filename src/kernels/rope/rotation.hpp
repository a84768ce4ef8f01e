// What the operators that apply RoPE share: its attributes, the rotation on the device, and its reference.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "wavesmith/builder/builder.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {

// Without a default, `base` turns the rotation on, and the other attributes need it. The operator itself
// defines "rotated", the count of a head's elements that rotate.
void declare_rotation(Signature& s, std::optional<double> usual_base);
// The rules that formulas cannot state, since they are about real numbers.
void check_rotation(const Call& call);

// One position's sines and cosines in shared memory, which serve all of a token's heads. A thread rotates
// `vector` adjacent pairs at a time, and names them by the first.
class RotationTable {
 public:
  RotationTable(const Builder& b, const Bindings& given, std::int64_t pairs, int vector);

  // The whole block calls it, and it ends with a barrier for shared memory, which leaves loads in flight.
  void fill(const Value& position) const;
  // Where the two vectors that hold these pairs start.
  [[nodiscard]] std::pair<Value, Value> columns_of(const Value& pair) const;
  // Takes those two vectors joined, and gives them rotated, in f32.
  [[nodiscard]] Value rotate(const Value& both, const Value& pair) const;

 private:
  const Builder& b_;
  const Bindings& given_;
  std::int64_t pairs_;
  int vector_;
  bool is_interleaved_;
  Value cosines_, sines_;
};

// For a thread that has a single pair, and so works out its own sine and cosine. The frequency is an f64
// count of turns for each position, and `both` is two f32.
Value frequency_of(const Builder& b, const Bindings& given, std::int64_t pairs, const Value& pair);
Value rotate_pair(const Bindings& given, const Value& frequency, const Value& position, const Value& both);

// A head whose elements rotate from `first_column` on, with the error that each may have.
std::vector<Expected> rotated_exactly(const Call& call, const std::vector<double>& head, double position,
                                      std::int64_t first_column = 0);
// The same for elements that have errors of their own.
std::vector<Expected> rotated_exactly(const Call& call, const std::vector<Expected>& head, double position);

}  // namespace wavesmith::kernels
