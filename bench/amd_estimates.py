"""Our AMD kernels beside AITER's, or Triton's where AITER has none, under the timing model. It needs no GPU.

Every time is an estimate. docs/timing.md gives the model's errors.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import wavesmith as ws

# The modules that launch AITER's kernels belong to its tests.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/aiter"))
PROGRAM = importlib.import_module("aiter_kernels.launch").PROGRAM

# Each is halved and doubled, to see how much a ratio depends on it. They need no new trace.
LATENCIES = ("l2_latency", "fabric_latency", "launch_latency", "dispatch_latency")

Estimate = dict[str, Any]  # As `--timing --json` gives it.
Rival = Callable[[Sequence[str]], Estimate]  # From the options of the timing model.


@dataclass(frozen=True)
class Job:
    name: str
    chip: str
    operator: str
    settings: str
    rivals: dict[str, Rival]  # The fastest one counts.


def wavesmith(*words: object) -> Estimate:
    output = subprocess.check_output([PROGRAM, *map(str, words), "--timing", "--json"])
    return dict(json.loads(output)["estimate"])


def aiter(folder: Path, chip: str, family: str, name: str, *sizes: int) -> dict[str, Rival]:
    module = importlib.import_module(f"aiter_kernels.{family}")
    [kernel] = [one for one in module.kernels(folder) if (one.chip, one.path.stem) == (chip, name)]

    def estimate(options: Sequence[str]) -> Estimate:
        outcome = module.launch(kernel, *sizes).run("--timing", *options)
        if not outcome.report:
            sys.exit(f"{name}: {outcome.message}")
        return dict(outcome.report["estimate"])

    return {name: estimate}


def from_triton(
    chip: str, compiled: Any, grid: str, arguments: Sequence[str], options: Sequence[str]
) -> Estimate:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["hsaco"])
        return wavesmith(
            *("run", file.name, "--kernel", compiled.name, "--device", f"emu:{chip}", *options),
            *(
                "--grid",
                grid,
                "--block",
                64 * compiled.metadata.num_warps,
                "--shared",
                compiled.metadata.shared,
            ),
            *(f"--arg={argument}" for argument in (*arguments, "null", "null")),
        )


def triton_gemm(chip: str, size: int, tile_sizes: tuple[int, ...], options: Sequence[str]) -> Estimate:
    import triton_matmul

    tile = triton_matmul.Tile(*tile_sizes)
    arguments = 3 * [f"zeros:{2 * size * size}"] + 3 * [f"i32:{size}"]
    grid = str(size // tile.m * size // tile.n)
    return from_triton(chip, triton_matmul.compile_afresh(chip, tile), grid, arguments, options)


def triton_forward(chip: str, causal: int, tile: int, stages: int, options: Sequence[str]) -> Estimate:
    import triton_attention

    heads, group, length = 4 * 32, 4, 4096
    sizes = [256 * length * count for count in (heads, heads // group, heads // group, heads)]
    arguments = [*(f"zeros:{size}" for size in sizes), f"i32:{length}"]
    compiled = triton_attention.compile_for(chip, group, causal, tile, stages)
    return from_triton(chip, compiled, f"{heads},{length // tile}", arguments, options)


def gemm_jobs(folder: Path, chip: str, size: int) -> Iterator[Job]:
    def job(name: str, settings: str, rivals: dict[str, Rival], k: int = size) -> Job:
        settings += f" m={size} n={size} k={k} out_dtype=bf16"
        return Job(f"{name} GEMM {size}^3", chip, "gemm", settings, rivals)

    def theirs(family: str, name: str) -> dict[str, Rival]:
        return aiter(folder, chip, family, name, size, size, size)

    if chip == "gfx950":
        yield job("bf16", "dtype=bf16 transposed=b", theirs("gemm_bf16", "bf16gemm_bf16_tn_256x256"))
        mxfp4 = "dtype=u8 scale_dtype=u8 a_scales=1 b_scales=1 a_scaling=mx_e2m1 b_scaling=mx_e2m1"
        mxfp4 += " transposed=b,b_scales"
        rivals = theirs("gemm_mxfp4", "f4gemm_bf16_per1x32Fp4_BpreShuffle_256x256")
        yield job("MXFP4", mxfp4, rivals, k=size // 2)
    else:
        tiles = [(256, 256, 64, 8, 2), (256, 128, 64, 8, 2), (128, 128, 64, 4, 2)]
        yield job(
            "bf16",
            "dtype=bf16 transposed=b",
            {f"Triton {one}": partial(triton_gemm, chip, size, one) for one in tiles},
        )
    # The scales lie as AITER's kernel wants them.
    fp8 = "dtype=fp8 a_scales=1 b_scales=1 a_scaling=row_block b_scaling=block transposed=b,a_scales,b_scales"
    yield job("block-scaled fp8", fp8, theirs("gemm_8bit", "fp8gemm_bf16_blockscale_BpreShuffle_128x128"))


def fastest_of(
    folder: Path, chip: str, family: str, name: str, *sizes: int, splits: Sequence[int]
) -> dict[str, Rival]:
    return {
        f"{name}, {count} splits": aiter(folder, chip, family, name, *sizes, count)[name] for count in splits
    }


def mla_jobs(folder: Path, chip: str) -> Iterator[Job]:
    """AITER's time is that of its first stage alone, and ours has the planner and the merge."""
    for heads in (16, 128):
        settings = f"batch=128 heads={heads} kv_heads=1 head_dim=576 value_dim=512 view=v_pages,k_pages"
        settings += " page_size=1 max_pages=4096 pages=524288"
        name = f"mla_dec_stage1_bf16_a16w16_subQ{heads}_mqa{heads}"
        rivals = fastest_of(folder, chip, "mla_decode", name, 128, 4096, splits=(2, 4, 7))
        yield Job(f"MLA decode 128x{heads}x4096", chip, "paged_attention", settings, rivals)


