// Branches and loops, and how the variables that they assign become SSA.
#include <algorithm>

#include "builder/recorder.hpp"

namespace wavesmith::detail {

using ir::Opcode;

// The variables that are alive where a branch or a loop starts. Which of them it assigns is known only once
// its body has run, so all are carried at first, and the rest are dropped afterwards.
class Recorder::Variables {
 public:
  explicit Variables(Recorder& recorder) : recorder_(recorder) {
    std::erase_if(recorder.variables_,
                  [](const std::weak_ptr<Value>& variable) { return variable.expired(); });
    for (const std::weak_ptr<Value>& variable : recorder.variables_) {
      if (std::shared_ptr<Value> cell = variable.lock(); recorder.is_open(cell->id_))
        cells_.push_back(std::move(cell));
    }
    before_ = current();
    assigned_.resize(cells_.size());
  }
  Variables(const Variables&) = delete;
  Variables& operator=(const Variables&) = delete;
  // If a body threw, the variables go back to what they were.
  ~Variables() { set(before_); }

  [[nodiscard]] const Values& before() const { return before_; }

  [[nodiscard]] Values current() const {
    Values values;
    for (const std::shared_ptr<Value>& cell : cells_) values.push_back(*cell);
    return values;
  }

  void set(std::span<const Value> values) const {
    for (std::size_t i = 0; i < cells_.size(); ++i) Crossings::set_variable(*cells_[i], values[i]);
  }

  // Runs a body from the given values, notes which variables it assigned, and gives their new values.
  Values run(std::span<const Value> start, const Builder::Body& body) {
    set(start);
    if (body) body();
    note_changes(start);
    return current();
  }

  void note_changes(std::span<const Value> start) {
    for (std::size_t i = 0; i < cells_.size(); ++i)
      assigned_[i] = assigned_[i] || cells_[i]->id_ != start[i].id_;
  }

  // Of a list that ends in one entry for each variable, keeps those of the assigned ones.
  template <typename T>
  void drop_unassigned(std::vector<T>& list) const {
    const std::size_t first = list.size() - cells_.size();
    for (std::size_t i = cells_.size(); i-- > 0;) {
      if (!assigned_[i]) list.erase(list.begin() + static_cast<std::ptrdiff_t>(first + i));
    }
  }

  // Appends the operation. The assigned variables take its results.
  void conclude(Opcode opcode, Values operands, const std::vector<int>& regions, SourceLocation where) {
    Trace& trace = recorder_.trace_;
    Values carried = before_;
    drop_unassigned(carried);
    for (const int region : regions) {
      drop_unassigned(trace.nodes[trace.regions[region].statements.back()].operation.operands);
    }
    if (opcode != Opcode::if_else) {
      std::vector<ir::ValueId>& arguments = trace.regions[regions[0]].arguments;
      const std::size_t first = arguments.size() - cells_.size();
      for (std::size_t i = 0; i < cells_.size(); ++i) {
        if (!assigned_[i]) trace.origins[arguments[first + i]].same_as = before_[i].id_;
      }
      drop_unassigned(arguments);
      operands.insert(operands.end(), carried.begin(), carried.end());
    }
    const Values results =
        recorder_.emit({.opcode = opcode, .where = where}, operands, types_of(carried), regions);
    auto result = results.begin();
    for (std::size_t i = 0; i < cells_.size(); ++i) {
      if (assigned_[i]) before_[i] = *result++;
    }
  }

 private:
  Recorder& recorder_;
  std::vector<std::shared_ptr<Value>> cells_;
  Values before_;
  std::vector<bool> assigned_;
};

Var Recorder::make_var(const Value& initial, SourceLocation where) {
  if (initial.type().kind == Type::Kind::tensor_map) fail(where, "a variable cannot hold a tensor map.");
  auto cell = std::make_shared<Value>();
  Crossings::set_variable(*cell, initial);
  variables_.push_back(cell);
  return Var(std::move(cell));
}

void Recorder::record_if(const Value& condition, const Builder::Body& then, const Builder::Body& otherwise,
                         SourceLocation where) {
  Variables variables(*this);
  const auto record = [&](const Builder::Body& body) {
    return record_region(Repetition::once, {}, where,
                         [&](const Values&) { return variables.run(variables.before(), body); });
  };
  const int first = record(then);
  variables.conclude(Opcode::if_else, {condition}, {first, record(otherwise)}, where);
}

void Recorder::record_for(const Values& bounds, const std::function<void(Value)>& body,
                          SourceLocation where) {
  Variables variables(*this);
  std::vector<Type> types = types_of(variables.before());
  types.insert(types.begin(), bounds[0].type());
  const int region = record_region(Repetition::loop, types, where, [&](const Values& arguments) {
    return variables.run(std::span(arguments).subspan(1), [&] { body(arguments[0]); });
  });
  variables.conclude(Opcode::for_range, bounds, {region}, where);
}

void Recorder::record_while(const std::function<Value()>& condition, const Builder::Body& body,
                            SourceLocation where) {
  Variables variables(*this);
  std::size_t exit_node = 0;
  const int region =
      record_region(Repetition::loop, types_of(variables.before()), where, [&](const Values& arguments) {
        return variables.run(arguments, [&] {
          Values leaving = {condition()};
          variables.note_changes(arguments);
          std::ranges::copy(variables.current(), std::back_inserter(leaving));
          emit({.opcode = Opcode::exit_unless, .where = where}, leaving, {});
          exit_node = trace_.nodes.size() - 1;
          if (body) body();
        });
      });
  variables.drop_unassigned(trace_.nodes[exit_node].operation.operands);
  variables.conclude(Opcode::while_loop, {}, {region}, where);
}

int Recorder::record_meaning(const std::function<Values()>& meaning, const std::vector<Type>& results,
                             SourceLocation where) {
  const Variables unchanged(*this);  // Only the simulator runs the region, so no assignment may outlast it.
  return record_region(Repetition::once, {}, where, [&](const Values&) {
    Values values = meaning();
    if (types_of(values) != results) {
      fail(where, "the assembly gives ({}), and its meaning gives ({}).",
           joined(results, std::mem_fn(&Type::to_string)),
           joined(types_of(values), std::mem_fn(&Type::to_string)));
    }
    return values;
  });
}

}  // namespace wavesmith::detail
