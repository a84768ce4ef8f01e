"""Times examples/llm on checkpoints with random weights, beside transformers under torch.compile.

It also holds the program's logits to PyTorch's. It needs a GPU with 60 GB, and 35 GB for temporary files.
"""

import inspect
import json
import math
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness import Machine, copies, require_accuracy
from results import Section, Table

Config = dict[str, Any]
GROUP = 128  # Of `llm_compile --int4`.
LLAMA = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}


def sizes(layers: int, hidden: int, head_dim: int, intermediate: int) -> Config:
    names = ["num_hidden_layers", "hidden_size", "head_dim", "intermediate_size"]
    return dict(zip(names, [layers, hidden, head_dim, intermediate], strict=True))


MODELS: dict[str, Config] = {
    "Llama 3.2 1B": LLAMA | sizes(16, 2048, 64, 8192) | {"tie_word_embeddings": True},
    "Llama 3 8B": LLAMA | sizes(32, 4096, 128, 14336),
    "Qwen3-30B-A3B, 12 of its 48 layers": LLAMA
    | sizes(12, 2048, 128, 768)
    | {
        "model_type": "qwen3_moe",
        "num_key_value_heads": 4,
        "vocab_size": 151936,
        "moe_intermediate_size": 768,
    }
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
}
TINY = (
    LLAMA | sizes(2, 128, 32, 256) | {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512}
)


def tensor_shapes(config: Config) -> Iterator[dict[str, tuple[int, ...]]]:
    """One shard at a time."""
    hidden, inner, head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    yield {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        yield {"lm_head": (config["vocab_size"], hidden)}
    layer: dict[str, tuple[int, ...]] = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{name}_proj": (rows, hidden) for name, rows in [("q", q), ("k", kv), ("v", kv)]}
    layer["self_attn.o_proj"] = (hidden, q)
    owners = [f"mlp.experts.{expert}" for expert in range(config.get("num_experts", 0))]
    if owners:
        layer |= {
            "self_attn.q_norm": (head_dim,),
            "self_attn.k_norm": (head_dim,),
            "mlp.gate": (len(owners), hidden),
        }
    for owner in owners or ["mlp"]:
        layer |= {f"{owner}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        layer[f"{owner}.down_proj"] = (hidden, inner)
    for index in range(config["num_hidden_layers"]):
        yield {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}


def write_checkpoint(config: Config, folder: Path) -> None:
    """The weights are runs from one pool of normal numbers, so this takes only as long as writing does."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    normal = torch.randn(1 << 24, generator=torch.Generator().manual_seed(0))
    pools = [values.bfloat16().view(torch.int16).numpy() for values in (1 + 0.1 * normal, 0.02 * normal)]
    shards = list(tensor_shapes(config))

    def write(number: int) -> dict[str, str]:
        header, end = {}, 0
        for name, shape in shards[number].items():
            start, end = end, end + 2 * math.prod(shape)
            header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        random = torch.Generator().manual_seed(number)
        with (folder / f"model-{number}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for shape in shards[number].values():
                left = math.prod(shape)
                while left > 0:
                    run = pools[len(shape) - 1][int(torch.randint(1 << 23, (), generator=random)) :][:left]
                    file.write(run.data)
                    left -= len(run)
        return dict.fromkeys(header, f"model-{number}.safetensors")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        files = {name: file for names in pool.map(write, range(len(shards))) for name, file in names.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def bytes_of_a_step(config: Config, cached: int, is_int4: bool) -> float:
    """That one sequence's decode step must read."""
    total = 2.0 * config["vocab_size"] * config["hidden_size"]
    for shard in tensor_shapes(config):
        for name, shape in shard.items():
            share = config["num_experts_per_tok"] / config["num_experts"] if ".experts." in name else 1
            size = 0.5 + 2 / GROUP if is_int4 and name.endswith("_proj") else 2
            total += share * size * math.prod(shape) if ".layers." in name else 0
    kv_row = 2 * 2 * config["num_key_value_heads"] * config["head_dim"]
    return float(total + config["num_hidden_layers"] * cached * kv_row)


@dataclass(frozen=True)
class Times:
    """In seconds."""

    prefill: float
    step: float
    first_token: float = math.nan  # From the start of the process.


class Subject:
    """A checkpoint with its bundles."""

    def __init__(self, machine: Machine, config: Config, folder: Path, is_int4: bool = False) -> None:
        self.machine, self.config, self.folder, self.is_int4 = machine, config, folder, is_int4
        self.bundles = folder.with_name(f"{folder.name}-{'int4' if is_int4 else 'bf16'}")
        self.programs = machine.build / "examples" / "llm"
        # So the mean KV length of the decode steps is 1,024.
        self.prompt_length, self.steps = machine.pick((896, 256), (5, 2))

    def compile(self) -> None:
        words = ["--target", self.machine.pick("sm_90a", "gfx950"), *(["--int4"] if self.is_int4 else [])]
        command = [str(self.programs / "llm_compile"), str(self.folder), "-o", str(self.bundles), *words]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(done.stderr)

    def prompts(self, batch: int, length: int) -> torch.Tensor:
        return torch.randint(
            self.config["vocab_size"], (batch, length), generator=torch.Generator().manual_seed(0)
        )

    def generate(self, prompts: torch.Tensor, tokens: int, *words: object) -> tuple[float, list[int]]:
        """Gives the seconds until the first token, and the tokens."""
        program, device = self.machine.pick(("llm", "cuda"), ("llm_emulated", "emu:gfx950"))
        cache = len(prompts) * (prompts.shape[1] + tokens + 16)
        options = ["--device", device, "--tokens", tokens, "--cache", cache, "--ignore-eos", *words]
        command = list(map(str, [self.programs / program, self.folder, self.bundles, *options]))
        start = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as llm:
            assert llm.stdin is not None
            assert llm.stdout is not None
            llm.stdin.writelines(" ".join(map(str, prompt)) + "\n" for prompt in prompts.tolist())
            llm.stdin.close()
            first = llm.stdout.readline()
            seconds = time.perf_counter() - start
            lines = [first, *llm.stdout]
        if llm.returncode != 0:
            raise subprocess.CalledProcessError(llm.returncode, command)
        return seconds, [int(line.split()[1]) for line in lines]

    def times(self, batch: int) -> Times:
        file = self.bundles / "timing.json"
        first_token, _ = self.generate(
            self.prompts(batch, self.prompt_length), self.steps + 1, "--timing", file
        )
        at = json.loads(file.read_text())["seconds"]
        return Times(
            at["prefilled"] - at["loaded"], (at["last_token"] - at["first_token"]) / self.steps, first_token
        )

    def seconds_to_read(self) -> float:
        """As `cat` would, from the page cache."""
        start = time.perf_counter()
        buffer = bytearray(1 << 24)
        for path in self.folder.glob("*.safetensors"):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        return time.perf_counter() - start

    def in_transformers(self) -> Any:
        from transformers import AutoModelForCausalLM  # It is slow to import.

        # The plain loop over experts takes float32 too.
        experts = {"experts_implementation": "eager"} if "num_experts" in self.config else {}
        model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.bfloat16, **experts)
        return model.to(self.machine.place).requires_grad_(False)

    def errors(self, model: Any) -> tuple[float, float]:
        """Ours and PyTorch's in bf16, against float32: the median over tokens of the logits' relative error.

        It leaves the model with the weights that this subject computes with.
        """
        prompt, count, file = self.prompts(1, self.machine.pick(1024, 5)), 8, self.bundles / "logits.f32"
        _, answer = self.generate(prompt, count, "--logits", file)
        ours = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float32).view(count, -1)
        for name, weight in model.named_parameters():
            if self.is_int4 and "_proj" in name:
                groups = weight.float().unflatten(-1, (-1, GROUP))
                scales = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
                weight.copy_(((groups / scales).round().clamp(-8, 7) * scales).flatten(-2))
        ids = torch.tensor([prompt[0].tolist() + answer[:-1]], device=self.machine.place)
        logits = {}
        for dtype in (torch.float32, torch.bfloat16):
            for weight in model.parameters():  # RoPE's frequencies, which are buffers, keep float32.
                weight.data = weight.data.to(dtype)
            logits[dtype] = model(ids, logits_to_keep=count, use_cache=False).logits[0].float().cpu()
        exact = logits[torch.float32]
        our_error, their_error = (
            float(((found - exact).norm(dim=-1) / exact.norm(dim=-1)).median())
            for found in (ours, logits[torch.bfloat16])
        )
        return our_error, their_error


