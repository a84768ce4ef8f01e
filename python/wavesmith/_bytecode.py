"""Two questions about the function that a block stands in.

Its bytecode answers them, because its source may be nowhere: on standard input, say.
"""

import dis
import functools
import itertools
import sys
from bisect import bisect_right
from types import CodeType

# Later bytecode is not known, and a wrong answer would refuse a right kernel.
IS_KNOWN = sys.version_info < (3, 15)

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE"}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_NAMED = ("FAST", "DEREF", "NAME", "GLOBAL")


def _accesses(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """("LOAD", name) and ("STORE", name), in order. One instruction may make two."""
    words = instruction.opname.split("_")
    verbs = [verb for verb, place in itertools.pairwise(words) if place in _NAMED]
    if not verbs or "CLEAR" in words:
        return []
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return list(zip(verbs, names, strict=False))


class Flow:
    """The paths through a function. A place in it is a frame's `f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        self._bytecode = dis.Bytecode(code)
        self._instructions = list(self._bytecode)
        self._offsets = [instruction.offset for instruction in self._instructions]

    def _after(self, place: int) -> int:
        return bisect_right(self._offsets, place)

    def _target(self, index: int) -> int:
        return self._after(self._instructions[index].argval - 1)

    def _successors(self, index: int) -> list[int]:
        instruction = self._instructions[index]
        if instruction.opname in _ENDS:
            return []
        if instruction.opname in _ALWAYS_JUMPS:
            return [self._target(index)]
        # Python 3.10 names an exception's handler as a jump.
        if instruction.opcode in _JUMPS and not instruction.opname.startswith("SETUP_"):
            return [index + 1, self._target(index)]
        return [index + 1]

    def may_read(self, name: str, place: int) -> bool:
        """Whether some path from `place` reads the name before it binds it."""
        pending, seen = [self._after(place)], set()
        while pending:
            index = pending.pop()
            if index in seen or index >= len(self._instructions):
                continue
            seen.add(index)
            verbs = [verb for verb, accessed in _accesses(self._instructions[index]) if accessed == name]
            if not verbs:
                pending += self._successors(index)
            elif verbs[0] == "LOAD":
                return True
        return False

    def leaves_early(self, entry: int, leaving: int) -> bool:
        """Whether the `with` that calls `__enter__` at `entry` skips code after its `__exit__` at `leaving`.

        The statement's handler goes on to what follows the statement, if `__exit__` swallows an exception.
        A body that ran to its end goes on to the same, or to a copy that the compiler made of it.
        """
        handler = self._handler(entry)
        if handler is None:
            return False
        swallowed = next(i for i in itertools.count(handler) if self._instructions[i].opcode in _JUMPS)
        return self._straight_path(self._after(leaving)) != self._straight_path(self._target(swallowed))

    def _handler(self, entry: int) -> int | None:
        first = self._after(entry)
        if self._instructions[first - 1].opname == "SETUP_WITH":
            return self._target(first - 1)
        for protected in getattr(self._bytecode, "exception_entries", []):
            if protected.start == self._offsets[first]:
                handler = self._after(protected.target - 1)
                if self._instructions[handler + 1].opname == "WITH_EXCEPT_START":
                    return handler
        return None

    def _straight_path(self, index: int) -> list[object]:
        """The names that are used from `index` on, up to the first choice of paths."""
        path: list[object] = []
        seen = set()
        while index not in seen:
            seen.add(index)
            instruction = self._instructions[index]
            path += _accesses(instruction)
            if instruction.opcode in dis.hasconst and instruction.argval is not None:
                path.append(instruction.argval)
            successors = self._successors(index)
            if len(successors) != 1:
                return [*path, len(successors) and instruction.offset]
            index = successors[0]
        return path


@functools.lru_cache(maxsize=256)
def flow_of(code: CodeType) -> Flow:
    return Flow(code)
