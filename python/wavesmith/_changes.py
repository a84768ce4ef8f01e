"""What has changed in the objects that a body can reach."""

import dataclasses
import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from wavesmith import _objects
from wavesmith._access import ANY, LENGTH, Access, Place, Scope, cell_place
from wavesmith._bytecode import Flow
from wavesmith._core import Value, Var
from wavesmith._objects import MISSING, is_a, is_same
from wavesmith._reach import Found, Reach


@dataclasses.dataclass
class Change:
    place: Place
    text: str
    # MISSING for a change of a whole object, except that a list that only grew has its new items in `new`.
    old: object
    new: object
    is_name: bool = False
    # Whether only its own frame can read it.
    is_plain_local: bool = False
    was_out_of_scope: bool = False
    is_out_of_scope: bool = False
    # For a cache's new entry: the function that fills it, and so cannot tell whether it was there.
    filler: Flow | None = None

    @property
    def is_whole(self) -> bool:
        return self.place[1] is ANY

    def is_among(self, reads: Iterable[Place]) -> bool:
        owner, key = self.place
        is_resized = self.old is MISSING or self.new is MISSING
        return any(
            key is ANY or read is ANY or (is_resized if read is LENGTH else read == key)
            for holder, read in reads
            if holder == owner
        )

    def is_target_of(self, access: Access) -> bool:
        if access.target is None:
            return False
        (owner, key), (written, entry) = self.place, access.target
        return id(_objects.storage(written)) == owner and (key is ANY or entry is ANY or entry == key)


def _differences(
    old: Mapping[Any, object], new: Mapping[Any, object]
) -> Iterator[tuple[Any, object, object]]:
    if _objects.are_identical([*old, *old.values()], [*new, *new.values()]):
        return
    for key in {**old, **new}:
        before, after = old.get(key, MISSING), new.get(key, MISSING)
        # A module that is imported on demand is the same whenever that happens.
        if not is_same(before, after) and not (before is MISSING and is_a(after, types.ModuleType)):
            yield key, before, after


def changed_names(before: Scope, after: Scope) -> Iterator[Change]:
    """Of one frame, at two times."""
    for name, old, new in _differences(before.values, after.values):
        is_cell = name in after.flow.cells
        place = cell_place(name, new) if is_cell else (id(after.frame), name)
        yield Change(
            place, name, old, new, is_name=True, is_plain_local=not is_cell and after.flow.is_function
        )


def _entries(found: Found) -> dict[Any, object] | list[object]:
    owner: Any = found.owner
    if not found.has_attributes and not is_a(owner, dict):
        return list.copy(owner) if is_a(owner, list) else []
    if is_a(owner, types.CellType):
        return dict.fromkeys(found.keys or (), _objects.cell_value(owner))
    entries = _objects.attributes(owner)
    return entries if found.keys is None else {key: entries[key] for key in entries if key in found.keys}


def _is_reordered(old: dict[Any, object], new: dict[Any, object]) -> bool:
    return (
        not _objects.are_identical([*old], [*new])
        and old.keys() == new.keys()
        and not is_same((*old,), (*new,))
    )


def _is_constant(thing: object) -> bool:
    if isinstance(thing, tuple | frozenset):
        return all(map(_is_constant, thing))
    return _objects.is_inert(type(thing)) and not is_a(thing, (Value, Var))


class Snapshot:
    def __init__(self, reach: Reach) -> None:
        self._memos = reach.memos
        self._before = [(found, _entries(found), self._hidden(found)) for found in reach.writable.values()]

    @staticmethod
    def _hidden(found: Found) -> object:
        try:
            return None if found.has_attributes else _objects.hidden_state(found.owner)
        except (ValueError, RuntimeError):
            return MISSING  # A released view, say, or a tensor without data. The body cannot read it either.

    def changes(self) -> Iterator[Change]:
        for found, old, hidden in self._before:
            new = _entries(found)
            whole = functools.partial(Change, (id(_objects.storage(found.owner)), ANY), found.text, MISSING)
            if not is_same(hidden, self._hidden(found)):
                yield whole(MISSING)
            if isinstance(old, dict) and isinstance(new, dict):
                yield from self._changed_entries(found, old, new)
                if not found.has_attributes and _is_reordered(old, new):
                    yield whole(MISSING)
            elif isinstance(old, list) and isinstance(new, list) and not _objects.are_identical(old, new):
                if len(old) == len(new):
                    yield from self._changed_entries(found, dict(enumerate(old)), dict(enumerate(new)))
                else:
                    yield whole(new[len(old) :] if _objects.are_identical(old, new[: len(old)]) else MISSING)

    def _changed_entries(
        self, found: Found, old: dict[Any, object], new: dict[Any, object]
    ) -> Iterator[Change]:
        owner = id(found.owner)
        for key, before, after in _differences(old, new):
            filler = None
            memo = next((place for place in ((owner, key), (owner, ANY)) if place in self._memos), None)
            if memo is not None and _is_constant(after) and (before is MISSING or before is None):
                filler = self._memos[memo]
                if filler is None or is_a(found.owner, types.CellType):
                    continue
            if is_a(found.owner, types.CellType):
                yield Change(cell_place(key, after), key, before, after, is_name=True)
            elif found.has_attributes:
                text = f"{found.text}.{key}".lstrip(".")
                yield Change((owner, key), text, before, after, is_name=not found.text, filler=filler)
            else:
                shown = repr(key) if is_a(key, (int, str)) else "..."
                yield Change((owner, key), f"{found.text}[{shown}]", before, after, filler=filler)
