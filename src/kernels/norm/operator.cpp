// The operators "rms_norm", "layer_norm" and "softmax", which share one kernel.
#include <numeric>

#include <fmt/core.h>

#include "kernels/norm/config.hpp"

namespace wavesmith::kernels {
namespace {

Signature norm_signature(Norm kind) {
  const bool is_softmax = kind == Norm::softmax;
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  std::vector<std::string> inputs = {"x", "residual"};
  if (!is_softmax) inputs.insert(inputs.end(), {"weight", "bias"});
  const auto matrix = [](Declaration& tensor) -> Declaration& {
    return tensor.contiguous_rows().at_least(1).merging_leading_axes();
  };
  matrix(s.input("x", {"rows", "columns"}, "dtype", "The input, with any row stride."));
  matrix(s.output("y", {"rows", "columns"}, "dtype", "The result.")).in_place_with(inputs);
  if (!is_softmax) {
    s.dtype("weight_dtype", {bf16, f16, f32}, "dtype");
    s.dtype("bias_dtype", {bf16, f16, f32}, "weight_dtype");
    s.input("weight", {"columns"}, "weight_dtype", "Multiplies each normalised row.").optional().dense();
    s.input("bias", {"columns"}, "bias_dtype", "A vector that is added to each row after the weight.")
        .optional()
        .dense();
  }
  matrix(s.input("residual", {"rows", "columns"}, "dtype",
                 is_softmax
                     ? "An additive mask. It is added to x first, and the sum is rounded to their type."
                     : "A residual. It is added to x first, and the sum is rounded to their type."))
      .optional();
  matrix(s.output("sum", {"rows", "columns"}, "dtype", "Receives x + residual."))
      .optional()
      .only_with("residual")
      .in_place_with(inputs);
  if (!is_softmax) {
    // PyTorch takes a negative one, so its twins must.
    s.real("epsilon", 1e-5, "A constant that is added under the square root.")
        .at_run_time()
        .within(-3.4e38, 3.4e38);
  }
  s.flag("batch_invariant", false, "Changes nothing, as a row's bits never depend on the other rows.");
  require_norm_sizes(s, "x");
  s.shardings = {{{"rows"}}};
  return s;
}

Specialization specialize_norm(Norm kind, const Call& call) {
  const auto type_of = [&](const char* name) {
    return kind != Norm::softmax && call.has(name) ? std::optional(call.dtype(name)) : std::nullopt;
  };
  return norm_specialization(call, {.kind = kind,
                                    .columns = call.axis("columns"),
                                    .element = call.dtype("x"),
                                    .vector = widest_norm_vector(call),
                                    .weight = type_of("weight"),
                                    .bias = type_of("bias"),
                                    .adds_residual = call.has("residual"),
                                    .stores_sum = call.has("sum")});
}

std::vector<Candidate> rank_norm(const RankRequest& request) {
  const auto pinned = request.pinned.as<NormOptions>();
  const auto& spec = request.spec.as<NormSpec>();
  const NormConfig usual = choose_norm_config(request.target, spec, pinned);
  std::vector<Candidate> candidates;
  const auto add = [&](int threads, int blocks, std::optional<int> prefetch_kib = {}) {
    NormOptions options{threads, blocks, prefetch_kib};
    options.prefetch_kib = choose_norm_config(request.target, spec, options).prefetch_kib;
    candidates.push_back({Settings::of(options)});
  };
  add(usual.threads_per_row, usual.blocks_per_row, usual.prefetch_kib);
  if (!request.pinned.empty()) return candidates;
  const int middle = usual.threads_per_row;
  for (const int threads : {middle * 2, middle / 2, middle * 4, middle / 4}) {
    if (threads >= 1 && threads <= 512) add(threads, usual.blocks_per_row);
  }
  for (int blocks = usual.blocks_per_row / 2; blocks >= 1; blocks /= 2) add(512, blocks);
  if (usual.blocks_per_row > 1 && usual.blocks_per_row < request.target.max_cluster)
    add(middle / 2, usual.blocks_per_row * 2);
  if (usual.prefetch_kib > 0) add(middle, usual.blocks_per_row, 0);
  return candidates;
}

std::vector<BundleVariant> build_norm(const Target& target, const Specialization& specialization,
                                      const Settings& configuration) {
  const auto& spec = specialization.as<NormSpec>();
  const auto options = configuration.as<NormOptions>();
  const NormConfig config = choose_norm_config(target, spec, options);
  // A grid may have under 2³² threads along an axis, so many blocks are folded into two.
  const std::string across = config.blocks_per_row == 1 ? "" : fmt::format(" * {}", config.blocks_per_row);
  BundleLaunch launch{norm_kernel(target, spec, options), {"ceil_div(blocks, folds)" + across, "folds"}};
  if (spec.kind == Norm::softmax) launch.arguments["epsilon"] = "0";
  if (spec.weight) launch.arguments["weight"] = BundleView{"weight", "0", {"columns"}, {"1"}};
  if (spec.bias) launch.arguments["bias"] = BundleView{"bias", "0", {"columns"}, {"1"}};
  return {
      {.name = "usual",
       .launches = {launch},
       .definitions = {{"blocks", fmt::format("ceil_div(rows, {})", config.threads / config.threads_per_row)},
                       {"folds", "ceil_div(blocks, 65536)"}},
       .requirements = {
           {fmt::format("columns <= {}", spec.columns),
            fmt::format("this plan was made for rows of up to {} columns, and these have {{columns}}.\n"
                        "  Make another for these arguments.",
                        spec.columns)}}}};
}

template <Norm kind>
Operator define_norm() {
  constexpr std::array descriptions = {
      "RMSNorm of each row: x / √(mean(x²) + epsilon) · weight + bias.",
      "LayerNorm of each row: (x − mean(x)) / √(variance(x) + epsilon) · weight + bias.",
      "The softmax of each row. A row that is all −∞ gives zeros."};
  return {.name = norm_name(kind),
          .description = descriptions.at(static_cast<int>(kind)),
          .signature = norm_signature(kind),
          .specialize = [](const Call& call) { return specialize_norm(kind, call); },
          .implementations = {{.name = "row in registers", .rank = rank_norm, .build = build_norm}},
          .reference = norm_reference(kind)};
}

const OperatorRegistration rms_norm_registration("rms_norm", define_norm<Norm::rms>);
const OperatorRegistration layer_norm_registration("layer_norm", define_norm<Norm::layer>);
const OperatorRegistration softmax_registration("softmax", define_norm<Norm::softmax>);

}  // namespace

const char* norm_name(Norm kind) {
  return kind == Norm::rms ? "rms_norm" : kind == Norm::layer ? "layer_norm" : "softmax";
}

const Operator& norm_operator(Norm kind) { return operator_named(norm_name(kind)); }

void require_norm_sizes(Signature& s, std::string_view matrix) {
  constexpr std::int64_t max_rows = (1LL << 31) - 1;
  s.require(fmt::format("rows <= {} && columns <= {}", max_rows, max_norm_columns),
            fmt::format("\"{}\" has at most {} rows and {} columns, not {{rows}} and {{columns}}.", matrix,
                        max_rows, max_norm_columns));
}

int widest_norm_vector(const Call& call) {
  const std::int64_t columns = call.axis("columns");
  int vector = static_cast<int>(std::gcd<std::int64_t>(16 / byte_size(call.dtype("dtype")), columns));
  for (const Declaration& tensor : call.signature().declarations) {
    if (!tensor.is_tensor() || !call.has(tensor.name)) continue;
    // The kernel steps backwards as well as forwards, so a stride's sign does not count.
    const Tensor rows = call.tensor(tensor.name);
    const std::uint64_t size = byte_size(call.dtype(tensor.name));
    const std::uint64_t stride = rows.extents.size() == 2 && rows.extents[0] > 1 ? rows.strides[0] : 0;
    const std::uint64_t offsets = (rows.buffer.address() + rows.offset * size) | stride * size;
    while (vector > 1 && offsets % std::min<std::uint64_t>(16, vector * size) != 0) vector /= 2;
  }
  return vector;
}

Specialization norm_specialization(const Bindings& like, const NormSpec& spec) {
  Settings fields;
  fields.set("max_columns", spec.columns);
  fields.set("vector", spec.vector);
  return Specialization(like, fields, spec);
}

}  // namespace wavesmith::kernels
