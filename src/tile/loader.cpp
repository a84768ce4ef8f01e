#include "wavesmith/tile/loader.hpp"

#include <algorithm>

#include "tile/arch/im2col_source.hpp"
#include "tile/loader_plan.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/register_math.hpp"

namespace wavesmith {

using namespace detail;

namespace {

// Loaders unroll their passes, so a tile for too few threads would make a kernel that never compiles.
constexpr int max_passes = 512;

void check_tile(const SourceScope& scope, const LoaderPlan& plan, const SharedTile& tile) {
  require(scope, same_format(tile.format(), plan.format),
          "this loader fills tiles of {}, not {}.\n  Allocate them with its `format()`.",
          describe(plan.format), describe(tile.format()));
}

void when_wanted(const Builder& b, const Value& wanted, const Builder::Body& body) {
  if (known_integer(wanted) == 1) return body();
  b.when(wanted, body);
}

int slots_of_a_lane(const LoaderPlan& plan) {
  return (plan.width == 4 ? 4 : 16) / byte_size(plan.format.element);
}

// An AMD copy fills LDS in the order of the lanes, so each lane works out which element belongs at its place.
// That is how the swizzle comes to be applied on the side of the source.
Cell<Value> cell_of_lane(const LoaderPlan& plan, const Layout& stored, const Value& thread, int pass) {
  const int lane_slots = slots_of_a_lane(plan);
  return Unchecked::element_at(stored, plan.b.constant(i32, 0),
                               thread * lane_slots + pass * plan.chunks().threads * lane_slots);
}

// The stored row of a chunk. Chunks are counted over the threads, and then over the passes.
template <typename Int>
Int row_of_chunk(const LoaderPlan& plan, const Layout& stored, const Int& chunk) {
  if (plan.wave_start.empty()) return quotient(chunk, plan.stored.columns / plan.chunks().length);
  return Unchecked::element_at(stored, number_like(chunk, 0), chunk * slots_of_a_lane(plan)).row;
}

// The most neighbouring lanes that copy from one row in every pass.
int lanes_on_a_row(const LoaderPlan& plan, const Layout& stored) {
  const int wave = plan.b.target().wave_size;
  int lanes = plan.chunks().threads % wave == 0 && plan.options.team.first_thread % wave == 0 ? wave : 1;
  for (int chunk = 1; chunk < plan.chunks().count(); ++chunk) {
    if (chunk % lanes != 0 && row_of_chunk(plan, stored, chunk) != row_of_chunk(plan, stored, chunk - 1))
      lanes = chunk & -chunk;
  }
  return lanes;
}

// The plan for a strip of tiles that begins with `first`, and runs along the stored rows. Lanes that have the
// same rows each describe a few, and hand them round. That also keeps the compiler from taking a description
// apart, and carrying all its terms round the loop.
std::shared_ptr<const LoaderPlan> with_rows_described(const std::shared_ptr<const LoaderPlan>& loader,
                                                      const TileIndex& first) {
  const auto plan = std::make_shared<LoaderPlan>(*loader);
  plan->original = loader->original ? loader->original : loader;
  plan->described_rows.clear();
  const Builder& b = plan->b;
  const ViewData& view = ViewData::of(plan->view);
  const TileAccess access(b, view, plan->stored, first, plan->options.access);
  const Layout layout = view.transposed ? plan->format.layout().transposed() : plan->format.layout();
  const Chunks chunks = plan->chunks();
  const int lanes = lanes_on_a_row(*plan, layout);
  const Value thread = plan->options.team.thread(b);
  std::vector<Value> own;
  for (int pass = 0; pass < chunks.passes(); ++pass) {
    if (pass % lanes == 0) {
      const Value own_pass = min(pass + (thread & (lanes - 1)), chunks.passes() - 1);
      own = access.describe(row_of_chunk(*plan, layout, own_pass * chunks.threads + (thread & -lanes)));
    }
    std::vector<Value>& described = plan->described_rows.emplace_back(own);
    if (lanes == 1) continue;
    const Value source = (b.lane_id() & -lanes) + pass % lanes;
    for (Value& part : described)
      part = part.type() == i1 ? shuffle(cast(part, i32), source) != 0 : shuffle(part, source);
  }
  return plan;
}

void copy_to_lds(const LoaderPlan& plan, const TileAccess& access, const SharedTile& tile) {
  const Builder& b = plan.b;
  const Chunks chunks = plan.chunks();
  const int lane_slots = slots_of_a_lane(plan);
  const Value thread = member_of(b, plan.options.team);
  const Value wave_base = tile.base() + plan.wave_start * lane_slots;
  for (int pass = 0; pass < chunks.passes(); ++pass) {
    const int first_slot = pass * chunks.threads * lane_slots;
    const TileAccess::Element element =
        access.locate(cell_of_lane(plan, tile.layout(), thread, pass), {}, true, plan.described_row(pass));
    // Lanes past the tile must be switched off: a masked lane that is active writes zeros.
    when_wanted(b, chunks.has_chunk(thread, pass), [&] {
      if (plan.instruction == CopyInstruction::buffer_load_to_lds) {
        return amd::buffer_load_to_lds(wave_base + first_slot, access.buffer(), element.offset, plan.width,
                                       plan.options.access.cache);
      }
      // Switching an invalid lane off would leave old data, and could skip the instruction and upset the wait
      // counts.
      const Value source =
          select(element.valid, access.pointer(element), amd::zero_bytes(b, plan.format.element));
      amd::global_load_to_lds(wave_base + first_slot, source, plan.width, plan.options.access.cache);
    });
  }
}

void copy_async(const LoaderPlan& plan, const TileAccess& access, const SharedTile& tile) {
  const Chunks chunks = plan.chunks();
  const Value thread = member_of(plan.b, plan.options.team);
  const auto locate = [&](int pass) {
    const auto [cell, shift] = chunks.cell(thread, pass);
    return access.locate(cell, shift, true, plan.described_row(pass));
  };
  // A gathered view may read a table, and the compiler cannot share one such read across a copy.
  const int batch = ViewData::of(plan.view).address && !plan.original ? 8 : 1;
  // Beside mma.sync's accumulators and fragments, there are no registers for a pointer for each pass, which
  // is what the compiler would carry round a loop. So each pass moves on from the first one's, whose offset
  // it cannot see.
  const ViewData& view = ViewData::of(plan.view);
  Value first;
  if (!plan.b.target().has(Feature::wgmma) && !view.address && chunks.passes() > 2 &&
      chunks.threads % (chunks.tile.columns / chunks.length) == 0) {
    const Value offset = bitcast(locate(0).offset, vector_of(f32, 2));
    first = access.pointer({bitcast(compute_here(plan.b, offset), i64)});
  }
  std::vector<TileAccess::Element> elements;
  for (int pass = 0; pass < chunks.passes(); ++pass) {
    for (int ahead = pass; pass % batch == 0 && ahead < std::min(pass + batch, chunks.passes()); ++ahead)
      elements.push_back(locate(ahead));
    const auto [cell, shift] = chunks.cell(thread, pass);
    const Value to = Unchecked::at(tile, cell.row, cell.column, shift);
    when_wanted(plan.b, chunks.has_chunk(thread, pass), [&] {
      const Value from =
          first.empty() ? access.pointer(elements[pass]) : first + cast(view.row_stride, i64) * shift.row;
      hopper::copy_async(to, from, plan.width, elements[pass].valid, plan.options.access.cache.non_temporal);
    });
  }
}

}  // namespace

void detail::issue_tma(const LoaderPlan& plan, const TileIndex& index, const SharedTile& to,
                       const Value& mbarrier) {
  const Builder& b = plan.b;
  const ViewData& view = ViewData::of(plan.view);
  const int own_rows = plan.stored.rows / plan.sharers();
  const Value zero = b.constant(i32, 0);
  const Value ranks = plan.sharers() > 1 ? plan.group_of(hopper::cluster_rank(b)) : zero;
  const Value first_row = plan.sharers() > 1 ? plan.place_in_group(hopper::cluster_rank(b)) * own_rows : zero;
  const Cell<Value> origin = tma_origin(b, view, plan.stored, index);
  const int box_columns = plan.width / byte_size(view.element());
  for (int column = 0; column < plan.stored.columns; column += box_columns) {
    for (int row = 0; row < own_rows; row += plan.box_rows) {
      // TMA applies the swizzle itself.
      const Value place = to.base() + (first_row + row) * box_columns + column * plan.stored.rows;
      const Cell<Value> corner{origin.row + first_row + row, origin.column + column};
      const bool evict_first = plan.options.access.cache.non_temporal;
      if (view.im2col) {
        const auto [coordinates, offsets] =
            view.im2col->start_of(corner, box_columns, integer(b, index.batch, i32));
        hopper::tma_load_im2col(place, plan.map, coordinates, offsets, mbarrier, ranks, evict_first);
      } else {
        hopper::tma_load(place, plan.map, tma_coordinates(b, view, corner, index.batch), mbarrier, ranks,
                         evict_first);
      }
    }
  }
}

TileLoader::TileLoader(const Builder& b, const MatrixView& view, Shape shape, const LoaderOptions& options,
                       SourceLocation where) {
  const SourceScope scope(b, where);
  plan_ = std::make_shared<const LoaderPlan>(plan_loader(b, scope, view, shape, options));
  require(scope, instruction() == CopyInstruction::tma || plan_->chunks().passes() <= max_passes,
          "a tile of {}×{} takes {} loads of {} bytes in each thread, and the limit is {}.\n  Use more "
          "threads, or a smaller tile.",
          shape.rows, shape.columns, plan_->chunks().passes(), width(), max_passes);
}

CopyInstruction TileLoader::instruction() const { return plan_->instruction; }
int TileLoader::width() const { return plan_->width; }
const SharedFormat& TileLoader::format() const { return plan_->format; }
int TileLoader::copied_bytes() const {
  return plan_->stored.rows * plan_->stored.columns * byte_size(format().element);
}

int TileLoader::copies() const {
  return is_async() && instruction() != CopyInstruction::tma
             ? plan_->chunks().count() / plan_->chunks().threads
             : 0;
}

std::vector<Value> TileLoader::fetch(const TileIndex& index, SourceLocation where) const {
  const Builder& b = plan_->b;
  const SourceScope scope(b, where);
  require(scope, !is_async(),
          "this loader copies asynchronously, so it has nothing to fetch.\n  Use `start`, or set `method` to "
          "`registers`.");
  const TileAccess access(b, ViewData::of(plan_->view), plan_->stored, index, plan_->options.access);
  const Chunks chunks = plan_->chunks();
  const Value thread = member_of(b, plan_->options.team);
  std::vector<Value> fetched;
  for (int pass = 0; pass < chunks.passes(); ++pass) {
    const auto [cell, shift] = chunks.cell(thread, pass);
    fetched.push_back(
        access.load(access.locate(cell, shift, chunks.has_chunk(thread, pass), plan_->described_row(pass)),
                    chunks.length));
  }
  return fetched;
}

void TileLoader::commit(const std::vector<Value>& fetched, const SharedTile& to, SourceLocation where) const {
  const Builder& b = plan_->b;
  const SourceScope scope(b, where);
  check_tile(scope, *plan_, to);
  const Chunks chunks = plan_->chunks();
  require(scope,
          !is_async() && std::ssize(fetched) == chunks.passes() &&
              fetched[0].type() == vector_of(format().element, chunks.length),
          "`commit` takes what the same loader's `fetch` gave.");
  const SharedTile tile = as_stored(to);
  const Value thread = member_of(b, plan_->options.team);
  for (int pass = 0; pass < chunks.passes(); ++pass) {
    const auto [cell, shift] = chunks.cell(thread, pass);
    b.store_if(chunks.has_chunk(thread, pass), Unchecked::at(tile, cell.row, cell.column, shift),
               fetched[pass]);
  }
}

void TileLoader::start(const TileIndex& index, const SharedTile& to, const Value& mbarrier,
                       SourceLocation where) const {
  const Builder& b = plan_->b;
  const SourceScope scope(b, where);
  require(scope, is_async(),
          "this loader goes through registers.\n  Use `fetch` and `commit`, or set `method` to `async`.");
  check_tile(scope, *plan_, to);
  if (instruction() == CopyInstruction::tma) {
    require(scope, !mbarrier.empty(),
            "this loader uses TMA, so `start` needs an mbarrier.\n  Use a `Pipeline`, or set `width` for "
            "cp.async.");
    return b.when(plan_->options.team.thread(b) == 0, [&] { issue_tma(*plan_, index, to, mbarrier); });
  }
  const TileAccess access(b, ViewData::of(plan_->view), plan_->stored, index, plan_->options.access);
  if (instruction() == CopyInstruction::copy_async) return copy_async(*plan_, access, as_stored(to));
  copy_to_lds(*plan_, access, as_stored(to));
}

TileStrip TileLoader::row(const Operand& index, const Operand& batch, const Operand& shift) const {
  TileStrip strip{*this, Axis::column, index, batch, shift};
  if (const ViewData& view = ViewData::of(plan_->view); view.describe_row && !view.transposed)
    strip.loader.plan_ = with_rows_described(plan_, {index, 0, batch, {}, {shift, 0}});
  return strip;
}
TileStrip TileLoader::column(const Operand& index, const Operand& batch, const Operand& shift) const {
  TileStrip strip{*this, Axis::row, index, batch, shift};
  if (const ViewData& view = ViewData::of(plan_->view); view.describe_row && view.transposed)
    strip.loader.plan_ = with_rows_described(plan_, {0, index, batch, {}, {0, shift}});
  return strip;
}

}  // namespace wavesmith