def moe_jobs(folder: Path, chip: str) -> Iterator[Job]:
    """Qwen3-30B's layer. AITER's tokens are sorted and in fp8 already, and ours are neither."""
    experts, top_k, hidden, intermediate = 128, 8, 2048, 768
    kernels = importlib.import_module("aiter_kernels.moe").kernels(folder)
    names = [
        one.path.stem
        for one in kernels
        if one.chip == chip and "Fp8" in one.path.name and intermediate % one["subGU_n"] == 0
    ]
    for tokens in (1, 32, 2048):
        settings = f"tokens={tokens} hidden={hidden} top_k={top_k} experts={experts}"
        settings += f" gate_up_rows={2 * intermediate} weight_dtype=fp8 gate_up_scales=1 down_scales=1"
        settings += " quantize_activations=1"
        rivals: dict[str, Rival] = {}
        for name in names:
            rivals |= aiter(folder, chip, "moe", name, tokens, experts, top_k, hidden, intermediate)
        yield Job(f"fp8 MoE, {tokens} tokens", chip, "moe", settings, rivals)


def quantized_linear_jobs(folder: Path, chip: str) -> Iterator[Job]:
    """AITER has no such kernel. Its MXFP4 GEMM reads the same weights, but its activations are MXFP4 too."""
    for m, tile in ((32, "32x128"), (4096, "256x256")):
        rivals = aiter(
            folder, chip, "gemm_mxfp4", f"f4gemm_bf16_per1x32Fp4_BpreShuffle_{tile}", m, 28672, 8192
        )
        settings = f"m={m} k=8192 out_features=28672 weight_format=mxfp4"
        yield Job(f"MXFP4 quantized_linear {m}x28672x8192", chip, "quantized_linear", settings, rivals)


def backward_jobs(folder: Path, chip: str) -> Iterator[Job]:
    """AITER's time is that of its main kernel alone, and ours has the kernels before and after it."""
    for causal, bits in product((0, 1), (32, 16)):
        name = f"bwd_hd128_bf16{'_causal' * causal}_a{bits}_{'rtna' if chip == 'gfx942' else 'psskddv'}"
        settings = f"batch=4 heads=32 kv_heads=8 queries=8192 head_dim=128 causal={causal}"
        rivals = aiter(folder, chip, "attention_backward", name, 4, 32, 8, 8192)
        title = "causal " * causal + f"attention backward 4x32x8192x128, against {bits}-bit atomics"
        yield Job(title, chip, "attention_backward", settings, rivals)


