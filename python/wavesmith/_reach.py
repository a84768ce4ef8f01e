"""The state that a piece of code may read or write, found by following its names through the live objects."""

import collections
import dataclasses
import functools
import itertools
import sys
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from wavesmith import _objects
from wavesmith._bytecode import Flow, Step, Use, flow_of
from wavesmith._core import Builder
from wavesmith._objects import MISSING, is_a

# As a key: some entry, or the object as a whole.
ANY: Any = object()
# An entry: the `id` of its owner, and its key.
Place = tuple[int, Hashable]

_ONLY_WRITE = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}
_ARRAY_PROPERTIES = {"shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "__len__"}
# With these, code can use an attribute or a global that it does not name.
_REFLECTION = {
    "getattr",
    "setattr",
    "delattr",
    "vars",
    "__dict__",
    "globals",
    "eval",
    "exec",
    "astuple",
    "asdict",
}


def cell_place(name: str, value: object) -> Place:
    """A frame does not show its cells, so one is known by its name and by what it holds."""
    return -id(value), name


@dataclasses.dataclass
class Scope:
    """Code, and what is known of the objects that its names stand for."""

    flow: Flow
    module: dict[str, Any]
    values: dict[str, Any]
    cells: dict[str, types.CellType] = dataclasses.field(default_factory=dict)
    frame: types.FrameType | None = None

    @staticmethod
    def of_frame(frame: types.FrameType) -> "Scope":
        names = frame.f_locals
        values = {} if names is frame.f_globals else dict(names)
        return Scope(flow_of(frame.f_code), frame.f_globals, values, frame=frame)

    @staticmethod
    def of_call(called: Any) -> "Scope | None":
        """For a function or a method of the user's. Of its arguments, `self` and the defaults are known."""
        function = called.__func__ if is_a(called, types.MethodType) else called
        if not is_a(function, types.FunctionType) or _objects.is_library(function.__globals__):
            return None
        code = function.__code__
        parameters = code.co_varnames[: code.co_argcount]
        values = dict(zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False))
        values.update(function.__kwdefaults__ or {})
        if function is not called and parameters:
            values[parameters[0]] = called.__self__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        values.update({name: _objects.cell_value(cell) for name, cell in cells.items()})
        return Scope(flow_of(code), function.__globals__, values, cells)

    def nested(self, code: types.CodeType) -> "Scope":
        """For a lambda, a comprehension or a function that this code makes."""
        values = {name: self.values[name] for name in code.co_freevars if name in self.values}
        cells = {name: self.cells[name] for name in code.co_freevars if name in self.cells}
        return Scope(flow_of(code), self.module, values, cells)

    @property
    def first_argument(self) -> object:
        code = self.flow.code
        return self.values.get(code.co_varnames[0], MISSING) if code.co_argcount else MISSING

    def is_local(self, name: str) -> bool:
        return self.flow.is_function or name in self.values or name in self.flow.cells


@dataclasses.dataclass
class Access:
    """What one `Use` does."""

    reads: list[Place] = dataclasses.field(default_factory=list)
    # The owner and the key of what it writes, and the entry that this overwrites for certain.
    target: tuple[object, Any] | None = None
    overwrites: Place | None = None
    clears: bool = False
    # What it hands to other code, which may do anything with them.
    passed: list[object] = dataclasses.field(default_factory=list)
    finishes_kernel: bool = False
    # How the user wrote the target's owner, and what is passed.
    owner_text: str = ""
    text: str = ""


