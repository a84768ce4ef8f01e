"""What has changed in the objects that a body can reach."""

import dataclasses
import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from wavesmith import _caches, _objects, _opaque
from wavesmith._access import ANY, LENGTH, Access, Place, Scope, cell_place, class_place
from wavesmith._bytecode import Flow
from wavesmith._core import Buffer, Tile, TileVar, Value, Var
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
    return type(thing) is Buffer or (
        _objects.is_inert(type(thing)) and not is_a(thing, (Value, Var, Tile, TileVar))
    )


def _hidden(thing: object) -> object:
    try:
        state = _objects.hidden_state(thing)
    except (ValueError, RuntimeError):
        return MISSING  # A released view, say, or a tensor without data. The body cannot read it either.
    if _objects.is_cached_function(thing):
        return _objects.parts_of_cached_function(thing)
    return _opaque.state(thing) if state is None else state


class Snapshot:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._before = [
            (
                found,
                _entries(found),
                type(found.owner),
                None if found.has_attributes else _hidden(found.owner),
            )
            for found in reach.writable.values()
            if reach.may_change(found.owner)
        ]

    def changes(self, of_names: list[Change]) -> list[Change]:
        """All of them, given those of the frames' names."""
        changes = [*self._differences(), *of_names]
        return [change for change in changes if not self._is_pure_property(change, changes)]

    def _is_pure_property(self, change: Change, changes: list[Change]) -> bool:
        """Whether it is a `cached_property` that would have the same value whenever it was first used."""
        properties = self._reach.cached_properties
        method = properties.get(change.place)
        if method is None or change.old is not MISSING or not _is_constant(change.new):
            return False
        inputs = Reach()
        inputs.add_object(method, "")
        inputs.complete()
        return not _caches.records_effects(method) and not any(
            other.is_among(inputs.reads)
            for other in changes
            if other.place not in properties and not other.filler
        )

    def _has_changed_inside(self, thing: Any, old: Any) -> bool:
        new: Any = _hidden(thing)
        if _objects.is_cached_function(thing):
            known, uses = set(map(id, old)), self._reach.result_uses.get(id(thing), [])
            if len(new) > len(old) and _caches.records_effects(getattr(thing, "__wrapped__", None)):
                return True
            return any(_caches.is_state(part, uses) for part in new if id(part) not in known)
        if type(old) is dict and type(new) is dict:
            is_changed = any(not is_same(leaf, new.get(path)) for path, leaf in old.items())
            return is_changed or id(thing) in self._reach.driven
        return not is_same(old, new)

    def _differences(self) -> Iterator[Change]:
        for found, old, kind, hidden in self._before:
            new = _entries(found)
            whole = functools.partial(Change, (id(_objects.storage(found.owner)), ANY), found.text, MISSING)
            if type(found.owner) is not kind:
                yield Change(
                    class_place(type(found.owner)), f"{found.text}.__class__", kind, type(found.owner)
                )
            if not found.has_attributes and self._has_changed_inside(found.owner, hidden):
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
            memo = next((place for place in ((owner, key), (owner, ANY)) if place in self._reach.memos), None)
            if memo is not None and _is_constant(after) and (before is MISSING or before is None):
                filler = self._reach.memos[memo]
                if is_a(found.owner, types.CellType):
                    continue
            if is_a(found.owner, types.CellType):
                yield Change(cell_place(key, after), key, before, after, is_name=True)
            elif found.has_attributes:
                text = f"{found.text}.{key}".lstrip(".")
                yield Change((owner, key), text, before, after, is_name=not found.text, filler=filler)
            else:
                shown = repr(key) if is_a(key, (int, str)) else "..."
                yield Change((owner, key), f"{found.text}[{shown}]", before, after, filler=filler)
