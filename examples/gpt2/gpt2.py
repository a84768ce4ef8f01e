"""Runs GPT-2 from `transformers` with its linear layers and attention replaced by Wavesmith's.

It downloads the model (550 MB), continues the prompt, and compares each token with PyTorch's own in float32.
With no GPU, the kernels run on the simulator.
"""

import argparse
import sys
from functools import partial
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

import wavesmith.torch

MODEL = "openai-community/gpt2"
PROMPT = "The United States of"

# A model passes these on to every layer, and they do not change what attention computes.
UNRELATED_KEYWORDS = {
    "cache_position",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """As the "sdpa" attention of `transformers`, for any model. What it cannot honour is an error."""
    for name, given in keywords.items():
        if name not in UNRELATED_KEYWORDS and given is not None and given is not False:
            raise wavesmith.Error(f'this attention has no `{name}`.\n  Use the "eager" one for this model.')
    queries, keys = query.shape[2], key.shape[2]
    if attention_mask is not None:
        # The mask holds the whole pattern: causality, padding and any window.
        attention_mask, is_causal = as_causal_bias(attention_mask, queries, keys), False
    elif sliding_window is not None and sliding_window < keys:
        raise wavesmith.Error(f"this attention has no `sliding_window`, and {keys} keys exceed the model's.")
    else:
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        # A lone query is the newest token, which sees every key in the cache.
        is_causal = is_causal and queries > 1
        if is_causal and queries != keys:
            # They follow the keys of a growing cache, but come first in one of a fixed size.
            raise wavesmith.Error(
                f"{queries} causal queries on {keys} keys need an `attention_mask` to say where they are.\n"
                "  Register a mask function, as `use_wavesmith` does, and use a cache that grows."
            )
    output = wavesmith.torch.attention(
        query, key, value, attention_mask, dropout, bool(is_causal), scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2), None


def as_causal_bias(mask: torch.Tensor, queries: int, keys: int) -> torch.Tensor:
    """Recognises the mask of several new tokens after a KV cache. Others stay, for Wavesmith to refuse."""
    causal = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril(keys - queries)
    if mask.dtype == torch.bool and (mask == causal).all():
        return causal_lower_right(queries, keys)
    return mask


def project(layer: Any, x: torch.Tensor) -> torch.Tensor:
    # GPT-2's Conv1D is a linear layer whose weight is stored transposed.
    weight = layer.weight.t() if isinstance(layer, Conv1D) else layer.weight
    return wavesmith.torch.linear(x, weight, layer.bias)


def use_wavesmith(model: Any) -> None:
    AttentionInterface.register("wavesmith", attend)
    # This gives no mask where `is_causal` will do. Without it, a padded batch's mask would be dropped.
    AttentionMaskInterface.register("wavesmith", sdpa_mask)
    model.set_attn_implementation("wavesmith")
    for layer in model.modules():
        if type(layer) in (Conv1D, torch.nn.Linear):  # A subclass may compute something else.
            layer.forward = partial(project, layer)


def continuation(model: Any, prompt: torch.Tensor, count: int) -> list[int]:
    """The likeliest next token, `count` times over."""
    text = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False
    )
    return list(text[0, prompt.shape[1] :].tolist())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=1, help="how many to add")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(arguments.device)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(arguments.device)
    length, limit = prompt.shape[1], model.config.n_positions
    if min(length, arguments.tokens) < 1 or length + arguments.tokens > limit:
        parser.error(f"the prompt and what is added each need a token, and together have at most {limit}")

    expected = continuation(model, prompt, arguments.tokens)
    print(f"PyTorch:   {arguments.prompt + tokenizer.decode(expected)!r}", flush=True)
    # The logits are near -100, where bfloat16's steps of 0.5 would often tie.
    use_wavesmith(model.to(torch.float16))
    tokens = continuation(model, prompt, arguments.tokens)
    print(f"Wavesmith: {arguments.prompt + tokenizer.decode(tokens)!r}")
    return 0 if tokens == expected else 1


if __name__ == "__main__":
    sys.exit(main())
