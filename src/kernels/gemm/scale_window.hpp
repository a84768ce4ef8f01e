#pragma once

#include "kernels/gemm/problem.hpp"

namespace wavesmith::kernels {

// Keeps the MX scales of a 256×256 tile in shared memory, for eight steps at a time. A step needs only a few
// bytes of a row, and loading them step by step would take as many lines of L1 as the elements do.
//
// The tile's rows make eight groups, each of the four blocks of 16 that one wave multiplies in a phase. Each
// wave loads one group, and they take turns. In shared memory a word has a byte for each of the four blocks.
class ScaleWindow {
 public:
  static constexpr int bytes = 512 * 64;

  // `lds` has that many bytes.
  ScaleWindow(const Problem& problem, const Piece& piece, const Value& lds);

  // The constructor starts to load the first step's window, and this stores it. A barrier must follow.
  void finish_first();
  // This lane's word for each 128 of K in the step. The groups 0 to 3 are A's, and 4 to 7 W's.
  [[nodiscard]] std::vector<Value> read(const Value& step, const Value& group) const;
  // Call these for each later step, in this order, in a phase between the step before's `read` and its own.
  void store_for(const Value& step);
  void fetch_before(const Value& step);

 private:
  [[nodiscard]] Value window_of(const Value& step) const;
  // The step of a window before which this wave starts to load the next one.
  [[nodiscard]] Value turn_in(const Value& window) const;
  [[nodiscard]] Value word_at(const Value& slice, const Value& group, const Value& line) const;
  [[nodiscard]] Value has_row(int block, const Value& line) const;
  void fetch(const Value& window);
  void store(const Value& window, int parity);
  void copy_bytes(const Value& window) const;

  Builder b_;
  Value lds_;
  int slices_per_step_;  // A slice is the 128 elements of K that one instruction takes.
  int slices_;           // In a window.
  Value begin_, end_;
  Value group_;  // The one that this wave loads.
  Value data_, row_stride_, k_stride_, count_;
  std::array<Value, 2> first_rows_;  // Of each pair of blocks, which are adjacent.
  Value rows_;
  Value has_vectors_;
  std::vector<Var> fetched_;
};

}  // namespace wavesmith::kernels
