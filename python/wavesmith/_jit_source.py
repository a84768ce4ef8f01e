"""Finds the syntax tree of a function, and compiles a changed one in its place."""

import __future__

import ast
import copy
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.Lambda

# How a call or a jump is compiled depends on the code around the function.
_IGNORED_OPERATIONS = {"EXTENDED_ARG", "NOP", "PUSH_NULL"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class UntraceableError(Exception):
    """Why a function must run as it is, so that Python cannot test device values in it."""


class Source(NamedTuple):
    tree: Function
    # The class around it, whose name goes into private names.
    owner: str | None


def _functions_in(node: ast.AST, owner: str | None) -> Iterator[Source]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.Lambda):
            yield Source(child, owner)
        yield from _functions_in(child, child.name if isinstance(child, ast.ClassDef) else owner)


def _first_line(tree: Function) -> int:
    return min(node.lineno for node in [tree, *getattr(tree, "decorator_list", ())])


@functools.lru_cache(maxsize=64)
def _functions_by_line(text: str) -> dict[int, list[Source]]:
    found: dict[int, list[Source]] = {}
    for source in _functions_in(ast.parse(text), None):
        found.setdefault(_first_line(source.tree), []).append(source)
    return found


def _without_header(tree: Function) -> Function:
    """Decorators, defaults and annotations were evaluated when the function was defined."""
    bare = copy.copy(tree)
    given = tree.args

    def plain(argument: ast.arg) -> ast.arg:
        return ast.copy_location(ast.arg(argument.arg), argument)

    bare.args = ast.arguments(
        posonlyargs=[*map(plain, given.posonlyargs)],
        args=[*map(plain, given.args)],
        vararg=given.vararg and plain(given.vararg),
        kwonlyargs=[*map(plain, given.kwonlyargs)],
        kw_defaults=[None] * len(given.kwonlyargs),
        kwarg=given.kwarg and plain(given.kwarg),
        defaults=[],
    )
    if isinstance(bare, ast.FunctionDef):
        vars(bare).update(name="@function", decorator_list=[], returns=None, type_params=[])
    return bare


def _inner_code(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def compile_like(source: Source, original: CodeType, more_cells: tuple[str, ...] = ()) -> CodeType:
    """The tree as code that takes the closure of `original`, and perhaps these other cells."""
    module = ast.parse("def outer(): pass" if source.owner is None else "class Owner:\n def outer(): pass")
    outer: Any = module.body[0]
    if source.owner is not None:
        outer.name, outer = source.owner, outer.body[0]
    bare = _without_header(source.tree)
    outer.args.args = [
        ast.copy_location(ast.arg(name), outer) for name in (*original.co_freevars, *more_cells)
    ]
    outer.body = [bare if isinstance(bare, ast.stmt) else ast.copy_location(ast.Expr(bare), bare)]
    flags = original.co_flags & __future__.annotations.compiler_flag
    code = _inner_code(_inner_code(compile(module, original.co_filename, "exec", flags, dont_inherit=True)))
    if source.owner is not None:
        code = _inner_code(code)
    names = {name: getattr(original, name) for name in ("co_name", "co_qualname") if hasattr(original, name)}
    return code.replace(**names)


def _meaning(code: CodeType) -> list[object]:
    meaning: list[object] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for one in dis.get_instructions(code):
        if one.opname in _IGNORED_OPERATIONS:
            continue
        argument = None if one.opcode in _JUMPS else one.argval
        if isinstance(argument, CodeType):
            argument = _meaning(argument)
        elif isinstance(argument, str):
            argument = argument.rpartition("<locals>.")[2]
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        meaning.append((one.opname.replace("LOAD_METHOD", "LOAD_ATTR"), repr(argument)))
    return meaning


def _is_source_of(source: Source, code: CodeType) -> bool:
    """The file may have been edited since it was imported, and a line may have several lambdas."""
    if getattr(source.tree, "name", "<lambda>") != code.co_name:
        return False
    if _has_pytests_asserts(code):
        return True
    again = compile_like(source, code)
    parts = ("co_code", "co_names", "co_varnames", "co_freevars")
    is_identical = all(getattr(again, part) == getattr(code, part) for part in parts)
    return (is_identical and repr(again.co_consts) == repr(code.co_consts)) or _meaning(again) == _meaning(
        code
    )


def _has_pytests_asserts(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return "@pytest_ar" in code.co_names or any(map(_has_pytests_asserts, inner))


def source_of(code: CodeType, module: dict[str, Any]) -> Source:
    """The tree is shared, so copy it before changing it. A notebook leaves its cells with `linecache`."""
    for is_retry in (False, True):
        if is_retry:
            linecache.checkcache(code.co_filename)  # As after `importlib.reload`.
        text = "".join(linecache.getlines(code.co_filename, module))
        try:
            candidates = _functions_by_line(text).get(code.co_firstlineno, [])
            if found := next((one for one in candidates if _is_source_of(one, code)), None):
                return found
        except (SyntaxError, ValueError):
            continue
    if not text:
        raise UntraceableError("its source cannot be found. Define it in a file or a notebook")
    raise UntraceableError("its source has changed since it was defined. Import or run it again")
