// Moves the wait for a loop's accumulator out of the loop, so that each pass's wgmmas run on into the next.
#include <algorithm>
#include <optional>

#include "builder/wgmma_waits.hpp"

namespace wavesmith::detail {
namespace {

using ir::Opcode;
using ir::Operation;
using ir::ValueId;

template <typename T>
void replace_element(std::vector<T>& list, std::size_t from_end, const std::vector<T>& by) {
  list.insert(list.erase(list.end() - static_cast<std::ptrdiff_t>(from_end)), by.begin(), by.end());
}

class Deferral {
 public:
  Deferral(ir::Function& function, Operation& loop)
      : function_(function), loop_(loop), body_(loop.regions[0]) {}

  // Defers one wait, if it can, and adds to the operations that must come before and after the loop.
  bool defer_one(std::vector<Operation>& before, std::vector<Operation>& after) {
    uses_.assign(function_.types.size(), 0);
    ir::walk(body_, [&](const Operation& operation) {
      for (const ValueId operand : operation.operands) ++uses_[operand];
    });
    for (std::size_t from_end = 1; from_end <= loop_.results.size(); ++from_end) {
      if (const std::optional<Chain> chain = chain_of(from_end)) {
        rewrite(*chain, from_end, before, after);
        return true;
      }
    }
    return false;
  }

 private:
  // An accumulator's way through one pass: it is cut into fragments, multiplied into, waited for and joined.
  struct Chain {
    std::vector<ValueId> fragments;
    std::vector<ValueId> in_flight;
    std::vector<ValueId> obsolete;  // The results of the slices, the wait and the concat.
  };

  [[nodiscard]] const Operation* maker_of(ValueId value) const {
    const auto found = std::ranges::find_if(body_.operations, [&](const Operation& operation) {
      return std::ranges::count(operation.results, value) > 0;
    });
    return found == body_.operations.end() ? nullptr : &*found;
  }

  // Follows an accumulator back through the wgmmas that alone use it.
  [[nodiscard]] std::optional<ValueId> origin_of(ValueId value) const {
    for (; uses_[value] == 1;) {
      const Operation* maker = maker_of(value);
      if (maker == nullptr || maker->opcode == Opcode::slice) return value;
      const bool adds_from_shared =
          maker->opcode == Opcode::wgmma && function_.types[maker->operands[1]] == u64;
      if (!adds_from_shared && maker->opcode != Opcode::wgmma_fence && maker->opcode != Opcode::wgmma_wait)
        break;
      value = maker->operands[std::ranges::find(maker->results, value) - maker->results.begin()];
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<Chain> chain_of(std::size_t from_end) const {
    const ValueId argument = *(body_.arguments.end() - static_cast<std::ptrdiff_t>(from_end));
    const ValueId yielded = *(body_.operations.back().operands.end() - static_cast<std::ptrdiff_t>(from_end));
    const Operation* last = maker_of(yielded);
    if (last == nullptr || uses_[yielded] != 1) return std::nullopt;
    const std::vector<ValueId> waited =
        last->opcode == Opcode::concat ? last->operands : std::vector{yielded};
    const Operation* wait = maker_of(waited[0]);
    if (wait == nullptr || wait->opcode != Opcode::wgmma_wait || wait->attribute(1) != deferrable_wait ||
        wait->results != waited || uses_[argument] != std::ssize(waited)) {
      return std::nullopt;
    }
    Chain chain{.fragments = {}, .in_flight = wait->operands, .obsolete = {yielded, waited[0]}};
    int first = 0;
    for (const ValueId result : waited) {
      const std::optional<ValueId> origin = origin_of(result);
      if (!origin) return std::nullopt;
      const Operation* cut = maker_of(*origin);
      if (cut == nullptr ? *origin != argument : cut->operands[0] != argument || cut->attribute(0) != first)
        return std::nullopt;
      chain.fragments.push_back(*origin);
      chain.obsolete.push_back(*origin);
      first += function_.types[*origin].length;
    }
    return chain;
  }

  std::vector<ValueId> values_like(const std::vector<ValueId>& models) {
    std::vector<ValueId> values;
    for (const ValueId model : models) {
      values.push_back(static_cast<ValueId>(function_.types.size()));
      function_.types.push_back(Type(function_.types[model]));
    }
    return values;
  }

  // The loop then carries the fragments, still in flight.
  void rewrite(const Chain& chain, std::size_t from_end, std::vector<Operation>& before,
               std::vector<Operation>& after) {
    const auto add = [&](std::vector<Operation>& to, Opcode opcode, std::vector<ValueId> operands,
                         std::vector<ValueId> results, int attribute = 0) {
      to.push_back({.opcode = opcode,
                    .operands = std::move(operands),
                    .results = std::move(results),
                    .attributes = {attribute},
                    .where = loop_.where});
    };
    const ValueId initial = *(loop_.operands.end() - static_cast<std::ptrdiff_t>(from_end));
    const std::vector<ValueId> parts = values_like(chain.fragments);
    int first = 0;
    for (const ValueId part : parts) {
      add(before, Opcode::slice, {initial}, {part}, first);
      first += function_.types[part].length;
    }
    // Without this fence, ptxas finds the first values written in the middle of a group, and serialises.
    const std::vector<ValueId> fenced = values_like(parts);
    add(before, Opcode::wgmma_fence, parts, fenced);

    const std::vector<ValueId> results = values_like(parts);
    const std::vector<ValueId> finished = values_like(parts);
    add(after, Opcode::wgmma_wait, results, finished);
    add(after, Opcode::concat, finished, {*(loop_.results.end() - static_cast<std::ptrdiff_t>(from_end))});

    replace_element(loop_.operands, from_end, fenced);
    replace_element(loop_.results, from_end, results);
    replace_element(body_.arguments, from_end, chain.fragments);
    replace_element(body_.operations.back().operands, from_end, chain.in_flight);
    std::erase_if(body_.operations, [&](const Operation& operation) {
      return !operation.results.empty() && std::ranges::count(chain.obsolete, operation.results[0]) > 0;
    });
  }

  ir::Function& function_;
  Operation& loop_;
  ir::Region& body_;
  std::vector<int> uses_;  // In the loop, by value.
};

void defer_in(ir::Function& function, ir::Region& region) {
  std::vector<Operation> operations;
  for (Operation& operation : region.operations) {
    for (ir::Region& inner : operation.regions) defer_in(function, inner);
    std::vector<Operation> after;
    if (operation.opcode == Opcode::for_range) {
      Deferral deferral(function, operation);
      while (deferral.defer_one(operations, after)) continue;
    }
    operations.push_back(std::move(operation));
    operations.insert(operations.end(), after.begin(), after.end());
  }
  region.operations = std::move(operations);
}

}  // namespace

void defer_wgmma_waits(ir::Function& function) { defer_in(function, function.body); }

}  // namespace wavesmith::detail
