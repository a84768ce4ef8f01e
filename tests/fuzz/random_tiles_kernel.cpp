// Builds the kernel that a recipe describes.
#include "fuzz/random_tiles.hpp"

namespace wavesmith::test {
namespace {

class TileKernel {
 public:
  TileKernel(const Target& target, const TileRecipe& recipe)
      : recipe_(recipe), b_("random_tiles", target, {.threads = recipe.threads}) {
    if (recipe.place_of_a == PlaceOfA::shared || recipe.place_of_a == PlaceOfA::product)
      loaders_.emplace_back(b_, a_view_, Shape{tile_.m, tile_.k}, recipe.a.loader);
    loaders_.emplace_back(b_, view_of(w_, recipe.w), Shape{tile_.n, tile_.k}, recipe.w.loader);
    if (recipe.place_of_a == PlaceOfA::product) make_identity();
    if (recipe.is_split()) {
      split_.emplace(b_, loaders_, recipe.stages, team_);
    } else if (recipe.loop != Loop::plain) {
      pipeline_.emplace(b_, loaders_, recipe.stages);
    }
    if (recipe.store == Store::staged) staged_.emplace(b_, recipe.output, team_, recipe.stages - 1);
  }

  Kernel build() {
    if (split_) {
      b_.when(
          b_.wave_id() < 4, [&] { b_.when(b_.thread_id() == 0, [&] { produce(); }); }, [&] { compute(); });
    } else {
      compute();
    }
    return b_.finish();
  }

 private:
  using Loop = TileRecipe::Loop;
  using PlaceOfA = TileRecipe::PlaceOfA;
  using Sums = TileRecipe::Sums;
  using Store = TileRecipe::Store;
  using Tiles = std::vector<SharedTile>;

  [[nodiscard]] TensorParam tensor(std::string_view name, Scalar element, int rank,
                                   const TileRecipe::Matrix& matrix) const {
    return b_.tensor_param(
        name, {.element = element,
               .rank = rank,
               .contiguous_axis = rank - (matrix.transposed ? 2 : 1),
               .alignment = std::min(recipe_.run * byte_size(element), 16),
               .extent_multiple = recipe_.run,
               .max_pitch = matrix.promises_limit ? std::optional<std::int64_t>(1 << 18) : std::nullopt});
  }

  static MatrixView view_of(const TensorParam& tensor, const TileRecipe::Matrix& matrix) {
    if (matrix.view == TileRecipe::View::tensor) return tensor;
    const Value& rows = tensor.extents[matrix.transposed ? 1 : 0];
    const Value& columns = tensor.extents[matrix.transposed ? 0 : 1];
    const Value& stride = tensor.strides[matrix.transposed ? 1 : 0];
    ViewPromises promises{tensor.format.extent_multiple, tensor.format.alignment};
    if (matrix.promises_limit) promises.limit = matrix.view == TileRecipe::View::strided ? 1 << 18 : 1 << 26;
    const auto address = [=](const Value& row, const Value& column) {
      return ElementAddress{row * stride + column, row < rows && column < columns};
    };
    const MatrixView stored = matrix.view == TileRecipe::View::strided
                                  ? MatrixView::strided(tensor.data, rows, columns, stride, promises)
                                  : MatrixView::gathered(tensor.data, address, promises);
    return matrix.transposed ? stored.transposed() : stored;
  }

  void make_identity() {
    const SharedTile& identity =
        identity_.emplace(b_, "identity", SharedFormat{recipe_.input, {tile_.k, tile_.k}});
    b_.for_range(b_.thread_id(), tile_.k * tile_.k, recipe_.threads, [&](const Value& i) {
      b_.store(identity.at(i / tile_.k, i % tile_.k),
               cast(cast(i / tile_.k == i % tile_.k, f32), recipe_.input));
    });
    publish_writes();
  }

  void publish_writes() const {
    if (b_.target().has(Feature::wgmma)) hopper::fence_async_proxy(b_);
    b_.barrier();
  }

  [[nodiscard]] std::vector<TileStrip> strips(const TileWork& work) const {
    std::vector<TileStrip> result;
    if (loaders_.size() == 2) result.push_back(loaders_.front().row(work.row));
    result.push_back(loaders_.back().row(work.column));
    return result;
  }

  void produce() const {
    schedule_.for_each([&](const TileWork& work) { split_->produce(work.steps, strips(work)); });
  }

  void compute() const {
    schedule_.for_each([&](const TileWork& work) {
      const auto finish_piece = [&] {
        schedule_.when_complete(work, multiply(work), [&](const RegisterTile& total) { store(work, total); });
      };
      split_ ? split_->in_turn(work.steps, finish_piece) : finish_piece();
    });
    if (staged_) staged_->drain();
  }

  // One stage, filled by hand.
  void run_plain_loop(const TileWork& work, const StepBody& body) const {
    Tiles tiles;
    for (const TileLoader& loader : loaders_) tiles.emplace_back(b_, "tile", loader.format());
    b_.for_range(work.steps.begin, work.steps.end, [&](const Value& step) {
      for (std::size_t i = 0; i < loaders_.size(); ++i) {
        const TileIndex index{i + 1 == loaders_.size() ? work.column : work.row, step};
        if (loaders_[i].is_async()) {
          loaders_[i].start(index, tiles[i]);
        } else {
          loaders_[i].commit(loaders_[i].fetch(index), tiles[i]);
        }
      }
      if (!b_.target().is_amd()) b_.barrier();  // The copies must land before the fence.
      publish_writes();
      body(tiles);
      if (b_.target().has(Feature::wgmma) && !recipe_.mma.instruction) hopper::wgmma_wait(b_, 0);
      b_.barrier();
    });
  }

