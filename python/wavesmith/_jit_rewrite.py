"""Rewrites a function, so that its control flow asks `_jit_control` whether the device or Python decides.

Bodies stay where they are, with their lines. A statement shows the runtime its variables through a lambda
that mentions them, whose closure has their cells. `return`, `break` and `continue` become flags, and the code
that they would skip goes under an `if` on the flag. Names that start with "@" cannot be the user's.
"""

import ast
import copy
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from wavesmith import _jit_names
from wavesmith._jit_names import Liveness, Names, inner_blocks, walk_all, walk_scope
from wavesmith._jit_source import Function, Source

RUNTIME = "@runtime"
SITES = "@sites"
RETURNED = "@returned"
RESULT = "@result"

_COMPARISONS = {ast.In: "is_in", ast.NotIn: "is_in", ast.Is: "is_identical", ast.IsNot: "is_identical"}

_Node = TypeVar("_Node", bound=ast.AST)


@dataclasses.dataclass(frozen=True)
class Site:
    """What is known of a branch or a loop from its source."""

    line: int
    assigned: Names = frozenset()
    # Of those, the ones that later code or the next pass may read.
    live: Names = frozenset()
    # For each flag, the names that matter on a path that has set it.
    live_after_exit: tuple[tuple[str, Names], ...] = ()
    # The flag that ends this loop early, if it has one.
    stop: str | None = None
    attributes: Names = frozenset()
    assigned_globals: Names = frozenset()


class _Loop(NamedTuple):
    skip: str  # The rest of this pass is skipped.
    stop: str  # And so are all later passes.
    live: Names


def _placed(node: _Node, line: int) -> _Node:
    """Gives this line to the nodes that have none."""
    pending: list[ast.AST] = [node]
    while pending:
        inner = pending.pop()
        if not hasattr(inner, "lineno"):
            if "lineno" in inner._attributes:
                vars(inner).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
            pending += ast.iter_child_nodes(inner)
    return node


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _call(owner: str, method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(_name(owner), method, ast.Load()), list(arguments), [])


def _assign(name: str, value: ast.expr | bool) -> ast.Assign:
    return ast.Assign(
        [ast.Name(name, ast.Store())], ast.Constant(value) if isinstance(value, bool) else value
    )


def _lambda(body: ast.expr, *parameters: str) -> ast.Lambda:
    arguments = [ast.arg(name) for name in parameters]
    return ast.Lambda(
        ast.arguments(posonlyargs=[], args=arguments, kwonlyargs=[], kw_defaults=[], defaults=[]), body
    )


def _can_defer(expressions: Iterable[ast.expr]) -> bool:
    """Whether they mean the same inside a lambda."""
    return not any(
        isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await)
        or (isinstance(node, ast.Name) and node.id in ("super", "locals", "vars", "eval"))
        for node in walk_all(expressions)
    )


def _exits_of(block: Sequence[ast.stmt]) -> set[type[ast.stmt]]:
    """The kinds of statement that leave this block."""
    kinds: set[type[ast.stmt]] = set()
    for node in block:
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            kinds.add(type(node))
        elif isinstance(node, ast.For | ast.While):
            kinds |= (_exits_of(node.body) & {ast.Return}) | _exits_of(node.orelse)
        else:
            kinds = kinds.union(*map(_exits_of, inner_blocks(node)))
    return kinds