def jobs(folder: Path, chip: str) -> Iterator[Job]:
    for size in (4096, 8192):
        yield from gemm_jobs(folder, chip, size)
    for causal in (0, 1):
        name = "fwd_hd128_bf16" + "_causal" * causal + ("_rtna" if chip == "gfx942" else "")
        settings = f"batch=4 heads=32 kv_heads=8 queries=4096 kv_length=4096 head_dim=128 causal={causal}"
        rivals = aiter(folder, chip, "attention", name, 4, 32, 8, 4096, 4096)
        yield Job("causal " * causal + "attention 4x32x4096x128", chip, "attention", settings, rivals)
        tiles = [(128, 1), (256, 1), (256, 2)]
        rivals = {f"Triton {one}": partial(triton_forward, chip, causal, *one) for one in tiles}
        yield Job("causal " * causal + "attention against Triton", chip, "attention", settings, rivals)
    yield from backward_jobs(folder, chip)
    settings = "batch=128 heads=64 kv_heads=8 head_dim=128 page_size=16 max_pages=256 pages=32768"
    rivals = aiter(folder, chip, "paged_decode", "pa_bf16_noquant_gqa8_1tg_4w", 128, 8, 4096)
    yield Job("paged decode 128x64x4096x128", chip, "paged_attention", settings, rivals)
    yield from mla_jobs(folder, chip)
    name = "bf16gemm_fp32bf16_tn_32x64_splitk_clean"
    rivals = fastest_of(folder, chip, "gemm_bf16", name, 32, 8192, 8192, splits=(2, 4))
    yield Job(
        "decode GEMM 32x8192x8192", chip, "gemm", "m=32 n=8192 k=8192 out_dtype=bf16 transposed=b", rivals
    )
    yield from moe_jobs(folder, chip)
    if chip == "gfx950":
        yield from quantized_linear_jobs(folder, chip)


def loop_share(estimate: Estimate) -> str:
    loop = max(estimate["launches"], key=lambda launch: launch["microseconds"])["loop"]
    return f"{loop['matrix_share']:.0%}" if loop else "-"


def seconds_with(chip: str, estimate: Estimate, scales: dict[str, float]) -> float:
    total = 0.0
    for launch in estimate["launches"]:
        demand = ws.LaunchDemand()
        for name, value in launch["demand"].items():
            setattr(demand, name, dict(value) if name == "cycles_by_latency" else value)
        total += ws.estimate_chip(ws.Target.named(chip), demand, scales).seconds
    return total


def ratio_range(chip: str, ours: Estimate, rivals: Sequence[Estimate]) -> str:
    given = ours["scales"]
    ratios = []
    for term, factor in product(LATENCIES, (0.5, 2)):
        scales = given | {term: factor * given.get(term, 1)}
        theirs = min(seconds_with(chip, rival, scales) for rival in rivals)
        ratios.append(theirs / seconds_with(chip, ours, scales))
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a checkout of AITER")
    parser.add_argument("--only", default="", help='the jobs whose names contain this, as in "gfx950 bf16"')
    parser.add_argument("--scale", action="append", default=[], metavar="TERM=FACTOR", help="scale a term")
    arguments = parser.parse_args()
    if not (arguments.folder / "hsa").is_dir():
        parser.error(f"{arguments.folder} has no folder hsa, so it is no checkout of AITER")
    options = [f"--timing-scale={scale}" for scale in arguments.scale]

    print("These are the timing model's estimates. Above a ratio of 1, we are faster.\n")
    print("| Job | Ours, µs | Theirs, µs | Ratio | Range | Our loop's matrix share | Theirs | Their kernel |")
    print("|---|---|---|---|---|---|---|---|")
    for chip in ("gfx950", "gfx942"):
        for job in jobs(arguments.folder, chip):
            if arguments.only not in f"{chip} {job.name}":
                continue
            ours = wavesmith("compile", job.operator, "--target", chip, "--set", job.settings, *options)
            estimates = {name: rival(options) for name, rival in job.rivals.items()}
            name, theirs = min(estimates.items(), key=lambda item: item[1]["microseconds"])
            times = ours["microseconds"], theirs["microseconds"]
            print(
                f"| {chip} {job.name} | {times[0]:.0f} | {times[1]:.0f} | {times[1] / times[0]:.2f} "
                f"| {ratio_range(chip, ours, list(estimates.values()))} "
                f"| {loop_share(ours)} | {loop_share(theirs)} | {name} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
