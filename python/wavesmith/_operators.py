"""The functions of `wavesmith.ops`, which are made from the operators' signatures."""

import importlib
import inspect
import keyword
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from wavesmith import _core
from wavesmith._core import (
    BundleSpec,
    Call,
    Device,
    Estimate,
    EstimateOptions,
    Implementation,
    Signature,
    Target,
    TuneResult,
    TuningFile,
    Verification,
)
from wavesmith._frameworks import needs_gradient, needs_pytorchs_dispatcher
from wavesmith._front_doors import Keywords, MergeAttention, front_door_of
from wavesmith._gradients import Backward, Gradient

Settings = Mapping[str, Any] | str

# The keywords that every operator takes, beside its own.
COMMON_KEYWORDS = {
    "out": "Receives the first output.",
    "device": 'Where arrays on the host are computed. The default is "auto".',
    "dtype": "Converts the operands to this type.",
    "out_dtype": "The type of the first output, where the operator has a choice.",
    "configuration": 'Pins choices of the kernel, such as "threads=128".',
}


class Operator:
    """A registered operator. It takes arrays with DLPack, and gives arrays of the first one's kind."""

    def __init__(self, name: str) -> None:
        self.__name__ = self.name = name
        self.declarations = _core._signature_of(name).declarations
        self.front_door = front_door_of(name, self.declarations)
        self.positional = self.front_door.positional()
        self.core = _core._Operator(name, self.positional)
        self.run_core: Callable[..., Any] = self.core.call
        # Raises if the plans that are cached no longer stand for the operator's definition.
        self.require_fresh: Callable[[], None] = lambda: None
        self.gradient: Gradient | None = None
        lines = (
            f"{one.name}{one.axes or ''}: ".replace("'", "") + one.description for one in self.declarations
        )
        common = (f"{name}: {text}" for name, text in COMMON_KEYWORDS.items())
        self.__doc__ = "\n".join([self.core.description, "", *lines, *common])

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if keywords:
            keywords = self.front_door.spell_out(keywords)
        compiler = sys.modules.get("torch.compiler")
        if compiler is None or not compiler.is_dynamo_compiling():
            result = self.run_core(args, keywords, True)
            if result is not NotImplemented:
                return result
            given = [*args, *keywords.values()]
            if not needs_pytorchs_dispatcher(given) and not (needs_gradient(given) and self._has_gradient()):
                return self.run_core(args, keywords, False)
        # Importing it defines the custom operators, which is something that `torch.compile` lets happen.
        from wavesmith import _torch_ops

        return _torch_ops.call(self.name, args, keywords)

    def _has_gradient(self) -> bool:
        importlib.import_module("wavesmith._torch_ops")  # It defines those of the built-in operators.
        return self.gradient is not None

    def define_gradient(
        self,
        backward: Callable[[Backward], Mapping[str, Any]],
        *,
        inputs: Sequence[str],
        outputs: Sequence[str],
        saves: Sequence[str] | Callable[[Collection[str]], Sequence[str]] = (),
        options: Sequence[str] = (),
        needs: Sequence[str] = (),
        refusal: Callable[[Mapping[str, Any]], str | None] | None = None,
        is_differentiable: bool = False,
    ) -> None:
        """Gives the operator a gradient in PyTorch's autograd. Whatever is not listed here has none.

        backward: Gives a dict with the gradient of each wanted input.
        inputs: Those whose gradients it can give.
        outputs: Those whose gradients it takes.
        saves: The inputs and outputs that it reads, or a function that gives them for the wanted inputs.
        options: The other inputs, the attributes and the keywords such as `dtype` that it allows for.
        needs: Optional outputs that a call must make for it. The caller does not get them.
        refusal: Given a call's keywords, names what has no gradient in them, or gives None.
        is_differentiable: Whether `backward` calls only what has a gradient in turn.
        """
        names = {one.name: one.kind for one in self.declarations}
        for kinds, listed in [
            (["input"], inputs),
            (["output"], [*outputs, *needs]),
            (["input", "output"], () if callable(saves) else saves),
            ([*names.values()], [name for name in options if name not in COMMON_KEYWORDS]),
        ]:
            for name in listed:
                if names.get(name) not in kinds:
                    kind = " or ".join(kinds) if len(kinds) < 3 else "argument"
                    raise _core.Error(f'"{self.name}" has no {kind} "{name}".')
        self.gradient = Gradient(
            backward, (*inputs,), (*outputs,), saves, (*options,), (*needs,), refusal, is_differentiable
        )

    def _spelled_out(self, args: tuple[Any, ...], keywords: Keywords) -> tuple[tuple[Any, ...], Keywords]:
        return args, self.front_door.spell_out(keywords)

    def verify(self, /, *args: Any, **keywords: Any) -> Verification:
        """Runs a call on copies of its arrays, and compares the results with the operator's reference."""
        self.require_fresh()
        return self.core.verify(*self._spelled_out(args, keywords))

    def verify_samples(self, device: Device | str = "auto") -> Verification:
        """The same for the operator's own samples."""
        self.require_fresh()
        return self.core.verify_samples(Device.open(device) if isinstance(device, str) else device)

    def time(self, /, *args: Any, **keywords: Any) -> float:
        """The seconds that the device takes for a call, on copies of its arrays and with a cold L2."""
        self.require_fresh()
        return self.core.time(*self._spelled_out(args, keywords))

    def tune(
        self,
        /,
        *args: Any,
        candidates: int = 24,
        file: TuningFile | None = None,
        store: bool = True,
        **keywords: Any,
    ) -> TuneResult:
        """Times the best configurations for a call, on copies of its arrays, and stores the winner."""
        self.require_fresh()
        kept_in = (file or TuningFile()) if store else None
        return self.core.tune(*self._spelled_out(args, keywords), candidates, kept_in)

    def bundle(
        self, target: Target | Device | str, /, *, configuration: Settings = "", **settings: Any
    ) -> BundleSpec:
        """For `save_bundle`. The settings name axes, dtype variables, attributes and optional tensors.

        With a Device, the bundle takes the winners that the tuning file has for it.
        """
        settings = self.front_door.spell_out(settings)
        if isinstance(target, Device):
            if not configuration:
                return self.core.tuned_bundle(target, settings, TuningFile())
            target = target.target
        return self.core.bundle(
            Target.named(target) if isinstance(target, str) else target, settings, configuration
        )

    def estimate(
        self,
        target: Target | str,
        options: EstimateOptions | None = None,
        /,
        *,
        configuration: Settings = "",
        **settings: Any,
    ) -> Estimate:
        """What the timing model says of a call on an AMD chip. The settings are those of `bundle`."""
        device = Device.open(f"emu:{target if isinstance(target, str) else target.name}")
        settings = self.front_door.spell_out(settings)
        return self.core.estimate(device, settings, configuration, options or EstimateOptions())

    @property
    def __signature__(self) -> inspect.Signature:
        own = {one.name: one for one in self.declarations}
        returned = [
            f"return_{name}" for name, one in own.items() if one.kind == "output" and not one.is_required
        ]
        parameters = []
        for name in dict.fromkeys(
            [*self.positional, *own, *returned, *self.front_door.conveniences, *COMMON_KEYWORDS]
        ):
            is_needed = name in self.positional and name in own and own[name].is_required
            is_needed = is_needed and own[name].kind == "input"
            default = own[name].default if name in own else None
            kind = (
                inspect.Parameter.POSITIONAL_OR_KEYWORD
                if name in self.positional
                else inspect.Parameter.KEYWORD_ONLY
            )
            shown = f"{name}_" if keyword.iskeyword(name) else name
            parameters.append(
                inspect.Parameter(shown, kind, default=inspect.Parameter.empty if is_needed else default)
            )
        return inspect.Signature(parameters)

    def __repr__(self) -> str:
        return f"<operator wavesmith.ops.{self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return operator_named, (self.name,)


