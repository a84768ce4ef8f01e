"""Looking into any Python object, without running code of the user's."""

import array
import collections
import contextlib
import contextvars
import ctypes
import functools
import gc
import io
import mmap
import operator
import os
import random
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from wavesmith._core import Buffer, Scalar


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


MISSING: Any = _Missing()
_Result = TypeVar("_Result")

_PLAIN = (int, float, complex, str, bytes, range, type(None), np.number, np.bool_)
_IMMUTABLE = (*_PLAIN, types.CodeType, types.FrameType, types.TracebackType, np.dtype, np.ufunc)
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
# The standard modules whose classes keep a user's data in attributes of their own.
_WRAPPING_MODULES = {"collections", "queue", "weakref", "functools", "types", "argparse", "os"}

_STANDARD_FOLDER = os.path.dirname(os.__file__)

_C_DATA = ctypes.Array.__mro__[1]
# It stands for every Buffer, since any two may overlap.
_DEVICE_MEMORY = object()

_HOLD_ADDRESS_FUNCTIONS = ("MatrixView", "TileLoader", "TileStrip")

# Installed packages that record kernels, and so count as the user's code.
_recording_packages: set[str] = set()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.address_functions: list[weakref.ref[Any]] = []


_this_thread = _ThreadState()


def note_address_function(function: object) -> None:
    """A gathered view holds its function in C++, where it cannot be found."""
    alive = [held for held in _this_thread.address_functions if held() is not None]
    with contextlib.suppress(TypeError):
        _this_thread.address_functions = [*alive, weakref.ref(function)]


def address_functions() -> list[object]:
    return [held() for held in _this_thread.address_functions]


def is_a(thing: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(thing), kinds)


def package(name: object) -> str:
    return str(name).partition(".")[0]


def _is_standard(module: Mapping[str, Any]) -> bool:
    is_named = package(module.get("__name__")) in sys.stdlib_module_names
    return is_named and str(module.get("__file__") or _STANDARD_FOLDER).startswith(_STANDARD_FOLDER)


def note_recording_code(frame: types.FrameType) -> None:
    while _is_standard(frame.f_globals) and frame.f_back is not None:
        frame = frame.f_back
    note_recording_module(frame.f_globals)


def note_recording_module(module: Mapping[str, Any]) -> None:
    _recording_packages.add(package(module.get("__name__")))


def is_library(module: Mapping[str, Any]) -> bool:
    """Whether these are the globals of Python's library or of a package that has nothing to do with kernels.

    Such code is not followed: its loggers, caches and test runners change all the time.
    """
    name = package(module.get("__name__"))
    if name == "wavesmith" or _is_standard(module):
        return True
    if name in _recording_packages or "-packages" not in str(module.get("__file__")):
        return False
    return all(module.get(alias) is not sys.modules["wavesmith"] for alias in ("ws", "wavesmith"))


def is_library_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    return package(kind.__module__) == "wavesmith" or (module is not None and is_library(vars(module)))


def is_ours(thing: object) -> bool:
    """A Value, a tile, a helper and so on. None of them changes in a way that the kernel does not see."""
    return package(type(thing).__module__) == "wavesmith" and not is_a(thing, tuple)


