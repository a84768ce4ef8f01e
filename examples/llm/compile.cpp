// Compiles every kernel that a Hugging Face model needs into bundles, and describes its weights and
// activations in model.json. It needs no GPU, and reads only config.json.
#include <atomic>
#include <future>
#include <iostream>
#include <thread>

#include <CLI/CLI.hpp>

#include "architecture.hpp"

namespace llm {
namespace {

namespace ws = wavesmith;
using Int = std::int64_t;
using Shape = std::vector<Int>;

constexpr Int page_size = 16;
// A bundle runs any number of tokens and pages. It is best at the number that it was compiled for.
constexpr Int usual_chunk = 2048, usual_pages = 512;

// As safetensors spells it.
std::string name_in_files(ws::Scalar dtype) {
  std::string name(ws::name_of(dtype));
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return name;
}

// Ends a decode step: it records each sequence's new token, and counts it in the KV length. `first` has the
// lengths at the first step.
ws::BundleSpec advance_bundle(const ws::Target& target) {
  const ws::Builder b("advance", target, {.threads = 64});
  const auto tokens = b.tensor_param("tokens", {ws::i32, 1});
  const auto kv_lengths = b.param("kv_lengths", ws::pointer_to(ws::i32));
  const auto first = b.param("first", ws::pointer_to(ws::i32));
  const auto history = b.tensor_param("history", {ws::i32, 2});
  if (target.has(ws::Feature::programmatic_dependent_launch)) ws::hopper::wait_for_previous_kernel(b);
  const auto sequence = b.global_thread_id();
  b.when(sequence < tokens.extents[0], [&] {
    const auto length = b.load(kv_lengths + sequence);
    const auto step = ws::cast(length - b.load(first + sequence), ws::i64);
    b.store(history.data + step * history.strides[0] + sequence, b.load(tokens.data + sequence));
    b.store(kv_lengths + sequence, length + 1);
  });
  return {"advance", {{"only", {{b.finish(), {"ceil_div(tokens.extents[0], 64)"}}}}}};
}

// One or more of the checkpoint's linear layers, which are joined into one N×K matrix.
struct Matrix {
  std::string name;
  std::vector<std::pair<std::string, Int>> layers;  // Each one's name and rows.
  Int k;
  Int experts = 0;

  [[nodiscard]] Int n() const {
    Int rows = 0;
    for (const auto& layer : layers) rows += layer.second;
    return rows;
  }
};

// Lists a model's calls with the shapes that model.hpp gives them, and its weights with their sources.
class Recipe {
 public:
  explicit Recipe(const Architecture& architecture) : m_(architecture) {
    json = {{"config", m_.config},         {"scalar", m_.dtype},      {"layers", m_.layers},
            {"heads", m_.heads},           {"kv_heads", m_.kv_heads}, {"head_dim", m_.head_dim},
            {"vocabulary", m_.vocabulary}, {"context", m_.context},   {"page_size", page_size}};
    add_ends();
    add_attention();
    if (m_.experts > 0) {
      add_experts();
    } else {
      add_mlp();
    }
  }

  Json json;
  std::map<std::string, ws::Call> calls;

 private:
  ws::Call& call(const std::string& name, std::string_view op) {
    return calls.try_emplace(name, ws::operator_named(op)).first->second;
  }
  void activation(const char* name, Int columns, std::optional<ws::Scalar> dtype = {}) {
    json["activations"][name] = {{"columns", columns}, {"scalar", dtype.value_or(m_.dtype)}};
  }

  // What the names of a weight's tensors start with: a list for each layer, with an entry for each expert.
  [[nodiscard]] Json layer_prefixes(Int experts) const {
    Json layers;
    for (Int layer = 0; layer < m_.layers; ++layer) {
      Json& own = layers.emplace_back();
      if (experts == 0) own.push_back(fmt::format("model.layers.{}.", layer));
      for (Int i = 0; i < experts; ++i)
        own.push_back(fmt::format("model.layers.{}.mlp.experts.{}.", layer, i));
    }
    return layers;
  }

