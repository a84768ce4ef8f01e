"""The Stream-K GEMM of tutorial/07_stream_k.cpp, in Python. Both give the same IR.

Usage: python stream_k.py [DEVICE]. A simulator that is named has its checker on.
"""

import sys

import numpy as np

import wavesmith as ws

# Whole tiles while they fill the chip, and cuts only in the last rounds. Tiles are taken in bands of 16 rows,
# so that those in flight share their operands in L2.
POLICY = ws.SchedulePolicy(ws.Partition.stream_k_tail, band=16)


def tile_for(target: ws.Target) -> ws.MmaShape:
    """As much of K in a step as leaves room for two stages, up to 64."""
    return ws.MmaShape(m=128, n=256, k=64 if target.shared_bytes > 96 * 1024 else 32)


def stream_k_gemm(target: ws.Target) -> ws.Kernel:
    tile = tile_for(target)
    b = ws.Builder("stream_k_gemm", target, threads=256)
    rows = ws.TensorFormat(ws.bf16, alignment=16, extent_multiple=8, max_pitch=1 << 20)
    a = b.tensor_param("a", rows)
    w = b.tensor_param("w", rows)
    c = b.tensor_param("c", rows)
    # Where the blocks that share a tile meet. The counters start at 0, and the kernel leaves them so.
    counters = b.param("counters", ws.pointer_to(ws.i32))
    partial_sums = b.param("partial_sums", ws.pointer_to(ws.f32))

    a_tiles = ws.TileLoader(b, a, (tile.m, tile.k))
    w_tiles = ws.TileLoader(b, w, (tile.n, tile.k))
    stage_bytes = a_tiles.format.bytes + w_tiles.format.bytes
    pipeline = ws.Pipeline(b, [a_tiles, w_tiles], stages=min(8, target.shared_bytes // stage_bytes))
    mma = ws.Mma(b, ws.bf16, tile)
    schedule = ws.TileSchedule(
        b,
        rows=ws.ceil_div(c.extents[0], tile.m),
        columns=ws.ceil_div(c.extents[1], tile.n),
        steps=ws.ceil_div(a.extents[1], tile.k),
        policy=POLICY,
        counters=counters,
        partial_sums=partial_sums,
    )

    # A piece of work is some of the steps of one tile.
    with schedule.for_each() as work:
        sums = mma.zeros()
        # `for`, since a pipeline may record its body twice: for its steady loop and for its last steps.
        for a_tile, w_tile in pipeline.run(work.steps, [a_tiles.row(work.row), w_tiles.row(work.column)]):
            mma.accumulate(sums, a_tile, w_tile)
        # No block waits. Each leaves its sums, and the last to arrive adds them all in the order of K and
        # runs this body. So the result is the same in every run, however few blocks are resident.
        with schedule.when_complete(work, mma.finish(sums)) as total:
            ws.store_tile(b, c, (work.row, work.column), ws.cast(total, ws.bf16))
    return b.finish()


def multiplies_rightly(device: ws.Device, m: int = 200, n: int = 264, k: int = 328) -> bool:
    program = device.load(stream_k_gemm(device.target))
    tile = tile_for(device.target)

    # Sums of small integers are exact in any order, so results can be compared with ==.
    random = np.random.default_rng(1)
    a, w = random.integers(-2, 3, (m, k)), random.integers(-2, 3, (n, k))
    c = device.allocate(ws.bf16, m * n)
    tiles = ws.ceil_div(m, tile.m) * ws.ceil_div(n, tile.n)
    blocks = POLICY.workers(tiles, ws.ceil_div(k, tile.k), program.resident_blocks)
    program.launch(
        blocks,
        ws.Tensor.dense(device.upload(a, ws.bf16), (m, k)),
        ws.Tensor.dense(device.upload(w, ws.bf16), (n, k)),
        ws.Tensor.dense(c, (m, n)),
        device.upload(np.zeros(blocks, np.int32)),
        device.allocate(ws.f32, POLICY.partial_sums(blocks, (tile.m, tile.n))),
    )

    print(f"{blocks} blocks share {tiles} tiles.")
    return np.array_equal(c.values(), device.upload(a @ w.T, ws.bf16).values())


def main(name: str = "auto") -> int:
    device = ws.Device.open(name, check=name.startswith(("sim:", "emu:")))
    right = multiplies_rightly(device)
    print(f"on {device.name}: {'right' if right else 'WRONG'}")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
