// Llama and Qwen3 as calls of bundles: a chunk of prefill, and a step of decode.
#pragma once

#include "checkpoint.hpp"

namespace llm {

// The tokens of one pass, and their place in the KV cache. In decode each sequence has one, and no start.
struct Batch {
  Array tokens, page_table, kv_lengths, q_starts;
};

class Model {
 public:
  // `recipe` is the model.json that llm_compile wrote beside the bundles.
  Model(const Device& device, const Json& recipe, const Path& folder, Int pages, Int most_tokens)
      : device_(device), recipe_(recipe) {
    for (const auto& [name, numbers] : recipe.at("bundles").items())
      bundles_[name] =
          own(wavesmith_bundle_free, wavesmith_bundle_open, device.handle.get(), (folder / name).c_str());
    for (const auto& [name, row] : recipe.at("activations").items())
      activations_[name] = device.allocate(row.at("scalar"), {most_tokens, row.at("columns")});
    const Shape cache = {pages, kv_heads_, recipe.at("page_size"), head_dim_};
    for (const char* name : {"k_pages", "v_pages"}) {
      for (Int i = 0; i < layers_; ++i) weights_[name].push_back(device.allocate(recipe.at("scalar"), cache));
    }
  }

  void load(const Checkpoint& checkpoint) {
    for (const auto& [name, weight] : recipe_.at("weights").items()) {
      if (weight.value("may_be_tied", false) && !checkpoint.has_own_head()) continue;
      std::map<std::string, Array> staged;
      for (const auto& [key, tensor] : weight.at("staged").items()) staged[key] = allocate(tensor);
      for (const Json& copies : weight.at("prefixes")) {
        const Array all = weights_[name].emplace_back(allocate(weight));
        for (Int expert = 0; const std::string prefix : copies) {
          const Array one = copies.size() > 1 ? all.narrowed(0, expert++, 1) : all;
          for (const auto& [key, tensor] : weight.at("sources").items())
            checkpoint.copy(prefix, tensor, staged.empty() ? one : staged.at(key));
          if (staged.empty()) continue;
          const Argument codes = "qweight"_is(staged["qweight"]), scales = "scales"_is(staged["scales"]);
          if (staged.contains("weight")) run("quantize", "weight"_is(staged["weight"]), codes, scales);
          run("pack_" + name, codes, scales, "qzeros"_is(staged["qzeros"]), "packed"_is(one));
        }
      }
      device_.synchronize();  // From here on the weights are constant, so kernels may load them early.
    }
    weights_.try_emplace("logits", weights_.at("embedding"));  // A model may tie them.
  }

  // It adds the run-time numbers that the recipe has for the bundle, such as epsilon.
  void run(const std::string& name, auto... given) const {
    std::vector<Argument> all = {given...};
    for (const auto& [key, number] : recipe_.at("bundles").at(name).get_ref<const Json::object_t&>())
      all.push_back(Name{key.c_str()}(double{number}));
    check(wavesmith_bundle_run_named(bundles_.at(name).get(), all.data(), all.size(), nullptr,
                                     device_.queue()));
  }

  // Fills the KV cache. The products are GEMMs, and the norms and RoPE are kernels of their own.
  void prefill(const Batch& batch, const std::function<void(Int layer)>& progress) {
    const Array x = embed(batch), normed = rows("normed"), qkv = rows("qkv");
    const Int qkv_heads = heads_ + 2 * kv_heads_;
    // Qwen3 normalises each head of Q and K. A launch takes evenly spaced rows, so it does all the heads.
    const auto heads = [&](Int first, Int count, const char* norm = "") {
      const Array all = weights_.contains(norm) ? rows(norm) : qkv;
      if (const Shape flat = {tokens_ * qkv_heads, head_dim_}; weights_.contains(norm))
        run("head_norm", "x"_is(qkv.shaped(flat)), "weight"_is(weight(norm)), "y"_is(all.shaped(flat)));
      return all.shaped({tokens_, qkv_heads, head_dim_}).narrowed(1, first, count);
    };
    for (;; ++layer_) {
      progress(layer_);
      run("norm", "x"_is(x), "weight"_is(weight("attention_norm")), "y"_is(normed));
      multiply("qkv", normed, qkv);
      run_on_cache("append_kv", batch, "q"_is(heads(0, heads_, "q_norm")), "rotated_q"_is(by_head("q")),
                   "k"_is(heads(heads_, kv_heads_, "k_norm")), "v"_is(heads(heads_ + kv_heads_, kv_heads_)));
      if (layer_ + 1 == layers_) return;  // The rest would only lead to logits.
      run_on_cache("prefill_attention", batch, "q"_is(by_head("q")), "o"_is(by_head("o")));
      multiply("output", rows("o"), x, x);
      run("norm", "x"_is(x), "weight"_is(weight("mlp_norm")), "y"_is(normed));
      if (weights_.contains("router")) {
        run_experts(normed, x);
      } else {
        multiply("gate_up", normed, rows("inner"));
        multiply("down", rows("inner"), x, x);
      }
    }
  }