  static Json tensor(ws::Scalar dtype, const Shape& shape) {
    return {{"scalar", dtype},
            {"shape", shape},
            {"element_bytes", ws::byte_size(dtype)},
            {"side_by_side", false}};
  }
  static Json part(const std::string& name, ws::Scalar dtype, const Shape& shape) {
    return {{"name", name}, {"dtype", name_in_files(dtype)}, {"shape", shape}};
  }

  // A weight that is one tensor of the checkpoint, or of each layer.
  void add_plain(const std::string& name, const std::string& module, const Shape& shape,
                 bool is_in_layers = true) {
    Json source = tensor(m_.dtype, shape);
    source["parts"].push_back(part(module + ".weight", m_.dtype, shape));
    json["weights"][name] = {
        {"scalar", m_.dtype},
        {"shape", shape},
        {"sources", {{"weight", source}}},
        {"staged", Json::object()},
        {"prefixes", is_in_layers ? layer_prefixes(0) : Json::array({Json::array({""})})}};
  }

  // The layers' tensors with this suffix, joined along `axis`, where an element holds `rows_in_one` outputs.
  static Json joined(const Matrix& matrix, const char* suffix, ws::Scalar dtype, int axis, Int rows_in_one,
                     Int other) {
    const auto shape_of = [&](Int rows) {
      if (rows % rows_in_one != 0)
        fail("a layer of 4 bits needs a multiple of {} outputs, not {}.", rows_in_one, rows);
      return axis == 0 ? Shape{rows / rows_in_one, other} : Shape{other, rows / rows_in_one};
    };
    Json whole = tensor(dtype, shape_of(matrix.n()));
    whole["side_by_side"] = axis == 1;
    for (const auto& [layer, rows] : matrix.layers)
      whole["parts"].push_back(part(fmt::format("{}.{}", layer, suffix), dtype, shape_of(rows)));
    return whole;
  }

  [[nodiscard]] Json quantized_tensors(const Matrix& matrix) const {
    const Quantization& q = m_.quantization.value();
    const Int words = ws::ceil_div(matrix.k, 8),
              groups = q.group_size == 0 ? 1 : ws::ceil_div(matrix.k, q.group_size);
    if (q.format != "compressed_tensors") {
      return {{"qweight", q.format == "awq" ? joined(matrix, "qweight", ws::i32, 1, 8, matrix.k)
                                            : joined(matrix, "qweight", ws::i32, 1, 1, words)},
              {"scales", joined(matrix, "scales", ws::f16, 1, 1, groups)},
              {"qzeros", joined(matrix, "qzeros", ws::i32, 1, 8, groups)}};
    }
    Json tensors = {{"qweight", joined(matrix, "weight_packed", ws::i32, 0, 1, words)},
                    {"scales", joined(matrix, "weight_scale", m_.dtype, 0, 1, groups)}};
    if (q.has_zero_points) tensors["qzeros"] = joined(matrix, "weight_zero_point", ws::i32, 0, 8, groups);
    return tensors;
  }

  [[nodiscard]] ws::Scalar scale_dtype() const {
    return m_.quantization.value().format == "compressed_tensors" ? m_.dtype : ws::f16;
  }
  [[nodiscard]] ws::Settings packed_format() const {
    const Quantization& q = m_.quantization.value();
    return ws::Settings::parse(fmt::format("weight_format=int4 group_size={} scale_dtype={} zero_points={:d}",
                                           q.group_size, ws::name_of(scale_dtype()), q.has_zero_points));
  }

