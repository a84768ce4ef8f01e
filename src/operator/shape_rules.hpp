#pragma once

#include "runtime/bundle/formula.hpp"
#include "wavesmith/operator/operator.hpp"

namespace wavesmith::detail {

// A signature's formulas, parsed for one set of given arguments and fixed attributes.
class ShapeRules {
 public:
  explicit ShapeRules(const Bindings& bindings);
  // Each thread keeps those that it has used lately.
  static std::shared_ptr<const ShapeRules> of(const Bindings& bindings);

  // Checks the call, and then gives the values of these formulas.
  [[nodiscard]] std::vector<std::int64_t> evaluate(const Call& call,
                                                   std::span<const Formulas::Id> wanted) const;

  [[nodiscard]] Formulas::Id named(std::string_view axis) const;
  // What each axis of a tensor must be.
  [[nodiscard]] const std::vector<Formulas::Id>& extents_of(int tensor) const { return extents_.at(tensor); }
  [[nodiscard]] SizeExpression expression(Formulas::Id formula) const;

 private:
  ShapeRules(const Bindings& bindings, const BundleSpec& interface);

  Formulas formulas_;
  Formulas::Scope scope_;
  std::vector<int> declarations_;  // Of each parameter.
  std::vector<Formulas::Check> checks_;
  std::vector<std::vector<Formulas::Id>> extents_;
};

}  // namespace wavesmith::detail
