#include "runtime/bundle/missing_outputs.hpp"

#include <algorithm>

namespace wavesmith::detail {

std::vector<BundleOutput> infer_missing_outputs(const BundleSpec& spec) {
  // A user's own bundle may have the same name, so each is known by a requirement that it was saved with.
  const auto has_requirement = [&](std::string_view formula) {
    return std::ranges::count(spec.requirements, formula, &Requirement::holds) > 0;
  };
  if (has_requirement("min(batches, m, n, k) == 0 || (c.address != a.address && c.address != b.address)")) {
    BundleOutput c{"c"};
    for (const Parameter& parameter : spec.parameters) {
      if (parameter.name.starts_with("input")) c.in_place_with.push_back(parameter.name);
    }
    return {c};
  }
  if (has_requirement(
          "items == 0 || (o.address != q.address && (k.extents[2] == 0 || (o.address != k.address "
          "&& o.address != v.address)))"))
    return {{"o"}, {"log_sum_exp"}};
  return {};
}

}  // namespace wavesmith::detail