  // Gives its shape on the device.
  Shape add_matrix(const Matrix& matrix) {
    Json& weight = json["weights"][matrix.name];
    Shape shape = {matrix.n(), matrix.k};
    weight = {{"scalar", m_.quantization ? ws::i32 : m_.dtype},
              {"prefixes", layer_prefixes(matrix.experts)},
              {"sources", {{"weight", joined(matrix, "weight", m_.dtype, 0, 1, matrix.k)}}},
              {"staged", Json::object()}};
    if (m_.quantization) {
      // These are on the device only until they are packed.
      const Json tensors = weight["staged"] = quantized_tensors(matrix);
      if (!m_.quantization->is_at_load) weight["sources"] = tensors;
      weight["staged"].update(weight["sources"]);
      const auto declare_codes = [&](ws::Call& user) {
        for (const char* name : {"qweight", "scales", "qzeros"}) {
          if (tensors.contains(name))
            user.declare(name, name[0] == 's' ? scale_dtype() : ws::i32, tensors[name]["shape"]);
        }
      };
      ws::Call& pack = call("pack_" + matrix.name, "pack_weights").set(packed_format());
      pack.set("format", m_.quantization->format)
          .set("out_features", matrix.n())
          .set("in_features", matrix.k);
      declare_codes(pack);
      shape = {pack.output_extents(pack.signature().index_of("packed")).back()};
      if (m_.quantization->is_at_load) {
        declare_codes(call("quantize", "quantize_weights")
                          .declare("weight", m_.dtype, {matrix.n(), matrix.k})
                          .set("group_size", m_.quantization->group_size));
      }
    }
    if (matrix.experts > 0) shape.insert(shape.begin(), matrix.experts);
    weight["shape"] = shape;
    return shape;
  }

  ws::Call& fused(const std::string& name, std::string_view op, Int k, bool normalizes) {
    ws::Call& decode = call(name, op).declare("x", m_.dtype, {1, k}).set("constant_weights", true);
    if (normalizes) decode.declare("norm_weight", m_.dtype, {k}).set("epsilon", m_.epsilon);
    return decode;
  }

  // Adds the layer's weights, its call for prefill, and its call for decode, which it returns.
  ws::Call& add_linear(const Matrix& matrix, std::string_view decode_op, const std::string& epilogue) {
    const Shape shape = add_matrix(matrix);
    const bool adds = epilogue == "residual";
    ws::Call& decode = fused("decode_" + matrix.name, decode_op, matrix.k, !adds);
    ws::Call& prefill = call("prefill_" + matrix.name, m_.quantization ? "quantized_linear" : "gemm")
                            .set("epilogue", epilogue);
    if (m_.quantization) {
      for (ws::Call* user : {&decode, &prefill})
        user->declare("packed", ws::i32, shape).set(packed_format()).set("out_features", matrix.n());
      prefill.declare("x", m_.dtype, {usual_chunk, matrix.k});
    } else {
      decode.declare("weight", m_.dtype, shape);
      prefill.declare("a", m_.dtype, {usual_chunk, matrix.k})
          .declare("b", m_.dtype, {matrix.k, matrix.n()}, {1, matrix.k});
    }
    if (adds) {
      decode.declare("residual", m_.dtype, {1, matrix.n()});
      prefill.declare("input0", m_.dtype, {usual_chunk, matrix.n()});
    }
    return decode;
  }

  void add_norm(const char* name, Int columns) {
    call(name, "rms_norm")
        .declare("x", m_.dtype, {usual_chunk, columns})
        .declare("weight", m_.dtype, {columns})
        .set("epsilon", m_.epsilon);
  }

  ws::Call& with_cache(ws::Call& user, bool is_prefill) const {
    for (const char* name : {"k_pages", "v_pages"})
      user.declare(name, m_.dtype, {usual_pages, m_.kv_heads, page_size, m_.head_dim});
    if (is_prefill) user.declare("q_starts", ws::i32, {2});
    return user.declare("page_table", ws::i32, {1, usual_pages}).declare("kv_lengths", ws::i32, {1});
  }

