"""Finds the state that a body changes, and that its next pass or later code reads.

What the body can reach (`_reach`) is compared on entry and on exit (`_changes`). Nearly always only the
body's own temporaries differ. For each difference, `_readers` looks for a path that reads it before
overwriting it.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from wavesmith import _core, _objects
from wavesmith._access import Scope, resolve
from wavesmith._bytecode import flow_of
from wavesmith._changes import Change, Snapshot, changed_names
from wavesmith._core import Accumulator, Error, RegisterTile, SharedTile, Tile, TileVar, Value, Var
from wavesmith._objects import MISSING, is_a
from wavesmith._reach import Names, Reach
from wavesmith._readers import Readers, Stretch
from wavesmith._temporaries import is_temporary

# With these, code can tell that a name is not bound yet.
_TESTS_BINDING = {"NameError", "UnboundLocalError", "Exception", "locals", "globals", "vars", "dir"}
_GATHERED = (
    "`list`, `sum`, a comprehension or the like gathers what this block yields. It gets one item each time "
    "that the body is recorded, and not one for each pass on the device.\n"
    "  Write a `for` statement, and count or add in a `b.var(...)` that is made before it."
)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # The blocks that were entered by a call, as ExitStack does it, and not by a statement.
        self.entered_by_call: weakref.WeakSet[Watch] = weakref.WeakSet()


_this_thread = _ThreadState()


def _is_out_of_scope(held: object) -> bool:
    """Whether it came from a block that has ended. Any use of such a thing is an error already."""
    if type(held) is list or type(held) is tuple:
        return bool(held) and all(map(_is_out_of_scope, held))
    if type(held) is SharedTile:
        try:
            held = held.base
        except Error:
            return True
    if type(held) is Tile:
        return not _core._is_in_scope(held)
    value = held.values if type(held) is RegisterTile else held
    return (type(value) is Value or type(value) is Var) and not _core._is_in_scope(value)


def _users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not _objects.is_library(frame.f_globals):
            yield frame
        frame = frame.f_back


def _running(frame: FrameType) -> int:
    return flow_of(frame.f_code).at(frame.f_lasti)


def _yields(scope: Scope, indices: Iterable[int]) -> bool:
    return any(scope.flow.kind(index) == "yield" for index in indices)


def _keeps_what_it_gathers(frame: FrameType) -> bool:
    flow = flow_of(frame.f_code)
    end = flow.end_of_gathering(_running(frame))
    if end is not None and flow.code.co_name.endswith("comp>") and frame.f_back is not None:
        # Before Python 3.12, a comprehension is a function.
        flow, end = flow_of(frame.f_back.f_code), _running(frame.f_back) + 1
    return end is not None and not flow.drops_result(end)


def _outlives_prompt(change: Change, rest: Stretch) -> bool:
    """A prompt or a notebook compiles one statement at a time, so later code cannot be searched there.

    Every change counts as read, but for new names, new entries and the counters of `for` statements.
    """
    flow = rest.scope.flow
    if (
        change.filler
        or flow.is_function
        or not flow.reachable(rest.starts, lambda _: True).isdisjoint(flow.uses)
    ):
        return False
    if change.is_whole:
        return change.new is MISSING
    counters = {use.name for index, use in flow.uses.items() if flow.kind(index - 1) == "for"}
    return change.old is not MISSING and change.text not in counters


def _complaint(change: Change, reader: str) -> str:
    name = change.text
    if is_a(change.old, (Var, TileVar)):
        remedy = f"Write `{name}.value = ...` to assign to the Var."
    elif is_a(change.old, Accumulator):
        remedy = "Update the sums in place with `accumulate`, or give the new ones another name."
    else:
        remedy = (
            "Keep it in a `b.var(...)` that is made before the block, and assign to that with `.value =` or "
            "`+=`. If it is a new thing, give it another name. If it is the same for every thread and pass, "
            "set it before the block."
        )
    if change.is_whole or not change.is_name:
        deed = "is changed"
    else:
        deed = (
            "is deleted"
            if change.new is MISSING
            else "is bound"
            if change.old is MISSING
            else "is bound again"
        )
    return (
        f"`{name}` {deed} inside this block, and {reader}. Python does that once, while it records, so it "
        f"follows no branch or loop on the device.\n  {remedy}"
    )


class _Entry(NamedTuple):
    """A frame that may run a part of the body, as it was when the block began."""

    scope: Scope
    at: int


class Watch:
    """The state around a block, from the time it began.

    The body may span frames: a context manager of the user's has the block, and its caller has the rest.
    `callbacks` run at the start of each pass. With `is_all_callbacks` they are the whole body.
    """

    def __init__(
        self,
        frame: FrameType,
        is_loop: bool,
        callbacks: Sequence[object] = (),
        is_all_callbacks: bool = False,
    ) -> None:
        self._is_loop = is_loop
        self._callbacks = callbacks
        self._entries: list[_Entry] = []
        self._given: list[object] = []
        _objects.note_recording_code(frame)
        reach = Reach()
        for callback in callbacks:
            reach.add_object(callback, getattr(callback, "__name__", "the function"))
        for outer in () if is_all_callbacks else _users_frames(frame):
            scope, at = entry = _Entry(Scope.of_frame(outer), _running(outer))
            self._entries.append(entry)
            body = scope.flow.body(at)
            reach.add_code(scope, body)
            if outer.f_code.co_name == "__enter__":
                reach.add_object(scope.first_argument, "self")
            if not scope.flow.is_statement(at):
                _this_thread.entered_by_call.add(self)
            elif not (scope.flow.is_generator and _yields(scope, body)):
                break
        self._snapshot = Snapshot(reach.complete())

    @staticmethod
    def note_given(given: Iterable[object]) -> None:
        """`indices.append(stack.enter_context(...))` only gathers what inner blocks give to their bodies."""
        for watch in _this_thread.entered_by_call:
            watch._given += given

    def counter_around(self) -> str | None:
        """`enumerate` or `zip`, if one is around a generator of the user's that yields inside this loop."""
        for scope, at in self._entries[1:] if self._is_loop else ():
            for index in scope.flow.uses_before(at) if scope.flow.kind(at) == "for" else ():
                use = scope.flow.uses[index]
                held = type(resolve(scope, use).value)
                if held in (enumerate, zip) or use.name in ("enumerate", "zip"):
                    return held.__name__ if held in (enumerate, zip) else use.name
        return None

    def is_left_early(self, frame: FrameType) -> bool:
        stack = set(_users_frames(frame))
        return any(
            scope.flow.leaves_early(at, _running(scope.frame))
            for scope, at in self._body_entries(stack)
            if scope.frame is not None and scope.frame in stack and scope.flow.kind(at) != "for"
        )

    def misuse(self, frame: FrameType) -> str | None:
        """After the body: what is wrong with it, if anything."""
        stack = list(_users_frames(frame))
        body = {before.frame: (before, at) for before, at in self._body_entries(set(stack))}
        if any(_keeps_what_it_gathers(outer) for outer in stack if outer in body):
            return _GATHERED
        of_names: list[Change] = []
        for outer in stack:
            if outer in body:
                of_names += changed_names(body[outer][0], Scope.of_frame(outer))
        changes = self._snapshot.changes(of_names)

        suspects = []
        for change in changes:
            change.was_out_of_scope = _is_out_of_scope(change.old)
            change.is_out_of_scope = _is_out_of_scope(change.new)
            concerns = self._concerns_next_pass(change), self._concerns_later_code(change)
            if any(concerns) and not self._only_gathers(change):
                suspects.append((change, *concerns))
        if not suspects:
            return None

        entries = {outer: at for outer, (_, at) in body.items() if outer is not None}
        next_pass, later = self._next_pass(stack, entries), self._later_code(stack, entries)
        names = Names()
        if not all(change.is_plain_local for change, *_ in suspects):
            everything = Reach()
            for stretch in (*next_pass, *later):
                everything.add_code(
                    stretch.scope, stretch.scope.flow.reachable(stretch.starts, lambda _: True)
                )
                everything.add_code(stretch.scope, frozenset(stretch.waiting + stretch.suspended))
            names = everything.complete().names
        for change, concerns_next_pass, concerns_later_code in suspects:
            # A name that had a value before stays suspect after `finish`: it may well size the launch.
            readers = Readers(change, names, until_finish=not change.is_name or change.old is MISSING)
            reader = readers.first_in(next_pass, self._callbacks) if concerns_next_pass else None
            if reader and not is_temporary(change, names, next_pass, self._callbacks):
                return _complaint(change, f"the next pass reads it at {reader}")
            if concerns_later_code and (reader := readers.first_in_later(later)):
                return _complaint(change, f"later code reads it at {reader}")
            if concerns_later_code and any(
                _outlives_prompt(change, rest) for rest in later if rest.scope.frame in body
            ):
                return _complaint(change, "what is typed next may read it")
        return None

    def _body_entries(self, stack: set[FrameType]) -> Iterator[_Entry]:
        """Those that did run a part of the body: up to one that has neither returned nor yielded."""
        for entry in self._entries:
            yield entry
            flow, frame = entry.scope.flow, entry.scope.frame
            if frame is None or frame not in stack:
                continue
            ran = flow.reachable([entry.at + 1], _running(frame).__ne__) if flow.is_generator else ()
            if not _yields(entry.scope, ran):
                return

    def _concerns_next_pass(self, change: Change) -> bool:
        if not self._is_loop or (change.was_out_of_scope and change.is_name):
            return False
        if change.is_name and change.old is MISSING:
            # Had the recorded pass read the name before it was bound, it would have failed.
            flows = [scope.flow for scope, _ in self._entries if change.text in scope.flow.stored_names]
            return not flows or any(_TESTS_BINDING.intersection(flow.code.co_names) for flow in flows)
        return True

    @staticmethod
    def _concerns_later_code(change: Change) -> bool:
        """A body's Value cannot be used later. Only that it took the place of None, say, can be seen."""
        if is_a(change.old, (Var, TileVar)) or not change.is_out_of_scope:
            return True
        if change.old is MISSING:
            return not change.is_name
        return not (change.was_out_of_scope or _objects.is_ours(change.old))

    def _only_gathers(self, change: Change) -> bool:
        if change.old is not MISSING and change.old is not None:
            return False
        added = change.new if change.is_whole and isinstance(change.new, list) else [change.new]
        return all(any(item is given for given in self._given) for item in added)

    @staticmethod
    def _next_pass(stack: list[FrameType], entries: dict[FrameType, int]) -> list[Stretch]:
        stretches = [
            Stretch(Scope.of_frame(frame), (at + 1,), _running(frame) if frame in stack else None)
            for frame, at in entries.items()
        ]
        # A context manager's `__exit__` runs up to its call of the block's.
        last = max((depth for depth, frame in enumerate(stack) if frame in entries), default=0)
        exits = [frame for frame in reversed(stack[:last]) if frame not in entries]
        return stretches + [Stretch(Scope.of_frame(frame), (0,), _running(frame)) for frame in exits]

    @staticmethod
    def _later_code(stack: list[FrameType], entries: dict[FrameType, int]) -> list[Stretch]:
        stretches = []
        for frame in stack:
            scope, at = Scope.of_frame(frame), _running(frame)
            if scope.flow.kind(at) == "for" and entries.get(frame) == at:
                starts = [scope.flow.target(at)]
            else:
                starts = scope.flow.successors[at]
            waiting, suspended = scope.flow.waiting_for(at), scope.flow.suspended_at(at)
            stretches.append(Stretch(scope, tuple(starts), None, tuple(waiting), tuple(suspended)))
        return stretches