def per_class(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    return functools.lru_cache(maxsize=1024)(function)


@per_class
def is_inert(kind: type) -> bool:
    """Whether objects of this class neither change nor lead to anything that does."""
    if package(kind.__module__) in ("wavesmith", "nanobind"):
        return not issubclass(kind, (tuple, Buffer)) and kind.__name__ not in _HOLD_ADDRESS_FUNCTIONS
    return kind is _Missing or (issubclass(kind, _IMMUTABLE) and not kind.__dictoffset__)


def is_same(old: object, new: object) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    if is_a(old, (float, complex, np.number)):
        return repr(old) == repr(new)  # This tells -0 from 0, and NaN equals itself.
    return is_a(old, _PLAIN) and bool(old == new)


def is_mock(kind: type) -> bool:
    """Its class seems to have every method, and makes a new mock for each that is looked up."""
    return kind.__module__ == "unittest.mock" and hasattr(kind, "mock_calls")


def is_iterator(kind: type) -> bool:
    return not is_mock(kind) and hasattr(kind, "__next__")


def shows_all_attributes(kind: type) -> bool:
    """Whether code that is not followed may use any attribute of such an object."""
    wraps = any(base.__module__ in _WRAPPING_MODULES for base in kind.__mro__)
    return wraps or (is_iterator(kind) and not issubclass(kind, io.IOBase))


@per_class
def cached_properties(kind: type) -> dict[str, Any]:
    """The function of each."""
    members = [member for base in reversed(kind.__mro__) for member in dict(vars(base)).items()]
    return {name: member.func for name, member in members if is_a(member, functools.cached_property)}


def own_dict(thing: object) -> dict[str, Any] | None:
    lookup: Any = (
        threading.local.__getattribute__ if is_a(thing, threading.local) else object.__getattribute__
    )
    try:
        found = lookup(thing, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) else None


def attributes(owner: object) -> dict[str, Any]:
    """A copy of a namespace, of a class's attributes, or of an object's `__slots__`."""
    if is_a(owner, dict):
        return dict(dict.items(owner))  # type: ignore[arg-type]
    if is_a(owner, type):
        return dict(vars(owner))
    found = {}
    for base in type(owner).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if is_a(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(owner)
    return found


def cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def storage(thing: Any) -> object:
    """The object that stands for an array and all its views."""
    while True:
        if is_a(thing, (np.ndarray, np.void, np.flatiter)) and thing.base is not None:
            thing = thing.base
        elif is_a(thing, memoryview):
            thing = thing.obj
        elif _is_torch(thing, "Tensor") and thing._base is not None:
            thing = thing._base
        else:
            return _DEVICE_MEMORY if type(thing) is Buffer else thing


def _is_torch(thing: object, name: str) -> bool:
    return is_a(thing, getattr(sys.modules.get("torch"), name, ()))


def _numpy_random() -> Any:
    """NumPy imports it on demand, and until then there are no generators."""
    return sys.modules.get("numpy.random")


def is_cached_function(thing: object) -> bool:
    return hasattr(type(thing), "cache_info")


def parts_of_cached_function(cached: object) -> list[object]:
    """The function and its results, but not the table of them, which may grow."""
    own = own_dict(cached)
    parts = [part for part in gc.get_referents(cached) if part is not own]
    table = next((part for part in reversed(parts) if type(part) is dict), {})
    return [*(part for part in parts if part is not table), *table.values()]


def hidden_parts(thing: Any) -> list[object]:
    """What an object holds other than as attributes or as a container's items."""
    if is_ours(thing):
        return [] if type(thing) is Buffer else address_functions()
    if is_a(thing, _C_DATA):
        # What a pointer or a view keeps alive is what it points into.
        return [thing._objects, thing._b_base_, *(own_dict(thing) or {}).values()]
    if is_a(thing, np.ndarray):
        return list(thing.flat) if thing.dtype == object else []
    if is_a(thing, (np.void, np.flatiter)):
        return [thing.base]
    if is_a(thing, weakref.ref):
        return [weakref.ref.__call__(thing)]
    if is_a(thing, contextvars.ContextVar):
        return [thing.get(MISSING)]
    if is_a(thing, getattr(_numpy_random(), "Generator", ())):
        return [thing.bit_generator]
    if is_a(thing, types.GeneratorType):
        # The iterators of its `for` statements have no names.
        parts = gc.get_referents(thing, thing.gi_frame)
        return [part for part in parts if is_iterator(type(part)) and part is not thing]
    if is_cached_function(thing):
        return parts_of_cached_function(thing)
    if type(thing) in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError, AttributeError):
            return [thing.__repr__.__self__]
    if type(thing).__name__ in ("builtin_function_or_method", "method-wrapper", "cython_function_or_method"):
        bound = getattr(thing, "__self__", None)
        return [] if is_a(bound, types.ModuleType) else [bound]
    if is_a(thing, (*CONTAINERS, io.IOBase)) or is_a(thing, (type, types.ModuleType)):
        return []
    if type(thing).__module__ in (
        "builtins",
        "itertools",
        "functools",
        "collections",
        "_collections",
        "_queue",
    ):
        return [part for part in gc.get_referents(thing) if part is not type(thing)]
    return []


def hidden_state(thing: Any) -> object:
    """For `is_same`: what can change in an object other than its attributes, or a list's or dict's items."""
    if is_a(thing, collections.deque):
        return tuple(collections.deque.__iter__(thing))
    if is_a(thing, set):
        return tuple(sorted(set.copy(thing), key=id))
    if is_a(thing, collections.OrderedDict):
        return tuple(collections.OrderedDict.keys(thing))
    if is_a(thing, np.ndarray):
        return thing.shape, zlib.crc32(thing.data if _is_plain_array(thing) else np.ndarray.tobytes(thing))
    if is_a(thing, (bytearray, memoryview, array.array, _C_DATA)):
        return zlib.crc32(bytes(thing))
    if is_a(thing, mmap.mmap):
        return thing.tell(), zlib.crc32(thing)
    if is_a(thing, BaseException):
        return thing.args
    if type(thing) is Buffer:
        return zlib.crc32(thing.as_(Scalar.u8).download().data)
    if type(thing) is types.FunctionType:
        return thing.__code__, thing.__defaults__, *(thing.__kwdefaults__ or {}).values()
    if is_a(thing, types.GeneratorType):
        frame = thing.gi_frame
        return frame and not thing.gi_running and (frame.f_lasti, *dict(frame.f_locals).values())
    if is_a(thing, contextvars.ContextVar):
        return thing.get(MISSING)
    if is_a(thing, types.CellType):
        return cell_value(thing)
    if is_a(thing, io.IOBase):
        return _stream_state(thing)
    if is_a(thing, random.Random):
        return random.Random.getstate(thing)
    if is_a(thing, getattr(_numpy_random(), "BitGenerator", ())):
        return _frozen(thing.state)
    if is_a(thing, getattr(_numpy_random(), "RandomState", ())):
        return _frozen(thing.get_state(legacy=False))
    if _is_torch(thing, "Generator"):
        return thing.get_state().numpy().tobytes()
    if _is_torch(thing, "Tensor"):
        is_small = thing.is_cpu and thing.numel() <= 4096 and str(thing.layout) == "torch.strided"
        return thing.is_inference() or thing._version, is_small and repr(thing.tolist())
    if type(thing).__module__ == "_queue":
        return thing.qsize()
    if is_iterator(type(thing)) and own_dict(thing) is None:
        # Iterators that are written in C share no way to show their position, but each has it in its fields.
        header = object.__basicsize__
        return ctypes.string_at(id(thing) + header, type(thing).__basicsize__ - header)
    return None


def _is_plain_array(numbers: np.ndarray[Any, Any]) -> bool:
    return numbers.flags.c_contiguous and numbers.dtype.isbuiltin == 1 and numbers.dtype.kind in "biufc"


def _frozen(state: object) -> object:
    if isinstance(state, dict):
        return tuple(map(_frozen, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _stream_state(stream: Any) -> object:
    """What is written to a file belongs to build time."""
    try:
        if is_a(stream, (io.StringIO, io.BytesIO)):
            return stream.tell(), stream.getvalue()
        return None if stream.writable() else stream.tell()
    except (OSError, ValueError):
        return MISSING  # It is closed, or being iterated over.


def are_identical(old: list[object], new: list[object]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))
