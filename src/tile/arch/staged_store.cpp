#include "wavesmith/tile/staged_store.hpp"

#include <bit>

#include "tile/arch/operand_layouts.hpp"
#include "tile/global_access.hpp"
#include "tile/mma_rules.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::hopper {

using namespace detail;

namespace {

constexpr int group_columns = 8;  // Four of a thread's slots.
constexpr int last_named_barrier = 15;

// Some columns of one wgmma's sums. Cells and shapes are the way round that the view stores them.
struct Chunk {
  int first_slot;
  int columns;    // wgmma's.
  bool sideways;  // Whether those are the stored rows.
  int element_bytes;

  [[nodiscard]] int slots() const { return columns / 2; }
  [[nodiscard]] Shape shape() const { return flipped(Shape{wgmma_rows, columns}, sideways); }
  [[nodiscard]] int row_bytes() const { return shape().columns * element_bytes; }

  // In elements, with TMA's swizzle for rows of that width.
  [[nodiscard]] Value offset(const Value& row, const Value& column) const {
    const Value flip = ((row * row_bytes()) >> 7) & (row_bytes() / 16 - 1);
    return row * shape().columns + (column ^ (flip * (16 / element_bytes)));
  }
};

// Whether each warpgroup's slots are one group of 64×8 after another.
bool is_of_wgmma(const Layout& layout) {
  const Layout group = hopper_fragment_layout(16, group_columns).repeat_threads(4, Axis::row);
  const auto agrees = [&](int thread, int slot) {
    const Cell<int> inner = group.element_at(thread % group.threads(), slot % group.slots());
    const Cell<int> corner =
        layout.element_at(thread - thread % group.threads(), slot - slot % group.slots());
    const Cell<int> cell = layout.element_at(thread, slot);
    return cell.row == corner.row + inner.row && cell.column == corner.column + inner.column;
  };
  bool holds = layout.is_separable() && layout.slots() % group.slots() == 0;
  for (int thread = 0; holds && thread < layout.threads(); ++thread) holds = agrees(thread, 0);
  for (int slot = 0; holds && slot < layout.slots(); ++slot) holds = agrees(0, slot);
  return holds;
}

std::vector<Chunk> chunks_of(const SourceScope& scope, const Layout& stored, Scalar element) {
  const int size = byte_size(element);
  const bool sideways = !is_of_wgmma(stored);
  const Layout layout = sideways ? stored.transposed() : stored;
  require(scope, !sideways || (size == 2 && is_of_wgmma(layout)),
          "a staged store takes the accumulator of a wgmma `Mma`, and transposes only 16-bit elements.\n  "
          "Use `store_tile`.");
  std::vector<Chunk> chunks;
  for (int slot = 0; slot < layout.slots(); slot += chunks.back().slots()) {
    const Cell<int> corner = layout.element_at(0, slot);
    const auto continues = [&](int columns) {
      if (slot + columns / 2 == layout.slots()) return false;
      const Cell<int> next = layout.element_at(0, slot + columns / 2);
      return next.row == corner.row && next.column == corner.column + columns;
    };
    int columns = group_columns;
    while (columns < 128 / size && continues(columns)) columns += group_columns;
    // A swizzled row is a power of two.
    if (!sideways) columns = static_cast<int>(std::bit_floor(static_cast<unsigned>(columns)));
    chunks.push_back({slot, columns, sideways, size});
  }
  return chunks;
}

void write(const Builder& b, const Chunk& chunk, const Value& buffer, const Value& values) {
  const Value lane = b.lane_id();
  const Value warps_first_row = ((b.thread_id() >> 5) & 3) * 16;
  if (chunk.element_bytes == 4) {
    // Half a warp stores 32 bytes in each of four rows, which the swizzle moves by only 16. So two of the
    // rows start in the chunk's other half, whose banks are free.
    const int half = chunk.columns > group_columns ? chunk.slots() / 2 : 0;
    const Value crosses = (lane & (chunk.row_bytes() == 128 ? 4 : 8)) != 0;
    for (int slot = 0; slot < chunk.slots(); slot += 2) {
      const int other = slot ^ half;
      const Value row = warps_first_row + (lane >> 2) + 4 * (slot % 4);
      const Value group = select(crosses, b.constant(i32, other / 4), slot / 4);
      b.store(buffer + chunk.offset(row, (lane & 3) * 2 + group * group_columns),
              select(crosses, slice(values, other, 2), slice(values, slot, 2)));
    }
    return;
  }
  // stmatrix takes 8×8 matrices, down and then across. Lane 8i + r points at stored row r of matrix i.
  for (int slot = 0; slot < chunk.slots(); slot += 8) {
    const int length = std::min(8, chunk.slots() - slot);
    const Value down = warps_first_row + (lane & 8);
    const Value across = (lane >> 1) & (length == 8 ? 8 : 0);
    const Value place = chunk.sideways
                            ? buffer + chunk.offset(across + (lane & 7), down) + 2 * slot * wgmma_rows
                            : buffer + chunk.offset(down + (lane & 7), across + 2 * slot);
    store_matrices(place, slice(values, slot, length), chunk.sideways);
  }
}

void copy_out(const Builder& b, const Chunk& chunk, const Value& buffer, const ViewData& view,
              const TileAccess& access, const Cell<Value>& corner, Cell<int> chunk_corner) {
  const int width = coalesced_width(view, chunk.shape(), 1, 16);
  const Chunks pieces{chunk.shape(), width / chunk.element_bytes, warpgroup_threads};
  const Value thread = b.thread_id() & (warpgroup_threads - 1);
  std::vector<Value> loaded;
  for (int pass = 0; pass < pieces.passes(); ++pass) {
    const auto [cell, shift] = pieces.cell(thread, pass);
    const Value place = buffer + chunk.offset(cell.row + shift.row % 8, cell.column) +
                        shift.row / 8 * 8 * chunk.shape().columns;
    loaded.push_back(b.load_if(pieces.has_chunk(thread, pass), place, pieces.length));
  }
  for (int pass = 0; pass < pieces.passes(); ++pass) {
    const auto [cell, shift] = pieces.cell(thread, pass);
    access.store(
        access.locate({corner.row + cell.row, corner.column + cell.column},
                      {chunk_corner.row + shift.row, chunk_corner.column}, pieces.has_chunk(thread, pass)),
        loaded[pass]);
  }
}

// TMA writes whole 16-byte units, even past the end of a row.
bool suits_tma(const Builder& b, const ViewData& view) {
  return view.tensor && Recorder::of(b).slot_of(view.tensor->data) &&
         known_integer(view.column_stride) == 1 && view.promises.alignment >= 16 &&
         view.promises.run * byte_size(view.element()) % 16 == 0;
}

}  // namespace

