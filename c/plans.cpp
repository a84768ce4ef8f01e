// The typed plans of the C interface: each struct of arguments becomes its C++ twin.
#include "plan_handle.hpp"
#include "wavesmith/kernels/gemm.hpp"
#include "wavesmith/kernels/norm.hpp"
#include "wavesmith/kernels/paged_decode.hpp"

namespace wavesmith::c {
namespace {

static_assert(WAVESMITH_SCALE_TENSOR == static_cast<int>(Scaling::tensor) &&
              WAVESMITH_SCALE_MX_E2M1 == static_cast<int>(Scaling::mx_e2m1) &&
              WAVESMITH_CAUSAL_FIRST_KEY == static_cast<int>(Causal::first_key));

std::optional<float> optional_of(const float* number) {
  return number != nullptr ? std::optional(*number) : std::nullopt;
}

std::optional<Tensor> optional_of(const wavesmith_tensor& tensor) {
  return tensor.rank != 0 || tensor.buffer != nullptr ? std::optional(tensor_of(tensor)) : std::nullopt;
}

GemmScales scales_of(std::int32_t scaling, const wavesmith_tensor& values) {
  return {static_cast<Scaling>(checked_choice(scaling, 0, WAVESMITH_SCALE_MX_E2M1, "a scaling")),
          tensor_of(values)};
}

GemmArguments converted(const wavesmith_gemm_arguments& given) {
  GemmArguments arguments{.a = tensor_of(given.a),
                          .b = tensor_of(given.b),
                          .c = tensor_of(given.c),
                          .bias = buffer_of(given.bias),
                          .alpha = optional_of(given.alpha).value_or(1),
                          .beta = given.beta,
                          .a_scales = scales_of(given.a_scaling, given.a_scales),
                          .b_scales = scales_of(given.b_scaling, given.b_scales),
                          .group_sizes = buffer_of(given.group_sizes),
                          .workspace = buffer_of(given.workspace)};
  if (const std::optional<Tensor> residual = optional_of(given.residual)) arguments.inputs = {*residual};
  return arguments;
}

AttentionArguments converted(const wavesmith_attention_arguments& given) {
  return {.q = tensor_of(given.q),
          .k = tensor_of(given.k),
          .v = tensor_of(given.v),
          .o = tensor_of(given.o),
          .scale = optional_of(given.scale),
          .log_sum_exp = buffer_of(given.log_sum_exp),
          .query_starts = buffer_of(given.query_starts),
          .key_starts = buffer_of(given.key_starts),
          .workspace = buffer_of(given.workspace)};
}

PagedDecodeArguments converted(const wavesmith_paged_decode_arguments& given) {
  return {.q = tensor_of(given.q),
          .k = tensor_of(given.k),
          .v = tensor_of(given.v),
          .o = tensor_of(given.o),
          .page_table = tensor_of(given.page_table),
          .lengths = buffer_of(given.lengths),
          .scale = optional_of(given.scale),
          .k_scale = optional_of(given.k_scale).value_or(1),
          .v_scale = optional_of(given.v_scale).value_or(1),
          .log_sum_exp = buffer_of(given.log_sum_exp),
          .workspace = buffer_of(given.workspace)};
}

NormArguments converted(const wavesmith_norm_arguments& given) {
  return {.x = tensor_of(given.x),
          .y = tensor_of(given.y),
          .weight = buffer_of(given.weight),
          .bias = buffer_of(given.bias),
          .residual = optional_of(given.residual),
          .sum = optional_of(given.sum),
          .epsilon = optional_of(given.epsilon).value_or(NormArguments().epsilon)};
}

template <typename Like, typename Make>
wavesmith_status make_plan(const wavesmith_device* device, const Like* like, wavesmith_plan** plan,
                           const char* run_function, const Make& make) {
  return create(plan, [&] {
    const Device& on = required(device, "device").device;
    return wavesmith_plan{on, run_function, make(on, converted(required(like, "like")))};
  });
}

template <typename Plan, typename Arguments>
wavesmith_status size_workspace(const wavesmith_plan* handle, const Arguments* arguments,
                                std::int64_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") =
        plan_in<Plan>(handle).workspace_bytes(converted(required(arguments, "arguments")));
  });
}

template <typename Plan, typename Arguments>
wavesmith_status run_plan(const wavesmith_plan* handle, const Arguments* arguments, void* stream) {
  return guarded([&] {
    const Plan& plan = plan_in<Plan>(handle);
    plan.run(converted(required(arguments, "arguments")), handle->device.wrap_stream(stream));
  });
}

}  // namespace
}  // namespace wavesmith::c

using namespace wavesmith;

