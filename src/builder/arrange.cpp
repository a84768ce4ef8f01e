#include <algorithm>

#include "builder/recorder.hpp"
#include "builder/wgmma_waits.hpp"

namespace wavesmith::detail {
namespace {

using ir::Effect;

class Arranger {
 public:
  explicit Arranger(const Trace& trace)
      : trace_(trace),
        function_(trace.function),
        rank_(trace.nodes.size(), unranked),
        placed_(trace.nodes.size()),
        new_ids_(trace.origins.size()),
        outputs_(trace.regions.size()) {
    function_.types.clear();
  }

  ir::Function run() {
    rank_by_use(0, Effect::writes);
    rank_by_use(0, Effect::reads);  // Those that nothing uses.
    function_.body = build(0);
    add_wgmma_waits(function_);
    return std::move(function_);
  }

 private:
  static constexpr int unranked = -1;

  // A branch that only computes values, as `sin` has, and assembly without side effects commute as reads do.
  [[nodiscard]] Effect effect(int index) const {
    const Trace::Node& node = trace_.nodes[index];
    const ir::Opcode opcode = node.operation.opcode;
    const bool may_commute = opcode == ir::Opcode::if_else ||
                             (opcode == ir::Opcode::assembly && !node.operation.attribute<bool>(0));
    const auto only_yields = [&](int region) { return trace_.regions[region].statements.size() == 1; };
    return may_commute && std::ranges::all_of(node.regions, only_yields) ? Effect::reads
                                                                         : ir::info(opcode).effect;
  }

  [[nodiscard]] ir::ValueId resolve(ir::ValueId value) const {
    while (trace_.origins[value].same_as >= 0) value = trace_.origins[value].same_as;
    return value;
  }

  // The node behind a node's `index`th input, which is -1 for a region's argument. The inputs are the
  // operands, and then, for a node that commutes, the yields of its regions.
  [[nodiscard]] std::optional<int> input(int user, std::size_t index, bool with_yields) const {
    const Trace::Node& node = trace_.nodes[user];
    const std::vector<ir::ValueId>& operands = node.operation.operands;
    if (index < operands.size()) return trace_.origins[resolve(operands[index])].node;
    index -= operands.size();
    if (!with_yields || index >= node.regions.size() || effect(user) != Effect::reads) return std::nullopt;
    return trace_.regions[node.regions[index]].statements.back();
  }

  // Finishes the inputs of `root` that are `pending`, each after its own. Chains can be long, so no
  // recursion.
  template <typename Pending, typename Finish>
  void finish_inputs(int root, bool with_yields, Pending pending, Finish finish) const {
    std::vector<std::pair<int, std::size_t>> stack = {{root, 0}};
    while (true) {
      auto& [node, next] = stack.back();
      if (const std::optional<int> source = input(node, next++, with_yields)) {
        if (*source >= 0 && pending(*source)) stack.emplace_back(*source, 0);
      } else if (stack.size() > 1) {
        finish(node);
        stack.pop_back();
      } else {
        return;
      }
    }
  }

  void rank_by_use(int region, Effect roots) {
    const auto pending = [&](int node) { return rank_[node] == unranked; };
    const auto finish = [&](int node) { rank_[node] = next_rank_++; };
    for (const int node : trace_.regions[region].statements) {
      if (effect(node) == roots && pending(node)) {
        finish_inputs(node, true, pending, finish);
        finish(node);
      }
      if (effect(node) == Effect::reads) continue;
      for (const int inner : trace_.nodes[node].regions) rank_by_use(inner, roots);
    }
  }

  ir::ValueId define(ir::ValueId value) {
    function_.types.push_back(trace_.function.types[value]);
    return new_ids_[value] = static_cast<ir::ValueId>(function_.types.size() - 1);
  }

  // A pure operation lands in the region that made it, just before the statement that first needs it: that
  // statement is appended only once its own regions are built.
  void place(int index) {
    const Trace::Node& node = trace_.nodes[index];
    ir::Operation operation = node.operation;
    for (ir::ValueId& operand : operation.operands) operand = new_ids_[resolve(operand)];
    for (const int inner : node.regions) operation.regions.push_back(build(inner));
    for (ir::ValueId& result : operation.results) result = define(result);
    outputs_[node.home].operations.push_back(std::move(operation));
    placed_[index] = true;
  }

  ir::Region build(int region) {
    for (const ir::ValueId argument : trace_.regions[region].arguments) {
      outputs_[region].arguments.push_back(define(argument));
    }
    std::vector<int> statements = trace_.regions[region].statements;
    for (auto run = statements.begin(); run != statements.end();) {
      // A region ends in a yield, so each run of reads has an end.
      const auto end =
          std::find_if(run, statements.end(), [&](int node) { return effect(node) != Effect::reads; });
      std::sort(run, end, [&](int a, int b) { return rank_[a] < rank_[b]; });
      run = end + 1;
    }
    for (const int node : statements) {
      finish_inputs(
          node, false, [&](int source) { return !placed_[source]; }, [&](int source) { place(source); });
      place(node);
    }
    return std::move(outputs_[region]);
  }

  const Trace& trace_;
  ir::Function function_;
  std::vector<int> rank_;
  int next_rank_ = 0;
  std::vector<bool> placed_;
  std::vector<ir::ValueId> new_ids_;
  std::vector<ir::Region> outputs_;
};

}  // namespace

ir::Function arrange(const Trace& trace) { return Arranger(trace).run(); }

}  // namespace wavesmith::detail