StagedStore::StagedStore(const Builder& b, Scalar element, Team team, int buffers, SourceLocation where)
    : b_(b),
      element_(element),
      team_(team),
      buffers_(buffers),
      maps_(std::make_shared<decltype(maps_)::element_type>()) {
  const SourceScope scope(b, where);
  require(scope, bit_width(element) == 16 || bit_width(element) == 32,
          "a staged store needs 16- or 32-bit elements, not {}.\n  Use `store_tile`.", name_of(element));
  require(scope, buffers >= 1 && buffers <= 8, "a warpgroup has 1 to 8 buffers, not {}.", buffers);
  require(scope, team.first_thread % warpgroup_threads == 0 && team.size(b) % warpgroup_threads == 0,
          "the team must be whole warpgroups of 128 threads.");
  const int warpgroups = team.size(b) / warpgroup_threads * team.copies;
  require(scope, team.barrier >= 0 && team.barrier + team.copies - 1 <= last_named_barrier - warpgroups,
          "{} warpgroups need as many named barriers after the team's, which is {}, and the last is {}.",
          warpgroups, team.barrier, last_named_barrier);
  memory_ =
      b.shared("staged_output", element, warpgroups * buffers * buffer_bytes / byte_size(element), 1024);
}

const TensorMap& StagedStore::map_for(const TensorParam& tensor, Shape stored) const {
  TensorMap& map = (*maps_)[{Recorder::of(b_).slot_of(tensor.data).value(), stored.rows, stored.columns}];
  if (!map.handle.empty()) return map;
  const Shape sides = flipped(stored, tensor.format.contiguous_axis == tensor.format.rank - 2);
  std::vector<int> box(tensor.format.rank - 2, 1);
  box.insert(box.end(), {sides.rows, sides.columns});
  const int row_bytes = stored.columns * byte_size(element_);
  return map = tensor_map(tensor, box, row_bytes > 16 ? row_bytes : 0);
}

