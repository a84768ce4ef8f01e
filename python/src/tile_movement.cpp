// Views, loaders and pipelines: how tiles move between global memory and the block.

#include <nanobind/typing.h>

#include "tile_casters.hpp"
#include "wavesmith/tile/im2col.hpp"
#include "wavesmith/tile/staged_store.hpp"
#include "wavesmith/tile/tile_queue.hpp"

namespace wavesmith::python {
namespace {

ElementAddress returned_address(nb::handle result) {
  if (!nb::isinstance<nb::tuple>(result) || nb::len(result) != 2) {
    return {operand_for("the address, if it is not a pair (offset, valid),", result)};
  }
  return {operand_for("the offset", result[0]), operand_for("whether the element is valid", result[1])};
}

MatrixView gathered_view(const Operand& data, const nb::callable& address, int run, int alignment,
                         std::optional<std::int64_t> limit) {
  nb::module_::import_("wavesmith._objects").attr("note_address_function")(address);
  // Helpers copy the view on a fiber's stack, where Python's reference counts are best left alone.
  const auto held = std::make_shared<nb::object>(address);
  const auto call = [held](const Value& row, const Value& column) {
    return call_python(*held, returned_address, row, column);
  };
  return MatrixView::gathered(value_of(data), call, {run, alignment, limit}, python_line());
}

void bind_views(nb::module_& m) {
  const auto run = "run"_a = ViewPromises().run;
  const auto alignment = "alignment"_a = ViewPromises().alignment;
  const auto limit = "limit"_a = nb::none();
  nb::class_<MatrixView>(
      m, "MatrixView", "A matrix in global memory. Elements outside it read as zero, and are never written.")
      .def(
          "__init__",
          [](MatrixView* self, const TensorParam& tensor) { new (self) MatrixView(tensor, python_line()); },
          "tensor"_a)
      .def(
          "__init__",
          [](MatrixView* self, const TensorParam& tensor, const std::vector<Operand>& leading) {
            new (self) MatrixView(tensor, leading, python_line());
          },
          "tensor"_a, "leading"_a)
      .def_static(
          "strided",
          [](const Operand& data, const Operand& rows, const Operand& columns, const Operand& row_stride,
             int run, int alignment, std::optional<std::int64_t> limit) {
            return MatrixView::strided(value_of(data), rows, columns, row_stride, {run, alignment, limit});
          },
          "data"_a, "rows"_a, "columns"_a, "row_stride"_a, nb::kw_only(), run, alignment, limit)
      .def_static(
          "gathered", &gathered_view, "data"_a, "address"_a, nb::kw_only(), run, alignment, limit,
          nb::sig(
              "def gathered(data: wavesmith._tuples.Operand, address: collections.abc.Callable[[Value, "
              "Value], "
              "wavesmith._tuples.Operand | tuple[wavesmith._tuples.Operand, wavesmith._tuples.Operand]], *, "
              "run: int = 1, alignment: int = 0, limit: int | None = None) -> MatrixView"),
          "address(row, column) gives an element's offset from `data`, or (offset, valid).")
      .def("transposed", &MatrixView::transposed);
  m.def("narrow_view", [](const MatrixView& view) { return narrow_view(view, python_line()); }, "view"_a);

  const AccessOptions usual;
  nb::class_<AccessOptions>(m, "AccessOptions")
      .def(nb::init<int, amd::CachePolicy, std::uint32_t>(), nb::kw_only(), "max_bytes"_a = usual.max_bytes,
           "cache"_a = usual.cache, "out_of_range"_a = usual.out_of_range);
  m.def(
      "load_tile",
      [](const Builder& b, const AnyView& from, const TileIndex& index, const RegisterTile& like,
         AccessOptions options) { return load_tile(b, from, index, like, options, python_line()); },
      "b"_a, "from_"_a, "index"_a, "like"_a, "options"_a = usual);
  m.def(
      "load_row",
      [](const Builder& b, const AnyView& from, const TileIndex& index, const RegisterTile& like) {
        return load_row(b, from, index, like, python_line());
      },
      "b"_a, "from_"_a, "index"_a, "like"_a);
  m.def(
      "store_tile",
      [](const Builder& b, const AnyView& to, const TileIndex& index, const RegisterTile& tile,
         AccessOptions options) { store_tile(b, to, index, tile, options, python_line()); },
      "b"_a, "to"_a, "index"_a, "tile"_a, "options"_a = usual);
  m.def(
      "store_tile",
      [](const Builder& b, const AnyView& to, const TileIndex& index, const SharedTile& tile, Team team,
         AccessOptions options) { store_tile(b, to, index, tile, team, options, python_line()); },
      "b"_a, "to"_a, "index"_a, "tile"_a, "team"_a = Team(), "options"_a = usual);
}

void bind_loader(nb::module_& m) {
  nb::enum_<CopyMethod>(m, "CopyMethod")
      .value("automatic", CopyMethod::automatic)
      .value("registers", CopyMethod::registers)
      .value("async_", CopyMethod::async);
  nb::enum_<CopyInstruction>(m, "CopyInstruction")
      .value("load", CopyInstruction::load)
      .value("buffer_load", CopyInstruction::buffer_load)
      .value("buffer_load_to_lds", CopyInstruction::buffer_load_to_lds)
      .value("global_load_to_lds", CopyInstruction::global_load_to_lds)
      .value("copy_async", CopyInstruction::copy_async)
      .value("tma", CopyInstruction::tma);
  nb::class_<Multicast>(m, "Multicast", "Groups of a Hopper cluster's blocks that want the same tiles.")
      .def(nb::init<int, int>(), "blocks"_a = 1, "stride"_a = 1);
  nb::class_<TileStrip>(m, "TileStrip", "The tiles that a pipeline takes from one loader.")
      .def_rw("lags", &TileStrip::lags, "Whether each step takes the tile of the step before.");

  nb::class_<TileLoader>(m, "TileLoader", "Brings tiles of one shape from a view into shared memory.")
      .def(
          "__init__",
          [](TileLoader* self, const Builder& b, const AnyView& view, Shape shape, CopyMethod method,
             std::optional<int> width, AccessOptions access, Team team, std::optional<int> swizzle_bytes,
             Multicast multicast) {
            new (self) TileLoader(b, view, shape, {method, width, access, team, swizzle_bytes, multicast},
                                  python_line());
          },
          "b"_a, "view"_a, "shape"_a, nb::kw_only(), "method"_a = CopyMethod::automatic,
          "width"_a = nb::none(), "access"_a = AccessOptions(), "team"_a = Team(),
          "swizzle_bytes"_a = nb::none(), "multicast"_a = Multicast())
      .def_prop_ro("instruction", &TileLoader::instruction)
      .def_prop_ro("is_async", &TileLoader::is_async)
      .def_prop_ro("width", &TileLoader::width)
      .def_prop_ro("format", &TileLoader::format)
      .def_prop_ro("copied_bytes", &TileLoader::copied_bytes)
      .def_prop_ro("copies", &TileLoader::copies)
      .def("fetch", located(&TileLoader::fetch), "index"_a)
      .def(
          "commit",
          [](const TileLoader& loader, const std::vector<Operand>& fetched, const SharedTile& to) {
            loader.commit(values_of(fetched), to, python_line());
          },
          "fetched"_a, "to"_a)
      .def(
          "start",
          [](const TileLoader& loader, const TileIndex& index, const SharedTile& to,
             const std::optional<Operand>& mbarrier) {
            loader.start(index, to, value_of(mbarrier), python_line());
          },
          "index"_a, "to"_a, "mbarrier"_a = nb::none())
      .def("row", &TileLoader::row, "index"_a, "batch"_a = 0, "shift"_a = 0)
      .def("column", &TileLoader::column, "index"_a, "batch"_a = 0, "shift"_a = 0);
}

using Strips = std::vector<TileStrip>;
using Loaders = std::vector<TileLoader>;
using ReadStep = nb::typed<nb::callable, nb::any(nb::typed<nb::list, SharedTile>)>;
using ComputeStep = nb::typed<nb::callable, nb::ellipsis, nb::object>;

void run_python_ping_pong(const WithBlocks<Pipeline>& pipeline, const Steps& steps, const Strips& strips,
                          const ReadStep& read, const ComputeStep& compute, bool compute_reads) {
  const auto keep = [](nb::handle result) { return nb::borrow(result); };
  const CallbackLoop loop(pipeline.blocks, nb::make_tuple(read, compute));
  nb::object fragments;
  const StepBody first_half = [&](const std::vector<SharedTile>& tiles) {
    fragments = call_python(read, keep, tiles);
  };
  const auto second_half = [&](const auto&... tiles) {
    run_callback([&] { compute(fragments, tiles...); });
    loop.end_pass();
  };
  if (compute_reads)
    return pipeline.run_ping_pong(steps, strips, first_half, StepBody(second_half), python_line());
  pipeline.run_ping_pong(steps, strips, first_half, Builder::Body(second_half), python_line());
}

void bind_pipeline(nb::module_& m) {
  using Held = WithBlocks<Pipeline>;
  nb::class_<Held>(m, "Pipeline",
                   "A ring of `stages` tiles for each loader. Make it outside any loop or branch.")
      .def(
          "__init__",
          [](Held* self, const PythonBuilder& b, const Loaders& loaders, int stages) {
            new (self) Held{Pipeline(b, loaders, stages, python_line()), b.blocks};
          },
          "b"_a, "loaders"_a, "stages"_a)
      .def(
          "run",
          [](const Held& pipeline, const Steps& steps, const Strips& strips) {
            return repeated_block("run", pipeline.blocks, [=](Block& block) {
              pipeline.run(
                  steps, strips, [&](const std::vector<SharedTile>& tiles) { block.body(tiles); },
                  block.where());
            });
          },
          "steps"_a, "strips"_a,
          nb::sig("def run(self, steps: tuple[wavesmith._tuples.Operand, wavesmith._tuples.Operand], strips: "
                  "collections.abc.Sequence[TileStrip]) -> collections.abc.Iterator[list[SharedTile]]"),
          "`for tiles in ...` records a step's work, once for each of the loops that the pipeline needs.")
      .def(
          "step", [](const Held& pipeline) { return pipeline.step(python_line()); },
          "Inside a body: the step whose tiles it has.")
      .def("run_ping_pong", &run_python_ping_pong, "steps"_a, "strips"_a, "read"_a, "compute"_a,
           nb::kw_only(), "compute_reads"_a = false,
           "For AMD. `read` gets a step's tiles, and `compute` gets what `read` returned. With "
           "`compute_reads` it gets the tiles after that.");
}

void bind_split_pipeline(nb::module_& m) {
  using namespace hopper;
  using Held = WithBlocks<SplitPipeline>;
  nb::enum_<StepEnd>(m, "StepEnd")
      .value("in_flight", StepEnd::in_flight)
      .value("finished", StepEnd::finished);
  nb::class_<Held>(m, "SplitPipeline",
                   "A ring for specialised warps: one thread produces, and a team consumes.")
      .def(
          "__init__",
          [](Held* self, const PythonBuilder& b, const Loaders& loaders, int stages, Team consumers) {
            new (self) Held{SplitPipeline(b, loaders, stages, consumers, python_line()), b.blocks};
          },
          "b"_a, "loaders"_a, "stages"_a, "consumers"_a)
      .def(
          "produce",
          [](const Held& pipeline, const Steps& steps, const Strips& strips) {
            pipeline.produce(steps, strips, python_line());
          },
          "steps"_a, "strips"_a)
      .def(
          "step", [](const Held& pipeline) { return pipeline.step(python_line()); },
          "Inside the body of `consume`: the step whose tiles it has.")
      .def("drain", [](const Held& pipeline) { pipeline.drain(python_line()); })
      .def(
          "consume",
          [](const Held& pipeline, const Steps& steps, StepEnd end) {
            return repeated_block("consume", pipeline.blocks, [=](Block& block) {
              pipeline.consume(
                  steps, [&](const std::vector<SharedTile>& tiles) { block.body(tiles); }, end,
                  block.where());
            });
          },
          "steps"_a, "end"_a = StepEnd::in_flight,
          nb::sig("def consume(self, steps: tuple[wavesmith._tuples.Operand, wavesmith._tuples.Operand], "
                  "end: StepEnd = ...) -> collections.abc.Iterator[list[wavesmith._core.SharedTile]]"))
      .def(
          "in_turn",
          [](const Held& pipeline, const Steps& steps) {
            return branch_block("in_turn", pipeline.blocks, [=](Block& block) {
              pipeline.in_turn(steps, [&] { block.body(); }, block.where());
            });
          },
          "steps"_a,
          nb::sig("def in_turn(self, steps: tuple[wavesmith._tuples.Operand, wavesmith._tuples.Operand]) -> "
                  "contextlib.AbstractContextManager[None]"));
}

void bind_tile_queue(nb::module_& m) {
  using namespace hopper;
  const QueueOptions usual;
  nb::class_<TileQueue>(m, "TileQueue",
                        "A ring of tiles, which one thread pushes and the consumers pop by hand.")
      .def(
          "__init__",
          [](TileQueue* self, const Builder& b, const TensorParam& tensor, Shape shape, int stages,
             Team consumers, int note_length, bool evict_first) {
            new (self)
                TileQueue(b, tensor, shape, {stages, consumers, note_length, evict_first}, python_line());
          },
          "b"_a, "tensor"_a, "shape"_a, nb::kw_only(), "stages"_a = usual.stages,
          "consumers"_a = usual.consumers, "note_length"_a = usual.note_length, "evict_first"_a = false)
      .def(
          "push",
          [](TileQueue& queue, const std::vector<Operand>& corner, const std::optional<Operand>& note) {
            queue.push(corner, value_of(note), python_line());
          },
          "corner"_a, "note"_a = nb::none())
      .def("push_note", &TileQueue::push_note, "note"_a)
      .def("front", located(&TileQueue::front))
      .def("note", located(&TileQueue::note))
      .def("pop", located(&TileQueue::pop));
  nb::class_<Turns>(m, "Turns", "Makes a team's warpgroups take turns on the tensor cores.")
      .def(
          "__init__",
          [](Turns* self, const Builder& b, Team team) { new (self) Turns(b, team, python_line()); }, "b"_a,
          "team"_a)
      .def("take", located(&Turns::take))
      .def("pass_", located(&Turns::pass))
      .def("finish", located(&Turns::finish));
}

std::vector<Operand> returned_corner(nb::handle result) {
  if (!nb::isinstance<nb::tuple>(result) && !nb::isinstance<nb::list>(result))
    throw Error(python_line(), "`corner` must return a list or a tuple, not " + type_name_of(result) + ".");
  std::vector<Operand> corner;
  for (const nb::handle coordinate : result) corner.push_back(operand_for("a coordinate", coordinate));
  return corner;
}

// It is no subclass of TileQueue here, since it lacks `push`.
void bind_gather_queue(nb::module_& m) {
  using namespace hopper;
  using RowFunction = nb::typed<nb::callable, nb::object(Value)>;
  const QueueOptions usual;
  nb::class_<GatherQueue>(m, "GatherQueue", "A queue of tiles that the first warpgroup gathers row by row.")
      .def(
          "__init__",
          [](GatherQueue* self, const Builder& b, const TensorParam& tensor, Shape shape, int stages,
             Team consumers, int note_length, std::optional<Scalar> element, int box_rows, bool is_for_wgmma,
             bool evict_first) {
            new (self) GatherQueue(b, tensor, shape, {stages, consumers, note_length, evict_first},
                                   {element, box_rows, is_for_wgmma, evict_first}, python_line());
          },
          "b"_a, "tensor"_a, "shape"_a, nb::kw_only(), "stages"_a = usual.stages,
          "consumers"_a = usual.consumers, "note_length"_a = usual.note_length, "element"_a = nb::none(),
          "box_rows"_a = 0, "is_for_wgmma"_a = true, "evict_first"_a = false)
      .def(
          "push_rows",
          [](GatherQueue& queue, const RowFunction& address, const Operand& columns,
             const std::optional<Operand>& note) {
            queue.push_rows([&](const Value& row) { return call_python(address, returned_address, row); },
                            columns, value_of(note), python_line());
          },
          "address"_a, "columns"_a, "note"_a = nb::none(),
          "address(row) gives a row's offset in the tensor, or (offset, valid).")
      .def(
          "push_boxes",
          [](GatherQueue& queue, const RowFunction& corner, const std::optional<Operand>& note) {
            queue.push_boxes([&](const Value& row) { return call_python(corner, returned_corner, row); },
                             value_of(note), python_line());
          },
          "corner"_a, "note"_a = nb::none(),
          "corner(row) gives the coordinates of the box that starts there.")
      .def("push_note", &GatherQueue::push_note, "note"_a)
      .def("front", [](const GatherQueue& queue) { return queue.front(python_line()); })
      .def("note", [](const GatherQueue& queue) { return queue.note(python_line()); })
      .def("pop", [](GatherQueue& queue) { queue.pop(python_line()); });
}

RegisterTile returned_tile(nb::handle result) {
  if (nb::isinstance<RegisterTile>(result)) return nb::cast<RegisterTile>(result);
  throw Error(python_line(), "`convert` must return a RegisterTile, not " + type_name_of(result) + ".");
}

void bind_staged_store(nb::module_& m) {
  using namespace hopper;
  using Convert = nb::typed<nb::callable, RegisterTile(RegisterTile)>;
  nb::class_<StagedStore>(m, "StagedStore", "Stores the sums of a wgmma Mma through shared memory.")
      .def(
          "__init__",
          [](StagedStore* self, const Builder& b, Scalar element, Team team, int buffers) {
            new (self) StagedStore(b, element, team, buffers, python_line());
          },
          "b"_a, "element"_a, "team"_a, "buffers"_a = 2)
      .def(
          "prefetch",
          [](const StagedStore& staged, const AnyView& to, const Layout& layout) {
            staged.prefetch(to, layout, python_line());
          },
          "to"_a, "layout"_a)
      .def(
          "store",
          [](const StagedStore& staged, const AnyView& to, const TileIndex& index, const RegisterTile& tile,
             const Convert& convert) {
            const auto call = [&](const RegisterTile& part) {
              return call_python(convert, returned_tile, part);
            };
            staged.store(to, index, tile, call, python_line());
          },
          "to"_a, "index"_a, "tile"_a, "convert"_a)
      .def("drain", located(&StagedStore::drain))
      .attr("buffer_bytes") = StagedStore::buffer_bytes;
}

void bind_im2col(nb::module_& m) {
  using namespace hopper;
  nb::class_<FilterAxis>(m, "FilterAxis", "How a convolution's filter moves along one axis.")
      .def(nb::init<int, int, int, int, int>(), "taps"_a = 1, "stride"_a = 1, "dilation"_a = 1,
           "pad_before"_a = 0, "pad_after"_a = 0)
      .def_ro("taps", &FilterAxis::taps)
      .def_ro("stride", &FilterAxis::stride)
      .def_ro("dilation", &FilterAxis::dilation)
      .def_ro("pad_before", &FilterAxis::pad_before)
      .def_ro("pad_after", &FilterAxis::pad_after);
  m.def(
      "im2col_view",
      [](const TensorParam& images, int channels, const std::vector<FilterAxis>& spatial) {
        return im2col_view(images, {channels, spatial}, python_line());
      },
      "images"_a, "channels"_a, "spatial"_a);
}

}  // namespace

void bind_tile_movement(nb::module_& m) {
  bind_views(m);
  bind_loader(m);
  bind_pipeline(m);
  nb::module_ hopper = m.def_submodule("hopper");
  bind_split_pipeline(hopper);
  bind_tile_queue(hopper);
  bind_gather_queue(hopper);
  bind_staged_store(hopper);
  bind_im2col(hopper);
}

}  // namespace wavesmith::python
