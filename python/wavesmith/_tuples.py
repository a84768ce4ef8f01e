"""The small structs of the C++ API, as named tuples. Wherever one is taken, a plain tuple will do."""

from typing import Any, NamedTuple, TypeAlias

from wavesmith._core import Axis, Tile, TileVar, Value, Var

Operand: TypeAlias = Value | Var | int | float
TileLike: TypeAlias = Tile | TileVar
TileOperand: TypeAlias = TileLike | Operand
TensorIndex: TypeAlias = TileOperand | tuple[TileOperand, ...]


class Shape(NamedTuple):
    rows: int
    columns: int


class MmaShape(NamedTuple):
    m: int
    n: int
    k: int


class Cell(NamedTuple):
    """An element of a tile: ints on the host, and i32 Values in a kernel."""

    row: Any
    column: Any


class Place(NamedTuple):
    """Where an element is kept: ints on the host, and i32 Values in a kernel."""

    thread: Any
    slot: Any


class Steps(NamedTuple):
    begin: Operand
    end: Operand


class TileIndex(NamedTuple):
    """A tile of a view. Rows and columns count whole tiles, and `shift` counts elements."""

    row: Operand
    column: Operand
    batch: Operand = 0
    inside: Axis | None = None
    shift: tuple[Operand, Operand] = (0, 0)


TileIndexLike: TypeAlias = TileIndex | tuple[Operand, Operand] | tuple[Operand, Operand, Operand]
