#include "builder/timeline.hpp"

#include <algorithm>
#include <utility>

#include "support/bits.hpp"

namespace wavesmith::detail {

using ir::Opcode;

Timeline& Timeline::of(const Builder& b) {
  Recorder& recorder = Recorder::of(b);
  if (!recorder.timeline_) recorder.timeline_ = std::make_shared<Timeline>(recorder);
  return *recorder.timeline_;
}

int Timeline::add_note(Note note, SourceLocation where) {
  recorder_.check_recording(where);
  Trace& trace = recorder_.trace_;
  const int node = static_cast<int>(trace.nodes.size());
  trace.nodes.push_back({.operation = {.opcode = Opcode::yield, .where = where}, .home = region()});
  trace.regions[region()].statements.push_back(node);
  notes_[node] = note;
  return node;
}

Timeline::Mark Timeline::mark() { return {add_note({}, recorder_.caller.value_or(here())), region()}; }

int Timeline::now() const { return past_.value_or(static_cast<int>(recorder_.trace_.nodes.size())); }

bool Timeline::is_quiet_since(Mark mark) const {
  if (mark.region != region()) return false;
  const Trace& trace = recorder_.trace_;
  const std::vector<int>& statements = trace.regions[mark.region].statements;
  return std::none_of(std::ranges::find(statements, mark.time), statements.end(), [&](int node) {
    return !notes_.contains(node) &&
           ir::info(trace.nodes[node].operation.opcode).effect == ir::Effect::writes;
  });
}

void Timeline::record_in(int region, const std::function<void()>& record) {
  std::vector<int>& open = recorder_.open_regions_;
  const std::vector<int> inner(std::ranges::find(open, region) + 1, open.end());
  // The inner regions count as closed meanwhile, so that no pure value of theirs is shared.
  const auto set_open = [&](bool is_open) {
    for (const int other : inner) recorder_.trace_.regions[other].open = is_open;
    if (is_open) {
      open.insert(open.end(), inner.begin(), inner.end());
    } else {
      open.resize(open.size() - inner.size());
    }
  };
  set_open(false);
  try {
    record();
  } catch (...) {
    set_open(true);
    throw;
  }
  set_open(true);
}

void Timeline::record_at(Mark mark, const std::function<void()>& record) {
  const auto statements = [&]() -> std::vector<int>& {
    return recorder_.trace_.regions[mark.region].statements;
  };
  const std::vector<int> later(std::ranges::find(statements(), mark.time), statements().end());
  statements().resize(statements().size() - later.size());
  const std::optional<int> outer = std::exchange(past_, mark.time);
  const auto restore = [&] {
    statements().insert(statements().end(), later.begin(), later.end());
    past_ = outer;
  };
  try {
    record_in(mark.region, record);
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

void Timeline::at_region_end(std::function<void(bool)> action) {
  region_ends_.emplace(region(), std::move(action));
}

void Timeline::end_region(bool is_complete) {
  while (region_ends_.contains(region()))
    region_ends_.extract(region_ends_.lower_bound(region())).mapped()(is_complete);
}

Value Timeline::placeholder(Type type, SourceLocation where) {
  return recorder_.new_value(type, {.region = region()}, where);
}

void Timeline::stand_for(ir::ValueId placeholder, const Value& value) {
  recorder_.trace_.origins[placeholder].same_as = value.id_;
}

ir::ValueId Timeline::resolve(ir::ValueId value) const {
  const std::vector<Trace::Origin>& origins = recorder_.trace_.origins;
  while (origins[value].same_as >= 0) value = origins[value].same_as;
  return value;
}

void Timeline::grow_array(int array, int bytes, SourceLocation where) {
  ir::Function& function = recorder_.function();
  std::vector<ir::SharedArray> arrays = function.shared_arrays;
  arrays[array].bytes = std::max(arrays[array].bytes, bytes);
  // Moving by the largest alignment keeps every other.
  for (std::size_t i = array + 1; i < arrays.size(); ++i)
    arrays[i].offset +=
        round_up(std::max(0, arrays[i - 1].offset + arrays[i - 1].bytes - arrays[i].offset), 1024);
  if (const int total = arrays.back().offset + arrays.back().bytes; total > function.target->shared_bytes) {
    fail(where,
         "the {} bytes that this passes between threads bring the block's shared memory to {}, and {} has "
         "{}.\n"
         "  Use a smaller tile.",
         bytes, total, function.target->name, function.target->shared_bytes);
  }
  function.shared_arrays = std::move(arrays);
}

void Timeline::begin_writes(Memory memory, SourceLocation where) {
  require_whole_block(where);
  add_note({Note::Kind::begin_writes, memory}, where);
}

void Timeline::end_reads(Memory memory) { add_note({Note::Kind::end_reads, memory}, {}); }

void Timeline::require_whole_block(SourceLocation where) {
  if (!recorder_.is_at_top_level()) add_note({Note::Kind::whole_block}, where);
}

// Gives what branches and loops carry the types that their placeholders turned out to have.
void Timeline::retype(int region) {
  Trace& trace = recorder_.trace_;
  std::vector<Type>& types = trace.function.types;
  for (const int index : trace.regions[region].statements) {
    const Trace::Node& node = trace.nodes[index];
    const Opcode opcode = node.operation.opcode;
    const std::size_t count = node.operation.results.size();
    const auto copy_types = [&](std::span<const ir::ValueId> from, std::span<const ir::ValueId> to) {
      for (std::size_t i = 0; i < count; ++i) types[to.last(count)[i]] = types[resolve(from.last(count)[i])];
    };
    if (opcode == Opcode::for_range || opcode == Opcode::while_loop)
      copy_types(node.operation.operands, trace.regions[node.regions[0]].arguments);
    for (const int inner : node.regions) retype(inner);
    if (!node.regions.empty())
      copy_types(trace.nodes[trace.regions[node.regions[0]].statements.back()].operation.operands,
                 node.operation.results);
  }
}

// `being_read` has the memory that some thread may have read since the last barrier.
void Timeline::place_barriers(int region, std::vector<Memory>& being_read) {
  const Trace& trace = recorder_.trace_;
  const auto add = [](std::vector<Memory>& to, const std::vector<Memory>& more) {
    for (const Memory& memory : more) {
      if (std::ranges::count(to, memory) == 0) to.push_back(memory);
    }
  };
  std::vector<Memory> at_exit;
  for (const int index : trace.regions[region].statements) {
    const Trace::Node& node = trace.nodes[index];
    const Opcode opcode = node.operation.opcode;
    if (const auto found = notes_.find(index); found != notes_.end()) {
      Note& note = found->second;
      if (note.kind == Note::Kind::end_reads) add(being_read, {note.memory});
      const auto conflicts = [&](const Memory& read) {
        return read.name == note.memory.name && (read.owners == 0 || read.owners != note.memory.owners);
      };
      if (note.kind == Note::Kind::begin_writes && std::ranges::any_of(being_read, conflicts))
        note.is_kept = true;
      if (note.is_kept) being_read.clear();
    } else if (opcode == Opcode::barrier) {
      being_read.clear();
    } else if (opcode == Opcode::exit_unless) {
      at_exit = being_read;
    } else if (opcode == Opcode::if_else) {
      std::vector<Memory> other = being_read;
      place_barriers(node.regions[0], being_read);
      place_barriers(node.regions[1], other);
      add(being_read, other);
    } else if (opcode == Opcode::for_range || opcode == Opcode::while_loop) {
      // A pass may follow the code before the loop, or another pass.
      for (std::size_t known = SIZE_MAX; known != being_read.size();) {
        known = being_read.size();
        std::vector<Memory> after = being_read;
        place_barriers(node.regions[0], after);
        add(being_read, after);
      }
    }
  }
  add(being_read, at_exit);
}

// Finds the values that may differ between the threads of a block, and the bodies that only some of them run.
class Timeline::Divergence {
 public:
  explicit Divergence(Timeline& timeline)
      : timeline_(timeline),
        trace_(timeline.recorder_.trace_),
        varies_(trace_.origins.size()),
        is_declared_uniform_(trace_.origins.size()),
        diverges_(trace_.regions.size()) {
    for (const ir::ValueId value : timeline.uniform_) is_declared_uniform_[timeline.resolve(value)] = true;
    while (std::exchange(has_changed_, false)) {
      for (const Trace::Node& node : trace_.nodes) visit(node);
    }
  }

  void check(int region, std::optional<int> divergent) const {
    if (!divergent && diverges_[region]) divergent = region;
    for (const int index : trace_.regions[region].statements) {
      const Trace::Node& node = trace_.nodes[index];
      const auto note = timeline_.notes_.find(index);
      if (divergent && note != timeline_.notes_.end() && note->second.kind == Note::Kind::whole_block) {
        fail(node.operation.where,
             "this stores a tile or passes its elements between threads, so the whole block must come here, "
             "and the branch or loop at {} depends on the thread.\n  Move it out of that, and use a `mask` "
             "or `where`. To branch on a tile, reduce it and take its `scalar`.",
             trace_.regions[*divergent].where.to_string());
      }
      for (const int inner : node.regions) check(inner, divergent);
    }
  }

  // A `checked` whose condition is a placeholder that stands for nothing demands a uniform value.
  void check_uniform_values() const {
    std::vector<bool> is_made(trace_.origins.size());
    for (const Trace::Region& region : trace_.regions) {
      for (const ir::ValueId argument : region.arguments) is_made[argument] = true;
    }
    for (const Trace::Node& node : trace_.nodes) {
      const ir::Operation& operation = node.operation;
      for (const ir::ValueId result : operation.results) is_made[result] = true;
      if (operation.opcode != Opcode::checked || operation.operands.size() != 2) continue;
      if (!is_made[timeline_.resolve(operation.operands[1])] && varies(operation.operands[0]))
        fail(operation.where, "{}", operation.assembly->text);
    }
  }

 private:
  [[nodiscard]] bool varies(ir::ValueId value) const { return varies_[timeline_.resolve(value)]; }

  void set_varying(ir::ValueId value) {
    if (varies_[value] || is_declared_uniform_[value]) return;
    varies_[value] = true;
    has_changed_ = true;
  }

  void visit(const Trace::Node& node) {
    const ir::Operation& operation = node.operation;
    const Opcode opcode = operation.opcode;
    const auto any_varies = [&](std::span<const ir::ValueId> values) {
      return std::ranges::any_of(values, [&](ir::ValueId value) { return varies(value); });
    };
    if (node.regions.empty() || opcode == Opcode::assembly) {
      const bool is_source = opcode == Opcode::thread_id || opcode == Opcode::atomic_update ||
                             opcode == Opcode::compare_exchange || opcode == Opcode::load_matrices ||
                             opcode == Opcode::read_transposed || opcode == Opcode::wgmma;
      if (is_source || any_varies(operation.operands))
        std::ranges::for_each(operation.results, [&](ir::ValueId result) { set_varying(result); });
      return;
    }

    // Each list ends in a value for each result.
    std::vector<std::span<const ir::ValueId>> sources;
    const std::span<const ir::ValueId> operands = operation.operands;
    bool diverges = any_varies(operands.first(opcode == Opcode::if_else     ? 1
                                              : opcode == Opcode::for_range ? 3
                                                                            : 0));
    if (opcode != Opcode::if_else) sources.push_back(operands);
    for (const int region : node.regions) {
      for (const int index : trace_.regions[region].statements) {
        const ir::Operation& inner = trace_.nodes[index].operation;
        if (inner.opcode == Opcode::exit_unless) diverges = diverges || varies(inner.operands[0]);
        if (inner.opcode == Opcode::exit_unless || index == trace_.regions[region].statements.back())
          sources.emplace_back(inner.operands);
      }
    }
    for (const int region : node.regions) diverges_[region] = diverges;
    const std::span<const ir::ValueId> arguments = trace_.regions[node.regions[0]].arguments;
    if (diverges && opcode == Opcode::for_range) set_varying(arguments[0]);
    const std::size_t count = operation.results.size();
    for (std::size_t i = 0; i < count; ++i) {
      if (!diverges &&
          std::ranges::none_of(sources, [&](auto values) { return varies(values.last(count)[i]); }))
        continue;
      set_varying(operation.results[i]);
      if (opcode != Opcode::if_else) set_varying(arguments.last(count)[i]);
    }
  }

  Timeline& timeline_;
  const Trace& trace_;
  std::vector<bool> varies_;
  std::vector<bool> is_declared_uniform_;
  std::vector<bool> diverges_;
  bool has_changed_ = true;
};

void Timeline::finish() {
  Trace& trace = recorder_.trace_;
  const Divergence divergence(*this);
  divergence.check(0, std::nullopt);
  divergence.check_uniform_values();
  retype(0);
  std::vector<Memory> being_read;
  place_barriers(0, being_read);
  for (Trace::Region& region : trace.regions) {
    std::erase_if(region.statements, [&](int node) {
      const auto note = notes_.find(node);
      return note != notes_.end() && !note->second.is_kept;
    });
  }
  for (const auto& [node, note] : notes_) {
    ir::Operation& operation = trace.nodes[node].operation;
    const bool keeps_copies = note.memory.name >= 0;
    if (note.is_kept)
      operation = {.opcode = Opcode::barrier, .attributes = {keeps_copies ? 1 : 0}, .where = operation.where};
  }
}

}  // namespace wavesmith::detail
