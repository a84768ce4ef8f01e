#include "kernels/attention_backward/specialized_loads.hpp"

#include "kernels/division.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int box_columns = 64;  // Those of one 128-byte swizzle.

}  // namespace

OperandStages::OperandStages(const BackwardInputs& inputs, const BackwardPass& pass, bool is_kept)
    : in_(inputs), is_of_keys_(pass.keeps_keys() == is_kept) {
  const Builder& b = in_.b;
  const int rows = is_kept ? pass_kept_rows : pass.step_rows;
  const auto add = [&](std::string_view name, const TensorParam& tensor, int columns) {
    const hopper::TensorMap map = hopper::tensor_map(tensor, {1, 1, rows, box_columns}, 128);
    b.when(b.thread_id() == 0, [&] { hopper::tma_prefetch_map(map); });
    sources_.emplace_back(
        SharedTile(b, name, {in_.problem.element, {rows, columns}}, is_kept ? pass.kept_stages : pass.stages),
        map);
  };
  if (!is_of_keys_) {
    add("q_tiles", in_.q, pass.head_columns);
    add("d_o_tiles", in_.d_o, pass.value_columns);
    return;
  }
  add("k_tiles", in_.k, pass.head_columns);
  if (pass.needs_ds()) add("v_tiles", in_.v, pass.value_columns);
}

int OperandStages::bytes() const {
  int total = 0;
  for (const auto& [tiles, map] : sources_) total += tiles.format().bytes();
  return total;
}

void OperandStages::load(const PassItem& item, const Value& query_head, const Value& row, const Value& stage,
                         const Value& landed) const {
  const Sequence& sequence = item.sequence;
  const Value head = is_of_keys_ ? item.kv_head : query_head;
  const Value tensor_row = (is_of_keys_ ? sequence.key_start : sequence.query_start) + row;
  for (const auto& [tiles, map] : sources_) {
    const auto [rows, columns] = tiles.format().shape;
    for (int column = 0; column < columns; column += box_columns) {
      hopper::tma_load(tiles.stage(stage).base() + column * rows, map,
                       {in_.batch_of(sequence), head, tensor_row, column}, landed);
    }
  }
}

ScoreOperands OperandStages::at(const Value& stage) const {
  ScoreOperands operands{sources_[0].first.stage(stage), std::nullopt};
  if (sources_.size() > 1) operands.of_gradients = sources_[1].first.stage(stage);
  return operands;
}

StageRing::StageRing(const Builder& b, std::string_view name, int stages)
    : b_(b),
      stages_(stages),
      full_(b.shared(name, u64, 2LL * stages, 8)),
      free_(full_ + stages),
      stage_(b.var(0)),
      parity_(b.var(0)) {
  b.when(b.thread_id() == 0, [&] {
    for (int stage = 0; stage < stages; ++stage) {
      hopper::mbarrier_init(full_ + stage, 1);
      hopper::mbarrier_init(free_ + stage, pass_consumers.size(b) / b.target().wave_size);
    }
    hopper::fence_mbarrier_init(b);
  });
}

void StageRing::advance() {
  const Value wraps = stage_ == stages_ - 1;
  parity_ = parity_ ^ cast(wraps, i32);
  if (stages_ > 1) stage_ = select(wraps, 0, stage_ + 1);
}

void StageRing::push(int bytes, const Fill& fill, const Fill& load) {
  // The phase before the first has the other parity, so the first lap does not wait.
  hopper::mbarrier_wait(free_ + stage_, parity_ ^ 1);
  const Value landed = full_ + stage_;
  if (fill) fill(stage_, landed);
  b_.wave_barrier();
  b_.when(b_.lane_id() == 0, [&] {
    hopper::mbarrier_arrive(landed, bytes);
    if (load) load(stage_, landed);
  });
  advance();
}

Value StageRing::front() const {
  hopper::mbarrier_wait(full_ + stage_, parity_);
  return stage_;
}

void StageRing::pop() {
  // The other lanes may have read the stage with ordinary loads.
  b_.wave_barrier();
  b_.when(b_.lane_id() == 0, [&] { hopper::mbarrier_arrive(free_ + stage_); });
  advance();
}

