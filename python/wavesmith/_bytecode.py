"""What a function does with its names, and the paths through it.

Its bytecode tells, because its source may be nowhere: on standard input, say.
"""

import dis
import functools
import inspect
import itertools
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

NEWEST_PYTHON = (3, 14)

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE"}
_RETURNS = {"RETURN_VALUE", "RETURN_CONST"}
_ENDS = {*_RETURNS, "RAISE_VARARGS", "RERAISE"}
_NAMED = ("FAST", "DEREF", "CLASSDEREF", "NAME", "GLOBAL", "GLOBALS")
_VERBS = {"LOAD": "load", "OR": "load", "STORE": "store", "DELETE": "store"}
# The instructions that matter here, under names that all versions share.
_KINDS = {
    "LOAD_CONST": "constant",
    "LOAD_SMALL_INT": "constant",
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "attribute",
    "LOAD_SUPER_ATTR": "attribute",
    "IMPORT_FROM": "attribute",
    "STORE_ATTR": "store attribute",
    "DELETE_ATTR": "store attribute",
    "BINARY_SUBSCR": "item",
    "STORE_SUBSCR": "store item",
    "DELETE_SUBSCR": "store item",
    "COPY": "copy",
    "DUP_TOP": "copy",
    "DUP_TOP_TWO": "copy",
    "BUILD_TUPLE": "tuple",
    "IMPORT_NAME": "import",
    "POP_TOP": "discard",
    "FOR_ITER": "for",
    "YIELD_VALUE": "yield",
    "YIELD_FROM": "yield",
    "RETURN_VALUE": "return",
    "RETURN_CONST": "return",
}
_PLAIN_CALLS = ("CALL", "PRECALL", "CALL_FUNCTION", "CALL_METHOD")
_PRESENCE_TESTS = ("NONE", "IS_OP", "CONTAINS_OP", "EXC_MATCH")
_CALL_REPEATEDLY = {"map", "starmap", "reduce", "accumulate", "map_cells", "wave_reduce"}
_GATHERING_CALLS = {"list", "tuple", "set", "dict", "sorted", "sum", "min", "max", "join", "extend", "deque"}
_GATHERING_OPERATIONS = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_UNPACKING_OPERATIONS = ("LIST_EXTEND", "UNPACK_EX", "INPLACE_ADD")


def is_known_python() -> bool:
    return sys.implementation.name == "cpython" and tuple(sys.version_info[:2]) <= NEWEST_PYTHON


class Step(NamedTuple):
    """`.key` for the kind "attribute". `[key]` for "constant", "name" and "computed", and `[:]` for "all"."""

    kind: str
    key: Any = None
    axes: int = 1


class Use(NamedTuple):
    """A name, the attributes and items that follow it, and what is done to the last of them."""

    name: str
    is_global: bool
    steps: tuple[Step, ...]
    verb: str  # "load", "store", or "update" for `+=` and its kin.
    # If it is called: each positional argument that is a use and nothing more.
    arguments: "tuple[Use | None, ...]" = ()
    # If it is such an argument: what is called, and the position.
    callee: "tuple[Use, int] | None" = None
    # Whether it is called and the result dropped, or is the head of a `with`.
    is_for_effect: bool = False

    @property
    def last_name(self) -> object:
        return self.steps[-1].key if self.steps else self.name


class Operation(NamedTuple):
    kind: str
    argument: Any
    instruction: dis.Instruction


def _operations(instruction: dis.Instruction, cells: set[str]) -> list[Operation]:
    """One instruction may load or store two names."""
    opname = instruction.opname
    words = opname.split("_")
    verbs = [_VERBS[verb] for verb, place in itertools.pairwise(words) if place in _NAMED and verb in _VERBS]
    if verbs and "CLEAR" not in words:
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        # A cell is loaded as a plain local only to make a closure.
        return [
            Operation("other" if "FAST" in words and name in cells else verb, name, instruction)
            for verb, name in zip(verbs, names, strict=False)
        ]
    kind = _KINDS.get(opname, "other")
    if kind == "other" and words[0] == "BINARY" and opname != "BINARY_SLICE":
        kind = "item" if instruction.argrepr == "[]" else "binary"
    if kind == "constant" and isinstance(instruction.argval, CodeType):
        kind = "code"
    return [Operation(kind, instruction.argval, instruction)]


