"""When a new entry of `functools.cache` or `cached_property` is state, and not just a saving of time."""

from typing import Any

from wavesmith import _objects
from wavesmith._access import ONLY_WRITE, Scope, follow_from, resolve
from wavesmith._bytecode import Use
from wavesmith._core import Builder, TileVar, Var
from wavesmith._objects import is_a

_MUTATORS = {*ONLY_WRITE, "pop", "popleft", "popitem", "remove", "discard", "reverse", "sort", "rotate"}


def records_effects(function: object) -> bool:
    """Whether it stores or assigns on the device, which a call that finds the entry would leave out."""
    scope = Scope.of_call(function)
    if scope is None:
        return False
    for use in scope.flow.uses.values():
        passed = resolve(scope, use).passed
        if use.is_for_effect and any(is_a(thing, Builder) for thing in passed):
            return True
        if use.verb != "load" and any(is_a(thing, (Var, TileVar)) for thing in passed):
            return True
    return False


def _changes_its_object(method: object) -> bool:
    scope = Scope.of_call(method)
    return scope is not None and any(
        use.steps
        and (use.verb != "load" or use.last_name in _MUTATORS)
        and scope.values.get(use.name) is scope.first_argument
        and not (use.verb == "store" and scope.flow.is_memo(index))
        for index, use in scope.flow.uses.items()
    )


def is_state(result: Any, uses: list[tuple[Scope, Use]]) -> bool:
    """Whether the next call would give something else than the first did, after these uses of it."""
    if type(result) in (Var, TileVar) or _objects.is_iterator(type(result)):
        return True
    if _objects.is_inert(type(result)):
        return False
    return any(
        use.verb != "load"
        or use.last_name in _MUTATORS
        or _changes_its_object(follow_from(result, scope, use).value)
        for scope, use in uses
        if use.steps
    )
