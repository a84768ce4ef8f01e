"""Whether code may read a piece of state before it overwrites it."""

import enum
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

from wavesmith._access import ANY, Access, Scope, identity, resolve
from wavesmith._bytecode import Use
from wavesmith._changes import Change
from wavesmith._core import Builder
from wavesmith._objects import MISSING, is_a, is_inert
from wavesmith._reach import Names, Reach

_READ_ANY_LOCAL = {"locals", "eval", "exec"}
_READ_ANY_GLOBAL = {"globals", "eval", "exec"}


class Stretch(NamedTuple):
    """The paths through some code, from `starts` until it returns or comes to `stop`."""

    scope: Scope
    starts: tuple[int, ...] = (0,)
    stop: int | None = None
    # Uses before `starts` whose objects are still on the stack.
    waiting: tuple[int, ...] = ()


class _Effect(enum.Enum):
    NOTHING = enum.auto()
    READS = enum.auto()
    OVERWRITES = enum.auto()
    OVERWRITES_WHEN_CALLED = enum.auto()
    OVERWRITES_SOME_ITEM = enum.auto()


class _Path(NamedTuple):
    at: int
    # Names that led to the state, and now stand for something else.
    rebound: frozenset[str] = frozenset()
    # The variables under which an item was stored. `regs[k]` then reads what this pass put there.
    stored_keys: frozenset[str] = frozenset()
    is_in_overwriting_call: bool = False