  [[nodiscard]] RegisterTile load_a(const TileWork& work, const Operand& step) const {
    return load_tile(b_, a_view_, {work.row, step}, mma_.operand());
  }

  [[nodiscard]] RegisterTile a_in_registers(const TileWork& work, const Value& step,
                                            const Tiles& tiles) const {
    if (recipe_.place_of_a == PlaceOfA::loaded) return load_a(work, step);
    if (recipe_.place_of_a == PlaceOfA::computed) {
      return map_cells(mma_.operand(), {work.row * tile_.m, step * tile_.k},
                       [&](const Value&, const Cell<Value>& cell) {
                         return cast(cast(element_of_a(cell.row, cell.column), f32), recipe_.input);
                       });
    }
    const Mma copier(b_, recipe_.input, {tile_.m, tile_.k, tile_.k}, recipe_.mma);
    Accumulator copy = copier.multiply(tiles.front(), identity_.value());
    return cast(copier.finish(copy), recipe_.input);
  }

  [[nodiscard]] RegisterTile multiply(const TileWork& work) const {
    const bool carries = recipe_.sums == Sums::carried;
    std::optional<Accumulator> carried = carries ? std::optional(mma_.zeros()) : std::nullopt;
    Var total = b_.var(b_.constant(vector_of(f32, mma_.layout().slots()), 0));
    const auto add = [&](const auto& a, const SharedTile& w) {
      if (carried) return mma_.accumulate(*carried, a, w);
      const bool restarts = recipe_.sums == Sums::restarted_each_step;
      Accumulator sums = restarts ? mma_.starting_from({mma_.layout(), team_, total}) : mma_.multiply(a, w);
      if (restarts) mma_.accumulate(sums, a, w);
      total = restarts ? mma_.finish(sums).values : total + mma_.finish(sums).values;
    };
    Var step = b_.var(work.steps.begin);
    std::optional<Var> next_a;
    if (recipe_.place_of_a == PlaceOfA::fetched_ahead) next_a.emplace(b_.var(load_a(work, step).values));
    const StepBody body = [&](const Tiles& tiles) {
      if (recipe_.place_of_a == PlaceOfA::shared) {
        add(tiles.front(), tiles.back());
      } else if (next_a) {
        add(mma_.operand().with(*next_a), tiles.back());
        *next_a = load_a(work, step + 1).values;
      } else {
        add(a_in_registers(work, step, tiles), tiles.back());
      }
      step += 1;
    };

    if (split_) {
      split_->consume(work.steps, body, carries ? hopper::StepEnd::in_flight : hopper::StepEnd::finished);
    } else if (!pipeline_) {
      run_plain_loop(work, body);
    } else if (recipe_.loop == Loop::ping_pong) {
      Mma::Fragments fragments;
      pipeline_->run_ping_pong(
          work.steps, strips(work), [&](const Tiles& tiles) { fragments = mma_.read(tiles[0], tiles[1]); },
          [&] { mma_.accumulate(carried.value(), fragments); });
    } else {
      pipeline_->run(work.steps, strips(work), body);
    }
    return carried ? mma_.finish(*carried) : RegisterTile{mma_.layout(), team_, total};
  }

  void store(const TileWork& work, const RegisterTile& total) const {
    const TileIndex index{work.row, work.column, work.batch};
    if (staged_)
      return staged_->store(c_, index, total,
                            [&](const RegisterTile& part) { return cast(part, recipe_.output); });
    const RegisterTile result = cast(total, recipe_.output);
    if (recipe_.store != Store::through_shared)
      return store_tile(b_, c_, index, recipe_.store == Store::long_runs ? with_long_runs(result) : result);
    const SharedTile tile(b_, "result", {recipe_.output, {tile_.m, tile_.n}, recipe_.c.transposed});
    for (int slot = 0; slot < result.slots(); ++slot) {
      const Cell<Value> cell = result.layout.element_at(team_.thread(b_), b_.constant(i32, 0));
      b_.store(tile.at(cell.row, cell.column, result.layout.element_at(0, slot)), result.values[slot]);
    }
    team_.sync(b_);
    store_tile(b_, c_, index, tile, team_);
    team_.sync(b_);
  }

  const TileRecipe& recipe_;
  MmaShape tile_ = recipe_.tile;
  Team team_ = recipe_.mma.team;
  Builder b_;
  TensorParam a_ = tensor("a", recipe_.input, 2, recipe_.a);
  TensorParam w_ = tensor("w", recipe_.input, 2, recipe_.w);
  TensorParam c_ = tensor("c", recipe_.output, 3, recipe_.c);
  ScheduleWorkspace workspace_{b_.param("counters", pointer_to(i32)),
                               b_.param("partial_sums", pointer_to(f32))};
  MatrixView a_view_ = view_of(a_, recipe_.a);
  Mma mma_{b_, recipe_.input, tile_, recipe_.mma};
  TileSchedule schedule_{
      b_,
      {ceil_div(c_.extents[1], tile_.m), ceil_div(c_.extents[2], tile_.n), ceil_div(w_.extents[1], tile_.k),
       c_.extents[0], recipe_.stages % 2 == 0 ? i32 : i64},
      recipe_.schedule,
      workspace_};
  std::vector<TileLoader> loaders_;
  std::optional<SharedTile> identity_;
  std::optional<Pipeline> pipeline_;
  std::optional<hopper::SplitPipeline> split_;
  std::optional<hopper::StagedStore> staged_;
};

}  // namespace

Kernel build_tile_kernel(const Target& target, const TileRecipe& recipe) {
  return TileKernel(target, recipe).build();
}

}  // namespace wavesmith::test
