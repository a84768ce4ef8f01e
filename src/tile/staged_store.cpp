#include "wavesmith/tile/staged_store.hpp"

#include "tile/helpers.hpp"
#include "tile/operand_layouts.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::hopper {

using namespace detail;

namespace {

constexpr int warpgroup_threads = 128;
constexpr int chunk_rows = 64;
constexpr int chunk_row_bytes = 128;
constexpr int last_named_barrier = 15;

SharedTile allocate_buffers(const Builder& b, const TensorFormat& format, Team team, SourceLocation where) {
  const SourceScope scope(b, where);
  require(scope, StagedStore::supports(format),
          "a staged store needs a tensor of 2 or 3 axes and 16- or 32-bit elements, whose contiguous rows "
          "are a multiple of 16 bytes, aligned to 16.\n  Use `store_tile`.");
  require(scope, team.first_thread % warpgroup_threads == 0 && team.size(b) % warpgroup_threads == 0,
          "the team must be whole warpgroups of 128 threads.");
  const int warpgroups = team.size(b) / warpgroup_threads;
  require(scope, team.barrier >= 0 && team.barrier <= last_named_barrier - warpgroups,
          "{} warpgroups need as many named barriers after the team's, which is {}, and the last is {}.",
          warpgroups, team.barrier, last_named_barrier);
  return {b,
          "staged_output",
          {format.element, {chunk_rows, chunk_row_bytes / byte_size(format.element)}},
          2 * warpgroups};
}

Layout chunk_layout(int columns) { return hopper_fragment_layout(16, columns).repeat_threads(4, Axis::row); }

// Whether each warpgroup's slots are one whole chunk after another.
bool consists_of(const Layout& layout, const Layout& chunk) {
  const auto agrees = [&](int thread, int slot) {
    const Cell<int> inner = chunk.element_at(thread % chunk.threads(), slot % chunk.slots());
    const Cell<int> corner =
        layout.element_at(thread - thread % chunk.threads(), slot - slot % chunk.slots());
    const Cell<int> cell = layout.element_at(thread, slot);
    return cell.row == corner.row + inner.row && cell.column == corner.column + inner.column;
  };
  bool holds = layout.is_separable() && layout.slots() % chunk.slots() == 0;
  for (int thread = 0; holds && thread < layout.threads(); ++thread) holds = agrees(thread, 0);
  for (int slot = 0; holds && slot < layout.slots(); ++slot) holds = agrees(0, slot);
  return holds;
}

}  // namespace

bool StagedStore::supports(const TensorFormat& format) {
  const int size = byte_size(format.element);
  return (format.rank == 2 || format.rank == 3) &&
         (format.contiguous_axis == -1 || format.contiguous_axis == format.rank - 1) &&
         (size == 2 || size == 4) && format.alignment >= 16 && format.extent_multiple % (16 / size) == 0;
}

StagedStore::StagedStore(const Builder& b, const TensorParam& to, Team team, SourceLocation where)
    : b_(b), team_(team), buffers_(allocate_buffers(b, to.format, team, where)) {
  std::vector<int> box(to.format.rank - 2, 1);
  box.insert(box.end(), {chunk_rows, buffers_.format().shape.columns});
  map_ = tensor_map(to, box, chunk_row_bytes, where);
}

void StagedStore::write(const SharedTile& buffer, const RegisterTile& part) const {
  const Layout layout = chunk_layout(buffer.format().shape.columns);
  const Value thread = b_.thread_id() & (warpgroup_threads - 1);
  // stmatrix takes four 8×8 matrices at once, and lane 8i + r points at row r of matrix i.
  const bool as_matrices = byte_size(buffer.format().element) == 2;
  const int length = as_matrices ? 8 : 2;
  const Cell<Value> cell = as_matrices
                               ? layout.element_at((thread & ~31) + 4 * (thread & 7), (thread >> 2) & 6)
                               : layout.element_at(thread, b_.constant(i32, 0));
  for (int slot = 0; slot < part.slots(); slot += length) {
    const Value pointer = buffer.at(cell.row, cell.column, layout.element_at(0, slot));
    const Value values = slice(part.values, slot, length);
    as_matrices ? store_matrices(pointer, values) : b_.store(pointer, values);
  }
}

void StagedStore::store(const TileIndex& index, const RegisterTile& tile,
                        const std::function<RegisterTile(const RegisterTile&)>& convert,
                        SourceLocation where) const {
  const SourceScope scope(b_, where);
  const int chunk_columns = buffers_.format().shape.columns;
  const int chunk_slots = chunk_rows * chunk_columns / warpgroup_threads;
  require(scope,
          tile.layout.threads() == team_.size(b_) && tile.slots() == tile.layout.slots() &&
              consists_of(tile.layout, chunk_layout(chunk_columns)),
          "a staged store takes the whole sums of a wgmma `Mma` of its team, with a multiple of {} columns "
          "in each warpgroup.\n  Use `store_tile`.",
          chunk_columns);

  const Value warpgroup = uniform(quotient(team_.thread(b_), warpgroup_threads));
  const Value leads = (b_.thread_id() & (warpgroup_threads - 1)) == 0;
  const Cell<Value> corner = tile.layout.element_at(warpgroup * warpgroup_threads, b_.constant(i32, 0));
  const Value row = integer(b_, index.row, i32) * tile.layout.shape().rows + corner.row;
  const Value column = integer(b_, index.column, i32) * tile.layout.shape().columns + corner.column;
  const auto sync = [&] { named_barrier(b_, warpgroup + (team_.barrier + 1), warpgroup_threads); };
  const int chunks = tile.slots() / chunk_slots;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    // The two buffers take turns, and every store ends on the second. So only an odd number of chunks starts
    // on the one that the store before it used last.
    const SharedTile buffer = buffers_.stage(2 * warpgroup + (chunk + chunks) % 2);
    const RegisterTile part = call_back(b_, convert, tile.part(chunk * chunk_slots, chunk_slots));
    const Type wanted = vector_of(buffer.format().element, chunk_slots);
    require(scope, part.values.type() == wanted, "`convert` must give {}, not {}.\n  End it with a `cast`.",
            wanted.to_string(), part.values.type().to_string());
    b_.when(leads, [&] { tma_store_wait(b_, chunk == 0 && chunks % 2 == 1 ? 0 : 1); });
    sync();
    write(buffer, part);
    fence_async_proxy(b_);
    sync();
    b_.when(leads, [&] {
      const Cell<int> shift = tile.layout.element_at(0, chunk * chunk_slots);
      std::vector<Operand> coordinates = {row + shift.row, column + shift.column};
      if (map_.axes.size() == 3) coordinates.insert(coordinates.begin(), integer(b_, index.batch, i32));
      tma_store(buffer.base(), map_, coordinates);
      tma_store_commit(b_);
    });
  }
}

void StagedStore::drain(SourceLocation where) const { tma_store_wait(b_, 0, where); }

}  // namespace wavesmith::hopper
