// A block takes one token, or a share of its heads. It first loads them all into registers, so that they are
// in flight while it finds the token's page and works out the sines and cosines.
#include <algorithm>

#include "kernels/append_kv/definition.hpp"
#include "kernels/append_kv/destination.hpp"
#include "kernels/rope/rotation.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int vectors_per_thread = 8;

// The block's share of one token's keys, values or queries, in registers.
class HeldHeads {
 public:
  struct Layout {
    std::int64_t heads = 0;
    std::int64_t width = 0;
    std::int64_t shares = 1;  // The blocks among which the heads are divided.
    int vector = 1;
    const RotationTable* table = nullptr;
    std::int64_t pairs = 0;
    std::int64_t rotary_offset = 0;
  };

  // Without `copies_the_rest`, only the elements that rotate are loaded and stored.
  HeldHeads(const Builder& b, const Layout& layout, const TensorParam& from, const Value& token,
            const Value& copies_the_rest)
      : b_(b), layout_(layout) {
    const auto load = [&](const Piece& piece, const Value& column) {
      const Value head = from.data + (token * from.strides[0] + piece.head * from.strides[1]);
      return b.load_if(piece.exists, head + column, layout.vector);
    };
    for (Piece piece : pieces_of(layout.pairs)) {
      const auto [low, high] = columns_of(piece);
      piece.values = concat({load(piece, low), load(piece, high)});
      rotating_.push_back(piece);
    }
    for (Piece piece : pieces_of(layout.width - 2 * layout.pairs)) {
      piece.exists = piece.exists && copies_the_rest;
      piece.place = select(piece.place < layout.rotary_offset, piece.place, piece.place + 2 * layout.pairs);
      piece.values = load(piece, piece.place);
      plain_.push_back(piece);
    }
  }

  // `to` points to the token's first head.
  void store(const Value& to, const Value& head_stride, const std::optional<Value>& scale = {}) const {
    const auto put = [&](const Piece& piece, const Value& column, const Value& values) {
      const Value scaled = scale ? cast(values, f32) / *scale : values;
      b_.store(to + piece.head * head_stride + column, cast(scaled, to.type().element));
    };
    for (const Piece& piece : rotating_) {
      b_.when(piece.exists, [&] {
        const Value both = layout_.table->rotate(piece.values, piece.place);
        const auto [low, high] = columns_of(piece);
        put(piece, low, slice(both, 0, layout_.vector));
        put(piece, high, slice(both, layout_.vector, layout_.vector));
      });
    }
    for (const Piece& piece : plain_) b_.when(piece.exists, [&] { put(piece, piece.place, piece.values); });
  }

 private:
  struct Piece {
    Value exists, head;
    Value place;  // The first pair of a piece that rotates, and otherwise the first column.
    Value values = {};
  };

  // Deals out this many places of each head among the threads.
  [[nodiscard]] std::vector<Piece> pieces_of(std::int64_t places) const {
    const std::int64_t heads = ceil_div(layout_.heads, layout_.shares), in_head = places / layout_.vector;
    std::vector<Piece> pieces;
    for (std::int64_t first = 0; first < heads * in_head; first += b_.options().threads) {
      const Value index = b_.thread_id() + first, head = b_.block_id(1) * heads + index / in_head;
      pieces.push_back(
          {index < heads * in_head && head < layout_.heads, head, index % in_head * layout_.vector});
    }
    return pieces;
  }

  [[nodiscard]] std::pair<Value, Value> columns_of(const Piece& piece) const {
    const auto [low, high] = layout_.table->columns_of(piece.place);
    return {low + layout_.rotary_offset, high + layout_.rotary_offset};
  }

  const Builder& b_;
  Layout layout_;
  std::vector<Piece> rotating_, plain_;
};

}  // namespace

std::vector<BundleVariant> build_append(const Target& target, const Specialization& given,
                                        const Settings& configuration) {
  if (const std::optional<std::string> mismatch = target.fp8_mismatch(given.dtype("k_pages")))
    throw Error("\"k_pages\": " + *mismatch);
  const auto& spec = given.as<AppendSpec>();
  const int threads = configuration.get<int>("threads");
  const Builder b("append_kv", target, {.threads = threads});
  const auto rows = [&](const char* name, int rank) {
    if (!given.has(name)) return TensorParam();
    const Scalar element = given.dtype(name);
    return b.tensor_param(name,
                          {.element = element, .rank = rank, .alignment = spec.vector * byte_size(element)});
  };
  const TensorParam k = rows("k", 3), v = rows("v", 3), q = rows("q", 3), rotated_q = rows("rotated_q", 3);
  const TensorParam k_pages = rows("k_pages", 4), v_pages = rows("v_pages", 4);
  const Value k_scale = b.param("k_scale", f32), v_scale = b.param("v_scale", f32);
  const DestinationFinder finder(b, given);
  std::optional<TensorParam> positions;
  if (given.has("positions"))
    positions = b.tensor_param("positions", {given.dtype("positions"), 1, std::nullopt});
  std::optional<RotationTable> table;
  if (spec.pairs > 0) table.emplace(b, given, spec.pairs, spec.vector);

  const std::int64_t elements = (spec.kv_heads + spec.heads) * spec.head_dim + spec.kv_heads * spec.value_dim;
  const std::int64_t shares =
      std::clamp<std::int64_t>(ceil_div(elements / spec.vector / vectors_per_thread, threads), 1,
                               std::max<std::int64_t>({spec.heads, spec.kv_heads, 1}));
  const auto rotating = [&](std::int64_t heads) {
    return HeldHeads::Layout{heads,
                             spec.head_dim,
                             shares,
                             spec.vector,
                             table ? &*table : nullptr,
                             spec.pairs,
                             given.integer("rotary_offset")};
  };

  follow_previous_kernel(b);
  const Value token = b.block_id(), always = b.constant(i1, true);
  const HeldHeads keys(b, rotating(spec.kv_heads), k, token, always);
  std::optional<HeldHeads> values, queries;
  if (given.has("v"))
    values.emplace(b, HeldHeads::Layout{spec.kv_heads, spec.value_dim, shares, spec.vector}, v, token,
                   always);
  // A thread reads all that it writes, and nothing else, so the two may be one tensor.
  if (given.has("q"))
    queries.emplace(b, rotating(spec.heads), q, token, address_of(q.data) != address_of(rotated_q.data));

  const Destination to = finder.find(token, cast(k.extents[0], i32), k_pages);
  if (table) table->fill(positions ? b.load(positions->data + token * positions->strides[0]) : to.index);
  if (queries) queries->store(rotated_q.data + token * rotated_q.strides[0], rotated_q.strides[1]);
  b.when(to.exists, [&] {
    const auto row_in = [&](const TensorParam& pages) {
      return pages.data + (to.page * pages.strides[0] + to.row * pages.strides[2]);
    };
    keys.store(row_in(k_pages), k_pages.strides[1], k_scale);
    if (values) values->store(row_in(v_pages), v_pages.strides[1], v_scale);
  });
  return {{.name = "usual", .launches = {{b.finish(), {"tokens", std::to_string(shares)}}}}};
}

}  // namespace wavesmith::kernels
