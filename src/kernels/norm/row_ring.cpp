#include "kernels/norm/row_ring.hpp"

#include "wavesmith/builder/hopper.hpp"

namespace wavesmith::kernels {

bool RowRing::is_in_shared_memory(const Target& target, int vector_bytes) {
  return target.has(Feature::cp_async) && target.can_copy_async(vector_bytes);
}

RowRing::RowRing(const Builder& b, std::vector<TensorParam> matrices, std::vector<RowPlace> places,
                 int vector, int stages)
    : b_(b), matrices_(std::move(matrices)), places_(std::move(places)), vector_(vector), stages_(stages) {}

void RowRing::for_each_slot(const Value& row, const Fetch& fetch) const {
  const Value exists = row < matrices_[0].extents[0];
  for (std::size_t matrix = 0; matrix < matrices_.size(); ++matrix) {
    const Value start = matrices_[matrix].data + row * matrices_[matrix].strides[0];
    for (std::size_t place = 0; place < places_.size(); ++place)
      fetch(slot_of(matrix, place), start + places_[place].column, exists && places_[place].is_inside);
  }
}

void RowRing::for_each_row(const Value& first, const Value& step, const Value& offset,
                           const Body& body) const {
  const Scalar element = matrices_[0].format.element;
  const Value rows = matrices_[0].extents[0];
  const int bytes = vector_ * byte_size(element), ahead = stages_ - 1;

  if (!is_in_shared_memory(b_.target(), bytes)) {
    const auto loaded = [&](const Value& row) {
      std::vector<Value> slots;
      for_each_slot(row, [&](std::size_t /*slot*/, const Value& from, const Value& is_inside) {
        slots.push_back(b_.load_if(is_inside, from, vector_));
      });
      return slots;
    };
    const std::size_t count = matrices_.size() * places_.size();
    std::vector<Var> waiting;
    waiting.reserve(ahead * count);
    for (int i = 0; i < ahead; ++i) {
      for (const Value& slot : loaded(first + offset + step * i)) waiting.push_back(b_.var(slot));
    }
    return b_.for_range(first, rows, step, [&](const Value& start) {
      std::vector<Value> slots(waiting.begin(), waiting.end());
      for (const Value& slot : loaded(start + offset + step * ahead)) slots.push_back(slot);
      body(start, start + offset,
           [&](std::size_t matrix, std::size_t place) { return slots[slot_of(matrix, place)]; });
      for (std::size_t i = 0; i < waiting.size(); ++i) waiting[i] = slots[count + i];
    });
  }

  const int slot_size = b_.options().threads * vector_;
  const int stage_size = slot_size * static_cast<int>(matrices_.size() * places_.size());
  const Value own = b_.shared("rows", element, std::int64_t{stages_} * stage_size) + b_.thread_id() * vector_;
  const auto at = [&](const Value& stage, std::size_t slot) {
    return own + stage * stage_size + static_cast<int>(slot) * slot_size;
  };
  const auto start_copies = [&](const Value& stage, const Value& row) {
    for_each_slot(row, [&](std::size_t slot, const Value& from, const Value& is_inside) {
      hopper::copy_async(at(stage, slot), from, bytes, is_inside);
    });
    hopper::copy_commit(b_);
  };
  for (int i = 0; i < ahead; ++i) start_copies(b_.constant(i32, i), first + offset + step * i);
  Var free_stage = b_.var(b_.constant(i32, ahead));
  b_.for_range(first, rows, step, [&](const Value& start) {
    start_copies(free_stage, start + offset + step * ahead);
    const Value stage = select(free_stage == ahead, 0, free_stage + 1);
    hopper::copy_wait(b_, ahead);
    body(start, start + offset, [&](std::size_t matrix, std::size_t place) {
      return b_.load(at(stage, slot_of(matrix, place)), vector_);
    });
    free_stage = stage;
  });
  hopper::copy_wait(b_, 0);
}

}  // namespace wavesmith::kernels
