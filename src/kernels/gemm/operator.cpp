#include <fmt/format.h>

#include "kernels/gemm/definition.hpp"
#include "kernels/gemm/variant.hpp"

namespace wavesmith::kernels {
namespace {

// For the operand "a" or "b", whose other side than K is `rows`.
void define_scaling(Signature& s, const std::string& operand, const char* rows) {
  const auto formula = [&](const char* text) {
    return fmt::format(fmt::runtime(text), operand + "_scaling_is", rows);
  };
  s.define(operand + "_is_mx", formula("{0}_mx_fp8 || {0}_mx_e2m3 || {0}_mx_e3m2 || {0}_mx_e2m1"));
  s.define(operand + "_bits", formula("{0}_mx_e2m1 ? 4 : {0}_mx_e2m3 || {0}_mx_e3m2 ? 6 : 8"));
  s.define(operand + "_scale_rows", formula("{0}_tensor ? 1 : {0}_block ? ceil_div({1}, 128) : {1}"));
  s.require(
      fmt::format("has_{0}_scales == !{0}_scaling_is_none", operand),
      fmt::format(
          "\"{0}_scales\" and \"{0}_scaling\" go together.\n  The second says which elements share a scale.",
          operand));
}

Formula scales_along_k(const char* operand) {
  return fmt::format(
      "{0}_is_mx ? depth / {1} : {0}_scaling_is_row_block || {0}_scaling_is_block ? ceil_div(depth, {2}) : 1",
      operand, mx_block, scale_block);
}

void declare_gemm_arguments(Signature& s) {
  const std::vector<Scalar> operands = {bf16, f16, f32, f64, e4m3, e5m2, e4m3fnuz, e5m2fnuz, u8, i8};
  s.dtype("dtype", operands);
  s.dtype("b_dtype", operands, "dtype");
  s.dtype("out_dtype", {bf16, f16, f32, f64, i32}, "dtype");
  s.dtype("bias_dtype", {f32, f64, bf16, f16}, "dtype");
  s.dtype("scale_dtype", {f32, u8});

  const std::vector<NamedAxis> result = {"batch", "m", {"n", "is_gated ? n / 2 : n"}};
  s.input("a", {"batch", "m", "k"}, "dtype",
          "The left operand, with any strides. For the packed MX formats it holds u8, and k counts bytes.")
      .at_least(1);
  s.input("b", {{"batch", "batches"}, {"k", "b_is_mx ? depth * b_bits / 8 : depth"}, "n"}, "b_dtype",
          "The right operand, of a's type unless both have MX formats. A batch stride of 0 broadcasts it. In "
          "a grouped GEMM, its first axis is the group.")
      .at_least(2);
  // The thread that writes an element of C has read that of each input, so C may be one of them.
  s.output("c", result, "out_dtype",
           "The result. With a gated epilogue it has half as many columns as b. In i32 it is the exact "
           "product of i8 operands.")
      .at_least(1)
      .in_place_with(epilogue_input_names())
      .kept_with({"beta", "group_sizes"});
  s.real("alpha", 1,
         "Multiplies the product. With 0, neither the operands nor their scales reach the result.")
      .at_run_time();
  s.real("beta", {}, "Adds this multiple of the old content of c. With 0, c is not read.").at_run_time();
  s.input("bias", {{"groups", "has_group_sizes ? groups : 1"}, "n"}, "bias_dtype",
          "A vector that is added to every row. In a grouped GEMM, each group has its own.")
      .optional()
      .dense()
      .at_least(1);
  s.input(
       "a_scales",
       {{"batch", "batch", true}, {"m_blocks", "a_scale_rows"}, {"k_blocks", scales_along_k("a")}},
       "scale_dtype",
       "The scales of a, one for each block that a_scaling defines. They are u8 for MX, and otherwise f32.")
      .optional()
      .at_least(1);
  s.input("b_scales",
          {{"batch", "batches", true}, {"k_blocks", scales_along_k("b")}, {"n_blocks", "b_scale_rows"}},
          "scale_dtype", "The scales of b, one for each block that b_scaling defines.")
      .optional()
      .at_least(1);
  declare_epilogue_inputs(s, result);
  s.input("group_sizes", {"groups"}, "i32",
          "The row counts of a grouped GEMM, as for a mixture of experts. The rows are sorted by group, and "
          "rows of c beyond the last group are left unchanged. Sizes that are negative, or add up to more "
          "than m, make all of c NaN.")
      .optional()
      .dense();

  const std::vector<std::string> scalings(scaling_names.begin(), scaling_names.end());
  s.choice("a_scaling", scalings, "The granularity of a_scales.");
  s.choice("b_scaling", scalings, "The granularity of b_scales.");
  declare_epilogue(s);
  s.flag("fast_fp8_accumulation", false,
         "Skips the promotion of the fp8 accumulator to f32, on chips where it is narrower. That is faster, "
         "but the error grows with k.");
  s.flag("batch_invariant", false, "A row of c has the same bits whatever m and the batch are.");
  s.flag("tf32", false,
         "Lets the tensor cores cut f32 operands to 10 mantissa bits, which is several times faster.");
}

Signature gemm_signature() {
  Signature s;
  declare_gemm_arguments(s);
  s.define("batches", "has_group_sizes ? groups : batch");
  define_scaling(s, "a", "m");
  define_scaling(s, "b", "n");
  s.define("depth", "a_is_mx ? k * 8 / a_bits : k");  // K in elements.
  s.require(
      fmt::format("max(batches, m, n, k) <= {0} && depth <= {0}", max_gemm_extent),
      fmt::format(
          "the axes \"batch\", \"m\", \"n\" and \"k\" are each at most {}; these are {{batches}}, {{m}}, "
          "{{n}} and {{k}}.",
          max_gemm_extent));
  s.require("!has_group_sizes || batch == 1",
            "with \"group_sizes\", axis \"batch\" of \"a\" must be 1 or left out, and it is {batch}.");
  s.require("a_is_mx == b_is_mx", "if \"a\" or \"b\" has an MX format, both need one.");
  s.require("!a_is_mx || k % (4 * a_bits) == 0",
            "axis \"k\" of \"a\" has {k} bytes, which is not whole MX blocks of 32 elements in {4 * a_bits} "
            "bytes.");
  s.require("!is_gated || n % 2 == 0",
            "with a gated epilogue, axis \"n\" of \"b\" must be even, and it is {n}.");

  // A function sees the indices of its rows and columns, and scales and groups are laid out for the whole.
  const Formula is_plain = "!has_epilogue_function && !has_group_sizes && !has_a_scales && !has_b_scales";
  s.shardings = {{{"batch"}, is_plain},
                 {{"m"}, is_plain},
                 {{"n"}, is_plain + " && !epilogue_is_swiglu"},
                 {{"k"}, is_plain + " && epilogue_is_none && !has_beta && !batch_invariant", true, {"bias"}}};
  return s;
}

std::vector<Candidate> rank_gemm_settings(const RankRequest& request) {
  std::vector<Candidate> candidates;
  for (const auto& [options, seconds] :
       rank_gemm(request.target, request.spec.as<GemmSpec>(), request.pinned.as<GemmOptions>(),
                 request.compute_units, request.memory_bandwidth)
           .candidates) {
    candidates.push_back(gemm_candidate(options, seconds));
    if (!request.wants_all) break;
  }
  return candidates;
}

std::vector<BundleVariant> build_gemm_variants(const Target& target, const Specialization& spec,
                                               const Settings& configuration) {
  const auto& problem = spec.as<GemmSpec>();
  const GemmConfig config =
      choose_config(target, {target.compute_units}, problem, configuration.as<GemmOptions>());
  return {without_groups(), gemm_variant(target, problem, config)};
}

Operator define_gemm() {
  return {.name = "gemm",
          .description =
              "c = epilogue(alpha · a·b + bias + beta · c). It accumulates in f64 if any tensor holds f64, "
              "and otherwise in f32. Products of i8 are summed exactly, in i32.",
          .signature = gemm_signature(),
          .specialize = specialize_gemm,
          .implementations = {{.name = "tiled", .rank = rank_gemm_settings, .build = build_gemm_variants}},
          .reference = gemm_reference(),
          .guides = {"m", "n", "k", "batches"},
          .shared_plan = shared_gemm,
          .refinements = gemm_refinements,
          .tuning_keys = gemm_tuning_keys,
          .bundle_variants = gemm_variants_for_any_m};
}

const OperatorRegistration gemm_registration("gemm", define_gemm);

}  // namespace

Candidate gemm_candidate(const GemmOptions& options, double seconds) {
  return {Settings::chosen_in(options),
          seconds,
          {fmt::format("tile {}x{}", options.tile_m, options.tile_n),
           fmt::format("kind {} {} {} {}", static_cast<int>(options.fix_up), options.swapped.value_or(false),
                       options.ping_pong.value_or(false), options.cluster_m * options.cluster_n)}};
}

const Operator& gemm_operator() {
  static const Operator& op = operator_named("gemm");
  return op;
}

void require_few_inputs(std::size_t count) {
  if (count > max_epilogue_inputs)
    throw Error(fmt::format("an epilogue has up to {} inputs, not {}.", max_epilogue_inputs, count));
}

}  // namespace wavesmith::kernels
