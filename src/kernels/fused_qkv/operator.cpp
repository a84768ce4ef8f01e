// The operator "fused_qkv": all that comes before attention in a decode step.
#include "kernels/fused_qkv/definition.hpp"
#include "kernels/rope/rotation.hpp"

namespace wavesmith::kernels {
namespace {

void declare_qkv_tensors(Signature& s) {
  declare_projection_tensors(s);
  s.dtype("cache_dtype", {bf16, f16, e4m3, e5m2, e4m3fnuz, e5m2fnuz}, "dtype");
  s.dtype("slot_dtype", {i32, i64});
  s.dtype("position_dtype", {i32, i64});
  s.define("q_heads", "max(rows / max(head_dim, 1) - 2 * kv_heads, 0)");
  s.input("q_norm_weight", {{"q_norm_size", "head_dim"}}, "dtype",
          "Turns on RMSNorm of each head of Q before RoPE, as in Qwen3.")
      .optional()
      .only_with("k_norm_weight")
      .dense();
  s.input("k_norm_weight", {{"k_norm_size", "head_dim"}}, "dtype", "The same for K.")
      .optional()
      .only_with("q_norm_weight")
      .dense();
  s.output("q", {"tokens", {"heads", "q_heads"}, {"q_head_dim", "head_dim"}}, "dtype", "The rotated queries.")
      .contiguous_rows();
  s.output(
       "k_pages", {"pages", "kv_heads", "page_size", "head_dim"}, "cache_dtype",
       "The KV cache's keys. Only the new tokens' rows change. fp8 must be the chip's own, and saturates.")
      .contiguous_rows()
      .kept_with({"x"});
  s.output("v_pages", {"pages", "kv_heads", "page_size", "head_dim"}, "cache_dtype", "The KV cache's values.")
      .contiguous_rows()
      .kept_with({"x"});
  s.input(
       "page_table", {"tokens", "max_pages"}, "i32",
       "Each sequence's pages, where each has one new token. A token whose page is outside the KV cache is "
       "not written.")
      .optional()
      .only_with("kv_lengths");
  s.input(
       "kv_lengths", {"tokens"}, "i32",
       "Each sequence's KV length, which counts its new token. A sequence is not written if its length is 0 "
       "or exceeds the page table.")
      .optional()
      .only_with("page_table")
      .dense();
  s.input("slots", {"tokens"}, "slot_dtype",
          "In place of a page table, each token's page · page_size + its row in the page. A token whose slot "
          "is negative or beyond the KV cache is not written.")
      .optional()
      .dense();
  s.input("positions", {"tokens"}, "position_dtype",
          "Each token's position for RoPE. By default it is the token's index in its sequence.")
      .optional()
      .only_with("base");
}

Signature qkv_signature() {
  Signature s;
  declare_qkv_tensors(s);
  s.real("k_scale", 1, "Divides the keys, to quantise them.").at_run_time().within(1e-30, 1e30);
  s.real("v_scale", 1, "Divides the values.").at_run_time().within(1e-30, 1e30);
  declare_rotation(s, std::nullopt);
  declare_projection_attributes(s);
  s.define("rotated", "!has_base ? 0 : has_rotary_dim ? rotary_dim : head_dim");
  s.require("has_page_table != has_slots", "give either \"page_table\" with \"kv_lengths\", or \"slots\".");
  s.require("!has_slots || !has_base || has_positions",
            "RoPE needs \"positions\" with \"slots\", which do not tell a token's place in its sequence.");
  s.require(
      "head_dim >= 2 && head_dim <= 1024 && head_dim % 2 == 0 && rotated % 2 == 0 && rotated <= head_dim",
      "axis \"head_dim\" of \"k_pages\" must be even and 2 to 1024, and \"rotary_dim\" even and no larger; "
      "they are {head_dim} and {rotated}.");
  s.require(
      "q_heads >= 1 && rows == (q_heads + 2 * kv_heads) * head_dim",
      "the weights must hold whole heads of Q, and then {kv_heads} of K and of V, with {head_dim} rows each; "
      "they have {rows} rows.");
  s.require("page_size >= 1 && page_size <= 1073741824",
            "axis \"page_size\" of \"k_pages\" must be 1 to 1073741824, and it is {page_size}.");
  return s;
}

Specialization specialize_qkv(const Call& call) {
  check_rotation(call);
  ProjectionSpec spec = projection_spec(call);
  spec.kv_heads = call.axis("kv_heads");
  spec.head_dim = call.axis("head_dim");
  return {call, spec};
}

Operator define_fused_qkv() {
  Operator op{.name = "fused_qkv",
              .description =
                  "For a few tokens: RMSNorm, the product with the weights of Q, K and V, RoPE, and the "
                  "write into a paged KV cache.",
              .signature = qkv_signature(),
              .specialize = specialize_qkv,
              .reference = qkv_reference()};
  implement_projection(
      op, [](const Specialization& spec) { return spec.as<ProjectionSpec>().rows / 2; }, build_qkv);
  return op;
}

const OperatorRegistration fused_qkv_registration("fused_qkv", define_fused_qkv);

}  // namespace
}  // namespace wavesmith::kernels
