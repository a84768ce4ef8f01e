"""Whether code may read a piece of state before it overwrites it."""

import enum
import inspect
import logging
import os
import pprint
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from wavesmith._access import Access, Call, Scope, function_of, identity, resolve, resolve_each, without_inert
from wavesmith._bytecode import Flow, Use
from wavesmith._changes import Change
from wavesmith._core import Builder
from wavesmith._objects import CONTAINERS, MISSING, is_a, is_inert, is_iterator
from wavesmith._reach import Names, Reach

READ_ANY_LOCAL = {"locals", "eval", "exec"}
READ_ANY_GLOBAL = {"globals", "eval", "exec"}


class Stretch(NamedTuple):
    """The paths through some code, from `starts` until it returns or comes to `stop`."""

    scope: Scope
    starts: tuple[int, ...] = (0,)
    stop: int | None = None
    # Uses before `starts` whose objects are still on the stack.
    waiting: tuple[int, ...] = ()
    # Uses whose objects go on with no name, as the iterator of a `for` around `starts` does.
    suspended: tuple[int, ...] = ()

    @property
    def indices(self) -> frozenset[int]:
        return self.scope.flow.reachable(self.starts, lambda index: index != self.stop)


def _is_printed(scope: Scope, index: int) -> bool:
    """Whether the use is in a statement that only prints or logs."""
    flow = scope.flow
    earlier = flow.uses_before(index)
    if not earlier:
        return False
    first = flow.uses[earlier[-1]]
    printer: Any = resolve(scope, first._replace(arguments=())).value
    if printer is MISSING:
        is_printer = first.last_name == "print"
    else:
        is_logger = is_a(printer, types.MethodType) and is_a(printer.__self__, logging.Logger)
        is_printer = is_logger or (
            is_a(printer, types.FunctionType) and printer.__module__ in (logging.__name__, pprint.__name__)
        )
    ends = (flow.kind(later) for later in range(index, len(flow.operations)))
    return (
        is_printer
        and next(kind for kind in ends if kind.startswith(("store", "discard", "return"))) == "discard"
    )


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
    # The items that were stored under a variable. `regs[k]` then reads what this pass put there.
    stored_items: frozenset[object] = frozenset()
    is_in_overwriting_call: bool = False