  void add_ends() {
    const Shape table = {m_.vocabulary, m_.hidden};
    add_plain("embedding", "model.embed_tokens", table, false);
    add_plain("final_norm", "model.norm", {m_.hidden}, false);
    add_plain("logits", "lm_head", table, false);
    json["weights"]["logits"]["may_be_tied"] = m_.ties_embeddings;
    activation("x", m_.hidden);
    activation("normed", m_.hidden);
    add_norm("norm", m_.hidden);
    call("embedding", "embedding").declare("table", m_.dtype, table).declare("ids", ws::i32, {1});
    fused("logits", "fused_linear", m_.hidden, true)
        .declare("weight", m_.dtype, table)
        .declare("y", ws::f32, {1, m_.vocabulary});
    call("sample", "sample")
        .declare("logits", ws::f32, {1, m_.vocabulary})
        .declare("positions", ws::i32, {1})
        .declare("seeds", ws::i32, {1});
  }

  void add_attention() {
    const Int q_size = m_.heads * m_.head_dim, kv_size = m_.kv_heads * m_.head_dim,
              qkv_size = q_size + 2 * kv_size;
    add_plain("attention_norm", "input_layernorm", {m_.hidden});
    add_plain("mlp_norm", "post_attention_layernorm", {m_.hidden});
    activation("qkv", qkv_size);
    activation("q", q_size);
    activation("o", q_size);
    const Matrix qkv = {
        "qkv",
        {{"self_attn.q_proj", q_size}, {"self_attn.k_proj", kv_size}, {"self_attn.v_proj", kv_size}},
        m_.hidden};
    ws::Call& decode = with_cache(add_linear(qkv, "fused_qkv", "none"), false).set(m_.rope);
    for (const char* name : {"q_norm", "k_norm"}) {
      if (!m_.normalizes_heads) break;
      add_plain(name, fmt::format("self_attn.{}", name), {m_.head_dim});
      decode.declare(fmt::format("{}_weight", name), m_.dtype, {m_.head_dim});
      activation(name, qkv_size);
      add_norm("head_norm", m_.head_dim);
    }
    const Shape queries = {usual_chunk, m_.heads, m_.head_dim},
                keys = {usual_chunk, m_.kv_heads, m_.head_dim};
    const Shape within_qkv = {qkv_size, m_.head_dim, 1};
    with_cache(call("append_kv", "append_kv"), true)
        .set(m_.rope)
        .declare("q", m_.dtype, queries, within_qkv)
        .declare("k", m_.dtype, keys, within_qkv)
        .declare("v", m_.dtype, keys, within_qkv)
        .declare("rotated_q", m_.dtype, queries);
    with_cache(call("prefill_attention", "paged_attention"), true).declare("q", m_.dtype, queries);
    // Only the last kernel of the previous step writes the KV lengths, so attention may read them early.
    with_cache(call("decode_attention", "paged_attention"), false)
        .set("constant_tables", true)
        .declare("q", m_.dtype, {1, m_.heads, m_.head_dim});
    add_linear({"output", {{"self_attn.o_proj", m_.hidden}}, q_size}, "fused_linear", "residual");
  }

  void add_mlp() {
    activation("inner", m_.intermediate);
    const Matrix gate_up = {
        "gate_up", {{"mlp.gate_proj", m_.intermediate}, {"mlp.up_proj", m_.intermediate}}, m_.hidden};
    add_linear(gate_up, "fused_linear", "swiglu").set("gated", true);
    add_linear({"down", {{"mlp.down_proj", m_.hidden}}, m_.intermediate}, "fused_linear", "residual");
  }