def _attribute(thing: Any, name: str, verb: str) -> tuple[list[object], Any] | None:
    """The owners that a lookup searches, first the one that a store writes, and what it finds."""
    kind = type(thing)
    is_class = is_a(thing, type)
    classes = list(thing.__mro__ if is_class else kind.__mro__)
    found = next((vars(base)[name] for base in classes if name in vars(base)), MISSING)
    own = None if is_class else _objects.own_dict(thing)
    owners: list[object] = [*classes] if own is None else [own, *classes]
    hooks = ("__getattribute__", "__setattr__")
    if any(is_a(vars(base).get(hook), types.FunctionType) for base in kind.__mro__ for hook in hooks):
        return None
    if is_a(found, types.MemberDescriptorType) and "__slots__" in vars(found.__objclass__) and not is_class:
        return [thing], _objects.attributes(thing).get(name, MISSING)
    if is_a(found, property) and not is_class:
        methods = [found.fget] * (verb != "store") + [found.fset] * (verb != "load")
        return [], [types.MethodType(method, thing) for method in methods if method is not None]
    if own is not None and name in own and not hasattr(type(found), "__set__"):
        return [own], own[name]
    if is_a(found, staticmethod):
        return owners, found.__func__
    if is_a(found, classmethod):
        return owners, types.MethodType(found.__func__, classes[0])
    if is_a(found, types.FunctionType):
        return owners, found if is_class else types.MethodType(found, thing)
    if found is MISSING and (hasattr(kind, "__getattr__") or (is_class and hasattr(kind, name))):
        return None
    return None if hasattr(type(found), "__get__") else (owners, found)


def _item_key(scope: Scope, step: Step, container: object) -> Any:
    key = step.key if step.kind == "constant" else ANY
    if step.kind == "name" and step.key not in scope.flow.stored_names and scope.frame is not None:
        key = scope.values.get(step.key, ANY)
    if type(container) is dict:
        return key if is_a(key, (int, str)) or step.kind == "constant" else ANY
    length = len(container)  # type: ignore[arg-type]
    return key % length if isinstance(key, int) and -length <= key < length else ANY


def _without_inert(items: Iterable[object]) -> list[object]:
    """A long list of numbers takes no step of Python's for each."""
    items = list(items)
    kinds = {kind for kind in set(map(type, items)) if not _objects.is_inert(kind)}
    return [item for item in items if type(item) in kinds] if kinds else []


def _stop_at(access: Access, thing: Any, steps: tuple[Step, ...], last_verb: str) -> Access:
    """Ends an access whose remaining steps cannot be followed."""
    step = steps[0]
    verb = last_verb if len(steps) == 1 else "load"
    axes = sum(item.axes for item in itertools.takewhile(lambda next_: next_.kind != "attribute", steps))
    is_array = type(thing) is np.ndarray
    is_container = type(thing) in _objects.CONTAINERS
    if step.kind == "attribute":
        access.finishes_kernel = is_a(thing, Builder) and step.key == "finish"
        if is_array and step.key in _ARRAY_PROPERTIES and verb == "load":
            return access
        if is_container and step.key == "__len__":
            access.reads.append((id(thing), ANY))
            return access
        if is_container and step.key in _ONLY_WRITE:
            access.target, access.clears = (thing, ANY), step.key == "clear"
            return access
    elif verb == "store" and (is_container or is_array):
        access.target = (thing, ANY)
        return access
    elif verb == "load" and is_container:
        access.reads.append((id(thing), ANY))
        access.passed += _without_inert(thing.values() if type(thing) is dict else thing)
        access.text += "[...]"
        return access
    elif last_verb == "load" and is_array and thing.ndim == axes and thing.dtype.kind in "biufc":
        access.reads.append((id(_objects.storage(thing)), ANY))
        return access
    access.passed.append(thing)
    return access


def resolve(scope: Scope, use: Use) -> Access:
    access = Access(text=use.name)
    key: Any = use.name
    owner: object
    if use.is_global or not scope.is_local(key):
        owner, thing = scope.module, scope.module.get(key, MISSING)
        places = [(id(owner), key)]
    else:
        owner, thing = scope.cells.get(key), scope.values.get(key, MISSING)
        places = [cell_place(key, thing) if key in scope.flow.cells else (id(scope.frame), key)]
    if use.name == "super":
        access.passed.append(scope.first_argument)

    for number, step in enumerate(use.steps, 1):
        verb = use.verb if number == len(use.steps) else "load"
        access.reads += places
        access.owner_text = access.text
        if _objects.is_inert(type(thing)):
            return _stop_at(access, thing, use.steps[number - 1 :], use.verb)
        if step.kind == "attribute":
            found = _attribute(thing, step.key, verb)
            if found is None:
                return _stop_at(access, thing, use.steps[number - 1 :], use.verb)
            (owners, thing), key = found, step.key
            access.text += f".{key}"
            if not owners:  # It is a property.
                access.passed += thing
                return access
        else:
            key = _item_key(scope, step, thing) if type(thing) in (list, tuple, dict) else ANY
            if key is ANY:
                return _stop_at(access, thing, use.steps[number - 1 :], use.verb)
            owners, thing = [thing], thing.get(key, MISSING) if type(thing) is dict else thing[key]
            access.text += f"[{key!r}]"
        owner, places = owners[0], [(id(searched), key) for searched in owners]

    if use.verb != "load" and owner is not None:
        access.target = (owner, key)
    if use.verb == "store":
        access.overwrites = places[0]
        return access
    access.reads += places
    if is_a(thing, types.BuiltinMethodType) and type(thing.__self__) in _objects.CONTAINERS:
        return _stop_at(access, thing.__self__, (Step("attribute", thing.__name__),), "load")
    access.passed.append(thing)
    return access


