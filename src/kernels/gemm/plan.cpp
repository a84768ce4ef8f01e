// The GEMM's typed front door.
#include <algorithm>

#include <fmt/core.h>

#include "kernels/gemm/definition.hpp"
#include "kernels/gemm/problem.hpp"
#include "wavesmith/kernels/tuning.hpp"

namespace wavesmith {

using namespace kernels;

namespace {

// In the order of the signature.
auto gemm_references(const GemmArguments& arguments, bool reads_c) {
  constexpr int first_input = 8;
  const auto scales = [](const GemmScales& given) {
    return given.scaling != Scaling::none || !given.values.buffer.is_null() ? ArgumentRef(given.values)
                                                                            : ArgumentRef();
  };
  std::array<ArgumentRef, first_input + max_epilogue_inputs + 1> list = {
      arguments.a,
      arguments.b,
      arguments.c,
      arguments.alpha,
      reads_c || arguments.beta != 0 ? ArgumentRef(arguments.beta) : ArgumentRef(),
      arguments.bias,
      scales(arguments.a_scales),
      scales(arguments.b_scales)};
  require_few_inputs(arguments.inputs.size());
  std::ranges::copy(arguments.inputs, list.begin() + first_input);
  list.back() = arguments.group_sizes;
  return list;
}

auto gemm_references(const Plan& plan, const GemmArguments& arguments) {
  const auto& spec = plan.specialization().as<GemmSpec>();
  if (spec.a_scaling != arguments.a_scales.scaling || spec.b_scaling != arguments.b_scales.scaling)
    throw Error("this plan was made for other scales.\n  Make another for these arguments.");
  return gemm_references(arguments, spec.reads_c);
}

Call gemm_call(const GemmArguments& arguments, const Epilogue& epilogue, bool reads_c) {
  Call call(gemm_operator(), gemm_references(arguments, reads_c));
  // A tensor without a buffer has no type, and this front door's usual result is f32.
  if (arguments.c.buffer.is_null()) call.declare("c", f32, arguments.c.extents, arguments.c.strides);
  if (arguments.a.buffer.is_null() && !arguments.b.buffer.is_null())
    call.declare("a", arguments.b.buffer.element(), arguments.a.extents, arguments.a.strides);
  set_gemm_attributes(call, arguments.a_scales.scaling, arguments.b_scales.scaling, epilogue);
  return call;
}

// With the same strides and alignment.
Tensor random_copy(const Device& device, const Tensor& like, int sequence) {
  constexpr std::int64_t alignment = 256;
  if (like.buffer.is_null()) return like;
  const Scalar element = like.buffer.element();
  const auto lead = static_cast<std::int64_t>(like.buffer.address() / byte_size(element) % alignment);
  // The tensor may be a small part of a large buffer.
  __int128 first = like.offset;
  __int128 last = like.offset;
  for (std::size_t axis = 0; axis < like.extents.size(); ++axis)
    (like.strides[axis] < 0 ? first : last) += __int128{like.extents[axis] - 1} * like.strides[axis];
  if (like.is_empty() || first < 0 || last >= like.buffer.size()) return like;  // The tuner refuses it.
  const std::int64_t start = (lead + static_cast<std::int64_t>(first)) % alignment;
  return {RandomFill(device, element).make(start + static_cast<std::int64_t>(last - first) + 1, sequence),
          like.extents, like.strides, start + like.offset - static_cast<std::int64_t>(first)};
}

std::vector<GemmCandidate> typed_candidates(const std::vector<Candidate>& candidates) {
  std::vector<GemmCandidate> typed;
  for (const Candidate& candidate : candidates)
    typed.push_back({candidate.configuration.as<GemmOptions>(), candidate.seconds});
  return typed;
}

}  // namespace

GemmSpec GemmSpec::of(const GemmArguments& arguments, Epilogue epilogue) {
  GemmSpec spec = specialize(gemm_call(arguments, epilogue, false)).as<GemmSpec>();
  spec.epilogue = std::move(epilogue);
  return spec;
}

GemmPlan::GemmPlan(const Device& device, const GemmSpec& spec, const GemmOptions& options)
    : plan_(device, specialization_of(spec), Settings::chosen_in(options)),
      options_(plan_.configuration().as<GemmOptions>()) {}

const Kernel& GemmPlan::kernel() const {
  const auto name = [](const BundleLaunch& launch) { return launch.kernel.name(); };
  return std::ranges::find(plan_.recipe().variants.back().launches, "gemm", name)->kernel;
}

std::int64_t GemmPlan::workspace_bytes(const GemmArguments& arguments) const {
  return plan_.workspace_bytes(gemm_references(plan_, arguments));
}

void GemmPlan::run(const GemmArguments& arguments, const std::optional<Stream>& stream) const {
  plan_.run(gemm_references(plan_, arguments), {stream, arguments.workspace});
}

Kernel gemm_kernel(const Target& target, const GemmSpec& spec, const GemmOptions& options) {
  const GemmConfig config = choose_config(target, {target.compute_units}, spec, options);
  return build_gemm(target, packed_spec(target, spec), config);
}

BundleSpec gemm_bundle(const Target& target, const GemmSpec& spec, const GemmOptions& options) {
  return operator_bundle(target, specialization_of(spec), Settings::chosen_in(options));
}

BundleSpec gemm_bundle(const Device& device, const GemmSpec& spec, const TuningFile& file) {
  return operator_bundle({device, file}, specialization_of(spec));
}

void gemm(const Device& device, const GemmArguments& arguments, const GemmOptions& options,
          Epilogue epilogue) {
  const GemmPlan plan(device, GemmSpec::of(arguments, std::move(epilogue)), options);
  plan.run(arguments);
  device.synchronize();
}

GemmTuneResult tune_gemm(const Device& device, const GemmSpec& spec, const GemmArguments& like,
                         const TuneOptions& options) {
  const GemmSpec given = GemmSpec::of(like, spec.epilogue);
  if (std::tie(given.m, given.n, given.k, given.batches) != std::tie(spec.m, spec.n, spec.k, spec.batches)) {
    throw Error(fmt::format(
        "the spec is for {} of {}×{}×{}, and the arguments are {} of {}×{}×{}.\n  A winner is stored "
        "under the sizes at which it was timed, so they must agree.",
        spec.batches, spec.m, spec.n, spec.k, given.batches, given.m, given.n, given.k));
  }
  GemmArguments random = like;
  for (int sequence = 0; Tensor* tensor : {&random.a, &random.b, &random.c})
    *tensor = random_copy(device, *tensor, sequence++);
  Call call = gemm_call(random, spec.epilogue, spec.reads_c);
  call.set("fast_fp8_accumulation", spec.fast_fp8_sums)
      .set("batch_invariant", spec.batch_invariant)
      .set("tf32", spec.tf32);
  const TuneResult result = tune(device, specialization_of(spec), call, options);
  return {result.winner.as<GemmOptions>(), result.is_stored, typed_candidates(result.search),
          typed_candidates(result.finalists), result.is_estimate};
}

}  // namespace wavesmith
