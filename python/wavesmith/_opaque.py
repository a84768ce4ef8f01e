"""The state of a library's objects, whose code is not followed and whose classes are not known here."""

import collections
import contextlib
import ctypes
import io
import itertools
import types
from collections.abc import Iterator
from typing import Any

from wavesmith import _objects
from wavesmith._objects import is_a

# What changes in their objects is bookkeeping, which no result depends on.
_HARMLESS_PACKAGES = {"builtins", "logging", "contextlib", "concurrent", "typing", "_struct", "_pytest"}
# Their methods put results into an argument, as `shuffle` does.
_FILLING_PACKAGES = {"random", "numpy", "torch", "mmap"}
_MOCK_RECORDS = {"called", "call_count", "call_args", "call_args_list", "mock_calls", "method_calls"}
_SCALARS = (bool, int, float, str, bytes)
# A library's object may lead to any number of others, so only the nearest are compared.
_DEPTH, _WIDTH = 3, 64


@_objects.per_class
def is_opaque(kind: type) -> bool:
    if _objects.is_inert(kind) or issubclass(kind, (io.IOBase, type, types.ModuleType, *_objects.CONTAINERS)):
        return False
    if _objects.package(kind.__module__) in (*_HARMLESS_PACKAGES, "wavesmith"):
        return False
    if _objects.is_mock(kind):
        return True
    # What is hashed by its value must not change: a path, a fraction, a compiled pattern.
    hashing: object = kind.__hash__
    if hashing not in (None, object.__hash__):
        return False
    return _objects.is_library_class(kind) and not _objects.shows_all_attributes(kind)


def is_sealed(thing: object) -> bool:
    """Whether it is written in C, and so may keep its state behind a pointer, as a database does."""
    kind = type(thing)
    is_function = hasattr(kind, "__get__")
    return is_opaque(kind) and not (is_function or hasattr(kind, "__slots__") or kind.__dictoffset__)


def can_be_driven(thing: object) -> bool:
    """Whether a call on it whose result is dropped tells the caller nothing of its state."""
    if not is_opaque(type(thing)) or _objects.package(type(thing).__module__) in _FILLING_PACKAGES:
        return False
    return is_sealed(thing) or not callable(thing)


def is_lock(thing: object) -> bool:
    return type(thing).__module__ == "_thread" and is_sealed(thing)


def is_read_by(kind: type, names: set[str]) -> bool:
    """A mock counts its calls, but only code that asks for the count can tell."""
    return not _objects.is_mock(kind) or not names.isdisjoint(_MOCK_RECORDS)


def _attributes(thing: object) -> dict[str, Any]:
    return {**(_objects.own_dict(thing) or {}), **_objects.attributes(thing)}


def parts(thing: object) -> list[object]:
    """The iterators and the user's functions that its methods may run. A stream is only printed to."""
    if not is_opaque(type(thing)):
        return []
    held = _attributes(thing)
    return [*held.get("_mock_children", {}).values()] + [
        part
        for part in held.values()
        if (_objects.is_iterator(type(part)) and not is_a(part, io.IOBase))
        or is_a(part, (types.FunctionType, types.MethodType))
    ]


def _leaves(thing: Any, path: tuple[object, ...]) -> Iterator[tuple[object, object]]:
    if type(thing) in _SCALARS:
        yield path, thing
    elif is_a(thing, (list, collections.deque)):
        yield path, len(thing)
    elif len(path) < _DEPTH and (type(thing) is dict or is_opaque(type(thing))):
        entries = thing.copy() if type(thing) is dict else _attributes(thing)
        for key, part in itertools.islice(entries.items(), _WIDTH):
            yield from _leaves(part, (*path, key if type(key) in _SCALARS else id(key)))


def state(thing: Any) -> dict[object, object]:
    """Its numbers, strings and lengths. One that is new later, or was None, is taken to be a cache."""
    if is_opaque(type(thing)) and hasattr(type(thing), "hexdigest"):
        with contextlib.suppress(TypeError):  # A hash of any length needs to be told one.
            return {(): thing.hexdigest()}
    if is_sealed(thing):
        header = object.__basicsize__
        return {(): ctypes.string_at(id(thing) + header, type(thing).__basicsize__ - header)}
    return dict(_leaves(thing, ())) if is_opaque(type(thing)) else {}
