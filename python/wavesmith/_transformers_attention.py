"""Our attention and mask functions, for the `AttentionInterface` and `AttentionMaskInterface`.

Models are written for one of two conventions, and we register an implementation for each:

- that of "sdpa", in which a mask is boolean, and no mask means that the layer's `is_causal` decides;
- that of "eager", in which a mask is additive, and no mask means that every key is seen.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
    masking_utils,
)
from transformers.utils.import_utils import is_tracing

from wavesmith import _torch_attention
from wavesmith._autocast import autocast, autocast_type
from wavesmith._core import Error

LIKE_SDPA = "wavesmith"
LIKE_EAGER = "wavesmith-additive"

# Models pass these on to every layer. They do not change what attention computes, or they have already
# entered the queries, the keys or the mask.
_UNRELATED_KEYWORDS = frozenset(
    {
        "cache_position",
        "deterministic",
        "interpolate_pos_encoding",
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)
_REMEDY = '\n  For this, call `model.set_attn_implementation("eager")`. The other layers stay ours.'

Window = tuple[int | None, int | None]


class _Pattern(NamedTuple):
    """What a mask holds, in the kernel's own terms, with which it skips keys without reading the mask."""

    is_causal: bool  # With the last query aligned to the last key.
    window: Window
    padding: Tensor | None  # It is [batch, 1, 1, KV length], and true for the keys that are seen.
    version: int  # Of the mask, which a model may change in place.


def _is_same_function(one: Any, other: Any) -> bool:
    """Whether they have the same code and the same closure."""
    if isinstance(one, FunctionType) and isinstance(other, FunctionType):
        cells = [tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (one, other)]
        return one.__code__ is other.__code__ and _is_same_function(*cells)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_same_function, one, other))
    return isinstance(one, int) and isinstance(other, int) and one == other


def _recognize(function: Callable[..., Any], size: int | None) -> tuple[bool, Window] | None:
    """Whether a mask function is causal, and its window, if it is one of the library's plain ones."""
    known: list[tuple[Any, bool, Window]] = [
        (masking_utils.causal_mask_function, True, (None, None)),
        (masking_utils.bidirectional_mask_function, False, (None, None)),
    ]
    if isinstance(size, int) and size > 0:
        known += [
            (masking_utils.sliding_window_causal_mask_function(size), True, (size - 1, None)),
            (masking_utils.sliding_window_bidirectional_mask_function(size), False, (size, size)),
        ]
    return next(((causal, window) for one, causal, window in known if _is_same_function(function, one)), None)


def _make_mask(make: Callable[..., Any], /, **arguments: Any) -> Any:
    """The library's own mask, since a model may compute with it. Its pattern goes along as an attribute."""
    if is_tracing() or arguments.get("q_length", 1) == 1:
        return make(**arguments)
    # An inference tensor would have no version.
    with torch.inference_mode(False):
        mask = make(**arguments)
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    recognized = _recognize(function, arguments.get("local_size"))
    if mask is None or recognized is None or is_tracing(mask):
        return mask
    queries, keys = arguments["q_length"], arguments["kv_length"]
    first_query, first_key = arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
    # A static cache has unused keys after the last query, and keeps its length on the device.
    if isinstance(first_query, Tensor) or isinstance(first_key, Tensor):
        return mask
    if recognized != (False, (None, None)) and first_query + queries != first_key + keys:
        return mask
    padding = masking_utils.prepare_padding_mask(arguments.get("attention_mask"), keys, first_key)
    if padding is not None:
        if padding.ndim != 2 or padding.dtype != torch.bool:
            return mask
        padding = padding[:, None, None, first_key : first_key + keys]
        padding = None if padding.all() else padding.clone()
    mask.wavesmith_pattern = _Pattern(*recognized, padding, mask._version)
    return mask


def _pattern_of(mask: Tensor, query: Tensor, key: Tensor) -> _Pattern | None:
    if is_tracing():
        return None  # A graph may be replayed with other content in the mask.
    pattern: _Pattern | None = getattr(mask, "wavesmith_pattern", None)
    if pattern is None or pattern.version != mask._version:
        return None
    return pattern if mask.shape[2:] == (query.shape[2], key.shape[2]) else None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias


def _is_causal(module: nn.Module) -> bool:
    """A call's `is_causal=False` is set in the configuration, and not every layer passes the keyword on."""
    return all(getattr(one, "is_causal", True) for one in (module, getattr(module, "config", None)))