@dataclasses.dataclass
class Found:
    """An object whose entries or hidden state may change."""

    owner: object
    text: str
    # The keys that may change. None is all of them.
    keys: set[Any] | None
    # Whether they are names or attributes, and not items.
    has_attributes: bool


@dataclasses.dataclass
class Names:
    """The attributes that some code mentions. No other is followed, so a large object costs little."""

    used: set[str] = dataclasses.field(default_factory=set)
    loaded: set[str] = dataclasses.field(default_factory=set)

    def add(self, other: "Names") -> None:
        self.used |= other.used
        self.loaded |= other.loaded


@functools.lru_cache(maxsize=4096)
def _summary(flow: Flow, indices: frozenset[int]) -> tuple[dict[Use, int], Names, list[tuple[str, Any]]]:
    """The different uses in a part of a function, the attributes that it names, and its imports and code."""
    uses, names, others = {}, Names(), []
    for index in sorted(indices):
        kind, argument, _ = flow.operations[index]
        if kind in ("load", "store"):
            uses[flow.uses[index]] = index
            names.loaded |= {argument} & _REFLECTION
        elif kind == "store attribute":
            names.used.add(argument)
        elif kind in ("attribute", "constant") and isinstance(argument, str):
            names.loaded.add(argument)
        elif kind in ("import", "code"):
            others.append((kind, argument))
    names.used |= names.loaded
    return uses, names, others


