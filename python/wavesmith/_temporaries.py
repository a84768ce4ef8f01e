"""Whether a pass stores a piece of state before it reads it, where the code does not say which store does.

The state did change, so some store ran. If no read can be followed by a store, each read came after it.
That holds for `regs[m][n]`, for an array's elements and for a store under an `if`, none of which `_readers`
can take as certain.
"""

import enum
from collections.abc import Hashable, Iterable

import numpy as np

from wavesmith import _objects
from wavesmith._access import Scope, identity, resolve, resolve_each
from wavesmith._changes import Change
from wavesmith._objects import MISSING, is_a
from wavesmith._reach import Names, Reach
from wavesmith._readers import READ_ANY_GLOBAL, READ_ANY_LOCAL, Stretch

_READING_BUILTINS = {"sum", "min", "max", "list", "tuple", "sorted", "reversed", "zip", "enumerate", "print"}
_READING_OPERATIONS = {"GET_ITER", "UNPACK_SEQUENCE", "LIST_EXTEND"}


class _Touch(enum.Flag):
    NOTHING = 0
    READS = enum.auto()
    STORES = enum.auto()
    # It may do anything, or store after it reads.
    CARRIES = enum.auto()


def is_temporary(
    change: Change, names: Names, stretches: Iterable[Stretch], callbacks: Iterable[object]
) -> bool:
    order = _Order(change, names)
    touches = [*map(order.of_stretch, stretches), *map(order.of_object, callbacks)]
    return [touch for touch in touches if touch] == [_Touch.READS | _Touch.STORES]


def _is_only_read(scope: Scope, index: int) -> bool:
    """Whether what takes the use's object is known to leave it as it is."""
    flow, use = scope.flow, scope.flow.uses[index]
    if use.callee is None:
        return flow.opname(flow.ends[index]) in _READING_OPERATIONS
    callee = use.callee[0]
    function = resolve(scope, callee).value
    return callee.last_name in _READING_BUILTINS if function is MISSING else _objects.is_inert(type(function))


class _Order:
    def __init__(self, change: Change, names: Names) -> None:
        self._change = change
        self._names = names
        self._objects: dict[Hashable, tuple[object, _Touch]] = {}

    def of_stretch(self, stretch: Stretch) -> _Touch:
        scope, flow = stretch.scope, stretch.scope.flow
        calls = {callee: call for call, callee in flow.callees.items()}
        reads, stores = set(), set()
        for index in stretch.indices:
            touch, stored_at = _Touch.NOTHING, None
            if use := flow.uses.get(index):
                touch = self._of_use(scope, index)
                stored_at = flow.ends[index] - 1 if use.verb == "store" else calls.get(index)
            elif flow.kind(index) == "code":
                touch = self.of_stretch(Stretch(scope.nested(flow.operations[index].argument)))
            if _Touch.CARRIES in touch or (_Touch.STORES in touch and stored_at is None):
                return _Touch.CARRIES
            if _Touch.STORES in touch:
                stores.add(stored_at)
            if _Touch.READS in touch:
                # A function that does both, and does not carry, reads last.
                reads.add(index if stored_at is None or _Touch.STORES not in touch else stored_at + 1)
        if not stores.isdisjoint(flow.reachable(reads, lambda index: index != stretch.stop)):
            return _Touch.CARRIES
        if stores and flow.is_generator:
            return _Touch.CARRIES  # Its caller decides when it goes on.
        return (_Touch.READS if reads else _Touch.NOTHING) | (_Touch.STORES if stores else _Touch.NOTHING)

    def _of_use(self, scope: Scope, index: int) -> _Touch:
        change, use = self._change, scope.flow.uses[index]
        if use.name in READ_ANY_LOCAL | READ_ANY_GLOBAL:
            return _Touch.CARRIES
        touch = _Touch.NOTHING
        for access in resolve_each(scope, use):
            if change.is_among(access.reads):
                touch |= _Touch.READS
            if access.overwrites == change.place or change.is_target_of(access):
                # What a list holds after `append` or `del` depends on what it held before.
                is_array = access.target is not None and is_a(access.target[0], np.ndarray)
                is_plain = use.verb == "store" and (is_array or not change.is_whole)
                touch |= _Touch.STORES if is_plain else _Touch.CARRIES
            for thing in () if change.is_plain_local else access.passed:
                is_owner = id(_objects.storage(thing)) == change.place[0]
                has_views = is_owner and isinstance(thing, np.ndarray) and thing.ndim > 1
                is_read = is_owner and not has_views and _is_only_read(scope, index)
                touch |= _Touch.READS if is_read else self.of_object(thing)
        return touch

    def of_object(self, thing: object) -> _Touch:
        """Of calling a function, or of handing anything else to unknown code."""
        if _objects.is_inert(type(thing)):
            return _Touch.NOTHING
        key, place = identity(thing), self._change.place
        if key not in self._objects:
            self._objects[key] = (thing, _Touch.CARRIES)  # For a function that calls itself.
            if scope := Scope.of_call(thing):
                touch = self.of_stretch(Stretch(scope))
            else:
                reach = Reach(self._names)
                reach.add_object(thing, "")
                reach.complete()
                touch = _Touch.CARRIES if reach.may_read(place) or reach.may_write(place) else _Touch.NOTHING
            self._objects[key] = (thing, touch)
        return self._objects[key][1]