def _attend(
    follows_sdpa: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, given in others.items():
        if given is not None and name not in _UNRELATED_KEYWORDS:
            raise Error(f"Wavesmith's attention does not take `{name}`.{_REMEDY}")
    if output_attentions:
        raise Error(
            f"Wavesmith's attention never forms the weights that `output_attentions` asks for.{_REMEDY}"
        )

    mask, causal, aligns_last_key = attention_mask, False, True
    window: Window = (None, None)
    if mask is None:
        if follows_sdpa:
            causal = bool(_is_causal(module) if is_causal is None else is_causal)
        # A lone query is the newest token. Several have no mask only if they are the first of a sequence.
        if causal and query.shape[2] > 1:
            aligns_last_key = False
        if sliding_window is not None and sliding_window < key.shape[2]:
            window = (sliding_window - 1, None if causal else sliding_window - 1)
    elif not isinstance(mask, Tensor) or mask.ndim < 3:
        raise Error(
            f"Wavesmith's attention needs an `attention_mask` of [batch, heads, queries, keys].{_REMEDY}"
        )
    elif (pattern := _pattern_of(mask, query, key)) is not None:
        causal, window, mask = pattern.is_causal, pattern.window, pattern.padding
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)

    if torch._C._is_any_autocast_enabled() and (dtype := autocast_type(query)):
        query, key, value = autocast(query, dtype), autocast(key, dtype), autocast(value, dtype)
    if mask is not None and mask.is_floating_point() and mask.dtype != query.dtype:
        mask = mask.float()
    result = _torch_attention.attend(
        query,
        key,
        value,
        is_causal=causal,
        scale=scaling,
        enable_gqa=True,
        aligns_last_key=aligns_last_key,
        mask=mask,
        sinks=s_aux,
        soft_cap=softcap,
        window=window,
        dropout=dropout,
        device=getattr(module, "wavesmith_device", None),
    )
    return result.transpose(1, 2).contiguous(), None


AttentionInterface.register(LIKE_SDPA, partial(_attend, True))
AttentionInterface.register(LIKE_EAGER, partial(_attend, False))
AttentionMaskInterface.register(LIKE_SDPA, partial(_make_mask, masking_utils.sdpa_mask))
AttentionMaskInterface.register(LIKE_EAGER, partial(_make_mask, masking_utils.eager_mask))


def _words_in(module: nn.Module) -> frozenset[str]:
    """The names and strings that a module's own code uses once it has been constructed."""
    return _words_in_class(module.__class__)


@cache
def _words_in_class(kind: type) -> frozenset[str]:
    words: set[str] = set()
    for base in kind.__mro__:
        if base in PreTrainedModel.__mro__ or not issubclass(base, nn.Module):
            continue
        for name, member in vars(base).items():
            if isinstance(member, FunctionType) and name != "__init__":
                code = getattr(inspect.unwrap(member), "__code__", member.__code__)
                for word in (*code.co_names, *code.co_consts):
                    words.update(word if isinstance(word, (tuple, frozenset)) else [word])
    return frozenset(words)


def _uses_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _words_in(module)


def _refusal(model: PreTrainedModel) -> str | None:
    """Why the attention layers that have this model's configuration cannot be ours."""
    if not model._can_set_attn_implementation():
        return "its model cannot change its attention implementation"
    if getattr(model.config, "output_attentions", False):
        return "its configuration asks for `output_attentions`"
    weight = next((one for one in model.parameters() if one.is_floating_point()), None)
    dtype = None if weight is None else autocast_type(weight) or weight.dtype
    if dtype not in (torch.bfloat16, torch.float16):
        return f"attention cannot take {dtype}; convert the model to bfloat16, and call `use` again"
    return None


def _owned(model: nn.Module) -> Iterator[nn.Module]:
    """The model's modules, without those of the models within it that have another configuration."""
    waiting = [model]
    while waiting:
        yield (module := waiting.pop())
        waiting += [
            child
            for child in module.children()
            if not isinstance(child, PreTrainedModel) or child.config is model.config
        ]


def _copy_configurations(model: nn.Module) -> None:
    """The implementation is a setting of the configuration, which other models may share."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, name, copy.deepcopy(value, copies))


def _switch(model: PreTrainedModel) -> None:
    # Code that asks whether it runs under "sdpa" takes any other name for "eager".
    follows_sdpa = all(
        getattr(module, "_supports_sdpa", True) and "sdpa" not in _words_in(module)
        for module in model.modules()
    )
    others = {id(one.config) for one in model.modules() if isinstance(one, PreTrainedModel)} - {
        id(model.config)
    }
    for module in _owned(model):
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and id(config) not in others:
            # A dict leaves the configurations within this one as they are.
            config._attn_implementation = {"": LIKE_SDPA if follows_sdpa else LIKE_EAGER}


def adopt(root: nn.Module, is_wanted: bool) -> dict[nn.Module, str | None]:
    """Gives each attention layer, with None if it is now ours, and otherwise the reason why it is not."""
    models = [module for module in root.modules() if isinstance(module, PreTrainedModel)]
    refusals = {model: _refusal(model) if is_wanted else "`attention` is False" for model in models}
    reasons: dict[nn.Module, str | None] = {}
    chosen = []
    for model in models:
        if model in reasons:
            continue  # It is part of an earlier one.
        # A model may make the masks for those within it, so it changes only if all of them do.
        within = [
            one for one in model.modules() if one in refusals and any(map(_uses_interface, one.modules()))
        ]
        refusal = next(filter(None, (refusals[one] for one in within)), None)
        if within and refusal is None:
            chosen.append(model)
        reasons |= dict.fromkeys(_owned(model), refusal)
    if chosen:
        _copy_configurations(root)
    for model in chosen:
        _switch(model)

    layers: dict[nn.Module, str | None] = {}
    for module in root.modules():
        if _uses_interface(module):
            name = getattr(getattr(module, "config", None), "_attn_implementation", None)
            is_ours = name in (LIKE_SDPA, LIKE_EAGER)
            layers[module] = (
                None if is_ours else reasons.get(module) or "it does not follow its configuration"
            )
        elif type(module).__name__.endswith("Attention") and not any(map(_uses_interface, module.modules())):
            layers[module] = "it computes attention without `AttentionInterface`"
    return layers