def _may_reach_end(block: Sequence[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _may_reach_end(last.body) or _may_reach_end(last.orelse)
    if isinstance(last, ast.While) and isinstance(last.test, ast.Constant) and last.test.value:
        return ast.Break in _exits_of(last.body)
    return not isinstance(last, ast.Return | ast.Raise)


def keeps_its_statements(function: ast.FunctionDef) -> bool:
    """A generator's consumer would run inside its open blocks, and a jump in `finally` drops an exception."""
    return any(
        isinstance(node, ast.Yield | ast.YieldFrom) or _exits_of(getattr(node, "finalbody", ()))
        for node in walk_scope(function.body)
    )


class _Expressions(ast.NodeTransformer):
    """Rewrites calls and the operators that test a value. It hands functions to `_Statements`."""

    def __init__(self, owner: str | None) -> None:
        self.owner = owner
        self.sites: list[Site] = []
        self._numbers = itertools.count()

    def fresh(self, kind: str) -> str:
        return f"@{kind}{next(self._numbers)}"

    def test(self, node: ast.expr) -> ast.expr:
        """Where only the truth counts, the operands of `and` and `or` may differ in type."""
        if isinstance(node, ast.BoolOp) and _can_defer(node.values[1:]):
            return self._join(node, [self.test(value) for value in node.values])
        return _placed(_call(RUNTIME, "truth", self.visit(node)), node.lineno)

    @staticmethod
    def _join(node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        joined = values[-1]
        for value in reversed(values[:-1]):
            joined = _call(
                RUNTIME, "both" if isinstance(node.op, ast.And) else "either", value, _lambda(joined)
            )
        return _placed(joined, node.lineno)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not _can_defer(node.values[1:]):
            return self.generic_visit(node)
        return self._join(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _placed(_call(RUNTIME, "negated", self.test(node.operand)), node.lineno)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_defer([node.body, node.orelse]):
            return self.generic_visit(node)
        sides = (_lambda(self.visit(side)) for side in (node.body, node.orelse))
        return _placed(_call(RUNTIME, "choose", self.test(node.test), *sides), node.lineno)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and (method := _COMPARISONS.get(type(node.ops[0]))):
            test = _call(RUNTIME, method, self.visit(node.left), self.visit(node.comparators[0]))
            if isinstance(node.ops[0], ast.NotIn | ast.IsNot):
                test = _call(RUNTIME, "negated", test)
            return _placed(test, node.lineno)
        if len(node.ops) == 1 or not _can_defer(node.comparators[1:]):
            return self.generic_visit(node)
        left, middle = self.fresh("left"), self.fresh("middle")
        first = self.visit(_placed(ast.Compare(_name(left), node.ops[:1], [_name(middle)]), node.lineno))
        rest = _placed(ast.Compare(_name(middle), node.ops[1:], node.comparators[1:]), node.lineno)
        joined = _lambda(_call(RUNTIME, "both", first, _lambda(self.visit(rest))), left, middle)
        return _placed(
            ast.Call(joined, [self.visit(node.left), self.visit(node.comparators[0])], []), node.lineno
        )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _placed(_call(RUNTIME, "callee", node.func), node.lineno)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        is_text = isinstance(node.msg, ast.Constant) and isinstance(node.msg.value, str)
        message = node.msg if node.msg and is_text else ast.Constant(f"assert {ast.unparse(node.test)}")
        node.test = _placed(_call(RUNTIME, "expected", self.test(node.test), message), node.lineno)
        return node

    def match_head(self, node: ast.Match) -> None:
        patterns = walk_all(case.pattern for case in node.cases)
        has_bool = any(isinstance(one, ast.MatchSingleton) and one.value is not None for one in patterns)
        node.subject = _placed(
            _call(RUNTIME, "matched", self.visit(node.subject), ast.Constant(has_bool)), node.lineno
        )
        for case in node.cases:
            case.guard = case.guard and self.visit(case.guard)

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.match_head(node)
        for case in node.cases:
            case.body = [*map(self.visit, case.body)]
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if keeps_its_statements(node):
            return self.generic_visit(node)
        node.body = _Statements(self, node).rewritten()
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        """Its methods are rewritten when they are called."""
        return node

    def visit_AsyncFunctionDef(self, node: ast.AST) -> ast.AST:
        return node


class _Statements:
    """Rewrites the body of one function."""

    def __init__(self, expressions: _Expressions, function: ast.FunctionDef) -> None:
        self._expressions = expressions
        self._line = function.lineno
        self._body = function.body
        returns = (node for node in walk_scope(self._body) if isinstance(node, ast.Return))
        self._has_early_return = any(node is not self._body[-1] for node in returns)
        if self._has_early_return and _may_reach_end(self._body):
            self._body = [*self._body, _placed(ast.Return(None), function.end_lineno or function.lineno)]
        self._liveness = Liveness(self._body)
        self._globals = _jit_names.declared(ast.Global, walk_scope(self._body))
        # A call of an inner function may assign these.
        self._shared = _jit_names.declared(ast.Nonlocal, walk_all(self._body))
        self._loops: list[_Loop] = []

    def rewritten(self) -> list[ast.stmt]:
        body = self._block(self._body)
        if self._has_early_return:
            absent = ast.Attribute(_name(RUNTIME), "ABSENT", ast.Load())
            body = [_assign(RETURNED, False), _assign(RESULT, absent), *body, ast.Return(_name(RESULT))]
        return [_placed(node, self._line) for node in body]

    @property
    def _skip(self) -> str:
        return self._loops[-1].skip if self._loops else RETURNED

    def _flags_set_by(self, kinds: set[type[ast.stmt]]) -> list[str]:
        if ast.Return in kinds:
            return [RETURNED, *(flag for loop in self._loops for flag in (loop.skip, loop.stop))]
        return [self._skip] * bool(kinds) + ([self._loops[-1].stop] if ast.Break in kinds else [])

    def _mangled(self, names: Iterable[str]) -> Names:
        owner = (self._expressions.owner or "").lstrip("_")
        return frozenset(
            f"_{owner}{name}" if owner and name.startswith("__") and not name.endswith("__") else name
            for name in names
        )

    def _site(
        self,
        line: int,
        nodes: Sequence[ast.AST],
        live: Names,
        exits: set[type[ast.stmt]],
        own_flags: Sequence[str] = (),
        stop: str | None = None,
    ) -> list[ast.expr]:
        """The arguments that describe a block to the runtime. `nodes` are not rewritten yet."""
        flags = {*self._flags_set_by(exits), *own_flags, *[RESULT] * (ast.Return in exits)}
        assigned = _jit_names.assigned(nodes)
        changed = assigned | self._shared | flags
        always = self._liveness.always | flags
        after_exit = [(RETURNED, always)] * self._has_early_return
        if self._loops and (exits or self._skip in own_flags):
            live |= self._loops[-1].live
            after_exit.append((self._skip, self._loops[-1].live | always))
        site = Site(
            line,
            self._mangled(changed),
            self._mangled(changed & (live | always)),
            tuple((flag, self._mangled(names)) for flag, names in after_exit),
            stop,
            self._mangled(node.attr for node in walk_all(nodes) if isinstance(node, ast.Attribute)),
            assigned & self._globals,
        )
        self._expressions.sites.append(site)
        shown = sorted(changed | _jit_names.mentioned(nodes) | {flag for flag, _ in after_exit})
        return [
            ast.Subscript(_name(SITES), ast.Constant(len(self._expressions.sites) - 1), ast.Load()),
            _lambda(ast.Tuple([*map(_name, shown)], ast.Load())),
        ]

    def _branch(
        self, line: int, test: ast.expr, site: list[ast.expr], first: list[ast.stmt], second: list[ast.stmt]
    ) -> list[ast.stmt]:
        branch = self._expressions.fresh("branch")
        statements: list[ast.stmt] = [
            _assign(branch, _call(RUNTIME, "branch", test, *site)),
            ast.If(_call(branch, "takes_first"), first, []),
            ast.If(_call(branch, "takes_second"), second or [ast.Pass()], []),
            ast.Expr(_call(branch, "end")),
        ]
        return [_placed(node, line) for node in statements]

    def _unless(self, flag: str, block: list[ast.stmt], live: Names) -> list[ast.stmt]:
        """The block, for the threads that have not set the flag."""
        line = block[0].lineno
        site = self._site(line, block, live, _exits_of(block), [flag])
        first = [_assign(flag, False), *self._block(block)]
        return self._branch(line, _call(RUNTIME, "negated", _name(flag)), site, first, [_assign(flag, True)])

    def _rest(self, block: list[ast.stmt]) -> list[ast.stmt]:
        return self._unless(self._skip, block, self._liveness.after[block[-1]])

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        for index, node in enumerate(block):
            may_exit = bool(_exits_of([node]))
            rewritten += [_placed(one, node.lineno) for one in self._statement(node)]
            if may_exit and block[index + 1 :]:
                return rewritten + self._rest(block[index + 1 :])
        return rewritten

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            return self._exit(node)
        if isinstance(node, ast.If):
            blocks = [*node.body, *node.orelse]
            site = self._site(node.lineno, blocks, self._liveness.after[node], _exits_of(blocks))
            test = self._expressions.test(node.test)
            return self._branch(node.lineno, test, site, self._block(node.body), self._block(node.orelse))
        if isinstance(node, ast.For | ast.While):
            return self._loop(node)
        if isinstance(node, ast.With):
            return [self._with(node)]
        if inner_blocks(node):
            return [self._try_or_match(node)]
        return [self._expressions.visit(node)]

    def _exit(self, node: ast.Return | ast.Break | ast.Continue) -> list[ast.stmt]:
        if isinstance(node, ast.Return) and not self._has_early_return:
            return [self._expressions.visit(node)]
        flags: list[ast.stmt] = [_assign(flag, True) for flag in self._flags_set_by({type(node)})]
        if isinstance(node, ast.Return):
            return [_assign(RESULT, self._expressions.visit(node.value or ast.Constant(None))), *flags]
        return flags

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        fresh, live = self._expressions.fresh, self._liveness.between_passes[node]
        loop = _Loop(fresh("skip"), fresh("stop"), live)
        exits = _exits_of(node.body)
        stop = loop.stop if exits - {ast.Continue} else None
        head = node.target if isinstance(node, ast.For) else node.test
        site = self._site(node.lineno, [head, *node.body], live, exits & {ast.Return}, [loop.stop], stop)

        self._loops.append(loop)
        start: list[ast.stmt] = [_assign(loop.skip, False)]
        if isinstance(node, ast.For):
            source = self._site(node.lineno, [node.iter], frozenset(), set()) if stop else []
            passes = _call(RUNTIME, "passes", self._expressions.visit(node.iter), *site, *source)
            item = fresh("item")
            body = [_placed(ast.Assign([node.target], _name(item)), node.lineno), *node.body]
            start += self._unless(stop, body, live) if stop else self._block(body)
            statements: list[ast.stmt] = [ast.For(ast.Name(item, ast.Store()), passes, start, [])]
        else:
            test, state = node.test, fresh("while")
            if stop:
                test = _placed(
                    ast.BoolOp(ast.And(), [ast.UnaryOp(ast.Not(), _name(stop)), test]), node.lineno
                )
            body = [*start, _assign(loop.stop, False), *self._block(node.body)]
            statements = [
                _assign(state, _call(RUNTIME, "While", *site)),
                ast.While(_call(state, "goes_on", self._expressions.test(test)), body, []),
            ]
        self._loops.pop()

        if stop and node.orelse:
            statements += self._unless(stop, node.orelse, self._liveness.after[node])
        else:
            statements += self._block(node.orelse)
        return [_assign(loop.stop, False), *statements]

    def _with(self, node: ast.With) -> ast.stmt:
        exits, live = _exits_of(node.body), self._liveness.between_passes[node]
        sites = [
            self._site(node.lineno, [*node.items[index:], *node.body], live, exits)
            for index in range(len(node.items))
        ]
        for item, site in zip(node.items, sites, strict=True):
            manager = self._expressions.visit(item.context_expr)
            item.context_expr = _placed(_call(RUNTIME, "entered", manager, *site), node.lineno)
        # In a loop of the builder's, an exit skips the later passes too.
        node.body = self._rest(node.body) if exits else self._block(node.body)
        return node

    def _try_or_match(self, node: Any) -> ast.stmt:
        is_else_skipped = hasattr(node, "handlers") and bool(node.orelse and _exits_of(node.body))
        for block in inner_blocks(node):
            block[:] = self._rest(block) if is_else_skipped and block is node.orelse else self._block(block)
        if isinstance(node, ast.Match):
            self._expressions.match_head(node)
        statement: ast.stmt = node
        return statement


def rewrite(source: Source) -> tuple[Source, tuple[Site, ...]]:
    expressions = _Expressions(source.owner)
    tree: Function = expressions.visit(copy.deepcopy(source.tree))
    return source._replace(tree=tree), tuple(expressions.sites)
