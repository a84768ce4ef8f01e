"""DTensor's sharding rules, from the `shardings` of an operator's signature."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

from wavesmith._core import Sharding
from wavesmith._front_doors import Axis, Shape


class Described(NamedTuple):
    """A tensor, by its name in the signature, its whole shape, and the axis of each dimension."""

    name: str
    shape: Shape
    axes: Sequence[Axis]


Strategy = tuple[list[Any], list[Any]]


def strategies(
    shardings: Sequence[Sharding],
    outputs: Sequence[Described],
    arguments: Sequence[Described | None],
    devices: int,
) -> Iterator[Strategy]:
    """The placements of the outputs and of the arguments that may go together, on one axis of a mesh."""
    inputs = [one for one in arguments if one is not None]

    def placed(placement_of: Callable[[Described], Any]) -> Strategy:
        return [*map(placement_of, outputs)], [one and placement_of(one) for one in arguments]

    yield placed(lambda tensor: Replicate())
    for sharding in shardings:
        for distance in sorted({distance for one in inputs for _, distance in one.axes}):
            split = _split_dimensions(
                [*inputs, *outputs], {(name, distance) for name in sharding.axes}, devices
            )
            has_each_output = all(one.name in split or not one.axes for one in outputs)
            if not any(one.name in split for one in inputs) or has_each_output == sharding.gives_partial_sums:
                continue
            summed = [
                *sharding.addends,
                *(one.name for one in outputs if one.axes),
            ] * sharding.gives_partial_sums
            yield placed(_placement(split, summed))


def _placement(split: dict[str, int], summed: Sequence[str]) -> Callable[[Described], Any]:
    return lambda one: (
        Shard(split[one.name]) if one.name in split else Partial() if one.name in summed else Replicate()
    )


def _split_dimensions(tensors: Sequence[Described], axes: set[Axis], devices: int) -> dict[str, int]:
    """The dimension along which each tensor is split. One of size 1 is broadcast, and so stays whole."""
    split, sizes = {}, []
    for tensor in tensors:
        dimensions = [i for i, axis in enumerate(tensor.axes) if axis in axes and tensor.shape[i] != 1]
        if len(dimensions) > 1:
            return {}
        for dimension in dimensions:
            split[tensor.name] = dimension
            sizes.append(tensor.shape[dimension])
    # Uneven shards of unlike sizes would part a GQA group from its KV head.
    is_sound = all(size == sizes[0] for size in sizes) or all(size % devices == 0 for size in sizes)
    return split if is_sound else {}


def register(operator: Any, rule: Callable[..., Iterator[Strategy]]) -> None:
    register_sharding(operator)(lambda *arguments: list(rule(*arguments)))
    # DTensor caches a rule's answer, and by default would not tell calls apart by all their attributes.
    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.op_to_schema_info[operator] = RuntimeSchemaInfo(static_argnum=0, needs_pytree=True)
