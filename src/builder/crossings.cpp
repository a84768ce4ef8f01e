#include "builder/crossings.hpp"

#include <algorithm>
#include <atomic>

#include "builder/recorder.hpp"

namespace wavesmith::detail {
namespace {

// The clock of every history. An empty Value belongs to no kernel, so all kernels share it.
std::atomic<std::uint64_t> loops_entered = 0;

std::uint64_t loop_clock() { return loops_entered.load(std::memory_order_relaxed); }

constexpr const char* crossing_remedy =
    "  Keep it in a `b.var(...)` that is made before the body, and assign to that. For a RegisterTile or a "
    "SharedTile, keep its values or its stage's index there. If it is a new thing, declare it inside the "
    "body.";

}  // namespace

int Crossings::current_region() const { return recorder_.open_regions_.back(); }

bool Crossings::is_open(int region) const { return recorder_.trace_.regions[region].open; }

// A copy of an object that may not be used may not be used either.
int Crossings::region_of_copy(const Value& from) const {
  return is_open(from.history_.region) ? current_region() : from.history_.region;
}

void Crossings::copy_content(Value& to, const Value& from) {
  to.recorder_ = from.recorder_;
  to.id_ = from.id_;
  to.type_ = from.type_;
  to.where_ = from.where_;
}

void Crossings::construct(Value& value) { value.history_.constructed_at = loop_clock(); }

void Crossings::note_read(const Value& value) {
  settle(value);
  value.history_.read_at = loop_clock();
}

void Crossings::copy(Value& to, const Value& from) {
  construct(to);
  note_read(from);
  copy_content(to, from);
  if (from.recorder_) to.history_.region = from.recorder_->crossings_.region_of_copy(from);
}

// A vector that grows moves its elements, and they stay the same objects to their user.
void Crossings::relocate(Value& to, Value& from) {
  settle(from);
  to.history_ = from.history_;
  if (from.recorder_) construct(to);
  note_read(from);
  copy_content(to, from);
  from.history_.is_moved_from = true;
}

void Crossings::assign(Value& to, const Value& from) {
  if (&to == &from) return;
  settle(to);
  note_read(from);
  if (to.recorder_ && to.recorder_ != from.recorder_) {
    destroy(to);
    to.history_ = {.constructed_at = loop_clock()};
  }
  if (from.recorder_) to.history_ = from.recorder_->crossings_.history_after_assignment(to, from);
  to.history_.is_moved_from = false;
  copy_content(to, from);
}

Value::History Crossings::history_after_assignment(const Value& to, const Value& from) {
  const int region = current_region();
  Value::History history = to.history_;
  const auto is_outer = [&](int other) { return other != region && is_open(other); };
  // Forgets the overwrites whose old values came from this region, or from those that have ended.
  while (history.overwrite >= 0 && !is_outer(overwrites_[history.overwrite].old_history.region))
    history = overwrites_[history.overwrite].old_history;

  if (is_outer(history.region)) history.overwrite = add_overwrite(to, history, from.where_);
  if (history.overwrite >= 0) {
    // Regions are numbered as they begin, so this asks whether the overwrite happened in this one or within.
    const Overwrite& overwrite = overwrites_[history.overwrite];
    set_undone(history.overwrite,
               overwrite.old_id == from.id_ && region <= overwrite.region && is_open(from.history_.region));
  }
  history.region = region_of_copy(from);
  history.read_at = 0;
  return history;
}

void Crossings::set_undone(int index, bool is_undone) {
  Overwrite& overwrite = overwrites_[index];
  overwrite.is_undone = is_undone;
  if (overwrite.follows_undone) set_undone(overwrite.old_history.overwrite, is_undone);
}

// Once a body that put the old value back has ended, it is as if it had never touched the object.
void Crossings::settle(const Value& value) {
  if (!value.recorder_) return;
  const Crossings& crossings = value.recorder_->crossings_;
  Value::History& history = value.history_;
  while (history.overwrite >= 0 && !crossings.is_open(history.region)) {
    const Overwrite& overwrite = crossings.overwrites_[history.overwrite];
    if (!overwrite.is_undone) return;
    history = overwrite.old_history;
  }
}

int Crossings::add_overwrite(const Value& old, const Value::History& history, SourceLocation new_origin) {
  const int index = static_cast<int>(overwrites_.size());
  overwrites_.push_back({old.recorder_ ? old.id_ : -1, history, old.where_, new_origin, current_region(),
                         history.overwrite >= 0 && overwrites_[history.overwrite].is_undone});
  for (Loop& loop : loops_) {
    const bool is_older =
        old.recorder_ ? history.region < loop.region : history.constructed_at < loop.entered_at;
    if (is_older && history.read_at >= loop.entered_at) loop.overwrites.push_back(index);
  }
  return index;
}

// This is how a vector or an optional that is given new contents loses its old ones.
void Crossings::destroy(const Value& value) {
  const Value::History& history = value.history_;
  if (!value.recorder_ || history.is_moved_from || history.read_at <= history.constructed_at) return;
  Crossings& crossings = value.recorder_->crossings_;
  const auto is_crossed = [&](const Loop& loop) {
    return history.constructed_at < loop.entered_at && history.read_at >= loop.entered_at;
  };
  if (std::ranges::any_of(crossings.loops_, is_crossed)) crossings.add_overwrite(value, history, {});
}

void Crossings::set_variable(Value& cell, const Value& from) {
  copy_content(cell, from);
  cell.history_.is_moved_from = true;  // The witness answers for its end.
}

Value Crossings::read_variable(const Value& cell, const Value& witness) {
  Value value = witness;
  copy_content(value, cell);
  return value;
}

void Crossings::check_use(const Value& value, SourceLocation where) const {
  note_read(value);
  if (is_open(value.history_.region)) return;
  fail(where,
       "this reads a Value that was assigned inside the loop or branch at {}, and holds the value from {}. "
       "The "
       "host runs a body once, to record it, so that assignment follows no branch or loop on the device.\n{}",
       recorder_.trace_.regions[value.history_.region].where.to_string(), value.where_.to_string(),
       crossing_remedy);
}

void Crossings::enter_loop(int region) { loops_.push_back({region, ++loops_entered, {}}); }

void Crossings::check_next_pass() const {
  const Loop& loop = loops_.back();
  for (const int index : loop.overwrites) {
    const Overwrite& overwrite = overwrites_[index];
    if (overwrite.is_undone) continue;
    const std::string old =
        overwrite.old_id < 0 ? "an empty Value" : "the Value from " + overwrite.old_origin.to_string();
    const std::string change = overwrite.new_origin.line == 0
                                   ? "replaces it"
                                   : "assigns it the value from " + overwrite.new_origin.to_string();
    fail(recorder_.trace_.regions[loop.region].where,
         "this loop's body reads {}, and then {}. The host runs a body once, to record it, so every pass on "
         "the device would read the old one.\n{}",
         old, change, crossing_remedy);
  }
}

}  // namespace wavesmith::detail

namespace wavesmith {

Value::Value() noexcept { detail::Crossings::construct(*this); }

Value::Value(const Value& other) noexcept { detail::Crossings::copy(*this, other); }

Value::Value(Value&& other) noexcept { detail::Crossings::relocate(*this, other); }

Value& Value::operator=(const Value& other) noexcept {
  detail::Crossings::assign(*this, other);
  return *this;
}

Value& Value::operator=(Value&& other) noexcept {
  detail::Crossings::assign(*this, other);
  other.history_.is_moved_from = &other != this;
  return *this;
}

Value::~Value() { detail::Crossings::destroy(*this); }

bool Value::empty() const {
  if (recorder_ != nullptr) return false;
  detail::Crossings::note_read(*this);
  return true;
}

}  // namespace wavesmith
