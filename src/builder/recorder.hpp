#pragma once

#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "builder/crossings.hpp"
#include "ir/function.hpp"
#include "support/fail.hpp"
#include "wavesmith/builder/builder.hpp"

namespace wavesmith::detail {

// A kernel as it is recorded. Pure operations float in the region that made them until `arrange` places them.
struct Trace {
  struct Node {
    ir::Operation operation;  // Its regions are still empty.
    std::vector<int> regions;
    int home = 0;
  };
  struct Region {
    std::vector<ir::ValueId> arguments;
    std::vector<int> statements;  // The nodes that are not pure, in order.
    SourceLocation where;
    bool open = true;
  };
  struct Origin {
    int node = -1;  // None for a region's argument.
    int region = 0;
    ir::ValueId same_as = -1;  // For a loop argument whose variable the loop never changed.
  };

  ir::Function function;
  std::vector<Node> nodes;
  std::vector<Region> regions;
  std::vector<Origin> origins;  // By ValueId.
};

// Orders and numbers the operations by use, so that the result does not depend on the order in which the C++
// compiler evaluated arguments.
ir::Function arrange(const Trace& trace);

// The state behind a Builder and its Values.
class Recorder : public std::enable_shared_from_this<Recorder> {
 public:
  using Values = std::vector<Value>;

  explicit Recorder(ir::Function function);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() = default;

  static Recorder& of(const Builder& builder) { return *builder.recorder_; }
  static Recorder* of(const Value& value) { return value.recorder_.get(); }
  static SourceLocation line_of(const Value& value) { return value.where_; }
  Builder builder() { return Builder(shared_from_this()); }
  ir::Function& function() { return trace_.function; }

  std::optional<SourceLocation> caller;  // Set by SourceScope.

  // Verifies an operation and appends it, unless it is pure and folds, or is known already.
  Values emit(ir::Operation operation, const Values& operands, const std::vector<Type>& results,
              std::vector<int> regions = {});
  Value constant(Type type, std::uint64_t bits, SourceLocation where);
  [[nodiscard]] std::optional<std::uint64_t> constant_bits(const Value& value) const;
  // bounds.cpp. False if nothing is known.
  [[nodiscard]] bool is_never_negative(const Value& integer) const;

  Value add_slot(ir::ArgumentSlot slot, SourceLocation where);
  void drop_slots_from(std::size_t first);
  // The slots declared so far have these values.
  [[nodiscard]] std::optional<int> slot_of(const Value& value) const;
  [[nodiscard]] std::string parameter_name(const Value& slot) const;
  Value slot_value(int slot, SourceLocation where);

  // Records a region. `body` gets the region's arguments, and returns what it yields.
  int record_region(Repetition repetition, const std::vector<Type>& arguments, SourceLocation where,
                    const std::function<Values(const Values&)>& body);
  // Records `make` outside every branch and loop, ahead of those that are open.
  Value record_at_top_level(const std::function<Value()>& make);

  // control_flow.cpp
  Var make_var(const Value& initial, SourceLocation where);
  void check_usable(const Value& value, SourceLocation where) const;
  void record_if(const Value& condition, const Builder::Body& then, const Builder::Body& otherwise,
                 SourceLocation where);
  void record_for(const Values& bounds, const std::function<void(Value)>& body, SourceLocation where);
  void record_while(const std::function<Value()>& condition, const Builder::Body& body, SourceLocation where);
  int record_meaning(const std::function<Values()>& meaning, const std::vector<Type>& results,
                     SourceLocation where);

  [[nodiscard]] bool is_at_top_level() const { return open_regions_.size() == 1; }
  // Whether the region that is being recorded has such an operation of its own, not nested in another.
  [[nodiscard]] bool always_runs(ir::Opcode opcode) const;
  void check_recording(SourceLocation where) const;
  ir::Function finish(SourceLocation where);

 private:
  friend class Crossings;
  friend class Timeline;
  class Variables;
  using PureKey = std::tuple<ir::Opcode, std::vector<ir::ValueId>, ir::Attributes, std::array<int, 4>>;

  Value new_value(Type type, Trace::Origin origin, SourceLocation where);
  Value handle(ir::ValueId id, SourceLocation where);
  [[nodiscard]] bool is_open(ir::ValueId id) const { return trace_.regions[trace_.origins[id].region].open; }

  // fold.cpp
  std::optional<Value> fold(const ir::Operation& operation, const Values& operands, Type result);
  std::optional<Value> fold_slice(const Value& vector, int first, Type result, SourceLocation where);

  Trace trace_;
  std::vector<int> open_regions_;
  Crossings crossings_{*this};
  std::shared_ptr<Timeline> timeline_;  // Only kernels with tile values have one.
  std::map<PureKey, ir::ValueId> known_;
  std::vector<std::weak_ptr<Value>> variables_;
  std::size_t elements_ = 0;  // In the results of all operations.
  bool finished_ = false;
};

// One call of the public API: the kernel that it adds to, and the line to blame.
class Call {
 public:
  Call(const Builder& builder, SourceLocation where);
  // Takes both from the first operand that is a Value.
  Call(std::initializer_list<std::reference_wrapper<const Operand>> operands);

  [[nodiscard]] Recorder& recorder() const { return *recorder_; }
  [[nodiscard]] Builder builder() const { return recorder_->builder(); }
  [[nodiscard]] SourceLocation where() const { return where_; }
  // Blames this call for what the library records while the result lives.
  [[nodiscard]] SourceScope scope() const { return {builder(), where_}; }

  // A literal becomes a constant of this type. A Value is left as it is, for the verifier to judge.
  [[nodiscard]] Value get(const Operand& operand, Type literal_type) const;
  [[nodiscard]] Value get(const Operand& operand) const;
  // Gives literals the values' type, and repeats scalars to the length of any vector.
  [[nodiscard]] std::vector<Value> unify(
      std::initializer_list<std::reference_wrapper<const Operand>> operands) const;
  [[nodiscard]] Value spread(const Value& value, int length) const;

  Value value(ir::Opcode opcode, const std::vector<Value>& operands, Type result,
              ir::Attributes attributes = {}) const;
  std::vector<Value> values(ir::Opcode opcode, const std::vector<Value>& operands,
                            const std::vector<Type>& results, ir::Attributes attributes = {}) const;
  void effect(ir::Opcode opcode, const std::vector<Value>& operands = {},
              ir::Attributes attributes = {}) const;

  template <typename... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) const {
    throw Error(where_, fmt::vformat(format, fmt::make_format_args(args...)));
  }

 private:
  Recorder* recorder_ = nullptr;
  SourceLocation where_;
};

std::vector<Type> types_of(const std::vector<Value>& values);

// An enumerator as an operation's attribute.
template <typename Enum>
constexpr std::int64_t code(Enum value) {
  return static_cast<std::int64_t>(value);
}

}  // namespace wavesmith::detail