class Reach:
    """All that some code and objects lead to."""

    def __init__(self, names: Names | None = None) -> None:
        self.names = Names()
        self.names.add(names or Names())
        self.writable: dict[tuple[int, bool], Found] = {}
        self.reads: set[Place] = set()
        self.memos: set[Place] = set()
        self._pending: collections.deque[tuple[object, str]] = collections.deque()
        self._seen: dict[Hashable, object] = {}
        # For each object with attributes: their owner, its text, those not followed yet, and its class.
        self._namespaces: list[tuple[object, str, dict[str, Any], type]] = []
        self._open_namespaces: dict[int, bool] = {}

    def add_code(self, scope: Scope, indices: frozenset[int] | None = None) -> None:
        uses, names, others = _summary(scope.flow, scope.flow.everything if indices is None else indices)
        self.names.add(names)
        for use, index in uses.items():
            access = resolve(scope, use)
            self.reads.update(access.reads)
            for thing in access.passed:
                self.add_object(thing, access.text)
            if access.target is not None:
                owner, key = access.target
                is_attribute = not use.steps or (use.steps[-1].kind == "attribute" and key is not ANY)
                self._watch(owner, access.owner_text, None if key is ANY else {key}, is_attribute)
                if use.verb == "store" and scope.frame is None and scope.flow.is_memo(index):
                    self.memos.add((id(owner), key))
            if use.name in ("globals", "eval", "exec") and not use.steps:
                self._add_namespace(scope.module, "", object)
        for kind, argument in others:
            if kind == "code":
                self.add_code(scope.nested(argument))
            else:
                for name in {argument, argument.partition(".")[0]}:
                    self.add_object(sys.modules.get(name), name)

    def add_object(self, thing: object, text: str) -> None:
        if _objects.is_inert(type(thing)):
            return
        key = _objects.identity(thing)
        if key not in self._seen:
            self._seen[key] = thing
            self._pending.append((thing, text))

    def complete(self) -> "Reach":
        """Follows everything that was added. More code names more attributes, so this goes in rounds."""
        named = followed = 0
        while True:
            while self._pending:
                self._visit(*self._pending.popleft())
            known = len(self.names.used)
            for namespace in self._namespaces[0 if known > named else followed :]:
                self._follow_attributes(*namespace)
            named, followed = known, len(self._namespaces)
            if not self._pending:
                return self

    def may_read(self, place: Place) -> bool:
        owner, key = place
        if place in self.reads or (owner, ANY) in self.reads:
            return True
        if owner in self._open_namespaces:
            return self._open_namespaces[owner] or key in self.names.loaded
        return key is ANY and any(owner == read for read, _ in self.reads)

    def _watch(self, owner: object, text: str, keys: set[Any] | None, has_attributes: bool) -> None:
        found = self.writable.setdefault(
            (id(owner), has_attributes), Found(owner, text, set(), has_attributes)
        )
        found.keys = None if keys is None or found.keys is None else found.keys | keys

    def _visit(self, thing: Any, text: str) -> None:
        kind = type(thing)
        if scope := Scope.of_call(thing):
            self.add_code(scope)
            if kind is types.FunctionType:
                self._add_namespace(vars(thing), text, object)
            return
        if kind is types.FunctionType:  # A library's decorator may stand in front of the user's function.
            self.add_object(vars(thing).get("__wrapped__"), text)
            return
        if issubclass(kind, type):
            for base in thing.__mro__:
                if not _objects.is_library_class(base):
                    self._add_namespace(base, base.__name__, type)
            return
        if kind is types.GeneratorType and thing.gi_frame is not None and not thing.gi_running:
            if not _objects.is_library(thing.gi_frame.f_globals):
                self.add_code(Scope.of_frame(thing.gi_frame))
            self._add_items(dict(thing.gi_frame.f_locals).values(), text)

        self._watch(thing, text, None, False)
        self.reads.add((id(_objects.storage(thing)), ANY))
        self._add_items(_objects.hidden_parts(thing), text)
        for container in _objects.CONTAINERS:
            if issubclass(kind, container):
                self._add_items(container.__iter__(thing), f"{text}[...]")
        if issubclass(kind, dict):
            self._add_items(dict.values(thing), f"{text}[...]")
            self.add_object(thing.default_factory if kind is collections.defaultdict else None, text)
        if kind not in _objects.CONTAINERS:
            self.add_object(kind, text)
            if (own := _objects.own_dict(thing)) is not None:
                self._add_namespace(own, text, kind)
            if hasattr(kind, "__slots__") and not issubclass(kind, dict):
                self._add_namespace(thing, text, kind)

    def _add_items(self, items: Iterable[object], text: str) -> None:
        for item in _without_inert(items):
            self.add_object(item, text)

    def _add_namespace(self, owner: object, text: str, kind: type) -> None:
        if id(owner) not in self._open_namespaces:
            self._open_namespaces[id(owner)] = False
            self._namespaces.append((owner, text, _objects.attributes(owner), kind))

    def _follow_attributes(self, owner: Any, text: str, rest: dict[str, Any], kind: type) -> None:
        is_module = issubclass(kind, types.ModuleType)
        if is_module:
            is_users = not _objects.is_library(owner)
        else:
            is_users = kind in (object, type) or not _objects.is_library_class(kind)
        is_open = _objects.shows_all_attributes(kind) or (is_users and bool(self.names.used & _REFLECTION))
        self._open_namespaces[id(owner)] = is_open
        # A library's method may advance a Value under a name that the user never writes.
        held = {name for name, value in rest.items() if _objects.is_ours(value)}
        self._watch(owner, text, None if is_open else self.names.used | held, True)
        self.memos.update((id(owner), name) for name in _objects.cached_properties(kind))
        for name, value in list(rest.items()):
            is_special = str(name).startswith("__")
            if name in self.names.used or (kind is type if is_special else is_open):
                del rest[name]
                self.add_object(value, f"{text}.{name}".lstrip("."))
            elif type(value) is dict and hasattr(kind, "__getattr__"):
                for key in self.names.used & value.keys():  # As a PyTorch module keeps its children.
                    self.add_object(value[key], f"{text}.{key}")
