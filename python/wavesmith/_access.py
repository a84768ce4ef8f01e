"""What one use of a name reads and writes, found by following it through the live objects."""

import collections
import dataclasses
import inspect
import io
import itertools
import types
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from wavesmith import _objects, _opaque
from wavesmith._bytecode import Flow, Step, Use, flow_of
from wavesmith._core import Buffer, Builder
from wavesmith._objects import MISSING, is_a

# As a key: some entry, or the object as a whole.
ANY: Any = object()
# As a key: the number of entries.
LENGTH: Any = object()
# An entry: the `id` of its owner, and its key.
Place = tuple[int, Hashable]

ONLY_WRITE = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}
_ARRAY_READERS = {"item", "tolist", "tobytes", "sum", "prod", "min", "max", "any", "all"}
_ARRAY_PROPERTIES = {"shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "__len__"}
_BUFFER_PROPERTIES = {"element", "size", "bytes", "address"}


def cell_place(name: str, value: object) -> Place:
    """A frame does not show its cells, so one is known by its name and by what it holds."""
    return -id(value), name


def class_place(kind: type) -> Place:
    """Whatever uses an object reads which class it has."""
    return id(kind), "__class__"


class Driven(NamedTuple):
    """A library's object that is called on for the effect alone. That may change it, but does not read it."""

    thing: object


class Call(NamedTuple):
    """A function of the user's, and the objects that it is called with, by position."""

    function: Any
    arguments: dict[int, object]


def identity(thing: Any) -> Hashable:
    """Each lookup of a method makes a new object."""
    if type(thing) is Driven:
        return Driven, id(thing.thing)
    if type(thing) is Call:
        return identity(thing.function), *((at, identity(one)) for at, one in thing.arguments.items())
    return (id(thing.__func__), id(thing.__self__)) if type(thing) is types.MethodType else id(thing)


def function_of(called: Any) -> Any:
    """The function behind a `Call` or a method."""
    called = called.function if type(called) is Call else called
    return called.__func__ if type(called) is types.MethodType else called


def _parameters(called: Any) -> tuple[str, ...] | None:
    """The names of a call's positional arguments, if it is of a function or a method of the user's."""
    is_method = type(called) is types.MethodType
    function = called.__func__ if is_method else called
    if type(function) is not types.FunctionType or _objects.is_library(function.__globals__):
        return None
    return function.__code__.co_varnames[is_method : function.__code__.co_argcount]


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
        """For a function, a method or a `Call`. An argument that is not known here counts as passed on."""
        called, arguments = (called.function, called.arguments) if type(called) is Call else (called, {})
        positional = _parameters(called)
        if positional is None:
            return None
        function = called.__func__ if is_a(called, types.MethodType) else called
        code = function.__code__
        parameters = code.co_varnames[: code.co_argcount]
        values = dict(zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False))
        values.update(function.__kwdefaults__ or {})
        if function is not called and parameters:
            values[parameters[0]] = called.__self__
        values.update({positional[position]: argument for position, argument in arguments.items()})
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        values.update({name: _objects.cell_value(cell) for name, cell in cells.items()})
        return Scope(flow_of(code), function.__globals__, values, cells)

    @staticmethod
    def of_wrapped(called: Any) -> "Scope | None":
        """For the function or method behind a library's decorator, such as `contextmanager`."""
        is_method = type(called) is types.MethodType
        function = called.__func__ if is_method else called
        wrapped = vars(function).get("__wrapped__") if type(function) is types.FunctionType else None
        if wrapped is None:
            return None
        return Scope.of_call(types.MethodType(wrapped, called.__self__) if is_method else wrapped)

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
    # A container's items, if the use takes one that is not known, and the steps that were not followed.
    candidates: list[object] = dataclasses.field(default_factory=list)
    steps_left: tuple[Step, ...] = ()
    finishes_kernel: bool = False
    # What it gives, if every step could be followed.
    value: object = MISSING
    # How the user wrote the target's owner, and what is passed.
    owner_text: str = ""
    text: str = ""

    @property
    def called(self) -> object:
        """`value`, or else the member of a class at which the last step stopped, such as a cached method."""
        if len(self.passed) == 1 and [step.kind for step in self.steps_left] == ["attribute"]:
            return inspect.getattr_static(type(self.passed[0]), self.steps_left[0].key, MISSING)
        return self.value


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
    is_computed = hasattr(kind, name) if is_class else own is None
    if found is MISSING and (is_computed or hasattr(kind, "__getattr__")):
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


def without_inert(items: Iterable[object]) -> list[object]:
    """A long list of numbers takes no step of Python's for each."""
    items = list(items)
    kinds = {kind for kind in set(map(type, items)) if not _objects.is_inert(kind)}
    return [item for item in items if type(item) in kinds] if kinds else []


def _makes_empty_entries(thing: Any) -> bool:
    return type(thing) is collections.defaultdict and thing.default_factory in (list, set, collections.deque)