class Flow:
    """A function as a list of operations. `at` finds the one that a frame is running."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.cells = {*code.co_cellvars, *code.co_freevars}
        self.is_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
        self.is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        bytecode = dis.Bytecode(code)
        self.operations: list[Operation] = []
        self._offsets: list[int] = []
        start = None  # An instruction starts at its prefixes, and a frame may point there.
        for instruction in bytecode:
            start = instruction.offset if start is None else start
            if instruction.opname != "EXTENDED_ARG":
                self.operations += _operations(instruction, self.cells)
                self._offsets += [start] * (len(self.operations) - len(self._offsets))
                start = None
        self._handlers = self._find_handlers(getattr(bytecode, "exception_entries", None))
        self._hide_comprehension_names()
        spans = {i: self._use_at(i) for i, one in enumerate(self.operations) if one.kind in ("load", "store")}
        self.callees: dict[int, int] = {}  # From a simple call to the use of its function.
        self.uses = {index: use for index, (use, _) in spans.items()}
        self.ends = {index: end for index, (_, end) in spans.items()}
        stores = [index for index, use in self.uses.items() if use.verb == "store" and not use.steps]
        self.stored_names = {self.uses[index].name for index in stores}
        assigned = {self.uses[index].name for index in stores if not self.is_definition(index)}
        for index, (use, _) in spans.items():
            if use.verb == "load":
                self._note_call(index, spans, is_known=use.name not in assigned)
        for index, use in self.uses.items():
            if use.verb == "load" and self._is_for_effect(index):
                self.uses[index] = use._replace(is_for_effect=True)
        self.everything = frozenset(range(len(self.operations)))
        self.successors = [self._successors(index) for index in range(len(self.operations))]
        self._bodies: dict[int, frozenset[int]] = {}

    def at(self, offset: int) -> int:
        return max(bisect_right(self._offsets, offset) - 1, 0)

    def line(self, index: int) -> int | None:
        offset = self._offsets[index]
        return next((line for start, end, line in self.code.co_lines() if start <= offset < end), None)

    def kind(self, index: int) -> str:
        return self.operations[index].kind if index < len(self.operations) else "other"

    def opname(self, index: int) -> str:
        return self.operations[index].instruction.opname if index < len(self.operations) else ""

    def _use_at(self, index: int) -> tuple[Use, int]:
        """The use that starts here, and where it ends."""
        first = self.operations[index]
        is_global = first.instruction.opname.endswith("GLOBAL")
        callee = index - 1 - (self.opname(index - 1) == "PUSH_NULL")
        steps, verb, index = self._steps_from(index + 1, first.kind)
        if self.operations[callee][:2] == ("load", "len") and "CALL" in self.opname(index):
            steps.append(Step("attribute", "__len__"))
        return Use(first.argument, is_global, tuple(steps), verb), index

    def _steps_from(self, index: int, verb: str) -> tuple[list[Step], str, int]:
        steps = []
        while verb == "load" and (found := self._step_at(index)):
            step, verb, index = found
            steps.append(step)
        return steps, verb, index

    def _call_of(self, callee: int) -> int | None:
        """The operation that calls what a use gives, unless its arguments branch."""
        depth = 0
        for index in range(self.ends[callee], len(self.operations)):
            instruction = self.operations[index].instruction
            if self._ends_statement(index):
                break
            if instruction is not self.operations[index - 1].instruction:
                depth += dis.stack_effect(instruction.opcode, instruction.arg)
            if depth <= 0 and instruction.opname not in ("PRECALL", "KW_NAMES"):
                return index if instruction.opname.startswith("CALL") and depth >= -1 else None
        return None

    def _is_for_effect(self, index: int) -> bool:
        end = self.ends[index]
        if self.opname(end) in ("SETUP_WITH", "BEFORE_WITH") or self.opname(end + 1) == "LOAD_SPECIAL":
            return True
        if index > 0 and not self.starts_call(index):
            return False
        call = self._call_of(index)
        return call is not None and self.kind(call + 1) == "discard" and not self.uses_before(index)

    def uses_of_result(self, callee: int) -> list[Use]:
        """What is done with the result of a call: at once, or under the name that it is given."""
        call = self._call_of(callee)
        if call is None:
            return []
        if self.kind(call + 1) == "store":
            return [use for use in self.uses.values() if use.name == self.uses[call + 1].name]
        steps, verb, _ = self._steps_from(call + 1, "load")
        return [Use("", False, tuple(steps), verb)]

    def end_of_gathering(self, at: int) -> int | None:
        """If `at` advances an iterator for a comprehension, or for `list` and its kin: what follows that."""
        if self.kind(at) == "for":
            end = self.target(at)
            jumps_back = (i for i in range(at, end) if self._jumps(i) == [at])
            if not any(self.opname(index - 1) in _GATHERING_OPERATIONS for index in jumps_back):
                return None
            end += 2 * (sys.version_info[:2] == (3, 13))  # There, a POP_TOP drops the iterator.
            while self.kind(end) == "other" and self.opname(end).startswith(("END", "POP", "SWAP", "STORE")):
                end += 1
            return end
        at += self.opname(at) == "PRECALL"
        callees = (index for index in self.uses_before(at) if self.uses[index].last_name in _GATHERING_CALLS)
        called = next((self.uses[index].last_name for index in callees if self._call_of(index) == at), None)
        if called == "extend" or self.kind(at) == "binary" or self.opname(at) in _UNPACKING_OPERATIONS:
            return at  # The items are kept, whatever follows.
        return None if called is None else at + 1

    def drops_result(self, index: int) -> bool:
        """Whether the operation discards the stack's top, or gives it a name that nothing reads."""
        use = self.uses.get(index)
        if use is None or self.kind(index) != "store" or use.is_global or use.name in self.cells:
            return self.kind(index) == "discard"
        return all(self.kind(i) == "store" for i, other in self.uses.items() if other.name == use.name)

    def _operands_from(self, index: int) -> tuple[list[int], int]:
        """Where each of a run of simple expressions starts, and where the run ends."""
        starts: list[int] = []
        while True:
            kind = self.kind(index)
            if kind in ("load", "constant"):
                starts.append(index)
            elif kind in ("binary", "item") and len(starts) > 1:
                starts.pop()
            elif kind == "tuple" and 0 < self.operations[index].argument <= len(starts):
                del starts[len(starts) - self.operations[index].argument + 1 :]
            elif kind != "attribute" or not starts:
                return starts, index
            index += 1

    def _note_call(self, callee: int, spans: dict[int, tuple[Use, int]], *, is_known: bool) -> None:
        """Links a function to its arguments, if its name stands for the same one throughout."""
        function, first = spans[callee]
        starts, call = self._operands_from(first + (self.opname(first) == "PUSH_NULL"))
        if self.opname(call) not in _PLAIN_CALLS or self.operations[call].argument != len(starts):
            return
        self.callees.setdefault(call, callee)
        if not (starts and is_known):
            return
        arguments: list[Use | None] = []
        for position, (start, end) in enumerate(itertools.pairwise([*starts, call])):
            use, use_end = spans.get(start, (None, None))
            arguments.append(use if use_end == end else None)
            if use is not None and use_end == end:
                self.uses[start] = use._replace(callee=(function, position))
        self.uses[callee] = function._replace(arguments=tuple(arguments))

    def waiting_for(self, call: int) -> list[int]:
        """The uses whose objects wait on the stack while a call runs, as `a` does in `f(a, g())`."""
        call -= self.opname(call - 1) == "PRECALL"
        result = call + 1 + (self.opname(call) == "PRECALL")
        if "CALL" not in self.opname(call) or self.kind(result) in ("discard", "store", "return"):
            return []
        return self.uses_before(self.callees.get(call, call))

    def _statement_before(self, end: int) -> list[int]:
        return list(itertools.takewhile(lambda index: not self._ends_statement(index), reversed(range(end))))

    def uses_before(self, end: int) -> list[int]:
        """Those of the same statement, last first."""
        return [index for index in self._statement_before(end) if index in self.uses]

    def suspended_at(self, at: int) -> list[int]:
        """The uses whose objects may run again after `at` with no name: the heads of the `for` and `with`
        statements around it, and the arguments of `map` and its kin."""
        found = self.uses_before(at)
        if not any(self.uses[index].last_name in _CALL_REPEATEDLY for index in found):
            found = []
        for head in range(at):
            if self.kind(head) == "for" and at < self.target(head):
                found += self.uses_before(head)
            elif self._handler_of_with(head) in self._handlers[at]:
                found += self.uses_before(head) + [head + 1] * (self.kind(head + 1) == "store")
        return found

    def item_of(self, index: int) -> object:
        """Equal for two uses that take the same items, as `a[k]` does in two loops over one range."""
        use = self.uses[index]
        names = [step.key for step in use.steps if step.kind == "name"]
        if not names or any(step.kind == "computed" for step in use.steps):
            return None
        return use.name, use.steps, *(self._binding(name, index) for name in names)

    def _binding(self, name: str, before: int) -> object:
        store = next((i for i in reversed(range(before)) if self.operations[i][:2] == ("store", name)), None)
        if store is None or self.kind(store - 1) != "for":
            return store
        head = (self.operations[index] for index in self._statement_before(store - 1))
        return tuple((one.kind, repr(one.argument)) for one in head if one.kind != "other")

    def _ends_statement(self, index: int) -> bool:
        kind = self.kind(index)
        return kind.startswith("store") or kind in ("discard", "return") or self._jumps(index) != [index + 1]

    def is_definition(self, store: int) -> bool:
        return self.opname(store - 1) in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE")

    def _hide_comprehension_names(self) -> None:
        """From Python 3.12 a comprehension borrows its function's variables, and restores them after it."""
        for first, (_, name, instruction) in enumerate(self.operations):
            if instruction.opname != "LOAD_FAST_AND_CLEAR":
                continue
            rest = range(first, len(self.operations))
            end = next((self.target(index) for index in rest if self.kind(index) == "for"), first)
            for index in rest:
                operation = self.operations[index]
                if operation[:2] in (("load", name), ("store", name)) and "FAST" in self.opname(index):
                    self.operations[index] = operation._replace(kind="other")
                    if index >= end:
                        break

    def starts_call(self, index: int) -> bool:
        """Whether the use is the first of its expression, and so no argument of another call."""
        before = index - 1 - (self.opname(index - 1) == "PUSH_NULL")
        is_operand = self.kind(before) in ("load", "constant", "attribute", "item", "binary", "tuple")
        return not is_operand and self.opname(before) not in _PLAIN_CALLS

    def ends_call(self, index: int) -> bool:
        """Whether the operation drops or stores the result of a call."""
        return self.kind(index) in ("discard", "store") and self.opname(index - 1).startswith("CALL")

    def _step_at(self, index: int) -> tuple[Step, str, int] | None:
        """The attribute or item that is taken of the stack's top, its verb, and where it ends."""
        start = index
        operands, index = self._operands_from(start)
        depth, kind = len(operands), self.kind(index)
        key = self.operations[start:index]
        verb = "store" if kind.startswith("store ") else "load"
        if end := self._end_of_whole_store(key, index):
            return Step("all", None, 0), "store", end
        while self.kind(index) == "copy":
            verb = "update"
            index += 1
        kind = self.kind(index).removeprefix("store ")
        if kind == "attribute" and depth == 0:
            return Step(kind, self.operations[index].argument), verb, index + 1
        if kind != "item" or depth != 1:
            return None
        last = key[-1]
        constants = [one.argument for one in key if one.kind == "constant"]
        parts = [part for one in constants for part in (one if isinstance(one, tuple) else [one])]
        if not all(isinstance(part, int) for part in parts):
            axes = 0  # A slice, say, which leaves its axis in place.
        elif last.kind == "tuple":
            axes = last.argument
        else:
            axes = len(last.argument) if isinstance(last.argument, tuple) else 1
        if len(key) > 1 or isinstance(last.argument, slice):
            return Step("computed", None, axes), verb, index + 1
        return Step("name" if last.kind == "load" else "constant", last.argument, axes), verb, index + 1

    def _end_of_whole_store(self, key: list[Operation], index: int) -> int | None:
        """For `[:] =` and `[...] =`, which each version of Python spells in its own way."""
        parts = [one.argument if one.kind == "constant" else one for one in key]
        if parts == [None, None]:
            if self.opname(index) == "STORE_SLICE":
                return index + 1
            return (
                index + 2
                if (self.opname(index), self.kind(index + 1)) == ("BUILD_SLICE", "store item")
                else None
            )
        return index + 1 if parts in ([...], [slice(None)]) and self.kind(index) == "store item" else None

    def target(self, index: int) -> int:
        return bisect_right(self._offsets, self.operations[index].instruction.argval - 1)

    def _jumps(self, index: int) -> list[int]:
        """Where an operation goes on to, if it raises nothing."""
        instruction = self.operations[index].instruction
        if instruction.opname in _ENDS:
            return []
        if instruction.opname in _ALWAYS_JUMPS:
            return [self.target(index)]
        # Python 3.10 names an exception's handler as a jump.
        if instruction.opcode in _JUMPS and not instruction.opname.startswith("SETUP_"):
            return [index + 1, self.target(index)]
        return [index + 1]

    def _successors(self, index: int) -> list[int]:
        """With the `except` clause that covers it. A `with` is taken to swallow no exception."""
        handlers = [handler for handler in self._handlers[index] if not self._is_of_with(handler)]
        return self._jumps(index) + handlers[:1]

    def _find_handlers(self, table: list[Any] | None) -> list[tuple[int, ...]]:
        """For each operation, the handlers that cover it, innermost first."""
        count = len(self.operations)
        if table is None:
            return self._find_handlers_by_blocks()
        innermost = {}
        for entry in table:
            covered = range(*(bisect_right(self._offsets, end - 1) for end in (entry.start, entry.end)))
            innermost.update(dict.fromkeys(covered, bisect_right(self._offsets, entry.target - 1)))

        def chain(index: int) -> Iterator[int]:
            for _ in table:
                if index not in innermost:
                    return
                index = innermost[index]
                yield index

        return [tuple(chain(index)) for index in range(count)]

    def _find_handlers_by_blocks(self) -> list[tuple[int, ...]]:
        """Python 3.10 has no table, and pushes and pops its handlers as it runs."""
        found: dict[int, tuple[int, ...]] = {}
        pending: list[tuple[int, tuple[int, ...]]] = [(0, ())]
        while pending:
            index, handlers = pending.pop()
            if index in found or index >= len(self.operations):
                continue
            found[index] = handlers
            if self.opname(index) in ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH"):
                pending.append((self.target(index), handlers))
                handlers = (self.target(index), *handlers)
            elif self.opname(index) == "POP_BLOCK":
                handlers = handlers[1:]
            pending += [(following, handlers) for following in self._jumps(index)]
        return [found.get(index, ()) for index in range(len(self.operations))]

    def _is_of_with(self, handler: int) -> bool:
        return "WITH_EXCEPT_START" in (self.opname(handler), self.opname(handler + 1))

    def _handler_of_with(self, entry: int) -> int | None:
        """If `entry` is the call of `__enter__` in a `with` statement."""
        handler = next(iter(self._handlers[entry + 1]), None)
        is_new = handler is not None and handler not in self._handlers[entry] and self._is_of_with(handler)
        return handler if is_new else None

    def reachable(self, starts: Iterable[int], is_inside: Callable[[int], bool]) -> frozenset[int]:
        pending, seen = list(starts), set()
        while pending:
            index = pending.pop()
            if index not in seen and index < len(self.operations) and is_inside(index):
                seen.add(index)
                pending += self.successors[index]
        return frozenset(seen)

    def is_statement(self, entry: int) -> bool:
        """Whether `entry` is the head of a `with` or a `for`, as opposed to a plain call."""
        return self.kind(entry) == "for" or self._handler_of_with(entry) is not None

    def body(self, entry: int) -> frozenset[int]:
        """The body of the statement that starts at `entry`. After a plain call, it is all that may follow."""
        if entry not in self._bodies:
            if (handler := self._handler_of_with(entry)) is not None:
                covered = (index for index in self.everything if handler in self._handlers[index])
                self._bodies[entry] = frozenset(covered)
            else:
                head = entry if self.kind(entry) == "for" else None
                self._bodies[entry] = self.reachable([entry + 1], lambda index: index != head)
        return self._bodies[entry]

    def leaves_early(self, entry: int, leaving: int) -> bool:
        """Whether the `with` that entered a block at `entry` skips code after its `__exit__` at `leaving`.

        The statement's handler goes on to what follows the statement, if `__exit__` swallows an exception.
        A body that ran to its end goes on to the same, or to a copy that the compiler made of it.
        """
        handler = self._handler_of_with(entry)
        if handler is None:
            # An ExitStack entered it. The call of a statement's `__exit__` has the statement's line.
            left = [around for around in self._handlers[entry] if around not in self._handlers[leaving]]
            ours = [one for one in left if self._is_of_with(one) and self.line(one) == self.line(leaving)]
            if not ours:
                return False
            handler = ours[-1]
        swallowed = next(
            i for i in itertools.count(handler) if self.operations[i].instruction.opcode in _JUMPS
        )
        return self._straight_path(leaving + 1) != self._straight_path(self.target(swallowed))

    def _straight_path(self, index: int) -> list[object]:
        """The names that are used from `index` on, up to the first choice of paths."""
        path: list[object] = []
        seen = set()
        while index not in seen:
            seen.add(index)
            kind, argument, instruction = self.operations[index]
            if kind in ("load", "store"):
                path.append((kind, argument))
            elif (kind == "constant" or instruction.opcode in dis.hasconst) and argument is not None:
                path.append(argument)
            following = self._jumps(index)
            if len(following) != 1:
                return [*path, len(following) and index]
            index = following[0]
        return path

    @functools.cached_property
    def presence_tests(self) -> dict[int, int | None]:
        """Where it may tell a missing entry, or None, from a value. With each, the use that it tests."""
        ending = {end: index for index, end in reversed(self.ends.items())}
        tests: dict[int, int | None] = {}
        for index, operation in enumerate(self.operations):
            opname = self.opname(index)
            if operation[:2] == ("attribute", "get") or any(test in opname for test in _PRESENCE_TESTS):
                with_none = opname == "IS_OP" and self.operations[index - 1][:2] == ("constant", None)
                tests[index] = ending.get(index - with_none) if with_none or "NONE" in opname else None
        return tests

    def is_memo(self, store: int) -> bool:
        """Whether the function looks an entry up, makes this one store if need be, and returns the entry."""
        stored = self.uses[store]
        if stored.last_name == "setdefault":
            return self._returns_default_for_key(store)
        table = stored.steps[:-1] if stored.steps and stored.steps[-1].kind != "attribute" else stored.steps
        same = [
            i for i, use in self.uses.items() if use.name == stored.name and use.steps[: len(table)] == table
        ]
        others = [self.uses[i] for i in same if i != store]
        if same[0] == store or any(use.verb != "load" or use.last_name == "__len__" for use in others):
            return False
        arguments = set(self.code.co_varnames[: self.code.co_argcount]) - {stored.name}
        if table == stored.steps and any(use.name in arguments for use in self.uses.values()):
            return False  # With no key, the first call's argument would stand for all.
        # A name that holds what is stored, as in `table[key] = name` and `name = table[key] = ...`.
        entry = ("load", self.operations[store - 1].argument)
        returns = [i for i in self.everything if self.kind(i) == "return"]
        return (
            any(len(use.steps) >= len(stored.steps) for use in others)
            and all(self.opname(i) == "RETURN_VALUE" for i in returns)
            and all(
                last.kind in ("item", "attribute") or last[:2] == entry
                for last in map(self._returned, returns)
            )
            and not self.reachable([0], lambda index: index != store).isdisjoint(returns)
        )

    def _returned(self, index: int) -> Operation:
        """The operation that gives what a `return` returns."""
        while self.opname(index - 1) in ("POP_EXCEPT", "POP_BLOCK", "SWAP", "ROT_FOUR"):
            index -= 1
        return self.operations[index - 1]

    def _returns_default_for_key(self, index: int) -> bool:
        """Whether the function is `return table.setdefault(key, ...)`, and has no argument but the key."""
        table = self.uses[index]
        parameters = set(self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount])
        key = self.uses.get(self.ends[index] + (self.opname(self.ends[index]) == "PUSH_NULL"))
        return (
            key is not None
            and parameters - {table.name} == {key.name}
            and sum(
                use[:3] == (*table[:2], table.steps[:-1]) or use.last_name == "__len__"
                for use in self.uses.values()
            )
            == 0
            and not self.uses_before(index)
            and all("CALL" in self.opname(i - 1) for i in self.everything if self.kind(i) == "return")
            and all(self.kind(i) != "discard" for i in self.everything)
        )


@functools.lru_cache(maxsize=1024)
def _flow_of(code: CodeType, _identity: int) -> Flow:
    return Flow(code)


def flow_of(code: CodeType) -> Flow:
    # Functions of different files may compare equal.
    return _flow_of(code, id(code))
