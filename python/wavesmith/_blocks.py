"""The objects at the head of a kernel's `with` and `for` statements.

Python runs a body once, to record it, whatever the device will do. So what the body does to Python's own
names and control flow is not in the kernel, and these refuse the bodies that count on it.
"""

import contextlib
import os
import sys
from types import FrameType
from typing import Any, NoReturn

from wavesmith import _bytecode, _core
from wavesmith._core import Accumulator, Error, RegisterTile, SharedTile, Value, Var

_WATCHED = (Value, Var, RegisterTile, SharedTile, Accumulator, int, float)


def _is_out_of_scope(held: object) -> bool:
    """Whether it came from a block that has ended. Any use of such a thing is an error already."""
    value = held.values if isinstance(held, RegisterTile) else held
    return isinstance(value, Value | Var) and not _core._is_in_scope(value)


def _is_same(old: object, new: object) -> bool:
    return old is new or (isinstance(old, int | float) and isinstance(new, int | float) and old == new)


def _rebinding(name: str, old: object) -> str:
    if isinstance(old, Var):
        remedy = f"Write `{name}.value = ...` to assign to the Var."
    elif isinstance(old, Accumulator):
        remedy = "Update the sums in place with `accumulate`, or give the new ones another name."
    else:
        remedy = (
            "Keep it in a `b.var(...)` that is made before the block, and assign to that with `.value =` or "
            "`+=`. If it is a new thing, give it another name."
        )
    return (
        f"`{name}` is bound again inside this block. Python does that once, while it records, "
        f"so it follows no branch or loop on the device.\n  {remedy}"
    )


class _Names:
    """What a function's names held where a block began."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._entry = frame.f_lasti
        names = dict(frame.f_locals)
        self._held = {name: held for name, held in names.items() if isinstance(held, _WATCHED)}
        self._lists = {
            name: (held, held.copy())
            for name, held in names.items()
            if type(held) is list and held and isinstance(held[0], Var)
        }

    def _is_read_again(self, name: str, old: object, new: object, is_loop: bool) -> bool:
        code = self._frame.f_code
        if isinstance(old, Var) and name in code.co_cellvars:
            return True
        if not _bytecode.IS_KNOWN:
            return isinstance(old, Var)
        places = [self._entry] if is_loop else []
        if isinstance(old, Var) or not _is_out_of_scope(new):
            places.append(self._frame.f_lasti)
        return any(_bytecode.flow_of(code).may_read(name, place) for place in places)

    def misuse(self, is_loop: bool) -> str | None:
        """After the body: a name that was bound again, and that the next pass or later code reads."""
        names = self._frame.f_locals
        for name, old in self._held.items():
            new = names.get(name, old)
            if _is_same(old, new) or _is_out_of_scope(old):
                continue
            if self._is_read_again(name, old, new, is_loop):
                return _rebinding(name, old)
        for name, (items, before) in self._lists.items():
            for index, (old, new) in enumerate(zip(before, items, strict=False)):
                if isinstance(old, Var) and new is not old and not _is_out_of_scope(old):
                    return _rebinding(f"{name}[{index}]", old)
        return None

    def is_left_early(self, frame: FrameType) -> bool:
        if frame is not self._frame or not _bytecode.IS_KNOWN:
            return False
        return _bytecode.flow_of(frame.f_code).leaves_early(self._entry, frame.f_lasti)


class _Block:
    _statement: str

    def __init__(self, block: _core._Block, name: str, is_loop: bool) -> None:
        self._block = block
        self._name = name
        self._is_loop = is_loop
        self._names: _Names | None = None

    def _refuse(self, reason: str) -> NoReturn:
        """Raises, and keeps the kernel from being finished if that is caught."""
        self._block.abandon(reason)
        where = self._block.where
        raise Error(f"{os.path.basename(where.file)}:{where.line}: {reason}")

    def _refuse_statement(self) -> NoReturn:
        self._refuse(f"`{self._name}` is written as `{self._statement.format(self._name)}`.")

    def _check_names(self, names: _Names) -> None:
        if misuse := names.misuse(self._is_loop):
            self._refuse(misuse)

    @staticmethod
    def _unpacked(given: tuple[Any, ...]) -> Any:
        return given[0] if len(given) == 1 else given or None

    def __bool__(self) -> NoReturn:
        self._refuse_statement()


class WithBlock(_Block, contextlib.AbstractContextManager[Any]):
    """A body that is recorded once."""

    _statement = "with ...{}(...):"

    def __iter__(self) -> NoReturn:
        self._refuse_statement()

    def __enter__(self) -> Any:
        if self._names is not None:
            self._refuse("this block is entered twice.")
        self._names = _Names(sys._getframe(1))
        given = self._block.advance()
        if given is None:
            self._refuse(f"`{self._name}` has no body to record.")
        return self._unpacked(given)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        names, self._names = self._names, None
        if kind is not None or names is None:
            self._block.abandon()
            return
        if names.is_left_early(sys._getframe(1)):
            self._refuse(
                "`return`, `break` or `continue` leaves this block. Python does that once, while it records, "
                "so the code that it skips would be missing for every thread.\n"
                "  Put that code in a `when` of the opposite condition. To end a loop early, use "
                "`while_loop` with a Var. Return after the block."
            )
        if self._block.advance() is not None:
            self._refuse(f"`{self._name}` needs its body twice, which a `with` cannot give.")
        self._check_names(names)


class ForBlock(_Block):
    """A body that is recorded as often as the helper needs it."""

    _statement = "for ... in ...{}(...):"

    def __enter__(self) -> NoReturn:
        self._refuse_statement()

    def __exit__(self, *_: object) -> None:
        """Without this, `with` would not get as far as `__enter__`."""

    def __iter__(self) -> "ForBlock":
        return self

    def __next__(self) -> Any:
        given = self._block.advance()
        if self._names is None:
            self._names = _Names(sys._getframe(1))
        else:
            self._check_names(self._names)
        if given is None:
            self._names = None
            raise StopIteration
        return self._unpacked(given)
