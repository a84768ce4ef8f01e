#include "architecture.hpp"

namespace llm {
namespace {

// Remembers what was looked at, so that the bundles fit exactly the models that agree in that.
class Config {
 public:
  explicit Config(Json entries) : entries_(std::move(entries)) {}

  Json operator[](const std::string& key) { return seen[key] = entries_.value(key, Json()); }

  template <typename T>
  T get(const std::string& key, T otherwise) {
    const Json value = (*this)[key];
    return value.is_null() ? otherwise : value.get<T>();
  }

  std::int64_t size(const std::string& key, std::optional<std::int64_t> otherwise = {}) {
    const Json value = (*this)[key];
    if (value.is_null() && otherwise) return *otherwise;
    if (!value.is_number_integer() || value < 1 || value > 1 << 24)
      fail("\"{}\" in config.json must be an integer from 1 to 2^24, and it is {}.", key, value.dump());
    return value;
  }

  void require(const std::string& key, const Json& supported) {
    if (const Json value = (*this)[key]; !value.is_null() && value != supported)
      fail("\"{}\": {} in config.json is not supported; only {} is.", key, value.dump(), supported.dump());
  }

  Json seen = Json::object();

 private:
  Json entries_;
};

// transformers 5 writes "rope_parameters", and earlier releases "rope_theta" and "rope_scaling".
Json rope_entry(Config& config) {
  Json newer = config.get("rope_parameters", Json::object());
  Json older = config.get("rope_scaling", Json::object());
  if (newer.empty()) return older;
  // Model cards say to add "rope_scaling". transformers then drops the other entry, and the base with it.
  for (const auto& [key, value] : older.items()) {
    if (newer.value(key, key == "type" ? newer.value("rope_type", Json()) : Json()) == value) continue;
    fail(
        "\"rope_scaling\" and \"rope_parameters\" in config.json disagree about \"{}\".\n  Merge them into "
        "\"rope_parameters\".",
        key);
  }
  return newer;
}

wavesmith::Settings read_rope(Config& config) {
  const Json rope = rope_entry(config);
  wavesmith::Settings settings;
  settings.set("base", rope.value("rope_theta", config.get("rope_theta", 10000.0)));
  const std::string type = rope.value("rope_type", rope.value("type", "default"));
  config.require("partial_rotary_factor", 1);
  if (rope.value("partial_rotary_factor", 1.0) != 1 || rope.contains("mscale") ||
      std::ranges::any_of(rope, &Json::is_object))
    fail("RoPE with {} is not supported.", rope.dump());
  if (type == "default") return settings;
  if (type != "linear" && type != "llama3" && type != "yarn")
    fail("the RoPE scaling \"{}\" is not supported; linear, llama3 and yarn are.", type);
  settings.set("scaling", type);
  if (type != "linear") {
    const char* key = "original_max_position_embeddings";
    settings.set("original_length",
                 config.size(key, rope.value(key, config.size("max_position_embeddings"))));
  }
  for (const char* key : {"factor", "low_freq_factor", "high_freq_factor", "beta_slow", "beta_fast"}) {
    if (!rope.value(key, Json()).is_null()) settings.set(key, rope[key].get<double>());
  }
  if (const Json factor = rope.value("attention_factor", Json()); type == "yarn" && !factor.is_null())
    settings.set("attention_factor", factor.get<double>());
  if (rope.contains("truncate")) settings.set("truncate", rope["truncate"].get<bool>());
  return settings;
}

Quantization read_quantization(const Json& entry) {
  const auto require = [&](bool holds, std::string_view what) {
    if (!holds) fail("this checkpoint's quantisation is not supported: {}.\n  It is {}", what, entry.dump());
  };
  const auto group_of = [](const Json& weights) {
    const Json size = weights.value("group_size", Json());
    return size.is_null() || size < 0 ? 0 : size.get<std::int64_t>();
  };
  const std::string method = entry.value("quant_method", "");
  if (method == "compressed-tensors") {
    require(entry.value("format", "") == "pack-quantized" && entry.at("config_groups").size() == 1,
            "it must be pack-quantized, with one group");
    const Json& group = entry["config_groups"].front();
    const Json& weights = group.at("weights");
    const Json order = weights.value("actorder", Json());
    require(weights.at("num_bits") == 4 && weights.value("type", "int") == "int", "the weights must be int4");
    require(group.value("input_activations", Json()).is_null(), "the activations must keep 16 bits");
    require(entry.value("transform_config", Json()).empty(), "it has transforms, such as Hadamard rotations");
    require(order != "group" && order != "dynamic" && order != true, "it has act-order");
    return {"compressed_tensors", group_of(weights), !weights.value("symmetric", true)};
  }
  require(method == "awq" || method == "gptq", "the method must be awq, gptq or compressed-tensors");
  require(entry.at("bits") == 4, "the weights must be int4");
  require(!entry.value("desc_act", false), "it has act-order");
  // As in transformers, the older key takes precedence over "format".
  const auto format_under = [&](const char* older_key, const char* usual) {
    const Json older = entry.value(older_key, Json());
    return older.is_null() ? entry.value("format", usual) : older.get<std::string>();
  };
  if (method == "gptq") {
    const Json overrides = entry.value("dynamic", Json());
    for (const auto& [pattern, settings] : overrides.items())
      require(pattern.starts_with("-:"), "some layers have settings of their own");
    const std::string format = format_under("checkpoint_format", "gptq");
    require(format == "gptq" || format == "gptq_v2", "the checkpoint's format must be gptq or gptq_v2");
    return {format, group_of(entry), true};
  }
  const std::string version = format_under("version", "gemm");
  require((version == "gemm" || version == "GEMM") && entry.value("zero_point", true) &&
              entry.value("backend", Json()) != "llm-awq",
          "AWQ must have its GEMM layout");
  return {"awq", group_of(entry), true};
}

}  // namespace

Architecture Architecture::read(const Path& folder) try {
  Config config(read_json(folder / "config.json"));
  const auto type = config.get<std::string>("model_type", "");
  if (type != "llama" && type != "qwen3" && type != "qwen3_moe")
    fail("the architecture \"{}\" is not supported; llama, qwen3 and qwen3_moe are.", type);
  config.require("hidden_act", "silu");
  config.require("is_causal", true);
  for (const char* key : {"attention_bias", "mlp_bias", "use_sliding_window"}) config.require(key, false);
  const auto dtype = config.get("dtype", config.get<std::string>("torch_dtype", "bfloat16"));
  if (dtype != "bfloat16" && dtype != "float16")
    fail("weights of {} are not supported.\n  Save the model in bfloat16 or float16.", dtype);

  Architecture model;
  model.dtype = dtype == "float16" ? wavesmith::f16 : wavesmith::bf16;
  model.layers = config.size("num_hidden_layers");
  model.hidden = config.size("hidden_size");
  model.heads = config.size("num_attention_heads");
  model.kv_heads = config.size("num_key_value_heads", model.heads);
  model.head_dim = config.size("head_dim", type == "qwen3" ? 128 : model.hidden / model.heads);
  model.vocabulary = config.size("vocab_size");
  model.context = config.size("max_position_embeddings");
  model.intermediate = config.size(type == "qwen3_moe" ? "moe_intermediate_size" : "intermediate_size");
  model.normalizes_heads = type != "llama";
  model.ties_embeddings = config.get("tie_word_embeddings", false);
  model.epsilon = config.get("rms_norm_eps", 1e-6);
  model.rope = read_rope(config);
  if (type == "qwen3_moe") {
    config.require("decoder_sparse_step", 1);
    config.require("mlp_only_layers", Json::array());
    model.experts = config.size(config["num_local_experts"].is_null() ? "num_experts" : "num_local_experts");
    if (model.experts < 2) fail("a mixture needs at least 2 experts.");
    model.top_k = config.size("num_experts_per_tok");
    model.renormalizes = config.get("norm_topk_prob", false);
  }
  if (const Json entry = config["quantization_config"]; !entry.is_null())
    model.quantization = read_quantization(entry);
  model.config = config.seen;
  return model;
} catch (const Json::exception& error) {
  fail("cannot understand {}: {}", (folder / "config.json").string(), error.what());
}

}  // namespace llm