  // The norms, RoPE, the write into the KV cache, SwiGLU and the residuals are fused into the products.
  void decode(const Batch& batch, const Array& logits) {
    const Array x = embed(batch);
    const Name matrix = is_packed_ ? "packed"_is : "weight"_is, norm = "norm_weight"_is;
    for (; layer_ < layers_; ++layer_) {
      run_on_cache("decode_qkv", batch, "x"_is(x), norm(weight("attention_norm")), matrix(weight("qkv")),
                   "q_norm_weight"_is(weight("q_norm")), "k_norm_weight"_is(weight("k_norm")),
                   "q"_is(by_head("q")));
      run_on_cache("decode_attention", batch, "q"_is(by_head("q")), "o"_is(by_head("o")));
      run("decode_output", "x"_is(rows("o")), matrix(weight("output")), "residual"_is(x), "y"_is(x));
      if (weights_.contains("router")) {
        run("norm", "x"_is(x), "weight"_is(weight("mlp_norm")), "y"_is(rows("normed")));
        run_experts(rows("normed"), x);
      } else {
        const Array inner = rows("inner");
        run("decode_gate_up", "x"_is(x), norm(weight("mlp_norm")), matrix(weight("gate_up")), "y"_is(inner));
        run("decode_down", "x"_is(inner), matrix(weight("down")), "residual"_is(x), "y"_is(x));
      }
    }
    layer_ = 0;
    run("logits", "x"_is(x), norm(weight("final_norm")), "weight"_is(weight("logits")), "y"_is(logits));
  }

 private:
  [[nodiscard]] Array allocate(const Json& of) const {
    return device_.allocate(of.at("scalar"), of.at("shape"));
  }
  [[nodiscard]] Array weight(const std::string& name) const {
    return weights_.contains(name) ? weights_.at(name)[layer_] : Array();
  }
  [[nodiscard]] Array rows(const char* name) const { return activations_.at(name).narrowed(0, 0, tokens_); }
  [[nodiscard]] Array by_head(const char* of) const { return rows(of).shaped({tokens_, heads_, head_dim_}); }

  Array embed(const Batch& batch) {
    tokens_ = batch.tokens.view.extents[0];
    layer_ = 0;
    run("embedding", "table"_is(weight("embedding")), "ids"_is(batch.tokens), "y"_is(rows("x")));
    return rows("x");
  }

  void multiply(const std::string& name, const Array& x, const Array& y, const Array& residual = {}) const {
    const Array w = weight(name);
    if (is_packed_)
      return run("prefill_" + name, "x"_is(x), "packed"_is(w), "y"_is(y), "input0"_is(residual));
    run("prefill_" + name, "a"_is(x), "b"_is(w.transposed()), "c"_is(y), "input0"_is(residual));
  }

  void run_on_cache(const char* name, const Batch& batch, auto... given) const {
    run(name, "k_pages"_is(weight("k_pages")), "v_pages"_is(weight("v_pages")),
        "page_table"_is(batch.page_table), "kv_lengths"_is(batch.kv_lengths), "q_starts"_is(batch.q_starts),
        given...);
  }

  void run_experts(const Array& normed, const Array& x) const {
    const Argument ids = "expert_ids"_is(rows("expert_ids"));
    run("router", "x"_is(normed), "weight"_is(weight("router")), "y"_is(rows("scores")));
    run("route", "logits"_is(rows("scores")), "weights"_is(rows("shares")), ids);
    run("experts", "x"_is(normed), ids, "expert_weights"_is(rows("shares")), "residual"_is(x), "y"_is(x),
        Name{is_packed_ ? "packed_gate_up" : "gate_up"}(weight("gate_up")),
        Name{is_packed_ ? "packed_down" : "down"}(weight("down")));
  }

  const Device& device_;
  const Json& recipe_;
  const Int layers_ = recipe_.at("layers"), head_dim_ = recipe_.at("head_dim");
  const Int heads_ = recipe_.at("heads"), kv_heads_ = recipe_.at("kv_heads");
  const bool is_packed_ = recipe_.at("bundles").contains("pack_qkv");
  std::map<std::string, std::shared_ptr<wavesmith_bundle>> bundles_;
  std::map<std::string, std::vector<Array>> weights_;  // By layer. The KV cache is among them.
  std::map<std::string, Array> activations_;
  Int layer_ = 0, tokens_ = 0;  // Of the pass that is being queued.
};

}  // namespace llm
