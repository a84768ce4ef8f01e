// `dot`, and the pipelined loop that feeds it.

#include "tile_dot.hpp"

#include <fmt/core.h>

#include "tile_values.hpp"
#include "wavesmith/tile/dot.hpp"

namespace wavesmith::python {
namespace {

DotOperand dot_operand(nb::handle object) {
  if (nb::isinstance<SharedTile>(object)) return {nb::cast<SharedTile>(object), python_line()};
  if (const std::optional<TileArgument> tile = to_tile_argument(object)) return {tile->tile, tile->where};
  throw Error(python_line(),
              fmt::format("`dot` multiplies Tiles and SharedTiles, not {}.\n  `load` one first.",
                          type_name_of(object)));
}

Tile python_dot(nb::handle a, nb::handle b, const std::optional<TileArgument>& accumulator, bool tf32) {
  if (accumulator) return dot(dot_operand(a), dot_operand(b), *accumulator, {tf32});
  return dot(dot_operand(a), dot_operand(b), DotOptions{tf32});
}

nb::object record_pipelined(nb::handle steps, const std::vector<TileSequence>& sequences, int stages) {
  std::optional<Steps> range = to_steps(steps);
  if (!range) range = {Operand(0, python_line()), operand_for("the number of steps", steps)};
  const PythonBuilder b = current_builder();
  return repeated_block("pipelined", b.blocks, [=, steps = *range](Block& block) {
    const auto body = [&](const Value& step, const std::vector<SharedTile>& tiles) {
      block.body(step, tiles);
    };
    pipelined(b, steps, sequences, stages, body, block.where());
  });
}

}  // namespace

void bind_dot(nb::module_& m) {
  m.def("dot", &python_dot, "a"_a.none(), "b"_a.none(), "acc"_a = nb::none(), nb::kw_only(), "tf32"_a = false,
        nb::sig(
            "def dot(a: wavesmith._tuples.TileLike | SharedTile, b: wavesmith._tuples.TileLike | SharedTile, "
            "acc: wavesmith._tuples.TileLike | None = None, *, tf32: bool = False) -> Tile"),
        "a[M, K] b[K, N] + acc, summed in f32, or in i32 for i8 and in f64 for f64.");
  const nb::class_<TileSequence> sequence(m, "TileSequence",
                                          "The tiles that a pipelined loop takes from one tensor.");
  m.def("tiles", located(&tiles), "tensor"_a, "index"_a, "shape"_a,
        "`index` is as for `load`, with None for the axis that the steps count.");
  m.def("pipelined", &record_pipelined, "steps"_a, "sequences"_a, "stages"_a = 3,
        nb::sig("def pipelined(steps: wavesmith._tuples.Operand | tuple[wavesmith._tuples.Operand, "
                "wavesmith._tuples.Operand], sequences: collections.abc.Sequence[TileSequence], stages: int "
                "= 3) -> "
                "collections.abc.Iterator[tuple[Value, list[SharedTile]]]"),
        "`for step, (a, b) in ...` loads later steps' tiles while its body computes. `steps` is a count, or "
        "(begin, end).");
}

}  // namespace wavesmith::python
