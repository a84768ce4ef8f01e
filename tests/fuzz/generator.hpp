#pragma once

#include <deque>
#include <map>
#include <random>

#include "fuzz/random_kernel.hpp"
#include "wavesmith/builder/builder.hpp"

namespace wavesmith::test {

// Records a RandomKernel, statement by statement. C++ leaves the order of operands open, so no expression
// here may draw twice.
class Generator {
 public:
  Generator(const Target& target, std::uint64_t seed, RandomKernel& made);

  void generate();

 private:
  // Among which threads a value, or the path taken, may differ.
  enum class Varies : std::uint8_t { by_block, by_wave, by_lane };

  struct Item {
    Value value;
    Varies varies;
    int step;
    bool used = false;
  };

  // One kind of matrix instruction, with its factors.
  struct Product {
    int accumulators;  // Of a thread.
    Varies flow;       // The most that the path to it may differ.
    std::function<Value(const Value& sums)> add_to;
  };

  static constexpr int table_size = 512;

  // random_values.cpp: numbers, operands and pure operations.
  int below(int count) { return static_cast<int>(random_() % count); }
  bool chance(int percent) { return below(100) < percent; }
  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }
  std::uint64_t telling_bits(Scalar element);
  Scalar any_scalar(const std::function<bool(Scalar)>& suits);
  Type any_type(const std::function<bool(Scalar)>& suits = nullptr);
  Value take(Item& item);
  Value operand(Type type);
  Value operand_or_constant(Type type);
  Value index_below(int power_of_two);
  Value condition();
  Value table_of(Scalar element);
  Value input(Type type);
  Value comparison(int length);
  Value integer_arithmetic(Type type);
  Value float_arithmetic(Type type);
  Value logic_chain();
  Value rearrangement();
  Value without_nan_bits(const Value& value);

  // random_statements.cpp: control flow, memory and other lanes.
  void declare_numbers();
  void region(Varies flow, const std::function<void()>& begin = nullptr);
  void statement();
  void define(const Value& value);
  void observe(const Value& value, int step);
  Value reserve_output(Scalar element, int count, int step);
  Varies choose_flow();
  void variable();
  void branch();
  void loop();
  void private_memory();
  void exchange_through_shared_memory();
  void across_lanes();
  void private_atomic();
  void contended_atomic();

  // random_products.cpp: matrix instructions.
  Value noise(int words);
  Value factor(Scalar format, int length);
  Product wave_product();
  Product scaled_product();
  Product warpgroup_product();
  void accumulate(const Product& product, Var& sums, int depth);
  void matrix_product();
  void define_or_mask(const Value& value);

  // random_copies.cpp: asynchronous copies.
  void start_copy(const Value& slots, int bytes);
  void meanwhile();
  void lane_copies();
  void tensor_copy();
  void read_copied(const Value& words, int count);

  std::mt19937_64 random_;
  RandomKernel& made_;
  const Target& target_;
  int threads_;
  Builder b_;
  Value in_;
  Value out_;
  std::optional<TensorParam> tensor_;  // The first table again, for TMA.
  Value thread_in_grid_;
  std::map<Scalar, int> tables_;  // Where each type's numbers start in the input.
  std::vector<Value> scratch_;    // Bytes that are this thread's alone.
  std::deque<Item> items_;
  std::deque<Var> variables_;
  std::vector<Scalar> favourites_;
  Varies flow_ = Varies::by_block;
  Varies allowed_ = Varies::by_lane;  // Of the operands that may be drawn.
  Varies drawn_ = Varies::by_block;   // Of those that this statement has drawn.
  int step_ = 0;
  int last_step_ = 0;
  int depth_ = 0;
};

}  // namespace wavesmith::test
