"""Which names a piece of a function assigns, and which of them later code may read."""

import ast
from collections.abc import Iterable, Iterator, Sequence

Names = frozenset[str]

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda)


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all below them, but not what is inside the functions and classes that they define."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def walk_all(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def mentioned(nodes: Iterable[ast.AST]) -> Names:
    return frozenset(node.id for node in walk_all(nodes) if isinstance(node, ast.Name))


def assigned(nodes: Iterable[ast.AST]) -> Names:
    names: set[str] = set()
    everything = list(walk_scope(nodes))
    counters = {*walk_all(node.target for node in everything if isinstance(node, ast.comprehension))}
    for node in everything:
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load) and node not in counters:
                names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping):
            names.add(node.rest or "")
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            names.add(node.name or "")
    return frozenset(names - {""})


def declared(kind: type[ast.Global | ast.Nonlocal], nodes: Iterable[ast.AST]) -> Names:
    return frozenset(name for node in nodes if isinstance(node, kind) for name in node.names)


def _read(nodes: Iterable[ast.AST]) -> Names:
    names = (node for node in walk_all(nodes) if isinstance(node, ast.Name))
    return frozenset(node.id for node in names if not isinstance(node.ctx, ast.Store))


def _overwritten(targets: Iterable[ast.AST]) -> Names:
    names: set[str] = set()
    for target in targets:
        if isinstance(target, ast.Name):
            names.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            names |= _overwritten(target.elts)
    return frozenset(names)


def inner_blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, _DEFINITIONS):
        return []
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    own = (getattr(statement, field, None) for field in ("body", "orelse", "finalbody"))
    return [block for block in (*own, *(clause.body for clause in clauses)) if block is not None]


class Liveness:
    """For each statement of a function, the names that may be read after it before they are assigned."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        own = list(walk_scope(body))
        # An inner function may run at any time, and a `nonlocal` outlives the call.
        self.always = mentioned(node for node in own if isinstance(node, (*_SCOPES, ast.GeneratorExp)))
        self.always |= declared(ast.Nonlocal, own)
        if any(hasattr(node, "handlers") for node in own) or mentioned(body) & {"locals", "eval", "exec"}:
            self.always |= assigned(body)
        self.after: dict[ast.stmt, Names] = {}
        # For a loop or a `with`: at the end of a pass, whether another follows or not.
        self.between_passes: dict[ast.stmt, Names] = {}
        self._before_block(body, frozenset(), frozenset())

    def _before_block(self, block: Sequence[ast.stmt], live: Names, at_jump: Names) -> Names:
        for statement in reversed(block):
            self.after[statement] = live
            live = self._before(statement, live, at_jump)
        return live

    def _before_loop(
        self, loop: ast.For | ast.While | ast.With, live: Names, given: Names, at_jump: Names | None
    ) -> Names:
        """`given` are assigned at the start of each pass. Without `at_jump`, a jump stays in the loop."""
        for _ in range(2):
            live |= self._before_block(loop.body, live, live if at_jump is None else at_jump) - given
        self.between_passes[loop] = live
        return live

    def _before(self, node: ast.stmt, live: Names, at_jump: Names) -> Names:
        if isinstance(node, ast.Break | ast.Continue):
            return at_jump
        if isinstance(node, ast.Return | ast.Raise):
            return _read([node])
        if isinstance(node, ast.Assign):
            return (live - _overwritten(node.targets)) | _read([node])
        if isinstance(node, ast.AnnAssign) and node.value is not None:
            return (live - _overwritten([node.target])) | _read([node])
        if isinstance(node, ast.If):
            first, second = (self._before_block(side, live, at_jump) for side in (node.body, node.orelse))
            return first | second | _read([node.test])
        if isinstance(node, ast.While):
            live |= self._before_block(node.orelse, live, at_jump) | _read([node.test])
            return self._before_loop(node, live, frozenset(), None)
        if isinstance(node, ast.For):
            live |= self._before_block(node.orelse, live, at_jump) | _read([node.target])
            return self._before_loop(node, live, _overwritten([node.target]), None) | _read([node.iter])
        if isinstance(node, ast.With):  # It may be a loop of the builder's.
            given = _overwritten(item.optional_vars for item in node.items if item.optional_vars)
            return self._before_loop(node, live, given, at_jump) | _read(node.items)
        live |= mentioned([node])
        for block in inner_blocks(node):
            live |= self._before_block(block, live, at_jump)
        return live