def _stop_at(access: Access, thing: Any, steps: tuple[Step, ...], last_verb: str) -> Access:
    """Ends an access whose remaining steps cannot be followed."""
    step = steps[0]
    verb = last_verb if len(steps) == 1 else "load"
    axes = sum(item.axes for item in itertools.takewhile(lambda next_: next_.kind != "attribute", steps))
    is_array = type(thing) is np.ndarray
    is_container = type(thing) in _objects.CONTAINERS
    has_numbers = is_array and thing.dtype.kind in "biufc"
    if step.kind == "attribute":
        access.finishes_kernel = is_a(thing, Builder) and step.key == "finish"
        if is_array and step.key in _ARRAY_PROPERTIES and verb == "load":
            return access
        if type(thing) is Buffer and step.key in _BUFFER_PROPERTIES:
            return access
        if is_container and step.key == "__len__":
            access.reads.append((id(thing), LENGTH))
            return access
        if has_numbers and step.key in _ARRAY_READERS:
            access.reads.append((id(_objects.storage(thing)), ANY))
            return access
        if type(thing) in (io.StringIO, io.BytesIO) and step.key in ("write", "writelines", "flush"):
            access.target = (thing, ANY)
            return access
        if is_array and step.key == "fill":
            access.target, access.clears = (thing, ANY), thing.base is None
            return access
        if is_container and step.key in ONLY_WRITE:
            access.target, access.clears = (thing, ANY), step.key == "clear"
            return access
    elif verb == "store" and (is_container or is_array):
        access.target = (thing, ANY)
        access.clears = step.kind == "all" and (is_container or thing.base is None)
        return access
    elif verb == "load" and (is_container or _makes_empty_entries(thing)):
        if is_container or len(steps) != 2 or steps[1].key not in ONLY_WRITE:
            access.reads.append((id(thing), ANY))
        if not is_container:
            access.target = (thing, ANY)
        access.candidates = without_inert(thing.values() if is_a(thing, dict) else thing)
        access.steps_left = steps[1:]
        access.text += "[...]"
        return access
    elif last_verb == "load" and is_array and thing.ndim == axes and (has_numbers or thing.dtype == object):
        access.reads.append((id(_objects.storage(thing)), ANY))
        access.passed += without_inert(_objects.hidden_parts(thing))
        return access
    elif verb != "update":
        method = inspect.getattr_static(
            type(thing), "__setitem__" if verb == "store" else "__getitem__", None
        )
        if _parameters(method) is not None and not hasattr(type(thing), "__delitem__"):
            access.passed.append(types.MethodType(method, thing))
            return access
    access.passed.append(thing)
    access.steps_left = steps
    return access


def _driven(access: Access) -> Driven | None:
    thing: Any = access.value
    if type(thing) is types.MethodType and _parameters(thing) is None:
        thing = thing.__self__
    elif thing is MISSING and len(access.passed) == 1 and len(access.steps_left) == 1:
        thing = access.passed[0]
    return Driven(thing) if _opaque.can_be_driven(thing) else None


def resolve(scope: Scope, use: Use) -> Access:
    """An argument of the user's own function is followed into that function, and so is not passed on."""
    access = _follow(scope, use)
    if use.is_for_effect and (driven := _driven(access)):
        access.passed = [driven]
        return access
    if access.value is MISSING:
        return access
    if use.callee is not None:
        function, position = use.callee
        if position < len(_parameters(_follow(scope, function).value) or ()):
            return access
    if use.arguments and (positional := _parameters(access.value)):
        given = enumerate(use.arguments[: len(positional)])
        values = {position: _follow(scope, argument).value for position, argument in given if argument}
        known = {
            at: value
            for at, value in values.items()
            if is_a(value, Builder) or not _objects.is_inert(type(value))
        }
        access.passed.append(Call(access.value, known))
    else:
        access.passed.append(access.value)
    return access


def resolve_each(scope: Scope, use: Use) -> list[Access]:
    """`resolve`, and then what the use does to each of the candidates. None of those is certain."""
    accesses = [resolve(scope, use)]
    for access in accesses:
        for candidate in {id(one): one for one in access.candidates}.values():
            further = follow_from(candidate, scope, use._replace(steps=access.steps_left))
            further.passed.append(further.value)
            further.overwrites, further.clears = None, False
            accesses.append(further)
    return accesses


def follow_from(thing: object, scope: Scope, use: Use) -> Access:
    """The use's steps, with `thing` in the place of its name."""
    return _follow_steps(scope, use, Access(), None, None, thing, [])


def _follow(scope: Scope, use: Use) -> Access:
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
    if use.name in ("eval", "exec", "locals"):
        access.passed += scope.values.values()
    return _follow_steps(scope, use, access, owner, key, thing, places)


def _follow_steps(
    scope: Scope, use: Use, access: Access, owner: object, key: Any, thing: Any, places: list[Place]
) -> Access:
    """From `thing`, which is `owner`'s entry under `key`, and is found by reading `places`."""
    for number, step in enumerate(use.steps, 1):
        verb = use.verb if number == len(use.steps) else "load"
        access.reads += places
        access.owner_text = access.text
        if _objects.is_inert(type(thing)):
            return _stop_at(access, thing, use.steps[number - 1 :], use.verb)
        if step.kind == "attribute":
            access.reads.append(class_place(type(thing)))
            found = _attribute(thing, step.key, verb)
            if found is None:
                return _stop_at(access, thing, use.steps[number - 1 :], use.verb)
            (owners, thing), key = found, step.key
            access.text += f".{key}"
            if not owners:  # It is a property.
                access.passed += thing
                return access
        else:
            if step.kind == "name" and type(scope.values.get(step.key, scope.module.get(step.key))) in (
                slice,
                tuple,
            ):
                access.passed.append(thing)  # It may give a view.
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
    access.value = thing
    return access
