#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "builder/recorder.hpp"

namespace wavesmith::detail {

// Lets a helper put a decision off: it marks a point of the kernel, and records there later. It also settles,
// once the whole kernel is known, which barriers the helpers' scratch memory needs. It belongs to the
// recorder, so it holds no Value, which would keep the recorder alive.
class Timeline {
 public:
  // A point of the kernel. Of two whose regions are open, the later has the higher `time`.
  struct Mark {
    int time = 0;
    int region = 0;
  };

  explicit Timeline(Recorder& recorder) : recorder_(recorder) {}
  static Timeline& of(const Builder& b);

  Mark mark();
  [[nodiscard]] int region() const { return recorder_.open_regions_.back(); }
  // The time of the point at which operations are being recorded.
  [[nodiscard]] int now() const;
  // Whether that is an earlier point than the kernel's end.
  [[nodiscard]] bool is_in_the_past() const { return past_.has_value(); }
  // Whether no statement that writes or synchronises can run between the mark and the end of the kernel so
  // far.
  [[nodiscard]] bool is_quiet_since(Mark mark) const;

  // Records just before a mark, whose region must be open.
  void record_at(Mark mark, const std::function<void()>& record);
  // Records in an open region, ahead of the branches and loops that are open inside it.
  void record_in(int region, const std::function<void()>& record);
  // Runs `action` as the current branch or loop body ends. It is told whether the body was recorded in full.
  void at_region_end(std::function<void(bool is_complete)> action);
  void end_region(bool is_complete);

  // A value that no operation makes. If it is used, it must have been made to `stand_for` another, and takes
  // that one's type, as do the variables that carry it.
  Value placeholder(Type type, SourceLocation where);
  void stand_for(ir::ValueId placeholder, const Value& value);
  static ir::ValueId id_of(const Value& value) { return value.id_; }
  Value value_of(ir::ValueId id, SourceLocation where) { return recorder_.handle(id, where); }

  // Scratch arrays are indices into the function's shared arrays.
  void grow_array(int array, int bytes, SourceLocation where);

  // Some memory, and how its elements are dealt out to the threads. Accesses with the same `owners` touch
  // each element from the same thread. With 0, any thread may.
  struct Memory {
    std::int64_t name = 0;  // A scratch array's index, or for global memory any negative number.
    std::size_t owners = 0;

    bool operator==(const Memory&) const = default;
  };
  // A barrier that stays only if another thread may still be reading what is about to be written.
  void begin_writes(Memory memory, SourceLocation where);
  void end_reads(Memory memory);

  // `finish` refuses the kernel if only some of a block's threads may come here.
  void require_whole_block(SourceLocation where);
  void declare_uniform(const Value& value) { uniform_.push_back(value.id_); }

  void finish();

  // For the tile layer.
  struct Run {
    int length = 1;
    bool is_settled = false;
  };
  std::map<int, Run> runs;  // By the number of columns: how many adjacent ones a thread holds by default.
  std::optional<int> scratch_array;
  int scratch_in_use = 0;

 private:
  struct Note {
    enum class Kind : std::uint8_t { mark, begin_writes, end_reads, whole_block };

    Kind kind = Kind::mark;
    Memory memory = {};
    bool is_kept = false;
  };
  class Divergence;

  int add_note(Note note, SourceLocation where);
  [[nodiscard]] ir::ValueId resolve(ir::ValueId value) const;
  void retype(int region);
  void place_barriers(int region, std::vector<Memory>& being_read);

  Recorder& recorder_;
  std::optional<int> past_;
  std::map<int, Note> notes_;  // By node. They are statements until `finish`.
  std::multimap<int, std::function<void(bool)>> region_ends_;
  std::vector<ir::ValueId> uniform_;
};

}  // namespace wavesmith::detail