class Readers:
    """Looks for the readers of one change. Where the code does not tell, it is taken to read."""

    def __init__(self, change: Change, names: Names, *, until_finish: bool) -> None:
        self._change = change
        self._names = names
        self._until_finish = until_finish
        self._objects: dict[object, tuple[object, _Effect]] = {}
        self._is_later = False
        self.reader: str | None = None

    def first_in_later(self, stretches: Iterable[Stretch]) -> str | None:
        self._is_later = True
        return self.first_in(stretches)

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
        if flow is self._change.filler:
            return _Effect.NOTHING
        for index in stretch.waiting if self._is_shared() else ():
            if any(self._of_object(thing) is _Effect.READS for thing in self._passed(scope, index)):
                return self._read_at(scope, index)
        for index in stretch.suspended if self._is_shared() and not self._change.is_out_of_scope else ():
            is_called = index in flow.callees.values()
            if any(self._reads_when_resumed(scope, thing, is_called) for thing in self._passed(scope, index)):
                return self._read_at(scope, index)
        known: dict[Use, _Effect] = {}
        effects = {}
        for index in stretch.indices:
            if use := flow.uses.get(index):
                effects[index] = known[use] = known.get(use) or self._of_use(scope, use)
                if effects[index] is _Effect.READS and self._is_only_shown(scope, index):
                    effects[index] = _Effect.NOTHING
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

        needs_store = self._is_placeholder() and not self._tests_presence(stretch, effects)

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
                effect, path = self._along(flow, path, effect, leads)
            if effect is _Effect.READS:
                return self._read_at(scope, path.at)
            if effect is _Effect.OVERWRITES_SOME_ITEM and needs_store:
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
    def _along(flow: Flow, path: _Path, effect: _Effect, leads: set[str]) -> tuple[_Effect, _Path]:
        """A use's effect after what the path has done, and the path after the use."""
        use = flow.uses[path.at]
        if use.verb == "store" and not use.steps:
            return effect, path._replace(rebound=path.rebound | ({use.name} & leads))
        item = None if effect is _Effect.NOTHING else flow.item_of(path.at)
        if use.name in path.rebound or (effect is _Effect.READS and item in path.stored_items):
            return _Effect.NOTHING, path
        if effect is _Effect.OVERWRITES_SOME_ITEM and item is not None:
            return effect, path._replace(stored_items=path.stored_items | {item})
        if effect is _Effect.OVERWRITES_WHEN_CALLED:
            return effect, path._replace(is_in_overwriting_call=True)
        return effect, path

    def _is_placeholder(self) -> bool:
        """Then code that uses the item before storing it fails by itself."""
        change = self._change
        if change.is_whole:
            return False
        if change.old is MISSING or change.was_out_of_scope:
            return True
        # With a number in None's place, `if item:` would work both times.
        return change.is_out_of_scope and (self._is_later or change.old is None)

    @staticmethod
    def _tests_presence(stretch: Stretch, effects: dict[int, _Effect]) -> bool:
        """Whether it may ask if the state is None or missing, as opposed to some `bias` beside it."""
        scope, flow = stretch.scope, stretch.scope.flow
        assigned = {flow.uses[index].name for index in effects if flow.kind(index) == "store"}
        indices = stretch.indices
        return any(
            tested is None or effects.get(tested) is _Effect.READS or flow.uses[tested].name in assigned
            for test, tested in scope.flow.presence_tests.items()
            if test in indices
        )

    @staticmethod
    def _passed(scope: Scope, index: int) -> list[object]:
        accesses = resolve_each(scope, scope.flow.uses[index]._replace(verb="load"))
        return [thing for access in accesses for thing in access.passed]

    def _is_only_shown(self, scope: Scope, index: int) -> bool:
        """A function of the user's may record code, whatever is done with its result."""
        if not _is_printed(scope, index):
            return False
        return not any(type(thing) is Call or callable(thing) for thing in self._passed(scope, index))

    def _reads_when_called(self, item: Any) -> bool:
        """Whether a reader is among the item and those of its methods that some code names."""
        members = (inspect.getattr_static(type(item), name, None) for name in self._names.loaded)
        methods = [types.MethodType(one, item) for one in members if is_a(one, types.FunctionType)]
        return _Effect.READS in map(self._of_object, [item] if callable(item) else methods)

    def _reads_when_resumed(self, scope: Scope, thing: Any, is_called: bool) -> bool:
        """For something in the head of a `for` or a `with` that has not ended."""
        if type(thing) in CONTAINERS:
            # The item at hand has a name, and is followed through that.
            named = {id(one) for one in (scope.values or scope.module).values()}
            items = without_inert(thing.values() if type(thing) is dict else thing)
            return id(thing) == self._change.place[0] or any(
                self._reads_when_resumed(scope, item, False)
                if type(item) is tuple
                else self._reads_when_called(item)
                for item in items
                if id(item) not in named or callable(item)
            )
        if called := Scope.of_call(thing) or Scope.of_wrapped(thing):
            flow = called.flow
            if flow.is_generator:
                starts = tuple(index + 1 for index in flow.everything if flow.kind(index) == "yield")
                return self._search(Stretch(called, starts)) is _Effect.READS
            return not is_called and self._search(Stretch(called)) is _Effect.READS
        if isinstance(leave := getattr(type(thing), "__exit__", None), types.FunctionType):
            called = Scope.of_call(types.MethodType(leave, thing))
            return called is not None and self._search(Stretch(called)) is _Effect.READS
        return is_iterator(type(thing)) and self._of_object(thing) is _Effect.READS

    def _is_shared(self) -> bool:
        return not self._change.is_plain_local

    def _of_use(self, scope: Scope, use: Use) -> _Effect:
        owner, key = place = self._change.place
        is_global = owner == id(scope.module)
        is_local = owner == id(scope.frame) or (self._change.is_name and key in scope.flow.cells)
        if (is_local and use.name in READ_ANY_LOCAL) or (is_global and use.name in READ_ANY_GLOBAL):
            return _Effect.READS
        if not self._is_shared() and use.name != key and not (use.steps and use.steps[-1].key == "finish"):
            return _Effect.NOTHING
        access, *_ = accesses = resolve_each(scope, use)
        is_target = any(map(self._change.is_target_of, accesses))
        if any(self._change.is_among(one.reads) for one in accesses):
            return _Effect.READS
        passed = [thing for one in accesses for thing in one.passed] if self._is_shared() else []
        effects = set(map(self._of_object, passed))
        if _Effect.READS in effects:
            return _Effect.READS
        clears = is_target and access.clears
        if access.overwrites == place or (clears and use.verb == "store") or self._ends_kernel(scope, access):
            return _Effect.OVERWRITES
        if clears or (effects == {_Effect.OVERWRITES} and len(accesses) == 1):
            return _Effect.OVERWRITES_WHEN_CALLED
        return _Effect.OVERWRITES_SOME_ITEM if is_target and use.verb == "store" else _Effect.NOTHING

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
                is_read |= owner == id(function_of(thing))  # Its defaults or its code are new.
                effect = _Effect.READS if is_read else self._search(Stretch(scope))
            elif self._change.filler is not None:
                effect = _Effect.READS if id(thing) == self._change.place[0] else _Effect.NOTHING
            else:
                reach = Reach(self._names)
                reach.add_object(thing, "")
                effect = _Effect.READS if reach.complete().may_read(self._change.place) else _Effect.NOTHING
            self._objects[key] = (thing, effect)
        return self._objects[key][1]