wavesmith_status wavesmith_gemm_plan(const wavesmith_device* device, const wavesmith_gemm_arguments* like,
                                     int32_t epilogue, wavesmith_plan** plan) {
  return c::make_plan(
      device, like, plan, "wavesmith_gemm_run", [&](const Device& on, const GemmArguments& arguments) {
        const std::array epilogues = {Epilogue(),       Epilogue::gelu(),     Epilogue::gelu_tanh(),
                                      Epilogue::silu(), Epilogue::residual(), Epilogue::swiglu()};
        return GemmPlan(
            on, GemmSpec::of(arguments,
                             epilogues[c::checked_choice(epilogue, 0, WAVESMITH_SWIGLU, "an epilogue")]));
      });
}

wavesmith_status wavesmith_gemm_workspace_bytes(const wavesmith_plan* plan,
                                                const wavesmith_gemm_arguments* arguments, int64_t* bytes) {
  return c::size_workspace<GemmPlan>(plan, arguments, bytes);
}

wavesmith_status wavesmith_gemm_run(const wavesmith_plan* plan, const wavesmith_gemm_arguments* arguments,
                                    void* stream) {
  return c::run_plan<GemmPlan>(plan, arguments, stream);
}

wavesmith_status wavesmith_gemm_run_f64(const wavesmith_plan* plan, const wavesmith_gemm_arguments* arguments,
                                        double alpha, double beta, void* stream) {
  return c::guarded([&] {
    const auto& gemm = c::plan_in<GemmPlan>(plan);
    GemmArguments exact = c::converted(c::required(arguments, "arguments"));
    exact.alpha = alpha;
    exact.beta = beta;
    gemm.run(exact, plan->device.wrap_stream(stream));
  });
}

wavesmith_status wavesmith_attention_plan(const wavesmith_device* device,
                                          const wavesmith_attention_arguments* like, int32_t causal,
                                          wavesmith_plan** plan) {
  return c::make_plan(device, like, plan, "wavesmith_attention_run",
                      [&](const Device& on, const AttentionArguments& arguments) {
                        const auto mask = static_cast<Causal>(
                            c::checked_choice(causal, 0, WAVESMITH_CAUSAL_FIRST_KEY, "a causal mask"));
                        return AttentionPlan(on, AttentionSpec::of(arguments), {.causal = mask});
                      });
}

wavesmith_status wavesmith_attention_workspace_bytes(const wavesmith_plan* plan,
                                                     const wavesmith_attention_arguments* arguments,
                                                     int64_t* bytes) {
  return c::size_workspace<AttentionPlan>(plan, arguments, bytes);
}

wavesmith_status wavesmith_attention_run(const wavesmith_plan* plan,
                                         const wavesmith_attention_arguments* arguments, void* stream) {
  return c::run_plan<AttentionPlan>(plan, arguments, stream);
}

wavesmith_status wavesmith_paged_decode_plan(const wavesmith_device* device,
                                             const wavesmith_paged_decode_arguments* like,
                                             wavesmith_plan** plan) {
  return c::make_plan(device, like, plan, "wavesmith_paged_decode_run",
                      [&](const Device& on, const PagedDecodeArguments& arguments) {
                        return PagedDecodePlan(on, PagedDecodeSpec::of(arguments));
                      });
}

wavesmith_status wavesmith_paged_decode_workspace_bytes(const wavesmith_plan* plan,
                                                        const wavesmith_paged_decode_arguments* arguments,
                                                        int64_t* bytes) {
  return c::size_workspace<PagedDecodePlan>(plan, arguments, bytes);
}

wavesmith_status wavesmith_paged_decode_run(const wavesmith_plan* plan,
                                            const wavesmith_paged_decode_arguments* arguments, void* stream) {
  return c::run_plan<PagedDecodePlan>(plan, arguments, stream);
}

wavesmith_status wavesmith_norm_plan(const wavesmith_device* device, const wavesmith_norm_arguments* like,
                                     int32_t kind, wavesmith_plan** plan) {
  return c::make_plan(
      device, like, plan, "wavesmith_norm_run", [&](const Device& on, const NormArguments& arguments) {
        constexpr std::array kinds = {Norm::rms, Norm::layer, Norm::softmax};
        const int index =
            c::checked_choice(kind, WAVESMITH_RMS_NORM, WAVESMITH_SOFTMAX, "a kind of norm") - 1;
        return NormPlan(on, NormSpec::of(kinds.at(index), arguments));
      });
}

wavesmith_status wavesmith_norm_run(const wavesmith_plan* plan, const wavesmith_norm_arguments* arguments,
                                    void* stream) {
  return c::run_plan<NormPlan>(plan, arguments, stream);
}
