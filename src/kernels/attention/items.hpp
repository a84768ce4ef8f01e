// An item of work is a tile of queries, which meets a range of its keys a block at a time.
#pragma once

#include "kernels/attention/inputs.hpp"

namespace wavesmith::kernels {

// All are i32.
struct Item {
  Sequence sequence;
  Value first_head;
  Value first_row;     // Among the sequence's. A variable-length batch has spare tiles, which lie past them.
  Value first_column;  // Of the output.
  // If there are none, the first is a block that no row sees.
  Blocks blocks;
  Value splits;
  Value first_part;  // The row of the partial results for this split of the sequence's first query and head.
};

class Items {
 public:
  explicit Items(const Inputs& inputs) : in_(inputs) {}

  // For a paged batch, this reads the schedule. It is 0 where the blocks schedule themselves.
  [[nodiscard]] Value count() const;
  // An index from `count` on gives an empty item. With a mask tensor, it is for a whole wave.
  [[nodiscard]] Item at(const Value& index, const Value& count) const;
  [[nodiscard]] Value is_empty(const Item& item) const;
  [[nodiscard]] TileScores scores(const Item& item) const;

  // An item as one vector, without what the parameters tell. Its first element is not negative.
  [[nodiscard]] int note_length() const;
  [[nodiscard]] Value note_of(Item item) const;
  [[nodiscard]] Item item_of(const Value& note) const;

  // Normalises and stores the columns of the output that the team holds, or their partial results.
  void store(const Item& item, const Products& products, const Value& output,
             const RunningSoftmax::Totals& totals) const;

 private:
  [[nodiscard]] bool narrows_blocks() const;
  [[nodiscard]] Item plain_item() const;
  [[nodiscard]] std::vector<Value*> noted_fields(Item& item) const;
  void place_variable_length(Item& item, const Value& tile) const;
  [[nodiscard]] Blocks blocks_of(const Item& item, const Value& split) const;

  [[nodiscard]] Value rows_in_doubt(const TileScores& scores, const Value& own_rows,
                                    const RunningSoftmax::Totals& totals, const Value& is_whole) const;
  void store_whole(const Item& item, const Products& products, const Value& output,
                   RunningSoftmax::Totals totals) const;
  void store_part(const Item& item, const Products& products, const Value& output,
                  const RunningSoftmax::Totals& totals) const;

  const Inputs& in_;
};

// The bodies of the three kernels.
void pipelined_attention(const Inputs& inputs);
void specialized_attention(const Inputs& inputs);
void latent_attention(const Inputs& inputs);

}  // namespace wavesmith::kernels
