#pragma once

#include <functional>
#include <vector>

#include "wavesmith/builder/builder.hpp"

namespace wavesmith::kernels {

// Where a thread finds one of its vectors in each row.
struct RowPlace {
  Value column;
  Value is_inside;
};

// Keeps loads in flight for the rows that a thread will come to next. Each thread reads only what it has
// fetched itself, so the ring needs no barrier.
class RowRing {
 public:
  // Gives a thread's vector of one of the matrices, in the row at work. Outside the matrix it is zero.
  using Reader = std::function<Value(std::size_t matrix, std::size_t place)>;
  using Body = std::function<void(const Value& block_row, const Value& own_row, const Reader&)>;

  // Whether the stages lie in shared memory. Otherwise they take registers.
  static bool is_in_shared_memory(const Target& target, int vector_bytes);

  // The matrices have one type, and as many rows as the first.
  RowRing(const Builder& b, std::vector<TensorParam> matrices, std::vector<RowPlace> places, int vector,
          int stages);

  // The block goes from row `first` in steps of `step`, and this thread is `offset` rows further on.
  void for_each_row(const Value& first, const Value& step, const Value& offset, const Body& body) const;

 private:
  using Fetch = std::function<void(std::size_t slot, const Value& from, const Value& is_inside)>;

  void for_each_slot(const Value& row, const Fetch& fetch) const;
  [[nodiscard]] std::size_t slot_of(std::size_t matrix, std::size_t place) const {
    return matrix * places_.size() + place;
  }

  Builder b_;
  std::vector<TensorParam> matrices_;
  std::vector<RowPlace> places_;
  int vector_;
  int stages_;
};

}  // namespace wavesmith::kernels