def compiled_transformers(subject: Subject, model: Any, batch: int) -> Callable[[], Times]:
    """Compiles the decode step with a static cache, and gives the function that times it.

    Prefill is not compiled, as in `generate`.
    """
    from transformers import StaticCache

    machine, length = subject.machine, subject.prompt_length
    prompts = subject.prompts(batch, length).to(machine.place)
    cache = StaticCache(config=model.config, max_cache_len=length + subject.steps + 1)

    # transformers 5 has renamed it.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def next_tokens(ids: torch.Tensor) -> Any:
        return model(ids, logits_to_keep=1, **{keyword: cache}).logits.argmax(-1)

    step = (
        next_tokens
        if machine.is_smoke
        else torch.compile(next_tokens, mode="reduce-overhead", fullgraph=True, dynamic=False)
    )

    def times(steps: int = subject.steps) -> Times:
        cache.reset()
        machine.synchronize()
        start = time.perf_counter()
        tokens = next_tokens(prompts)
        machine.synchronize()
        prefilled = time.perf_counter()
        for _ in range(steps):
            tokens = step(tokens).clone()
        machine.synchronize()
        return Times(prefilled - start, (time.perf_counter() - prefilled) / steps)

    times(machine.pick(4, 1))
    return times


def copy_bandwidth(machine: Machine) -> float:
    """The bytes read and written in a second by the faster of two copies of 1 GiB."""
    source, to = machine.normal(2, machine.pick(1 << 29, 64))
    seconds = []
    for copy in copies([source], to):
        step = machine.record(lambda: [copy(0) for _ in range(10)])  # noqa: B023
        seconds += machine.host_seconds([step], 5, until_done=True)
    return float(20 * source.nbytes / min(seconds))


