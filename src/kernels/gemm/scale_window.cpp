#include "kernels/gemm/scale_window.hpp"

#include "kernels/division.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int window_steps = 8;
constexpr int block_rows = 16;

// Byte j of word i becomes byte i of word j.
Value with_bytes_transposed(const std::array<Value, 4>& words) {
  std::vector<Value> result;
  for (const unsigned pairs : {0x5140U, 0x7362U}) {
    const Value low = permute_bytes(words[0], words[1], pairs);
    const Value high = permute_bytes(words[2], words[3], pairs);
    for (const unsigned halves : {0x5410U, 0x7632U}) result.push_back(permute_bytes(low, high, halves));
  }
  return concat(result);
}

}  // namespace

ScaleWindow::ScaleWindow(const Problem& problem, const Piece& piece, const Value& lds)
    : b_(problem.b),
      lds_(lds),
      slices_per_step_(problem.config.options.tile_k / 128),
      slices_(window_steps * slices_per_step_),
      begin_(b_.constant(i32, piece.steps.begin)),
      end_(b_.constant(i32, piece.steps.end)),
      group_(b_.wave_id()) {
  const TensorParam& of_a = problem.output.a_scales.value();
  const TensorParam& of_w = problem.output.w_scales.value();
  const Value is_a = group_ < 4;
  data_ = select(is_a, of_a.data, of_w.data) + cast(select(is_a, piece.a_batch, piece.w_batch), i64) *
                                                   select(is_a, of_a.strides[0], of_w.strides[0]);
  row_stride_ = select(is_a, of_a.strides[1], of_w.strides[2]);
  k_stride_ = select(is_a, of_a.strides[2], of_w.strides[1]);
  count_ = cast(of_a.extents[2], i32);
  rows_ = cast(select(is_a, of_a.extents[1], of_w.extents[2]), i32);
  for (const int pair : {0, 1}) {
    const Value in_a = piece.first_row + piece.row * 256 + group_ * 64 + pair * 32;
    const Value in_w = problem.w_shift(piece, pair) + piece.column * 128 + (group_ - 4) * 32;
    first_rows_.at(pair) = select(is_a, in_a, in_w);
  }
  for (int block = 0; block < 4; ++block) fetched_.push_back(b_.var(b_.constant(vector_of(u8, slices_), 0)));
  constexpr int longest_stride = 1 << 24;  // A pair's offsets then suit a buffer instruction.
  has_vectors_ = k_stride_ == 1 && cast(row_stride_, u64) <= longest_stride &&
                 ((cast(address_of(data_), i64) | row_stride_ | cast(count_, i64)) & 15) == 0;
  fetch(window_of(begin_));
}

Value ScaleWindow::window_of(const Value& step) const { return quotient_of(step, window_steps); }

// The words of a line's four quarters follow each other.
Value ScaleWindow::word_at(const Value& slice, const Value& group, const Value& line) const {
  return lds_ + (group * 64 + line * 4) + slice * 512;
}

std::vector<Value> ScaleWindow::read(const Value& step, const Value& group) const {
  const Value first =
      word_at((step & (window_steps - 1)) * slices_per_step_, group, b_.lane_id() & 15) + (b_.lane_id() >> 4);
  std::vector<Value> words;
  for (int slice = 0; slice < slices_per_step_; ++slice) words.push_back(b_.load(first + slice * 512));
  return words;
}

Value ScaleWindow::has_row(int block, const Value& line) const {
  return line + block % 2 * block_rows < rows_ - first_rows_.at(block / 2);
}

// Each quarter of the wave takes a quarter of every row. What lies outside reads as 0, never as NaN.
void ScaleWindow::fetch(const Value& window) {
  const Value line = b_.lane_id() & 15;
  const Value column = (b_.lane_id() >> 4) * slices_;
  const Value stride = cast(row_stride_, i32);
  const Value is_inside = column < select(has_vectors_, count_, 0) - window * (4 * slices_);
  for (int block = 0; block < 4; ++block) {
    const Value start = data_ + (cast(first_rows_.at(block / 2), i64) * cast(stride, i64) +
                                 cast(window, i64) * (4LL * slices_));
    const Value offset = cast((line + block % 2 * block_rows) * stride + column, u32);
    fetched_[block] =
        amd::buffer_load({start, amd::out_of_range},
                         select(is_inside && has_row(block, line), offset, amd::out_of_range), slices_);
  }
}

// A lane has the scales of two steps. Storing those of the even and of the odd steps apart keeps each phase
// short enough to hide behind the other half's MFMAs.
void ScaleWindow::store(const Value& window, int parity) {
  const auto store_vectors = [&] {
    const Value first = word_at((b_.lane_id() >> 4) * (slices_ / 4), group_, b_.lane_id() & 15);
    for (int slice = parity * slices_per_step_; slice < (parity + 1) * slices_per_step_; ++slice) {
      std::array<Value, 4> words;
      for (int block = 0; block < 4; ++block)
        words.at(block) = bitcast(fetched_[block].value(), vector_of(u32, slices_ / 4))[slice];
      b_.store(first + slice * 512, with_bytes_transposed(words));
    }
  };
  b_.when(has_vectors_, store_vectors, [&] {
    if (parity == 0) copy_bytes(window);
  });
}

// For any strides. Nothing hides these loads.
void ScaleWindow::copy_bytes(const Value& window) const {
  b_.for_range(0, slices_, [&](const Value& slice) {
    // Otherwise these addresses would be hoisted, and hold registers throughout the main loop.
    const Value lane = bitcast(compute_here(b_, bitcast(b_.lane_id(), f32)), i32);
    const Value line = lane & 15;
    const Value column = window * (4 * slices_) + slice * 4 + (lane >> 4);
    const Value own = data_ + cast(column, i64) * k_stride_;
    std::vector<Value> scales;
    for (int block = 0; block < 4; ++block) {
      const Value row = line + block % 2 * block_rows + first_rows_.at(block / 2);
      scales.push_back(b_.load_if(column < count_ && row < rows_, own + cast(row, i64) * row_stride_));
    }
    b_.store(word_at(slice, group_, line) + (lane >> 4), bitcast(concat(scales), u32));
  });
}

// The window's first two steps are preceded by its stores.
Value ScaleWindow::turn_in(const Value& window) const {
  return window * window_steps + 2 + (group_ * 3 >> 2);
}

void ScaleWindow::finish_first() {
  const Value window = window_of(begin_);
  store(window, 0);
  b_.when((begin_ & (window_steps - 1)) != 0, [&] { store(window, 1); });
  b_.when(turn_in(window) <= begin_, [&] { fetch(window + 1); });
}

void ScaleWindow::store_for(const Value& step) {
  b_.when((step & (window_steps - 2)) == 0 && step < end_, [&] {
    b_.when((step & 1) == 0, [&] { store(window_of(step), 0); }, [&] { store(window_of(step), 1); });
  });
}

void ScaleWindow::fetch_before(const Value& step) {
  const Value window = window_of(step);
  b_.when(step == turn_in(window), [&] { fetch(window + 1); });
}

}  // namespace wavesmith::kernels
