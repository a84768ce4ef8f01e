#pragma once

#include <cstdint>
#include <vector>

#include "wavesmith/builder/value.hpp"

namespace wavesmith::detail {

enum class Repetition : std::uint8_t { once, loop };

// Finds the C++ objects of type Value that carry something across the edge of a body. The body runs once on
// the host, whatever the device does, so the kernel would be wrong in either of two cases:
//
// - Later code reads an object that the body filled. Each object knows the region in which it was filled, and
//   may be used only while that is open.
// - A loop's body reads an object, and then overwrites or destroys it, so the next pass should see something
//   else. That is noted when it happens, and refused at the body's end unless the old value is back by then.
//
// Tiles, containers and the user's structs are covered through the Values in them.
class Crossings {
 public:
  explicit Crossings(const Recorder& recorder) : recorder_(recorder) {}

  // Value's special members.
  static void construct(Value& value);
  static void copy(Value& to, const Value& from);
  static void relocate(Value& to, Value& from);
  static void assign(Value& to, const Value& from);
  static void destroy(const Value& value);
  static void note_read(const Value& value);

  // What a Var holds may cross edges. The Var itself may not, and `witness` stands for it.
  static void set_variable(Value& cell, const Value& from);
  static Value read_variable(const Value& cell, const Value& witness);

  void check_use(const Value& value, SourceLocation where) const;
  void enter_loop(int region);
  // At the end of the innermost loop's body.
  void check_next_pass() const;
  void leave_loop() { loops_.pop_back(); }

 private:
  // An object lost what an outer region had put in it.
  struct Overwrite {
    int old_id;  // -1 if it was empty.
    Value::History old_history;
    SourceLocation old_origin;
    SourceLocation new_origin;
    int region;
    bool follows_undone;     // The object's overwrite before this one had been undone.
    bool is_undone = false;  // It holds the old value again.
  };
  struct Loop {
    int region;
    std::uint64_t entered_at;
    std::vector<int> overwrites;  // Of objects that the body had read.
  };

  static void settle(const Value& value);
  void set_undone(int index, bool is_undone);
  static void copy_content(Value& to, const Value& from);
  [[nodiscard]] int current_region() const;
  [[nodiscard]] bool is_open(int region) const;
  [[nodiscard]] int region_of_copy(const Value& from) const;
  [[nodiscard]] Value::History history_after_assignment(const Value& to, const Value& from);
  int add_overwrite(const Value& old, const Value::History& history, SourceLocation new_origin);

  const Recorder& recorder_;
  std::vector<Overwrite> overwrites_;
  std::vector<Loop> loops_;  // The open ones, outermost first.
};

}  // namespace wavesmith::detail