class MergingOperator(Operator):
    """`merge_attention` also takes a list of two parts, and paged attention's layout, through views."""

    front_door: MergeAttention

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        views, has_gained_axis = self._views(args, keywords)
        results = super().__call__(**views)
        if not has_gained_axis:
            return results
        o, *lse = results if isinstance(results, tuple) else [results]
        given_o, given_lse = keywords.get("out", keywords.get("o")), keywords.get("log_sum_exp")
        o = o[..., 0, :] if given_o is None else given_o
        return (o, lse[0][..., 0] if given_lse is None else given_lse) if lse else o

    def _spelled_out(self, args: tuple[Any, ...], keywords: Keywords) -> tuple[tuple[Any, ...], Keywords]:
        return super()._spelled_out((), self._views(args, keywords)[0])

    def _views(self, args: tuple[Any, ...], keywords: Keywords) -> tuple[Keywords, bool]:
        named = dict(zip(self.positional, args, strict=False))
        if len(named) < len(args) or any(name in keywords for name in named):
            raise TypeError(
                f'"{self.name}" takes {" and ".join(self.positional)} once, and the rest by name.'
            )
        return self.front_door.as_declared({**named, **keywords})


OPERATORS: dict[str, Operator] = {}


def _adopt(name: str) -> Operator:
    from wavesmith._weight_operators import WEIGHT_OPERATORS  # They are subclasses of `Operator`.

    kinds: dict[str, type[Operator]] = {"merge_attention": MergingOperator, **WEIGHT_OPERATORS}
    operator = OPERATORS[name] = kinds.get(name, Operator)(name)
    setattr(sys.modules["wavesmith.ops"], name, operator)
    if (torch_ops := sys.modules.get("wavesmith._torch_ops")) is not None:
        torch_ops.define(operator)
    return operator


def operator_named(name: str) -> Operator:
    return OPERATORS.get(name) or _adopt(name)


def register_operator(
    name: str,
    signature: Signature,
    implementations: Sequence[Implementation],
    *,
    description: str = "",
    specialize: Callable[[Call], Mapping[str, Any]] | None = None,
    reference: Callable[[Call, dict[str, Any]], Mapping[str, Any]] | None = None,
    samples: Iterable[Settings] = (),
    generate: Callable[[Call, str, Any], Any] | None = None,
    flops: Callable[[Call], float] | None = None,
) -> Operator:
    """Adds `wavesmith.ops.NAME`, or replaces an operator that was added in this way.

    docs/adding-an-operator.md describes the arguments.
    """
    if name.startswith("_"):
        raise _core.Error(f'an operator\'s name cannot start with an underscore, as "{name}" does.')
    _core._register_operator(
        name, signature, implementations, description, specialize, reference, samples, generate, flops
    )
    return _adopt(name)
