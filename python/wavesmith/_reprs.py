"""Gives each bound type that has no `repr` of its own one that shows its properties."""

import enum

from wavesmith import _core

# Where showing every property would be too long, or would record operations in a kernel.
_SHOWN: dict[str, tuple[str, ...]] = {
    "CompiledKernel": ("kernel", "resources", "warnings"),
    "Kernel": ("name", "target", "threads", "cluster", "shared_bytes"),
    "TensorParam": ("format",),
    "Declaration": ("name", "kind", "axes", "dtype", "is_required"),
    "SharedTile": ("format",),
    "RegisterTile": ("layout", "slots"),
    "TileWork": (),
}
_MOST_ITEMS = 8


def _show(value: object) -> str:
    if isinstance(value, enum.Enum):
        return str(value.name)
    if isinstance(value, list):
        rest = [f"and {len(value) - _MOST_ITEMS} more"] if len(value) > _MOST_ITEMS else []
        return f"[{', '.join([*map(_show, value[:_MOST_ITEMS]), *rest])}]"
    return repr(value)


def _install(kind: type) -> None:
    properties = (name for name, member in vars(kind).items() if isinstance(member, property))
    names = _SHOWN.get(kind.__name__, tuple(name for name in properties if not name.startswith("_")))

    def describe(self: object) -> str:
        try:
            fields = "".join(f" {name}={_show(getattr(self, name))}" for name in names)
        except _core.Error:  # What a callback was given lasts only as long as its call.
            fields = ", no longer usable"
        return f"<{kind.__qualname__}{fields}>"

    # The stubs are made from these, and would otherwise import the function from here.
    describe.__name__, describe.__module__ = "__repr__", kind.__module__
    kind.__repr__ = describe  # type: ignore[method-assign, assignment]


def install_reprs() -> None:
    pending: list[object] = [_core, _core.amd, _core.hopper]
    bare: list[type] = []
    while pending:
        for name, member in vars(pending.pop()).items():
            if isinstance(member, type) and not name.startswith("_"):
                pending.append(member)
                if not any("__repr__" in vars(base) for base in member.__mro__[:-1]):
                    bare.append(member)
    for kind in bare:
        _install(kind)