def prepare(machine: Machine, folder: Path) -> dict[str, Subject]:
    subjects = {}
    for number, (name, config) in enumerate(machine.pick(MODELS, {"Llama 3 8B": TINY}).items()):
        write_checkpoint(config, folder / str(number))
        subjects[name] = Subject(machine, config, folder / str(number))
        if name == "Llama 3 8B":
            subjects[f"{name}, int4"] = Subject(machine, config, folder / str(number), is_int4=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(Subject.compile, subjects.values()))
    return subjects


def speed_tables(machine: Machine, subjects: dict[str, Subject]) -> list[Table]:
    bandwidth = copy_bandwidth(machine)
    one = Table(
        [
            "Batch 1",
            "A token",
            "Bytes read",
            f"Share of a copy's {bandwidth / 1e12:.2f} TB/s",
            "To the first token",
            "Reading the files",
        ]
    )
    many = Table(["Batch 32", "Prefill, tokens/s", "A decode step", "Decode, tokens/s"])
    for name, subject in subjects.items():
        times, read = subject.times(1), bytes_of_a_step(subject.config, 1024, subject.is_int4)
        figures = f"{times.step * 1e3:.3f} ms", f"{read / 1e9:.2f} GB", f"{read / times.step / bandwidth:.0%}"
        one.add(name, *figures, f"{times.first_token:.1f} s", f"{subject.seconds_to_read():.1f} s")
    for name, subject in subjects.items():
        times = subject.times(32)
        rate = 32 * subject.prompt_length / times.prefill
        many.add(name, f"{rate:,.0f}", f"{times.step * 1e3:.2f} ms", f"{32 / times.step:,.0f}")
    return [one, many]


def accuracy_table(subjects: dict[str, Subject]) -> Table:
    table = Table(["Error of the logits", "Wavesmith", "transformers in bf16"])
    model = None
    for name, subject in subjects.items():
        if not subject.is_int4:  # One of 4 bits follows the same model in bf16.
            model = None
            torch.cuda.empty_cache()
            model = subject.in_transformers()
        ours, theirs = subject.errors(model)
        table.add(name, f"{ours:.2e}", f"{theirs:.2e}")
        require_accuracy(name, ours, theirs, factor=1.5)
    return table


def measure(machine: Machine) -> Section:
    with tempfile.TemporaryDirectory() as folder:
        subjects = prepare(machine, Path(folder))
        return section([*speed_tables(machine, subjects), accuracy_table(subjects)])


def section(tables: list[Table]) -> Section:
    return Section(
        """The program `llm` runs checkpoints of these shapes with random weights, and its own clock gives
        the times. Each prompt has 896 tokens, and 256 greedy steps follow it, so the mean KV length is
        1,024. A step includes sampling, and the host reads the tokens after every eighth. The bytes are
        the weights that a token uses and its KV cache, and a copy's bandwidth counts both reads and
        writes. With `--int4`, the embedding and the logits stay in bf16. The time to the first token
        starts with the process, and the files are in the page cache. The error is the relative distance
        from transformers in float32 with the same weights, as the median of 8 steps after a prompt of
        1,024 tokens.""",
        tables,
    )


def baseline_table(subject: Subject, theirs: dict[int, Callable[[], Times]]) -> Table:
    table = Table(["Llama 3.2 1B", "Wavesmith", "transformers", "Speed-up"])
    for batch, their_times in theirs.items():
        ours, runs = subject.times(batch), [their_times() for _ in range(3)]
        for stage, label in [("prefill", "prefill"), ("step", "a decode step")]:
            our_seconds, their_seconds = (
                getattr(ours, stage),
                statistics.median(getattr(run, stage) for run in runs),
            )
            figures = (f"{seconds * 1e3:.2f} ms" for seconds in (our_seconds, their_seconds))
            table.add(f"batch {batch}, {label}", *figures, f"{their_seconds / our_seconds:.2f}")
    return table


def baseline_section(table: Table) -> Section:
    return Section(
        """The same prompts and steps. transformers has a static KV cache and its default attention
        (SDPA). As in its `generate`, the decode step is under `torch.compile(mode="reduce-overhead")` and
        prefill is eager. Its times are the median of three warm runs. Ours are of one new process, so
        prefill includes each kernel's first launch; it leaves each prompt's last token to the first
        decode step.""",
        [table],
    )


def measure_baseline(machine: Machine) -> Section:
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject(machine, machine.pick(MODELS["Llama 3.2 1B"], TINY), Path(folder) / "model")
        write_checkpoint(subject.config, subject.folder)
        subject.compile()
        model = subject.in_transformers()
        theirs = {batch: compiled_transformers(subject, model, batch) for batch in (1, 32)}
        return baseline_section(baseline_table(subject, theirs))
