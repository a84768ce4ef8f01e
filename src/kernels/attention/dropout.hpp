// Which of attention's weights dropout keeps. That depends only on the seed, the offset, the sequence, the
// head, the query and the key, so the backward pass draws the forward's mask again, whatever its tiles.
//
// Philox4x32-10 turns the first four into four words. Two of them hash each query to an odd word, and the
// other two each key. A weight is kept if the product of its query's and its key's words, modulo 2^32,
// exceeds a threshold. An odd factor permutes the odd words, so each row's draws are as independent as the
// keys' words are, and each column's as the queries'. A score then costs one multiplication in any layout,
// whereas four words of Philox would serve either S or its transpose, and be mostly wasted on the other.
#pragma once

#include <array>
#include <cstdint>

#include "wavesmith/operator/verify.hpp"
#include "wavesmith/tile/tiles.hpp"

namespace wavesmith::kernels {

// Declares `dropout`, `seed`, `offset` and `random_state`.
void declare_dropout(Signature& s);
// The probability, which is 0 without dropout.
double dropout_of(const Bindings& bindings);
// What the kept weights are multiplied by.
constexpr double dropout_scale(double probability) { return probability < 1 ? 1 / (1 - probability) : 0; }
// Gives a launch the parameters of `Dropout` that the call lacks.
void pass_missing_dropout_arguments(const Bindings& bindings, BundleLaunch& launch);

// The mask of one head of one sequence. Queries and keys are i32, and count within the sequence.
class DropoutMask {
 public:
  DropoutMask(std::array<Value, 4> words, double probability);

  [[nodiscard]] Value keeps(const Value& query, const Value& key) const;
  // An i1 for each slot of a tile whose first element is this query's and this key's. The queries are S's
  // rows, and the columns of its transpose.
  [[nodiscard]] Value keeps(const RegisterTile& like, const Value& first_query, const Value& first_key,
                            Axis of_queries = Axis::row) const;

 private:
  std::array<Value, 4> words_;
  std::uint32_t threshold_;
};

class Dropout {
 public:
  // Declares the kernel's parameters `seed`, `offset` and `random_state`.
  Dropout(const Builder& b, double probability);

  // It reads global memory and runs Philox, so call it outside the main loop. `head` is the query head.
  [[nodiscard]] DropoutMask mask_of(const Value& sequence, const Value& head) const;

 private:
  Builder b_;
  double probability_;
  Value seed_, offset_, random_state_;
};

// The same mask on the host, for the references.
class ExactDropout {
 public:
  ExactDropout(const Call& call, const Comparison& comparison, std::int64_t sequence, std::int64_t head);

  // What a weight is multiplied by: 0 or the scale, and 1 without dropout.
  [[nodiscard]] double factor(std::int64_t query, std::int64_t key) const;

 private:
  double probability_;
  std::array<std::uint32_t, 4> words_ = {};
};

}  // namespace wavesmith::kernels
