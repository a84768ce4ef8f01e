"""Kernels for Triton to compile. It shares LLVM with us, but none of our reading of the manuals."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import triton
import triton.language as tl
from code_objects import Launch
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@functools.cache
def process_for(chip):
    """Triton chooses its fp8 conversions once in a process, for the first chip that needs one."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def compile_kernel(name, chip, signature, constants, promises, options, environment):
    os.environ.clear()
    os.environ.update(environment)
    source = ASTSource(globals()[name], signature, constants, promises)
    result = triton.compile(source, GPUTarget("hip", chip, 64), options)
    return result.asm["hsaco"], result.name, 64 * result.metadata.num_warps, result.metadata.shared


def compiled(kernel, chip, grid, arguments, constants, **options):
    """An argument is an int, a float, or (Triton's element type, array)."""
    types = [f"*{a[0]}" if isinstance(a, tuple) else {int: "i32", float: "fp32"}[type(a)] for a in arguments]
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    # What Triton's launcher would say of these arguments. The range lets it use buffer instructions.
    promises = {}
    for index, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            promises[(index,)] = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
        elif isinstance(argument, int) and argument % 16 == 0:
            promises[(index,)] = [["tt.divisibility", 16]]
    request = (kernel.__name__, chip, signature, constants, promises, options, dict(os.environ))
    code, name, block, shared = process_for(chip).submit(compile_kernel, *request).result()
    values = [np.ascontiguousarray(a[1]) if isinstance(a, tuple) else a for a in arguments]
    # Triton appends two pointers of its own.
    return Launch(code, chip, name, [*values, None, None], grid, block, shared)


@triton.jit
def matmul(
    a, b, c, m, n, k, b_is_k_major: tl.constexpr, whole: tl.constexpr, tile: tl.constexpr, step: tl.constexpr
):
    rows = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    columns = tl.program_id(1) * tile + tl.arange(0, tile)[None, :]
    sums = tl.zeros((tile, tile), c.dtype.element_ty)
    for start in range(0, k, step):
        ks = start + tl.arange(0, step)
        left = tl.load(a + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k) | whole, 0.0)
        at = columns * k + ks[:, None] if b_is_k_major else ks[:, None] * n + columns
        right = tl.load(b + at, (columns < n) & (ks[:, None] < k) | whole, 0.0)
        sums = tl.dot(left, right, sums, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit
def scaled_matmul(a, a_scales, b, b_scales, c, k, a_format: tl.constexpr, b_format: tl.constexpr):
    """64 by 64. B is stored N by K."""
    a_packing: tl.constexpr = 2 if a_format == "e2m1" else 1
    b_packing: tl.constexpr = 2 if b_format == "e2m1" else 1
    lines = tl.arange(0, 64)
    sums = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 128):
        a_ks = start // a_packing + tl.arange(0, 128 // a_packing)
        b_ks = start // b_packing + tl.arange(0, 128 // b_packing)
        left = tl.load(a + lines[:, None] * (k // a_packing) + a_ks[None, :])
        right = tl.load(b + lines[None, :] * (k // b_packing) + b_ks[:, None])
        scales = lines[:, None] * (k // 32) + start // 32 + tl.arange(0, 4)[None, :]
        sums = tl.dot_scaled(
            left, tl.load(a_scales + scales), a_format, right, tl.load(b_scales + scales), b_format, sums
        )
    tl.store(c + lines[:, None] * 64 + lines[None, :], sums)


@triton.jit
def softmax(x, y, n, width: tl.constexpr):
    columns = tl.arange(0, width)
    at = tl.program_id(0) * n + columns
    values = tl.load(x + at, columns < n, -float("inf"))
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(y + at, powers / tl.sum(powers, 0), columns < n)


@triton.jit
def attention(q, k, v, out, length, scale, size: tl.constexpr, tile: tl.constexpr):
    """Causal."""
    head = tl.program_id(1) * length * size
    rows = tl.program_id(0) * tile + tl.arange(0, tile)
    depth = tl.arange(0, size)
    queries = tl.load(q + head + rows[:, None] * size + depth[None, :])
    largest = tl.full((tile,), -float("inf"), tl.float32)
    total = tl.zeros((tile,), tl.float32)
    sums = tl.zeros((tile, size), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * tile, 32):
        keys = start + tl.arange(0, 32)
        scores = tl.dot(queries, tl.load(k + head + keys[None, :] * size + depth[:, None])) * scale
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - raised[:, None])
        decay = tl.exp(largest - raised)
        values = tl.load(v + head + keys[:, None] * size + depth[None, :])
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
        total = total * decay + tl.sum(weights, 1)
        largest = raised
    tl.store(out + head + rows[:, None] * size + depth[None, :], sums / total[:, None])


@triton.jit
def row_statistics(x, normed, running, ordered, best, totals, width: tl.constexpr):
    """Reductions, a scan, a sort, library functions and atomics."""
    columns = tl.arange(0, width)
    at = tl.program_id(0) * width + columns
    values = tl.load(x + at)
    centred = values - tl.sum(values, 0) / width
    scaled = centred / tl.sqrt_rn(tl.sum(centred * centred, 0) / width)
    tl.store(normed + at, tl.erf(scaled) + tl.sin(values) + tl.log(tl.abs(values) + 1))
    tl.store(running + at, tl.cumsum(values, 0))
    tl.store(ordered + at, tl.sort(values))
    tl.store(best + tl.program_id(0), tl.argmax(values, 0))
    tl.atomic_add(totals + columns, values, sem="relaxed")


@triton.jit
def sine(x):
    tl.store(x + tl.arange(0, 256), tl.sin(tl.load(x + tl.arange(0, 256))))


@triton.jit
def convert(x, narrow, wide):
    at = tl.arange(0, 1024)
    rounded = tl.load(x + at).to(narrow.dtype.element_ty)
    tl.store(narrow + at, rounded)
    tl.store(wide + at, rounded.to(wide.dtype.element_ty))


@triton.jit
def last_block_sums(x, parts, arrivals, out):
    """The pattern of a Stream-K fix-up, with Triton's own release and acquire."""
    at = tl.arange(0, 256)
    tl.store(parts + tl.program_id(0) * 256 + at, 2 * tl.load(x + tl.program_id(0) * 256 + at))
    tl.debug_barrier()
    if tl.atomic_add(arrivals, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        total = tl.zeros((256,), tl.float32)
        for block in range(tl.num_programs(0)):
            total += tl.load(parts + block * 256 + at)
        tl.store(out + at, total)


@triton.jit
def weights_matmul(a, b, b_scales, c, k):
    """64 by 64: bf16 times block-scaled fp4, which is stored N by K."""
    lines = tl.arange(0, 64)
    sums = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 128):
        left = tl.load(a + lines[:, None] * k + start + tl.arange(0, 128)[None, :])
        right = tl.load(b + lines[None, :] * (k // 2) + start // 2 + tl.arange(0, 64)[:, None])
        scales = tl.load(b_scales + lines[:, None] * (k // 32) + start // 32 + tl.arange(0, 4)[None, :])
        sums = tl.dot_scaled(left, None, "bf16", right, scales, "e2m1", sums)
    tl.store(c + lines[:, None] * 64 + lines[None, :], sums)