  void add_experts() {
    add_plain("router", "mlp.gate", {m_.experts, m_.hidden});
    activation("scores", m_.experts, ws::f32);
    activation("shares", m_.top_k, ws::f32);
    activation("expert_ids", m_.top_k, ws::i32);
    fused("router", "fused_linear", m_.hidden, false)
        .declare("weight", m_.dtype, {m_.experts, m_.hidden})
        .declare("y", ws::f32, {1, m_.experts});
    call("route", "route")
        .declare("logits", ws::f32, {1, m_.experts})
        .set("top_k", m_.top_k)
        .set("renormalize", m_.renormalizes);
    ws::Call& experts = call("experts", "moe")
                            .declare("x", m_.dtype, {1, m_.hidden})
                            .declare("residual", m_.dtype, {1, m_.hidden});
    experts.declare("expert_ids", ws::i32, {1, m_.top_k}).declare("expert_weights", ws::f32, {1, m_.top_k});
    if (m_.quantization) experts.set(packed_format()).set("intermediate_size", m_.intermediate);
    for (const Matrix& matrix : {Matrix{"gate_up",
                                        {{"gate_proj", m_.intermediate}, {"up_proj", m_.intermediate}},
                                        m_.hidden,
                                        m_.experts},
                                 Matrix{"down", {{"down_proj", m_.hidden}}, m_.intermediate, m_.experts}}) {
      if (m_.quantization) {
        experts.declare("packed_" + matrix.name, ws::i32, add_matrix(matrix));
      } else {
        experts.declare(matrix.name, m_.dtype, add_matrix(matrix));
      }
    }
  }

  const Architecture& m_;
};

// Gives the run-time numbers that the model fixes, such as epsilon. Those of `sample` are the user's.
Json save_call(ws::Call call, const ws::Target& target, const Path& folder) {
  const ws::BundleSpec bundle = ws::operator_bundle(target, ws::specialize(call.declare_outputs()));
  ws::save_bundle(bundle, folder);
  Json numbers = Json::object();
  if (call.op().name == "sample") return numbers;
  for (const ws::Parameter& parameter : bundle.parameters) {
    if (call.signature().declarations[call.signature().index_of(parameter.name)].kind ==
        ws::Declaration::Kind::real)
      numbers[parameter.name] = call.number(parameter.name);
  }
  return numbers;
}

void compile(const Architecture& model, const ws::Target& target, const Path& folder) {
  Recipe recipe(model);
  // It is written last, so a folder that has it is complete.
  std::filesystem::remove(folder / "model.json");
  ws::save_bundle(advance_bundle(target), folder / "advance");
  recipe.json["bundles"]["advance"] = Json::object();

  const std::vector<std::pair<std::string, ws::Call>> calls(recipe.calls.begin(), recipe.calls.end());
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;
  const auto work = [&] {
    for (std::size_t index = next++; index < calls.size(); index = next++) {
      const auto& [name, call] = calls[index];
      try {
        const Json numbers = save_call(call, target, folder / name);
        const std::scoped_lock lock(mutex);
        recipe.json["bundles"][name] = numbers;
        std::cerr << fmt::format("Compiled {} of {}: {}\n", recipe.json["bundles"].size() - 1, calls.size(),
                                 name);
      } catch (const ws::Error& error) {
        next = calls.size();
        fail("cannot compile \"{}\": {}", name, error.what());
      }
    }
  };
  std::vector<std::future<void>> workers(
      std::clamp<std::size_t>(std::thread::hardware_concurrency(), 1, calls.size()));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
  for (std::future<void>& worker : workers) worker.get();
  if (!(std::ofstream(folder / "model.json") << recipe.json.dump(1) << '\n').flush())
    fail("cannot write {}.", (folder / "model.json").string());
}

}  // namespace
}  // namespace llm

int main(int argc, char** argv) try {
  std::string folder, target, output;
  bool rounds_to_int4 = false;
  CLI::App app("Compiles the bundles with which llm runs a Llama or Qwen3 model.");
  app.add_option("model", folder, "A Hugging Face model folder, of which only config.json is read")
      ->required();
  app.add_option("--target", target, "The chip, such as gfx950 or sm_90a")->required();
  app.add_option("-o,--output", output, "The folder for the bundles")->required();
  app.add_flag("--int4", rounds_to_int4,
               "Round the layers' weights to 4 bits, in groups of 128, as they are loaded");
  CLI11_PARSE(app, argc, argv);
  llm::Architecture model = llm::Architecture::read(folder);
  if (rounds_to_int4 && !model.quantization)
    model.quantization = {.format = "compressed_tensors", .is_at_load = true};
  llm::compile(model, wavesmith::Target::named(target), output);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
