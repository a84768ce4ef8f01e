"""All the state that a piece of code may read or write, through whatever it calls."""

import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Hashable, Iterable
from typing import Any

from wavesmith import _objects, _opaque
from wavesmith._access import (
    ANY,
    LENGTH,
    Driven,
    Place,
    Scope,
    class_place,
    function_of,
    identity,
    resolve,
    without_inert,
)
from wavesmith._bytecode import Flow, Use
from wavesmith._core import Buffer

# With these, code can use an attribute or a global that it does not name.
REFLECTION = {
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
_WRITE_DEVICE_MEMORY = {"write", "fill", "launch"}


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
            names.loaded |= {argument} & REFLECTION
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
        # The entries that are filled on a miss, and the function that does it.
        self.memos: dict[Place, Flow] = {}
        self.cached_properties: dict[Place, types.MethodType] = {}
        # By the `id` of a cached function: what is done with its results.
        self.result_uses: dict[int, list[tuple[Scope, Use]]] = {}
        # The `id` of each object that is called on for an effect that cannot be seen.
        self.driven: set[int] = set()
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
            for thing in (*access.passed, *access.candidates):
                self.add_object(thing, access.text)
            if _objects.is_cached_function(called := access.called):
                calls = (at for at, other in scope.flow.uses.items() if other[:3] == use[:3])
                results = [(scope, result) for at in calls for result in scope.flow.uses_of_result(at)]
                self.result_uses.setdefault(id(called), []).extend(results)
            if access.target is not None:
                owner, key = access.target
                is_attribute = not use.steps or (use.steps[-1].kind == "attribute" and key is not ANY)
                self._watch(owner, access.owner_text, None if key is ANY else {key}, is_attribute)
                if use.verb == "store" and scope.frame is None and scope.flow.is_memo(index):
                    self.memos[id(owner), key] = scope.flow
            if use.last_name == "setdefault" and scope.frame is None and scope.flow.is_memo(index):
                self.memos.update({(id(table), ANY): scope.flow for table in access.passed})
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
        key = identity(thing)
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

    def may_change(self, thing: object) -> bool:
        """Looking into a Buffer takes a copy from the device, and other threads take a lock at any time."""
        if _opaque.is_lock(thing):
            return not self.names.used.isdisjoint({"acquire", "release"})
        return type(thing) is not Buffer or not self.names.used.isdisjoint(_WRITE_DEVICE_MEMORY)

    def may_read(self, place: Place) -> bool:
        owner, key = place
        if place in self.reads or (owner, ANY) in self.reads or (owner, LENGTH) in self.reads:
            return True
        if owner in self._open_namespaces:
            return self._open_namespaces[owner] or key in self.names.loaded
        return key is ANY and any(owner == read for read, _ in self.reads)

    def may_write(self, place: Place) -> bool:
        owner, key = place
        return any(
            (id(_objects.storage(found.owner)) == owner or type(found.owner) is types.CellType)
            and (found.keys is None or key is ANY or key in found.keys)
            for found in self.writable.values()
        )

    def _watch(self, owner: object, text: str, keys: set[Any] | None, has_attributes: bool) -> None:
        found = self.writable.setdefault(
            (id(owner), has_attributes), Found(owner, text, set(), has_attributes)
        )
        found.keys = None if keys is None or found.keys is None else found.keys | keys

    def _visit(self, thing: Any, text: str) -> None:
        is_driven = type(thing) is Driven
        thing = thing.thing if is_driven else thing
        kind = type(thing)
        if scope := Scope.of_call(thing):
            self.add_code(scope)
            self._watch(function_of(thing), text, None, False)
            self.reads.add((id(function_of(thing)), ANY))
            if kind is types.FunctionType:
                self._add_namespace(vars(thing), text, object)
            return
        if kind is types.FunctionType:  # A library's decorator may stand in front of the user's function.
            self.add_object(vars(thing).get("__wrapped__"), text)
            self.add_object(vars(thing).get("registry"), text)  # Of `singledispatch`.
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
        self.reads.add(class_place(kind))
        if not is_driven and _opaque.is_read_by(kind, self.names.loaded):
            self.reads.add((id(_objects.storage(thing)), ANY))
        elif _opaque.is_sealed(thing) and not _opaque.is_lock(thing):
            self.driven.add(id(thing))
        self._add_items([*_objects.hidden_parts(thing), *_opaque.parts(thing)], text)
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
                for name, function in _objects.cached_properties(kind).items():
                    self.cached_properties[id(own), name] = types.MethodType(function, thing)
            if hasattr(kind, "__slots__") and not issubclass(kind, dict):
                self._add_namespace(thing, text, kind)

    def _add_items(self, items: Iterable[object], text: str) -> None:
        for item in without_inert(items):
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
        is_open = _objects.shows_all_attributes(kind) or (is_users and bool(self.names.used & REFLECTION))
        self._open_namespaces[id(owner)] = is_open
        # A library's method may advance a Value under a name that the user never writes.
        held = {name for name, value in rest.items() if _objects.is_ours(value)}
        self._watch(owner, text, None if is_open else self.names.used | held, True)
        for name, value in list(rest.items()):
            is_special = str(name).startswith("__")
            is_method = kind is type and not str(name).startswith("__annotat")
            if name in self.names.used or (is_method if is_special else is_open):
                del rest[name]
                self.add_object(value, f"{text}.{name}".lstrip("."))
            elif type(value) is dict and hasattr(kind, "__getattr__"):
                for key in self.names.used & value.keys():  # As a PyTorch module keeps its children.
                    self.add_object(value[key], f"{text}.{key}")