PassLoads::PassLoads(const BackwardInputs& inputs, const PassItems& items, const BackwardPass& pass)
    : in_(inputs),
      items_(items),
      pass_(pass),
      kept_(inputs, pass, true),
      stepped_(inputs, pass, false),
      item_ring_(in_.b, "item_barriers", pass.kept_stages),
      step_ring_(in_.b, "step_barriers", pass.stages),
      notes_(in_.b.shared("item_notes", i32, std::int64_t{pass.kept_stages} * items.note_length())) {
  const Builder& b = in_.b;
  if (pass.keeps_keys()) row_totals_ = b.shared("row_totals", f32, 2LL * pass.step_rows * pass.stages);
  b.barrier();
}

void PassLoads::write_note(const Value& stage, const Value& note) const {
  const int length = items_.note_length();
  in_.b.when(in_.b.lane_id() == 0, [&] {
    for (int i = 0; i < length; ++i) in_.b.store(notes_ + stage * length + i, note[i]);
  });
}

Value PassLoads::item_note() const {
  const int length = items_.note_length();
  const Value first = notes_ + item_ring_.front() * length;
  std::vector<Value> numbers(length);
  for (int i = 0; i < length; ++i) numbers[i] = in_.b.load(first + i);
  return uniform(concat(numbers));
}

void PassLoads::push_item(const PassItem& item) {
  item_ring_.push(
      kept_.bytes(),
      [&](const Value& stage, const Value& /*landed*/) { write_note(stage, items_.note_of(item)); },
      [&](const Value& stage, const Value& landed) {
        kept_.load(item, item.first_head, item.first_row, stage, landed);
      });
}

// Not by TMA, since the consumers would then need a proxy fence each time that they free a stage.
void PassLoads::copy_row_totals(const Value& workspace_row, const Value& stage) const {
  const Builder& b = in_.b;
  const int rows = pass_.step_rows;
  for (int first = 0; first < 2 * rows; first += 128) {
    const Value place = first + 4 * b.lane_id();
    const Value from =
        select(place < rows, in_.log_sums, in_.deltas) + workspace_row + remainder_of(place, rows);
    b.when(place < 2 * rows, [&] { hopper::copy_async(row_totals_ + stage * (2 * rows) + place, from, 16); });
  }
}

void PassLoads::push_step(const PassItem& item, const StepCursor& step) {
  const auto copy_totals = [&](const Value& stage, const Value& landed) {
    if (!pass_.keeps_keys()) return;
    copy_row_totals(in_.workspace_row(item.sequence, step.head) + cast(step.row, i64), stage);
    hopper::mbarrier_await_copies(landed);
  };
  step_ring_.push(stepped_.bytes(), copy_totals, [&](const Value& stage, const Value& landed) {
    stepped_.load(item, step.head, step.row, stage, landed);
  });
}

ScoreOperands PassLoads::kept() const { return kept_.at(not_hoisted(in_.b, item_ring_.stage())); }

StepOperands PassLoads::step() const {
  const Value stage = step_ring_.front();
  if (!pass_.keeps_keys()) return {stepped_.at(stage), {}, {}};
  const Value log_sums = row_totals_ + stage * (2 * pass_.step_rows);
  return {stepped_.at(stage), log_sums, log_sums + pass_.step_rows};
}

void PassLoads::produce() {
  const Builder& b = in_.b;
  items_.for_each([&](const PassItem& item) {
    StepCursor step(b, item);
    // The first step's stage is free sooner than the last item's kept tiles are.
    b.for_range(0, max(item.steps, 1), [&](const Value& index) {
      b.when(item.steps > 0, [&] { push_step(item, step); });
      b.when(index == 0, [&] { push_item(item); });
      step.advance();
    });
  });
  const Value end = b.constant(vector_of(i32, items_.note_length()), -1);
  item_ring_.push(0, [&](const Value& stage, const Value& /*landed*/) { write_note(stage, end); }, nullptr);
}

}  // namespace wavesmith::kernels
