"""Branches and loops on the device, which carry the Python names that their bodies assign."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable
from types import CellType
from typing import Any

from wavesmith import _core, _jit_trace
from wavesmith._changes import Change, Snapshot
from wavesmith._core import TileVar, Var
from wavesmith._jit_rewrite import RESULT, Site
from wavesmith._jit_trace import user_error
from wavesmith._jit_values import (
    ABSENT,
    Kind,
    Path,
    Variable,
    are_alike_tuples,
    common_kind,
    describe,
    fitted,
    is_number,
    kind_of,
    leaves,
    placeholder,
    tuple_like,
)
from wavesmith._objects import MISSING, cell_value, is_same
from wavesmith._reach import Names, Reach

# The name under which a conditional expression carries its value.
EXPRESSION = "@expression"

_MOST_REVISIONS = 8


class _MismatchError(Exception):
    """Two things that one variable cannot hold."""

    def __init__(self, one: object, other: object) -> None:
        self.one, self.other = one, other

    def remedy(self) -> str:
        things = (self.one, self.other)
        if any(isinstance(thing, Var | TileVar) for thing in things):
            return "To assign to a Var, write `.value = ...`."
        if any(isinstance(thing, list) for thing in things):
            return "Use a tuple in place of the list."
        if all(map(is_number, things)):
            return (
                f"An integer must fit i64 or u64, and a float {_jit_trace.current().float_type.name}. "
                "For another type, write `b.constant(ws.f64, ...)`."
            )
        if all(is_number(thing) or kind_of(thing) for thing in things):
            return "Give both one type and shape, as with `ws.cast`, or give the new one another name."
        return "The device can choose only among numbers, Values, Tiles, and tuples of those of one length."


def _subject(name: str) -> str:
    return {RESULT: "the function's result", EXPRESSION: "this expression"}.get(name, f"`{name}`")


@dataclasses.dataclass
class Surroundings:
    """The variables that a block mentions."""

    cells: dict[str, CellType]
    # What it may reach through them and through globals, by name.
    roots: list[tuple[object, str]]

    @staticmethod
    def shown_by(function: Any) -> "Surroundings":
        code, module = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        roots = [(cell_value(cell), name) for name, cell in cells.items() if not name.startswith("@")]
        return Surroundings(cells, roots + [(module.get(name), name) for name in code.co_names])

    def snapshot(self, site: Site) -> Snapshot:
        reach = Reach(Names(set(site.attributes), set(site.attributes)))
        for thing, name in self.roots:
            if thing is not math and thing is not sys.modules["wavesmith"]:
                reach.add_object(thing, name)
        return Snapshot(reach.complete())


class _Block:
    """What branches and loops share: the cells, and the check that the body changes no other state."""

    _block: _core._Block | None = None

    def __init__(self, site: Site, around: Surroundings) -> None:
        self._trace = _jit_trace.current()
        self._b = self._trace.builder
        self._site = site
        self.location = (_jit_trace.users_frame().f_code.co_filename, site.line)
        self._all_cells = around.cells
        self._cells = {name: cell for name, cell in around.cells.items() if name in site.assigned}
        self._before = {name: cell_value(cell) for name, cell in self._cells.items()}
        self._live = [name for name in self._cells if name in site.live]
        for name in site.assigned_globals:
            raise user_error(_state_complaint(f"the global `{name}`"))
        self._snapshot = around.snapshot(site)
        self._place = self._trace.open(self)

    def abandon(self) -> None:
        if self._block is not None:
            self._block.abandon()

    def guess_types(self) -> bool:
        return False

    def _bind(self, name: str, thing: object) -> None:
        cell = self._cells[name]
        if thing is not MISSING:
            cell.cell_contents = thing
            self._trace.forget_reason(cell)
        elif cell_value(cell) is not MISSING:
            del cell.cell_contents

    def _is_carried(self, change: Change) -> bool:
        """An inner function may assign one of the cells."""
        cell = self._cells.get(change.text)
        return change.is_name and change.place[0] < 0 and cell is not None and cell_value(cell) is change.new

    def _end_of_body(self) -> dict[str, Any]:
        """What the live names hold, after the checks on the body."""
        self._trace.require_innermost(self)
        for change in self._snapshot.changes([]):
            if not change.filler and not self._is_carried(change):
                raise user_error(_state_complaint(f"`{change.text}`"))
        needed = self._site.live
        for flag, names in self._site.live_after_exit:
            if cell_value(self._all_cells[flag]) is True:
                needed &= names
        return {name: cell_value(self._cells[name]) if name in needed else ABSENT for name in self._live}

    def _drop_dead_names(self) -> None:
        for name in self._cells.keys() - self._site.live:
            self._bind(name, MISSING)


def _state_complaint(state: str) -> str:
    return (
        f"{state} is changed inside this branch or loop. Python does that once, while it records, so it "
        "would not follow the device.\n"
        "  Assign to a local name, which may hold a tuple, or keep a `b.var(...)` there. If it is the same "
        "for every thread and pass, change it outside."
    )


class Branch(_Block):
    """`make_block` is called once the variables exist. Its block has one body, or one for each side."""

    def __init__(
        self,
        site: Site,
        around: Surroundings,
        make_block: Callable[[], _core._Block],
        expected: dict[Path, Kind] | None = None,
    ) -> None:
        super().__init__(site, around)
        self._initial = dict(leaf for name in self._live for leaf in leaves(self._before[name], (name,)))
        kinds = {path: kind for path, leaf in self._initial.items() if (kind := kind_of(leaf))}
        kinds |= (expected or {}) | self._trace.lessons.branches.get(self._place, {})
        self._variables = {
            path: Variable(self._b, kind, self._initial.get(path)) for path, kind in kinds.items()
        }
        self._reasons = {name: self._trace.reason_for(cell) for name, cell in self._cells.items()}
        self._sides: list[dict[str, Any]] = []
        self._block = make_block()
        self.given = self._block.advance()

    def takes_first(self) -> bool:
        return True

    def takes_second(self) -> bool:
        self._end_side()
        return True

    def _end_side(self) -> None:
        side = self._end_of_body()
        self._sides.append(side)
        for name, thing in side.items():
            self._reasons[name] = self._trace.reason_for(self._cells[name]) or self._reasons[name]
            for path, leaf in leaves(thing, (name,)):
                if path in self._variables and leaf is not self._initial.get(path):
                    self._variables[path].assign(leaf)
        for name, thing in self._before.items():
            self._bind(name, thing)
        assert self._block is not None
        self._block.advance()

    def end(self) -> None:
        self._end_side()
        first, second = [*self._sides, self._before][:2]
        self._trace.close()
        self._drop_dead_names()
        for name in self._live:
            try:
                merged = self._merged((name,), first[name], second[name])
            except _MismatchError as mismatch:
                self._trace.unbind(name, self._cells[name], self._complaint(name, mismatch))
                continue
            self._bind(name, self._before[name] if merged is ABSENT else merged)
            if merged is MISSING and (reason := self._reasons[name]):
                self._trace.unbind(name, self._cells[name], reason)

    def _complaint(self, name: str, mismatch: _MismatchError) -> str:
        if mismatch.one is MISSING or mismatch.other is MISSING:
            return self._reasons[name] or (
                f"`{name}` is assigned on only one side of the branch at line {self._site.line}, which the "
                "device decides.\n  Assign it on the other side too, or before the branch."
            )
        return (
            f"{_subject(name)} is {describe(mismatch.one)} on one side of the branch at line "
            f"{self._site.line}, and {describe(mismatch.other)} on the other.\n  {mismatch.remedy()}"
        )

    def _merged(self, path: Path, first: Any, second: Any) -> Any:
        if is_same(first, second):
            return first
        present = [side for side in (first, second) if side is not ABSENT]
        if are_alike_tuples(present[0], present[-1]):
            sides = ([ABSENT] * len(present[0]) if side is ABSENT else side for side in (first, second))
            pairs = enumerate(zip(*sides, strict=True))
            return tuple_like(present[0], (self._merged((*path, index), *pair) for index, pair in pairs))
        if len(present) == 1 and (kind_of(present[0]) is None or present[0] is self._initial.get(path)):
            return present[0]
        kind = _common_kind_of_ended(self._b, present)
        if kind is None:
            raise _MismatchError(first, second)
        if path in self._variables and self._variables[path].kind == kind:
            return self._variables[path].read()
        self._trace.lessons.branches.setdefault(self._place, {})[path] = kind
        self._trace.must_repeat = True
        return placeholder(self._b, kind)


def _common_kind_of_ended(b: _core.Builder, things: Iterable[Any]) -> Kind | None:
    """A Value cannot be used after its block, so others of the same types take their places."""
    return common_kind(b, *(placeholder(b, kind) if (kind := kind_of(one)) else one for one in things))


@dataclasses.dataclass
class _LoopLesson:
    # The types of the leaves that need a variable, where their initial values do not tell.
    kinds: dict[Path, Kind] = dataclasses.field(default_factory=dict)
    # The names that cannot be carried, and why.
    unbound: dict[str, str] = dataclasses.field(default_factory=dict)
    # Something like the result of a `return` in the loop.
    result: Any = ABSENT
    revisions: int = 0


class Loop(_Block):
    """A number stays one in the first recording. That shows which type the loop makes of it, if any."""

    def __init__(self, site: Site, around: Surroundings, make_block: Callable[[], _core._Block]) -> None:
        super().__init__(site, around)
        self._is_first_recording = self._place not in self._trace.lessons.loops
        self._lesson: _LoopLesson = self._trace.lessons.loops.setdefault(self._place, _LoopLesson())
        if self._before.get(RESULT) is ABSENT:
            self._before[RESULT] = self._lesson.result
        self._carried = [
            name
            for name in self._live
            if self._before[name] is not MISSING and name not in self._lesson.unbound
        ]
        self._initial = dict(leaf for name in self._carried for leaf in leaves(self._before[name], (name,)))
        self._variables = {
            path: Variable(self._b, kind, leaf)
            for path, leaf in self._initial.items()
            if (kind := self._lesson.kinds.get(path) or kind_of(leaf))
        }
        self._reasons = {name: self._trace.reason_for(cell) for name, cell in self._cells.items()}
        self._news = _LoopLesson()
        self._guesses: dict[Path, Kind] = {}
        self._is_in_pass = False
        self._block = make_block()

    def next_pass(self) -> tuple[Any, ...] | None:
        """Ends the body that is being recorded, if any. Gives what the next gets, or None after the last."""
        if self._is_in_pass:
            for name, thing in self._end_of_body().items():
                if name in self._carried:
                    self._end_name(name, thing)
        for name in self._carried:
            self._trace.unbind(
                name,
                self._cells[name],
                f"`{name}` changes in the loop at line {self._site.line}, and this function runs between its "
                "passes.\n  Write Python's own `while`, or keep it in a `b.var(...)`.",
            )
        assert self._block is not None
        given = self._block.advance()
        self._is_in_pass = given is not None
        for name in self._carried:
            self._bind(name, self._current((name,), self._before[name]))
        for name, reason in self._lesson.unbound.items():
            self._trace.unbind(name, self._cells[name], reason)
        if given is None:
            self._end()
        return given

    def _current(self, path: Path, initial: Any) -> Any:
        if isinstance(initial, tuple):
            return tuple_like(initial, (self._current((*path, at), item) for at, item in enumerate(initial)))
        kind = self._news.kinds.get(path) or self._guesses.get(path)
        if kind and not self._is_in_pass:
            return placeholder(self._b, kind)
        return self._variables[path].read() if path in self._variables else initial

    def _end_name(self, name: str, thing: Any) -> None:
        try:
            if name == RESULT and self._before[name] is ABSENT and thing is not MISSING:
                self._news.result = self._learn_result((name,), thing)
            else:
                self._end_leaves((name,), self._before[name], thing)
        except _MismatchError as mismatch:
            self._news.unbound[name] = self._trace.reason_for(self._cells[name]) or (
                f"{_subject(name)} is {describe(mismatch.one)} before the loop at line {self._site.line}, "
                f"and {describe(mismatch.other)} after a pass.\n  {mismatch.remedy()}"
            )

    def _learn_result(self, path: Path, thing: Any) -> Any:
        if isinstance(thing, tuple):
            return tuple_like(thing, (self._learn_result((*path, at), item) for at, item in enumerate(thing)))
        if kind := kind_of(thing):
            self._news.kinds[path] = kind
            return None
        return thing

    def _end_leaves(self, path: Path, initial: Any, thing: Any) -> None:
        variable = self._variables.get(path)
        if thing is ABSENT or (variable is None and is_same(initial, thing) and not isinstance(thing, tuple)):
            return
        if are_alike_tuples(initial, thing):
            for index, pair in enumerate(zip(initial, thing, strict=True)):
                self._end_leaves((*path, index), *pair)
        elif variable is not None and fitted(self._b, thing, variable.kind) is not None:
            variable.assign(thing)
        elif (kind := common_kind(self._b, initial, thing)) and self._lesson.revisions < _MOST_REVISIONS:
            (self._news.kinds if kind_of(thing) else self._guesses)[path] = kind
        else:
            raise _MismatchError(initial, thing)

    def _end(self) -> None:
        self._trace.close()
        self._drop_dead_names()
        for name in self._live:
            if self._before[name] is MISSING:
                reason = self._reasons[name] or (
                    f"`{name}` is first assigned inside the loop at line {self._site.line}, which may make "
                    "no passes on the device.\n  Assign it before the loop too."
                )
                self._trace.unbind(name, self._cells[name], reason)
        news = self._news
        if news.result is not ABSENT:
            self._bind(RESULT, self._current((RESULT,), news.result))
            self._lesson.result = news.result
        # A number that stays one may yet follow another that does not.
        news.kinds = news.kinds or self._guesses
        if news.kinds or news.unbound or news.result is not ABSENT:
            self._learn(news)

    def _learn(self, news: _LoopLesson) -> None:
        self._lesson.kinds |= news.kinds
        self._lesson.unbound |= news.unbound
        self._lesson.revisions += 1
        self._trace.must_repeat = True
        # The loops inside this one will see other types. Later ones have had a placeholder of the new type,
        # which serves unless this loop changes its mind.
        loops, depth = self._trace.lessons.loops, len(self._place)
        for place in [place for place in loops if place > self._place]:
            if place[:depth] == self._place or not self._is_first_recording:
                del loops[place]

    def guess_types(self) -> bool:
        numbers = {path: leaf for path, leaf in self._initial.items() if path not in self._variables}
        kinds = {path: kind for path, leaf in numbers.items() if (kind := common_kind(self._b, leaf))}
        if kinds:
            self._learn(_LoopLesson(kinds))
        return bool(kinds)
