#include "kernels/quantized_linear/weight_loads.hpp"

#include "kernels/quantized_linear/codes.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/streaming.hpp"

namespace wavesmith::kernels {

WeightLoads::WeightLoads(const Builder& b, const StreamProblem& problem, const StreamSizes& sizes,
                         const StreamBlock& block, Value ring)
    : b_(b), problem_(problem), sizes_(sizes), block_(block), ring_(std::move(ring)) {}

int WeightLoads::chunk_stride() const {
  return layout_ ? PackedLayout::chunk_bytes : PackedLayout::row_bytes;
}

void WeightLoads::add_row(const Value& wanted) {
  const Value row = min(wanted, static_cast<int>(problem_.n - 1));
  const Value offset = layout_ ? cast(row >> 3, i64) * layout_->row_group_bytes() +
                                     (PackedLayout::codes_offset + (row & 7) * PackedLayout::row_bytes)
                               : cast(row, i64) * block_.row_stride * byte_size(problem_.element);
  rows_.push_back({row, bytes_ + offset});
}

Value WeightLoads::chunk_address(const Row& row, const Value& step, int chunk) const {
  const Value start = row.codes + quarter_ * 16 + cast(step, u32) * (chunks_ * chunk_stride());
  return bitcast(start + chunk * chunk_stride(), pointer_to(u32));
}

// Packed weights are padded to whole steps, and others are not.
Value WeightLoads::is_within_k(const Value& step, int chunk) const {
  if (layout_ || problem_.k % PackedLayout::step == 0) return b_.constant(i1, 1);
  const int columns = PackedLayout::step / chunks_;
  return step * PackedLayout::step + chunk * columns + quarter_ * (columns / 4) <
         static_cast<int>(problem_.k);
}

Value WeightLoads::load_codes(const Row& row, const Value& step) const {
  std::vector<Value> parts(chunks_);
  for (int chunk = 0; chunk < chunks_; ++chunk)
    parts[chunk] = load_once(chunk_address(row, step, chunk), 4, is_within_k(step, chunk));
  return concat(parts);
}

Value WeightLoads::scale_address(const Value& row, const Value& step) const {
  return bytes_ + layout_->scales_offset() + cast(row, u32) * layout_->step_scale_bytes() +
         cast(cast(step, u32), u64) * (layout_->padded_rows() * layout_->step_scale_bytes());
}

Value WeightLoads::load_scales(const Row& row, const Value& step) const {
  if (layout_) return StepScales::load(b_, *layout_, scale_address(row.index, step));
  return is_fp8(problem_.element) ? b_.load(block_.block_scale(row.index >> 7, step)) : b_.constant(f32, 1);
}

std::vector<RowStep> WeightLoads::load_step(const Value& step) const {
  std::vector<RowStep> loaded;
  for (const Row& row : rows_)
    loaded.push_back({b_.var(load_codes(row, step)), b_.var(load_scales(row, step))});
  return loaded;
}

// A lane reads back the codes that it has copied itself. The four lanes of a row share out the scales of
// their rows. Consecutive threads have consecutive places of `words`, which start `first` words into their
// shares.
Value WeightLoads::ring_place(const Value& slot, const Value& thread, int first, int words) const {
  return ring_ + slot * (sizes_.slot_words * sizes_.threads) + thread * words + first * sizes_.threads;
}

int WeightLoads::first_scale_word(int row) const {
  return static_cast<int>(rows_.size()) * problem_.bits() + row / 4 * sizes_.scale_words;
}

void WeightLoads::copy_scales(const Value& slot, const Value& step) const {
  const int count = static_cast<int>(rows_.size()), width = std::min(sizes_.scale_words, 4);
  for (int first = 0; width > 0 && first < count; first += 4) {
    Value row = rows_[first].index;
    for (int i = 1; i < std::min(4, count - first); ++i)
      row = select(quarter_ == i, rows_[first + i].index, row);
    // The least copy is a word, which may hold the scales of two rows.
    const Value from = layout_ ? scale_address(has_half_word_scales() ? row & -2 : row, step)
                               : block_.block_scale(row >> 7, step);
    for (int word = 0; word < sizes_.scale_words; word += width) {
      hopper::copy_async(ring_place(slot, b_.thread_id(), first_scale_word(first) + word, width),
                         bitcast(from, pointer_to(u32)) + word, 4 * width);
    }
  }
}

void WeightLoads::copy_weights(const Value& slot, const Value& step) const {
  for (int i = 0; i < std::ssize(rows_); ++i) {
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      hopper::copy_async(ring_place(slot, b_.thread_id(), i * problem_.bits() + 4 * chunk, 4),
                         chunk_address(rows_[i], step, chunk), 16, is_within_k(step, chunk), true);
    }
  }
  copy_scales(slot, step);
}

bool WeightLoads::has_half_word_scales() const { return layout_ && layout_->step_scale_bytes() == 2; }

std::vector<RowStep> WeightLoads::read_step(const Value& slot) const {
  const int width = std::min(sizes_.scale_words, 4);
  std::vector<RowStep> loaded;
  for (int i = 0; i < std::ssize(rows_); ++i) {
    std::vector<Value> codes(chunks_), words;
    for (int chunk = 0; chunk < chunks_; ++chunk)
      codes[chunk] = b_.load(ring_place(slot, b_.thread_id(), i * problem_.bits() + 4 * chunk, 4), 4);
    for (int word = 0; word < sizes_.scale_words; word += width)
      words.push_back(
          b_.load(ring_place(slot, (b_.thread_id() & -4) + i % 4, first_scale_word(i) + word, width), width));
    Value scales = words.empty() ? b_.constant(u32, 0) : concat(words);
    if (has_half_word_scales()) scales = scales >> cast(rows_[i].index & 1, u32) * 16;
    loaded.push_back({b_.var(concat(codes)), b_.var(layout_ ? scales : bitcast(scales, f32))});
  }
  return loaded;
}

}  // namespace wavesmith::kernels
