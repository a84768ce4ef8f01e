"""A function for each registered operator, such as `ops.gemm` and `ops.rope`. See docs/operators.md."""

from wavesmith import _core, _operators


def __getattr__(name: str) -> _operators.Operator:
    # A library that is loaded later may register operators of its own.
    if name not in _core.operator_names():
        raise AttributeError(f'"{name}" is not an operator. The operators are {", ".join(__dir__())}.')
    return _operators.operator_named(name)


def __dir__() -> list[str]:
    return _core.operator_names()


__all__ = [_operators.operator_named(_name).name for _name in _core.operator_names()]