class Readers:
    """Looks for the readers of one change. Where the code does not tell, it is taken to read."""

    def __init__(self, change: Change, names: Names, *, until_finish: bool) -> None:
        self._change = change
        self._names = names
        self._until_finish = until_finish
        self._objects: dict[object, tuple[object, _Effect]] = {}
        self.reader: str | None = None

    def first_in(self, stretches: Iterable[Stretch], callbacks: Iterable[object] = ()) -> str | None:
        """The file and line of a reader in callbacks and then stretches, which run one after another."""
        for callback in callbacks if self._is_shared() else ():
            self.reader = "the call of its function"
            effect = self._of_object(callback)
            if effect is not _Effect.NOTHING:
                return self.reader if effect is _Effect.READS else None
        for stretch in stretches:
            effect = self._search(stretch)
            if effect is not _Effect.NOTHING:
                return self.reader if effect is _Effect.READS else None
        return None

    def _search(self, stretch: Stretch) -> _Effect:
        scope, flow = stretch.scope, stretch.scope.flow
        for index in stretch.waiting if self._is_shared() else ():
            if any(
                self._of_object(thing) is _Effect.READS for thing in resolve(scope, flow.uses[index]).passed
            ):
                return self._read_at(scope, index)
        known: dict[Use, _Effect] = {}
        effects = {}
        for index in flow.reachable(stretch.starts, lambda index: index != stretch.stop):
            if use := flow.uses.get(index):
                effects[index] = known[use] = known.get(use) or self._of_use(scope, use)
            elif flow.kind(index) == "code" and self._is_shared():
                is_read = (
                    self._search(Stretch(scope.nested(flow.operations[index].argument))) is _Effect.READS
                )
                effects[index] = _Effect.READS if is_read else _Effect.NOTHING
            elif flow.kind(index) == "import" and self._change.place[1] in self._names.loaded:
                effects[index] = self._of_import(flow.operations[index].argument)
        leads = {
            use.name for use, effect in known.items() if effect is not _Effect.NOTHING and not use.is_global
        }
        is_new_name = self._change.is_name and self._change.old is MISSING
        is_set_in_loops = is_new_name or _Effect.OVERWRITES_SOME_ITEM in known.values()

        survives = False
        pending, seen = [_Path(start) for start in stretch.starts], set()
        while pending:
            path = pending.pop()
            if path in seen or path.at >= len(flow.operations):
                continue
            seen.add(path)
            kind, use = flow.kind(path.at), flow.uses.get(path.at)
            survives |= kind in ("return", "yield") or path.at == stretch.stop
            if path.at == stretch.stop or (path.is_in_overwriting_call and flow.ends_call(path.at)):
                continue
            callee = flow.callees.get(path.at, -1)
            if (
                effects.get(callee) is _Effect.OVERWRITES_WHEN_CALLED
                and flow.uses[callee].name not in path.rebound
            ):
                continue
            if kind in ("discard", "store"):
                path = path._replace(is_in_overwriting_call=False)
            effect = effects.get(path.at, _Effect.NOTHING)
            if effect is _Effect.OVERWRITES_WHEN_CALLED and not flow.starts_call(path.at):
                effect = _Effect.NOTHING
            # A `def` that runs again gives its name the same code.
            if use is not None and not (use.verb == "store" and flow.is_definition(path.at)):
                effect, path = self._along(path, use, effect, leads)
            if effect is _Effect.READS:
                return self._read_at(scope, path.at)
            if effect is _Effect.OVERWRITES_SOME_ITEM and self._was_placeholder() and not flow.tests_presence:
                continue
            if effect is not _Effect.OVERWRITES:
                following = flow.successors[path.at]
                if is_set_in_loops and flow.opname(path.at) == "GET_ITER" and flow.kind(path.at + 1) == "for":
                    following = [path.at + 2]  # Such a loop is written to run at least once.
                pending += [path._replace(at=index) for index in following]

        # The caller of a constructor gets its `self`.
        is_constructor = scope.frame is not None and flow.code.co_name == "__init__" and stretch.stop is None
        if survives and is_constructor and self._of_object(scope.first_argument) is _Effect.READS:
            self.reader = (
                f"the caller of {os.path.basename(flow.code.co_filename)}:{flow.code.co_firstlineno}"
            )
            return _Effect.READS
        return _Effect.NOTHING if survives else _Effect.OVERWRITES

    def _read_at(self, scope: Scope, index: int) -> _Effect:
        self.reader = f"{os.path.basename(scope.flow.code.co_filename)}:{scope.flow.line(index)}"
        return _Effect.READS

    @staticmethod
    def _along(path: _Path, use: Use, effect: _Effect, leads: set[str]) -> tuple[_Effect, _Path]:
        """A use's effect after what the path has done, and the path after the use."""
        if use.verb == "store" and not use.steps:
            return effect, path._replace(rebound=path.rebound | ({use.name} & leads))
        key = use.steps[-1].key if use.steps and use.steps[-1].kind == "name" else None
        if use.name in path.rebound or (effect is _Effect.READS and key in path.stored_keys):
            return _Effect.NOTHING, path
        if effect is _Effect.OVERWRITES_SOME_ITEM and key is not None:
            return effect, path._replace(stored_keys=path.stored_keys | {key})
        if effect is _Effect.OVERWRITES_WHEN_CALLED:
            return effect, path._replace(is_in_overwriting_call=True)
        return effect, path

    def _was_placeholder(self) -> bool:
        """Then the recorded pass would have failed, had it used the item before storing it."""
        return self._change.old is None or self._change.old is MISSING or self._change.was_out_of_scope

    def _is_shared(self) -> bool:
        return not self._change.is_plain_local

    def _of_use(self, scope: Scope, use: Use) -> _Effect:
        owner, key = place = self._change.place
        is_global = owner == id(scope.module)
        is_local = owner == id(scope.frame) or (self._change.is_name and key in scope.flow.cells)
        if (is_local and use.name in _READ_ANY_LOCAL) or (is_global and use.name in _READ_ANY_GLOBAL):
            return _Effect.READS
        if not self._is_shared() and use.name != key and not (use.steps and use.steps[-1].key == "finish"):
            return _Effect.NOTHING
        access = resolve(scope, use)
        if any(
            read == place or (read[0] == owner and (key is ANY or read[1] is ANY)) for read in access.reads
        ):
            return _Effect.READS
        effects = {self._of_object(thing) for thing in access.passed} if self._is_shared() else set()
        if _Effect.READS in effects:
            return _Effect.READS
        if access.overwrites == place or self._ends_kernel(scope, access):
            return _Effect.OVERWRITES
        is_target = access.target is not None and id(access.target[0]) == owner
        if effects == {_Effect.OVERWRITES} or (is_target and access.clears):
            return _Effect.OVERWRITES_WHEN_CALLED
        if is_target and use.verb == "store" and access.overwrites is None and key is not ANY:
            return _Effect.OVERWRITES_SOME_ITEM
        return _Effect.NOTHING

    def _ends_kernel(self, scope: Scope, access: Access) -> bool:
        """Nothing after `finish` can make the kernel wrong."""
        if not (self._until_finish and access.finishes_kernel):
            return False
        things = [*scope.values.values(), *scope.module.values()]
        return len({id(thing) for thing in things if is_a(thing, Builder)}) <= 1

    def _of_import(self, name: str) -> _Effect:
        return self._of_object(sys.modules.get(name))

    def _of_object(self, thing: object) -> _Effect:
        """The effect of calling a function, or of handing anything else to unknown code."""
        if is_inert(type(thing)):
            return _Effect.NOTHING
        key = identity(thing)
        if key not in self._objects:
            self._objects[key] = (thing, _Effect.NOTHING)  # For a function that calls itself.
            if scope := Scope.of_call(thing):
                owner, attribute = self._change.place
                is_read = owner == id(getattr(thing, "__dict__", None)) and attribute in self._names.loaded
                effect = _Effect.READS if is_read else self._search(Stretch(scope))
            else:
                reach = Reach(self._names)
                reach.add_object(thing, "")
                effect = _Effect.READS if reach.complete().may_read(self._change.place) else _Effect.NOTHING
            self._objects[key] = (thing, effect)
        return self._objects[key][1]
