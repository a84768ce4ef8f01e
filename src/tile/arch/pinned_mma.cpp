#include "wavesmith/tile/pinned_mma.hpp"

#include "target/hazards.hpp"
#include "tile/helpers.hpp"
#include "wavesmith/builder/assembly.hpp"

namespace wavesmith::amd {

using namespace detail;

namespace {

constexpr int max_wait_states = 256;
// The unscaled instruction has a factor of 1, whichever byte the form names.
constexpr std::uint32_t unit_scales = 0x7F7F7F7F;

int registers_of(MxFormat format) {
  if (format == MxFormat::e2m1) return 4;
  return format == MxFormat::e2m3 || format == MxFormat::e3m2 ? 6 : 8;
}

int passes_of(const ScaledMmaForm& form) {
  const bool both_narrow = registers_of(form.a) < 8 && registers_of(form.b) < 8;
  return form.size / (both_narrow ? 4 : 2);
}

int checked_wait(const SourceScope& scope, const PinnedOptions& options, std::string_view name,
                 std::optional<int> asked, int needed) {
  const int count = asked.value_or(needed);
  require(scope, count >= 0 && count <= max_wait_states, "`{}` is 0 to {} wait states, not {}.", name,
          max_wait_states, count);
  require(scope, count >= needed || options.unchecked,
          "`{}` is {} wait states, and this instruction needs {}.\n  Leave it unset, or set `unchecked` if "
          "other code provides them.",
          name, count, needed);
  return count;
}

}  // namespace

std::vector<Value> pinned_mma(const Builder& b, const std::vector<Value>& sums,
                              const std::vector<PinnedStep>& steps, const PinnedOptions& options,
                              SourceLocation where) {
  const SourceScope scope(b, where);
  const ScaledMmaForm& form = options.form;
  require(scope, b.target().has(Feature::mx_products), "f8f6f4 needs {}, and this is {}.\n  Use an `Mma`.",
          Target::names_with(Feature::mx_products), b.target().name);
  require(scope, form.size == 16 || form.size == 32, "f8f6f4 has a size of 16 or 32, not {}.", form.size);
  require(scope, !steps.empty(), "`pinned_mma` needs at least one step.");
  const MfmaHazards hazards = MfmaHazards::of(b.target(), passes_of(form));
  Assembly block{.text = nops(checked_wait(scope, options, "wait_before", options.wait_before,
                                           hazards.after_operand_write)),
                 .side_effects = false};
  for (const Value& accumulator : sums) {
    block.results.push_back({accumulator.type(), Register::vector, static_cast<int>(block.inputs.size())});
    block.inputs.push_back({accumulator});
  }
  const auto input = [&](const Value& value, Register place) {
    block.inputs.push_back({value, place});
    return fmt::format("${}", sums.size() + block.inputs.size() - 1);
  };
  const auto fragment = [&](const Value& value, MxFormat format) {
    return input(slice(bitcast({value, where}, vector_of(u32, 8)), 0, registers_of(format)),
                 Register::accumulator);
  };

  for (const PinnedStep& step : steps) {
    require(scope, step.sums >= 0 && step.sums < std::ssize(sums),
            "a step adds to accumulator {}, and there are {}.", step.sums, sums.size());
    require(scope, step.a_scale.empty() == step.b_scale.empty(),
            "give both scales or neither; 127 means a factor of 1.");
    const bool scaled = !step.a_scale.empty();
    if (&step != steps.data()) block.text += nops(checked_wait(scope, options, "gap", options.gap, 0));
    block.text += fmt::format("\tv_mfma{0}_f32_{1}x{1}x{2}_f8f6f4 ${3}, ", scaled ? "_scale" : "", form.size,
                              form.size == 16 ? 128 : 64, step.sums);
    block.text += fragment(step.a, form.a) + ", ";
    block.text += fragment(step.b, form.b) + fmt::format(", ${}", step.sums);
    if (scaled) {
      block.text += ", " + input(step.a_scale, Register::vector);
      block.text += ", " + input(step.b_scale, Register::vector);
      block.text += fmt::format(" op_sel:[{},{},0] op_sel_hi:[{},{},0]", form.a_scale_byte % 2,
                                form.b_scale_byte % 2, form.a_scale_byte / 2, form.b_scale_byte / 2);
    }
    block.text += fmt::format(" cbsz:{} blgp:{}\n", static_cast<int>(form.a), static_cast<int>(form.b));
  }
  block.text +=
      nops(checked_wait(scope, options, "wait_after", options.wait_after, hazards.before_result_use));

  // Recording the meaning also has the verifier check the form and the operands.
  block.meaning = [&] {
    std::vector<Value> results = sums;
    for (const PinnedStep& step : steps) {
      Value& accumulator = results[step.sums];
      accumulator = step.a_scale.empty()
                        ? scaled_mma(form, step.a, step.b, accumulator, unit_scales, unit_scales)
                        : scaled_mma(form, step.a, step.b, accumulator, step.a_scale, step.b_scale);
    }
    return results;
  };
  return inline_assembly(b, block);
}

Value pinned_mma(const Builder& b, const Value& sums, const PinnedStep& step, const PinnedOptions& options,
                 SourceLocation where) {
  return pinned_mma(b, std::vector{sums}, std::vector{step}, options, where)[0];
}

}  // namespace wavesmith::amd
