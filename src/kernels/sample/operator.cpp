#include <cmath>
#include <numeric>

#include <fmt/core.h>

#include "kernels/sample/row.hpp"

namespace wavesmith::kernels {
namespace {

Signature sample_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  s.input("logits", {"rows", "vocabulary"}, "dtype", "NaN counts as -∞.").contiguous_rows();
  s.output("tokens", {"rows"}, "i32", "The token that each row draws.");
  s.real("temperature", 1, "Divides the logits. 0 is greedy: it takes the first of the largest.")
      .at_run_time()
      .within(0, HUGE_VAL);
  s.integer("top_k", 0,
            "Keeps exactly this many tokens, the lowest index first among ties. 0 or -1 keeps all.")
      .at_run_time()
      .within(-1, HUGE_VAL);
  s.real("top_p", 1, "Of those, keeps the fewest likeliest whose probability reaches this share.")
      .at_run_time()
      .within(0, 1);
  s.real("min_p", 0, "Keeps the tokens that have at least this share of the likeliest one's probability.")
      .at_run_time()
      .within(0, 1);
  s.integer("seed", 0, "A draw depends on the seed and the position, and not on the batch.").at_run_time();
  s.integer("position", std::nullopt, "The position of every row. By default, it is the row's index.")
      .at_run_time();

  const auto for_each_row = [&](const std::string& name, std::vector<Scalar> types) {
    s.dtype(name + "_dtype", std::move(types));
    s.input(name + "s", {{"rows", "", true}}, name + "_dtype", fmt::format("Each row's own `{}`.", name))
        .optional();
  };
  for_each_row("temperature", {f32, f64, bf16, f16});
  for_each_row("top_k", {i32, i64});
  for_each_row("top_p", {f32, f64, bf16, f16});
  for_each_row("min_p", {f32, f64, bf16, f16});
  for_each_row("seed", {i64, i32});
  for_each_row("position", {i32, i64});

  s.require("vocabulary >= 1 && vocabulary <= 1073741824",
            "axis \"vocabulary\" of \"logits\" must be 1 to 2^30, and it is {vocabulary}.");
  // A row's index would be another on each device.
  s.shardings = {{.axes = {"rows"}, .when = "has_position || has_positions"}};
  return s;
}

Specialization specialize_sample(const Call& call) {
  const int widest = std::max(call.row_alignment("logits") / byte_size(call.dtype("logits")), 1);
  return {call, SampleSpec{static_cast<int>(std::gcd(call.axis("vocabulary"), widest))}};
}

std::vector<BundleVariant> build_sample(const Target& target, const Specialization& spec,
                                        const Settings& configuration) {
  const int threads = configuration.get<int>("threads");
  const BundleLaunch choice{build_sample_choice(target, spec), {"rows"}, {{"summaries", BundleView()}}};
  const auto variant = [&](std::string name, int groups_per_wave, Formula when) {
    const BundleLaunch summary{
        build_sample_summary(target, spec, threads, groups_per_wave),
        {fmt::format("rows * ceil_div(groups, {})", threads / target.wave_size * groups_per_wave)},
        {{"summaries", BundleView()}}};
    return BundleVariant{
        .name = std::move(name),
        .launches = {summary, choice},
        .when = std::move(when),
        .definitions = {{"groups", fmt::format("ceil_div(vocabulary, {})", group_size_on(target))}},
        .workspace_bytes = fmt::format("rows * groups * {}", GroupSummary::words * byte_size(f32))};
  };
  // While all waves are resident at once, more of them are faster than more loads in each.
  return {variant("few rows", 1, "rows * vocabulary <= 8192 * compute_units"), variant("many rows", 4, "1")};
}

Operator define_sample() {
  return {
      .name = "sample",
      .description =
          "Draws a token from each row of logits, with temperature, top-k, top-p and min-p in that order.",
      .signature = sample_signature(),
      .specialize = specialize_sample,
      .implementations = {{.name = "summaries of groups",
                           .rank = among({"threads=256", "threads=128", "threads=512"}),
                           .build = build_sample}},
      .reference = sample_reference()};
}

const OperatorRegistration sample_registration("sample", define_sample);

}  // namespace
}  // namespace wavesmith::kernels
