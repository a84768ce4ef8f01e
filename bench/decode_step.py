"""One decode step of a language model with random weights, as the calls that an engine would capture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from wavesmith import ops

PAGE_SIZE = 16


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int  # Of one expert, if there are experts.
    vocabulary: int
    experts: int = 0
    top_k: int = 0
    normalizes_heads: bool = False


MODELS = {
    "Llama 3.2 1B": Shape(16, 2048, 32, 8, 64, 8192, 128256),
    "Llama 3 8B": Shape(32, 4096, 32, 8, 128, 14336, 128256),
    "Qwen3-30B-A3B": Shape(48, 2048, 32, 4, 128, 768, 151936, 128, 8, True),
}


class DecodeStep:
    """`calls` has each kind of call, which takes the number of its layer. Only the layers are quantised."""

    def __init__(
        self, shape: Shape, place: str, device: str, batch: int = 1, cached: int = 1024, is_int4: bool = False
    ) -> None:
        self.shape, self.place, self.device, self.is_int4 = shape, place, device, is_int4
        self.configurations: dict[str, str] = {}  # By the kind of call.
        self.epsilon = 1e-5
        self.bytes: dict[str, float] = {}  # That one call of each kind reads.
        pages = cached // PAGE_SIZE + 1
        self.table = torch.randperm(batch * pages, device=place).int().view(batch, pages)
        self.lengths = torch.full((batch,), cached + 1, dtype=torch.int32, device=place)
        self.tokens = torch.zeros(batch, dtype=torch.int32, device=place)
        self.x, self.normalized = self.normal(2, batch, shape.hidden)
        self.q, self.o = self.normal(2, batch, shape.heads, shape.head_dim)
        self.inner = self.normal(batch, shape.intermediate)
        self.logits = self.normal(batch, shape.vocabulary)
        self.scores = self.normal(batch, shape.experts)
        self.routed: Any = None
        self.norms = self.normal(2 * shape.layers + 1, shape.hidden, deviation=0.1) + 1
        self.head_norms = self.normal(shape.layers, 2, shape.head_dim, deviation=0.1) + 1
        self.caches = self.normal(shape.layers, 2, batch * pages, shape.kv_heads, PAGE_SIZE, shape.head_dim)
        self.bytes["attention"] = 4.0 * batch * (cached + 1) * shape.kv_heads * shape.head_dim
        self.vocabulary = self.normal(shape.vocabulary, shape.hidden, deviation=shape.hidden**-0.5)
        self.bytes["logits"] = self.vocabulary.nbytes

        sizes = {
            "qkv": ((shape.heads + 2 * shape.kv_heads) * shape.head_dim, shape.hidden),
            "output": (shape.hidden, shape.heads * shape.head_dim),
        }
        self.calls: dict[str, Callable[[int], object]] = {
            "qkv": self.qkv,
            "attention": self.attention,
            "output": lambda i: self.linear("output", i, self.o.flatten(1), residual=self.x, out=self.x),
        }
        if shape.experts:
            sizes["router"] = (shape.experts, shape.hidden)
            self.add_experts(batch)
        else:
            sizes["gate and up"] = (2 * shape.intermediate, shape.hidden)
            sizes["down"] = (shape.hidden, shape.intermediate)
            self.calls["gate and up"] = lambda i: self.linear(
                "gate and up", i, self.x, norm_weight=self.norms[2 * i + 1], gated=True, out=self.inner
            )
            self.calls["down"] = lambda i: self.linear("down", i, self.inner, residual=self.x, out=self.x)
        self.weights = {
            name: [self.matrix(name, *size) for _ in range(shape.layers)] for name, size in sizes.items()
        }

    def normal(self, *size: int, deviation: float = 1) -> torch.Tensor:
        return torch.empty(size, dtype=torch.bfloat16, device=self.place).normal_(0, deviation)

    def matrix(self, kind: str, n: int, k: int) -> Any:
        weight = self.normal(n, k, deviation=k**-0.5)
        if not self.is_int4:
            self.bytes[kind] = weight.nbytes
            return weight
        checkpoint = ops.quantize_weights(weight, group_size=128, device=self.device)
        packed = ops.pack_weights("compressed-tensors", checkpoint, device=self.device)
        self.bytes[kind] = packed.words.nbytes
        return packed

    def add_experts(self, batch: int) -> None:
        shape = self.shape
        self.gate_up, self.down = (
            self.normal(shape.layers, shape.experts, n, k, deviation=k**-0.5)
            for n, k in [(2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)]
        )
        chosen = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** batch)  # On average.
        self.bytes["experts"] = chosen * 6 * shape.intermediate * shape.hidden
        self.calls["norm"] = lambda i: ops.rms_norm(
            self.x, self.norms[2 * i + 1], out=self.normalized, device=self.device
        )
        self.calls["router"] = lambda i: self.linear("router", i, self.normalized, out=self.scores)
        self.calls["route"] = self.route
        self.calls["experts"] = lambda i: ops.moe(
            self.normalized,
            self.gate_up[i],
            self.down[i],
            self.routed[1],
            self.routed[0],
            residual=self.x,
            out=self.x,
            **self.options("experts"),
        )

    def options(self, kind: str) -> Mapping[str, Any]:
        return {"device": self.device, "configuration": self.configurations.get(kind, "")}

    def linear(self, kind: str, layer: int, x: torch.Tensor, **keywords: Any) -> None:
        weight = self.vocabulary if kind == "logits" else self.weights[kind][layer]
        ops.fused_linear(
            x, weight, epsilon=self.epsilon, constant_weights=True, **keywords, **self.options(kind)
        )

    def qkv(self, layer: int) -> None:
        norms = dict(zip(("q_norm_weight", "k_norm_weight"), self.head_norms[layer], strict=True))
        ops.fused_qkv(
            self.x,
            self.weights["qkv"][layer],
            *self.caches[layer],
            self.table,
            self.lengths,
            norm_weight=self.norms[2 * layer],
            epsilon=self.epsilon,
            base=500000.0,
            constant_weights=True,
            out=self.q,
            **(norms if self.shape.normalizes_heads else {}),
            **self.options("qkv"),
        )

    def attention(self, layer: int) -> None:
        ops.paged_attention(
            self.q,
            *self.caches[layer],
            self.table,
            self.lengths,
            constant_tables=True,
            out=self.o,
            **self.options("attention"),
        )

    def route(self, _layer: int) -> None:
        self.routed = ops.route(self.scores, self.shape.top_k, device=self.device)

    def layer(self, index: int) -> None:
        for call in self.calls.values():
            call(index)

    def layers(self) -> None:
        for index in range(self.shape.layers):
            self.layer(index)

    def final_logits(self, _layer: int = 0) -> None:
        self.linear("logits", 0, self.x, norm_weight=self.norms[-1], out=self.logits)

    def __call__(self) -> None:
        """From one token to the next. The KV length stays as it is, so that each replay costs the same."""
        ops.embedding(self.vocabulary, self.tokens, out=self.x, device=self.device)
        self.layers()
        self.final_logits()
        ops.sample(self.logits, temperature=0.0, out=self.tokens, device=self.device)

    def layer_bytes(self) -> float:
        return sum(self.bytes.get(kind, 0) for kind in self.calls)
