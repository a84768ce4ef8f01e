#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "wavesmith/builder/builder.hpp"
#include "wavesmith/operator/plan.hpp"

namespace WAVESMITH_API wavesmith {

/// What a `ScoreRule` knows of a query. The numbers are i32, and count within the query's own sequence.
struct QueryPlace {
  Builder b;
  Value rule_data;  ///< A global f32*, from the arguments.
  Value batch;      ///< In a packed batch, the sequence.
  Value query;
  Value position;  ///< The index of the key that the query is aligned with; see `Causal`. It may be negative.
};

struct ScorePlace : QueryPlace {
  Value head;  ///< The query head.
  Value key;
  /// False where a tile extends past the query length, the heads or the KV length. Guard your loads with it.
  Value exists;
};

/// The half-open range [begin, end), as i32. A bound that is unset is that of the whole sequence.
struct KeyRange {
  std::optional<Value> begin = {};
  std::optional<Value> end = {};
};

/// Code that is compiled into the kernel to change or mask the attention scores. Either function may be
/// empty.
struct ScoreRule {
  /// Maps one f32 score, scale · q·k, to a new one. Returning minus infinity masks the key, whatever later
  /// rules do.
  std::function<Value(Value score, const ScorePlace&)> change = nullptr;
  /// The range of keys that a query may see. KV blocks that no query of a tile sees are never loaded. A bound
  /// that decreases from one query to the next is very slow, so a `sim` device and the checker report it.
  std::function<KeyRange(const QueryPlace&)> keys = nullptr;
  /// The f32 derivative of `change` at a score. `attention_backward` refuses a `change` without one.
  std::function<Value(Value score, const ScorePlace&)> derivative = nullptr;
};

/// Sliding-window attention. A query sees the key at its own position, `before` earlier keys and `after`
/// later keys.
ScoreRule sliding_window(int before, int after = 0);
/// Logit soft-capping: cap · tanh(score / cap).
ScoreRule soft_cap(float cap);
/// ALiBi. It subtracts slope · |position - key|, with the paper's slopes for this many query heads.
ScoreRule alibi(int heads);

enum class Causal {
  none,       ///< No causal mask. Positions are defined as for `last_key`.
  last_key,   ///< The last query is aligned with the last key, as in FlashAttention.
  first_key,  ///< The first query is aligned with the first key, as in PyTorch.
};

/// O = softmax(scale · Q·Kᵀ)·V. The tensors are [batch, heads, sequence length, head_dim], of bf16 or f16.
/// Their last stride is 1, and the others are free. A query that sees no key gives zeros, and a masked key
/// may hold anything.
struct AttentionArguments {
  Tensor q;
  Tensor k;                         ///< For GQA it has fewer heads, each shared by consecutive query heads.
  Tensor v;                         ///< It has the shape of K, but its last axis may differ.
  Tensor o;                         ///< Q's shape with V's last axis. It overlaps no other argument.
  std::optional<float> scale = {};  ///< The default is 1 / √head_dim.
  /// An optional output: the log-sum-exp (LSE) of each query, as contiguous f32 [batch, heads, queries].
  Buffer log_sum_exp = {};
  /// For a variable-length (packed) batch, whose tensors have a batch size of 1. Like `cu_seqlens`, they hold
  /// the i32 row at which each sequence starts, followed by the end of the last. Rows of O outside every
  /// sequence are left unchanged. Starts that decrease or lie outside their tensor make all of O NaN, and are
  /// reported like a failed `Builder::expect`.
  Buffer query_starts = {};
  Buffer key_starts = {};
  Buffer rule_data = {};  ///< Optional f32 values for the score rules to read.
  /// Scratch memory of at least `AttentionPlan::workspace_bytes`, which no concurrent launch uses. It needs
  /// no initialisation. If it is null, the plan keeps its own for each stream.
  Buffer workspace = {};
};

/// What the kernel is specialized to.
struct AttentionSpec {
  Scalar element = bf16;
  int head_size = 128;  ///< The head dimension: a multiple of 8, up to 576.
  /// The query length. It only guides the choice of tile, so a plan runs other lengths too. With few, the
  /// plan packs a GQA group into one tile, and can split the KV length among blocks (split-KV).
  std::int64_t queries = 4096;
  bool packed = false;
  /// Every row starts at a multiple of this many bytes. Hopper's warp-specialized kernel needs 16.
  int alignment = 16;
  bool near_rows = true;  ///< Whether the row strides lie in [0, 2^21].
  bool positive_scale = true;
  int value_size = 0;  ///< The head dimension of V and O. With 0, it is `head_size`.
  // Two more guides, like `queries`.
  std::int64_t group = 0;    ///< The query heads for each KV head, or 0 if that is not known.
  bool splits_keys = false;  ///< Allows split-KV for more than 16 queries, where they have a long KV length.

  /// The strongest assumptions that these arguments allow.
  static AttentionSpec of(const AttentionArguments& arguments);
};

/// Any option that is left at 0 is chosen from the spec and the chip.
struct AttentionOptions {
  Causal causal = Causal::none;
  std::vector<ScoreRule> rules = {};  ///< They apply in this order.
  int tile_queries = 0;
  int tile_keys = 0;
  int stages = 0;
  /// The number of splits of the KV length. With 0, each launch picks as many as pay off.
  int splits = 0;

  /// The members that make up a configuration.
  void fields(auto visit) {
    visit("tile_queries", tile_queries);
    visit("tile_keys", tile_keys);
    visit("stages", stages);
    visit("splits", splits);
  }
};

/// The kernel that a plan would load.
Kernel attention_kernel(const Target& target, const AttentionSpec& spec,
                        const AttentionOptions& options = {});

/// A bundle for `save_bundle`. Its arguments are q, k, v, o, scale and log_sum_exp. A variable-length batch
/// adds query_starts and key_starts, and score rules then add rule_data.
BundleSpec attention_bundle(const Target& target, const AttentionSpec& spec,
                            const AttentionOptions& options = {});

/// A compiled attention. Copies share it, and any number of threads and streams may run it at once.
class AttentionPlan {
 public:
  AttentionPlan(const Device& device, const AttentionSpec& spec, const AttentionOptions& options = {});

  /// Queues the work. It never compiles, so arguments that do not match the spec are an error.
  void run(const AttentionArguments& arguments, const std::optional<Stream>& stream = {}) const;

  /// The options, with every default resolved.
  [[nodiscard]] const AttentionOptions& options() const { return options_; }
  [[nodiscard]] const Kernel& kernel() const;
  [[nodiscard]] std::int64_t workspace_bytes(const AttentionArguments& arguments) const;

 private:
  Plan plan_;
  AttentionOptions options_;
};

/// Plans one attention, runs it, and waits for it.
void attention(const Device& device, const AttentionArguments& arguments,
               const AttentionOptions& options = {});

}  // namespace wavesmith
