#pragma once

#include "wavesmith/kernels/attention.hpp"

namespace WAVESMITH_API wavesmith {

/// Attention for one new query in each sequence, over keys and values that lie in pages. The query is aligned
/// with the last key. The tensors have any strides but the last, which is 1.
struct PagedDecodeArguments {
  Tensor q;  ///< [batch, heads, head size], of bf16 or f16.
  /// [pages, key heads, page size, head size], of Q's type or of the chip's own fp8, with rows aligned to 8
  /// bytes.
  Tensor k;
  Tensor v;           ///< As K.
  Tensor o;           ///< As Q.
  Tensor page_table;  ///< i32 [batch, most pages]. Entries that hold no visible key are not read.
  /// i32 [batch]. A length that the table cannot hold, or a page that the cache lacks, makes that sequence's
  /// output NaN, and is reported as `Builder::expect` describes.
  Buffer lengths;
  std::optional<float> scale = {};  ///< Unset, 1 / √(head size).
  float k_scale = 1;                ///< A key is what the cache holds, times this.
  float v_scale = 1;
  Buffer log_sum_exp = {};  ///< Null, or f32 [batch, heads].
  Buffer rule_data = {};    ///< f32s for the rules to read, or null.
  /// At least `PagedDecodePlan::workspace_bytes` of any content, for this launch alone. If it is null, the
  /// plan keeps its own for each stream.
  Buffer workspace = {};
};

/// What a kernel is specialised to.
struct PagedDecodeSpec {
  Scalar element = bf16;
  Scalar cache_element = bf16;
  int head_size = 128;  ///< A multiple of 8, up to 256.
  int page_size = 16;
  /// Query heads for each key head. It only guides the choice of tile: a plan runs any other too.
  std::int64_t group = 1;
  int query_alignment = 16;  ///< Every row starts at a multiple of this many bytes.
  int cache_alignment = 16;

  /// The most that these arguments allow a kernel to assume.
  static PagedDecodeSpec of(const PagedDecodeArguments& arguments);
};

/// Whatever is left at 0 is chosen from the spec and the chip.
struct PagedDecodeOptions {
  std::vector<ScoreRule> rules = {};
  /// The parts into which each sequence's keys are cut. At 0 each launch picks enough to fill the chip; a
  /// fixed number makes a sequence's bits independent of the rest of the batch.
  int splits = 0;
  int tile_keys = 0;
  int stages = 0;

  /// The members that make up a configuration.
  void fields(auto visit) {
    visit("splits", splits);
    visit("tile_keys", tile_keys);
    visit("stages", stages);
  }
};

/// A compiled decode: one kernel for the parts, and one that merges them in order. Copies share it, and any
/// number of threads and streams may run it at once.
class PagedDecodePlan {
 public:
  PagedDecodePlan(const Device& device, const PagedDecodeSpec& spec, const PagedDecodeOptions& options = {});

  /// Queues the work. It never compiles: arguments that break the spec's promises are an error.
  void run(const PagedDecodeArguments& arguments, const std::optional<Stream>& stream = {}) const;

  /// The options, with every choice made but that of `splits`.
  [[nodiscard]] const PagedDecodeOptions& options() const { return options_; }
  [[nodiscard]] std::vector<Kernel> kernels() const;
  [[nodiscard]] std::int64_t workspace_bytes(const PagedDecodeArguments& arguments) const;

 private:
  Plan plan_;
  PagedDecodeOptions options_;
};

/// Plans one decode, runs it, and waits for it.
void paged_decode(const Device& device, const PagedDecodeArguments& arguments,
                  const PagedDecodeOptions& options = {});

}  // namespace wavesmith
