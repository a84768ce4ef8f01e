"""The objects at the head of a kernel's `with` and `for` statements.

Python runs a body once, to record it, whatever the device will do. So what the body does to Python's own
state and control flow is not in the kernel, and these refuse the bodies that count on it.
"""

import contextlib
import gc
import os
import platform
import sys
from types import FrameType
from typing import Any, NoReturn

from wavesmith import _bytecode, _core, _objects
from wavesmith._core import Error
from wavesmith._watch import Watch


def _unknown_python() -> str | None:
    if _bytecode.is_known_python():
        return None
    running = f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}"
    newest = ".".join(map(str, _bytecode.NEWEST_PYTHON))
    return (
        f"this version of Wavesmith cannot check a block's body on {running}, and could build a wrong "
        f"kernel.\n  Record kernels with CPython 3.10 to {newest}, or upgrade Wavesmith."
    )


def unpacked(given: tuple[Any, ...]) -> Any:
    """What a block's head gives to its body."""
    Watch.note_given(given)
    return given[0] if len(given) == 1 else given or None


class CallbackLoop:
    """A loop whose body is some functions. Each method gives the reason to refuse it, if there is one."""

    def __init__(self, functions: tuple[object, ...]) -> None:
        self._functions = functions

    def begin(self) -> str | None:
        if reason := _unknown_python():
            return reason
        self._watch = Watch(
            sys._getframe(1), True, [*_objects.address_functions(), *self._functions], is_all_callbacks=True
        )
        return None

    def end_pass(self) -> str | None:
        return self._watch.misuse(sys._getframe(1))


class _Block:
    _statement: str

    def __init__(self, block: _core._Block, name: str, is_loop: bool, condition: object) -> None:
        self._block = block
        self._name = name
        self._is_loop = is_loop
        self._callbacks = [] if condition is None else [condition]
        self._watch: Watch | None = None

    def _refuse(self, reason: str) -> NoReturn:
        """Raises, and keeps the kernel from being finished if that is caught."""
        self._block.abandon(reason)
        where = self._block.where
        raise Error(f"{os.path.basename(where.file)}:{where.line}: {reason}")

    def _refuse_statement(self) -> NoReturn:
        self._refuse(f"`{self._name}` is written as `{self._statement.format(self._name)}`.")

    def _start_watch(self, frame: FrameType) -> None:
        if reason := _unknown_python():
            self._refuse(reason)
        self._watch = Watch(frame, self._is_loop, self._callbacks)
        if counter := self._watch.counter_around():
            self._refuse_counter(counter)

    def _refuse_counter(self, counter: str) -> NoReturn:
        self._refuse(
            f"`{counter}` around `{self._name}` advances once for each time that the body is "
            "recorded, and not for each pass on the device.\n"
            "  Count the passes in a `b.var(0)` that is made before the block."
        )

    def _check_state(self, watch: Watch, frame: FrameType) -> None:
        if misuse := watch.misuse(frame):
            self._refuse(misuse)

    def __bool__(self) -> NoReturn:
        self._refuse_statement()


class WithBlock(_Block, contextlib.AbstractContextManager[Any]):
    """A body that is recorded once."""

    _statement = "with ...{}(...):"

    def __iter__(self) -> NoReturn:
        self._refuse_statement()

    def __enter__(self) -> Any:
        if self._watch is not None:
            self._refuse("this block is entered twice.")
        self._start_watch(sys._getframe(1))
        given = self._block.advance()
        if given is None:
            self._refuse(f"`{self._name}` has no body to record.")
        return unpacked(given)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        watch, self._watch = self._watch, None
        if kind is not None or watch is None:
            self._block.abandon()
            return
        if watch.is_left_early(sys._getframe(1)):
            self._refuse(
                "`return`, `break` or `continue` leaves this block. Python does that once, while it records, "
                "so the code that it skips would be missing for every thread.\n"
                "  Put that code in a `when` of the opposite condition. To end a loop early, use "
                "`while_loop` with a Var. Return after the block."
            )
        if self._block.advance() is not None:
            self._refuse(f"`{self._name}` needs its body twice, which a `with` cannot give.")
        self._check_state(watch, sys._getframe(1))


class ForBlock(_Block):
    """A body that is recorded as often as the helper needs it."""

    _statement = "for ... in ...{}(...):"
    _is_wrapped = False

    def __enter__(self) -> NoReturn:
        self._refuse_statement()

    def __exit__(self, *_: object) -> None:
        """Without this, `with` would not get as far as `__enter__`."""

    def __iter__(self) -> "ForBlock":
        frame = sys._getframe(1)
        if _bytecode.is_known_python():
            flow = _bytecode.flow_of(frame.f_code)
            self._is_wrapped |= not flow.opname(flow.at(frame.f_lasti)).startswith("GET_")
        return self

    def _refuse_counting_wrappers(self) -> None:
        """`enumerate` and `zip` advance with each recording, and no name leads to them."""
        holders = gc.get_referrers(self)
        holders += gc.get_referrers(*(holder for holder in holders if type(holder) is tuple))
        if counter := next((type(holder) for holder in holders if type(holder) in (enumerate, zip)), None):
            self._refuse_counter(counter.__name__)

    def __next__(self) -> Any:
        watch = self._watch
        if watch is None:
            if self._is_wrapped:
                self._refuse_counting_wrappers()
            self._callbacks = _objects.address_functions()  # A pipeline loads in each pass.
            self._start_watch(sys._getframe(1))
        given = self._block.advance()
        if given is None:
            self._watch = None
        if watch is not None:
            self._check_state(watch, sys._getframe(1))
        if given is None:
            raise StopIteration
        return unpacked(given)
