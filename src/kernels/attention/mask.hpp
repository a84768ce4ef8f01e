// The mask tensor, which is boolean or additive.
//
// A first kernel summarises it for each tile of queries and block of keys, so that attention skips the blocks
// that it hides, and does not read those that it leaves as they are. That kernel also packs a boolean mask
// into bits. A bias whose rows are not aligned is first copied to rows that are. A paged batch's tiles are
// known only on the device, so its mask is read as it is.
#pragma once

#include "kernels/attention/products.hpp"
#include "kernels/attention/scores.hpp"

namespace wavesmith::kernels {

// What a mask does to one block of scores.
enum MaskState : std::uint8_t { hides_all = 0, changes_none = 1, changes_some = 2 };

// The u32s that hold a row of a block's bits.
int mask_words(const AttentionConfig& config);
// The waves that summarise one block, and those in a block of the kernel.
int summary_waves(const AttentionConfig& config);
inline constexpr int summary_block_waves = 8;

// The stride of the caller's mask along an axis, or 0 where it is broadcast.
Formula mask_stride(int axis);

// The tensor alone, without its summary.
class MaskTensor {
 public:
  // Declares the parameter. An axis that is broadcast has a stride of 0.
  MaskTensor(const Builder& b, MaskForm form, bool is_aligned);

  // One score at a time.
  [[nodiscard]] Value changed(const Value& score, const ScorePlace& place, const Value& query_start) const;

  // For a kernel that loads the mask in its own way.
  [[nodiscard]] const TensorParam& tensor() const { return tensor_; }
  [[nodiscard]] Value offset_of(const TileQueries& tile, const Value& row, const Value& key) const;
  [[nodiscard]] Value offset_of(const Value& sequence, const Value& head, const Value& query,
                                const Value& key) const;
  [[nodiscard]] Value applied(const Value& products, const std::optional<Value>& scale,
                              const Value& elements) const;

 protected:
  Builder b_;
  MaskForm form_;
  TensorParam tensor_;
};

class Mask : public MaskTensor {
 public:
  // Declares the parameters.
  Mask(const Builder& b, const AttentionConfig& config);

  // A `MaskState`, as i32.
  [[nodiscard]] Value state(const TileQueries& tile, const Value& block) const;
  // These two are for a whole wave. The first leaves out the hidden blocks at both ends.
  [[nodiscard]] Blocks trimmed(const TileQueries& tile, const Blocks& blocks) const;
  // The last block from `first` up to `end` that is not hidden, or else `first`.
  [[nodiscard]] Value last_visible(const TileQueries& tile, const Value& first, const Value& end) const;

  // Starts to load a block of the mask, if it changes any score.
  [[nodiscard]] TileScores::MaskBlock fetch(const Products& products, const TileQueries& tile,
                                            const Value& block, const Value& changes) const;

  // The body of the first kernel. `tile_at` takes the indices of a sequence, a pack of heads and a tile.
  void summarize(const std::function<TileQueries(const Value&, const Value&, const Value&)>& tile_at) const;

 private:
  [[nodiscard]] Value summary_index(const TileQueries& tile, const Value& block) const;
  [[nodiscard]] TileScores::MaskBlock fetch_bits(const Products& products, const Value& index,
                                                 const Value& changes) const;
  // Gives a bit for "shows a key", and one for "changes a score".
  [[nodiscard]] Value scan_rows(const TileQueries& tile, const Value& index, const Value& block,
                                const Value& first_row, int rows) const;

  const AttentionConfig& config_;
  Value states_;  // u8 [batches, packs, tiles, blocks], whose first three sizes are 1 where the mask repeats.
  Value bits_;    // u32 [batches, packs, tiles, blocks, rows, words]
  Value batches_, packs_, tiles_, blocks_;
};

}  // namespace wavesmith::kernels