void StagedStore::prefetch(const MatrixView& to, const Layout& layout, SourceLocation where) const {
  const SourceScope scope(b_, where);
  const ViewData& view = ViewData::of(to);
  if (!suits_tma(b_, view)) return;
  for (const Chunk& chunk : chunks_of(scope, view.transposed ? layout.transposed() : layout, element_))
    static_cast<void>(map_for(*view.tensor, chunk.shape()));
  b_.when(b_.thread_id() == team_.first_thread, [&] {
    for (const auto& [key, map] : *maps_) tma_prefetch_map(map);
  });
}

void StagedStore::store(const MatrixView& to, const TileIndex& index, const RegisterTile& tile,
                        const Convert& convert, SourceLocation where) const {
  const SourceScope scope(b_, where);
  const ViewData& view = ViewData::of(to);
  require(scope, view.element() == element_, "this stores {}, and the view holds {}.", name_of(element_),
          name_of(view.element()));
  require(scope, tile.layout.threads() == team_.size(b_) && tile.slots() == tile.layout.slots(),
          "a staged store takes the whole accumulator of its own team.\n  Use `store_tile`.");
  const Layout layout = view.transposed ? tile.layout.transposed() : tile.layout;
  const std::vector<Chunk> chunks = chunks_of(scope, layout, element_);
  const bool by_tma = suits_tma(b_, view);

  const Value warpgroup = uniform(quotient(b_.thread_id() - team_.first_thread, warpgroup_threads));
  const Value leads = (b_.thread_id() & (warpgroup_threads - 1)) == 0;
  const Cell<Value> corner = Unchecked::element_at(
      layout, remainder(warpgroup * warpgroup_threads, team_.size(b_)), b_.constant(i32, 0));
  const Cell<Value> origin = tma_origin(b_, view, layout.shape(), index);
  const TileAccess access(b_, view, layout.shape(), index, {});
  const auto sync = [&] { named_barrier(b_, warpgroup + (team_.barrier + team_.copies), warpgroup_threads); };
  for (int i = 0; i < std::ssize(chunks); ++i) {
    const Chunk& chunk = chunks[i];
    const Value buffer =
        memory_ + (warpgroup * buffers_ + i % buffers_) * (buffer_bytes / chunk.element_bytes);
    const RegisterTile part = call_back(b_, convert, tile.part(chunk.first_slot, chunk.slots()));
    const Type wanted = vector_of(element_, chunk.slots());
    require(scope, part.values.type() == wanted, "`convert` must give {}, not {}.\n  End it with a `cast`.",
            wanted.to_string(), part.values.type().to_string());
    // The first chunk waits for all of the store before it. When threads copy, a later one's buffer is free
    // already if another chunk's barrier has come between.
    if (i == 0 || (by_tma ? i >= buffers_ : buffers_ == 1)) {
      if (i == 0 || by_tma) b_.when(leads, [&] { tma_store_wait(b_, i == 0 ? 0 : buffers_ - 1); });
      sync();
    }
    write(b_, chunk, buffer, part.values);
    if (by_tma) fence_async_proxy(b_);
    sync();
    const Cell<int> shift = layout.element_at(0, chunk.first_slot);
    if (!by_tma) {
      copy_out(b_, chunk, buffer, view, access, corner, shift);
      continue;
    }
    const TensorMap& map = map_for(*view.tensor, chunk.shape());
    const Cell<Value> at{origin.row + corner.row + shift.row, origin.column + corner.column + shift.column};
    b_.when(leads, [&] {
      tma_store(buffer, map, tma_coordinates(b_, view, at, index.batch));
      tma_store_commit(b_);
    });
  }
}

void StagedStore::drain(SourceLocation where) const { tma_store_wait(b_, 0, where); }

}  // namespace wavesmith::hopper
