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
  Value position;  ///< The key that the query is aligned with; see `Causal`. It may be negative.
};

struct ScorePlace : QueryPlace {
  Value head;  ///< Of the query.
  Value key;
  /// False where a tile overhangs the queries, the heads or the keys. Guard loads with it.
  Value exists;
};

/// From `begin` up to `end`, as i32. A bound that is unset is the sequence's own.
struct KeyRange {
  std::optional<Value> begin = {};
  std::optional<Value> end = {};
};

/// C++ that is built into the kernel, to change or mask its scores. Either function may be empty.
struct ScoreRule {
  /// Takes one f32 score, scale · q·k, and gives another. Minus infinity masks it, whatever later rules do.
  std::function<Value(Value score, const ScorePlace&)> change = nullptr;
  /// The keys that a query may see. Blocks of keys that none of a tile's queries sees are never loaded.
  /// A bound that falls from one query to the next is very slow, so a `sim` device and the checker report it.
  std::function<KeyRange(const QueryPlace&)> keys = nullptr;
};

/// A query sees the key at its position, `before` keys before that, and `after` after it.
ScoreRule sliding_window(int before, int after = 0);
/// cap · tanh(score / cap).
ScoreRule soft_cap(float cap);
/// Subtracts slope · |position - key|, with the slopes that ALiBi's paper gives to this many heads.
ScoreRule alibi(int heads);

enum class Causal {
  none,       ///< Every key is seen. Positions are as for `last_key`.
  last_key,   ///< The last query is aligned with the last key, as in FlashAttention.
  first_key,  ///< The first query is aligned with the first key, as in PyTorch.
};

/// O = softmax(scale · Q·Kᵀ)·V. A query that sees no key gives zeros, and a key that it does not see may hold
/// anything. The tensors are [batch, heads, length, head size], of bf16 or f16, with any strides but the
/// last, which is 1.
struct AttentionArguments {
  Tensor q;
  Tensor k;                         ///< Its heads divide Q's, and each serves that many in a row.
  Tensor v;                         ///< Shaped as K.
  Tensor o;                         ///< Shaped as Q. Overlap with any other argument is refused.
  std::optional<float> scale = {};  ///< Unset, 1 / √(head size).
  /// Null, or f32 [batch, heads, queries] without gaps: the log of each query's sum of exponentials.
  Buffer log_sum_exp = {};
  /// For a packed batch, whose tensors have a batch of 1: the i32 row at which each sequence starts, and then
  /// the one at which the last ends. Rows of O outside every sequence are left as they are. Starts that fall
  /// or lie outside their tensor make all of O NaN, and are reported as `Builder::expect` describes.
  Buffer query_starts = {};
  Buffer key_starts = {};
  Buffer rule_data = {};  ///< f32s for the rules to read, or null.
  /// At least `AttentionPlan::workspace_bytes` of any content, for this launch alone. If it is null, the plan
  /// keeps its own for each stream.
  Buffer workspace = {};
};

/// What a kernel is specialised to.
struct AttentionSpec {
  Scalar element = bf16;
  int head_size = 128;  ///< A multiple of 8, up to 256.
  /// The length of a sequence's queries. It only guides the choice of tile: a plan runs any other too. With
  /// 1, it also gets kernels for a decode step, which split the KV length or pack a GQA group into one tile.
  std::int64_t queries = 4096;
  bool packed = false;
  /// Every row starts at a multiple of this many bytes. Hopper needs 16 for its fast kernel.
  int alignment = 16;
  bool near_rows = true;  ///< Whether the strides along the length lie in [0, 2^21].
  bool positive_scale = true;

  /// The most that these arguments allow a kernel to assume.
  static AttentionSpec of(const AttentionArguments& arguments);
};

/// Whatever is left at 0 is chosen from the spec and the chip.
struct AttentionOptions {
  Causal causal = Causal::none;
  std::vector<ScoreRule> rules = {};  ///< They apply in this order.
  int tile_queries = 0;
  int tile_keys = 0;
  int stages = 0;

  /// The members that make up a configuration.
  void fields(auto visit) {
    visit("tile_queries", tile_queries);
    visit("tile_keys", tile_keys);
    visit("stages", stages);
  }
};

/// The kernel that a plan would load.
Kernel attention_kernel(const Target& target, const AttentionSpec& spec,
                        const AttentionOptions& options = {});

/// For `save_bundle`. Its arguments are q, k, v, o, scale and log_sum_exp; then, if the batch is packed,
/// query_starts and key_starts; and then, if there are rules, rule_data.
BundleSpec attention_bundle(const Target& target, const AttentionSpec& spec,
                            const AttentionOptions& options = {});

/// A compiled attention. Copies share it, and any number of threads and streams may run it at once.
class AttentionPlan {
 public:
  AttentionPlan(const Device& device, const AttentionSpec& spec, const AttentionOptions& options = {});

  /// Queues the work. It never compiles: arguments that break the spec's promises are an error.
  void run(const AttentionArguments& arguments, const std::optional<Stream>& stream = {}) const;

  /// The options, with every choice made.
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
