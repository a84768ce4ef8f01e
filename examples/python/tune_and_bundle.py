"""Writes saxpy in Python, tunes it for short and for long arrays, and saves a bundle that C can run.

python tune_and_bundle.py FOLDER [--device NAME] [--long COUNT]
"""

import argparse

import numpy as np

import wavesmith as ws


def saxpy(target: ws.Target, threads: int, each: int) -> ws.BundleVariant:
    """y += a * x, where every thread takes `each` elements."""
    b = ws.Builder("saxpy", target, threads=threads)
    x = b.param("x", ws.pointer_to(ws.f32))
    y = b.param("y", ws.pointer_to(ws.f32))
    a = b.param("a", ws.f32)
    n = b.param("n", ws.i64)
    first = ws.cast(b.block_id(), ws.i64) * (threads * each) + ws.cast(b.thread_id(), ws.i64)
    for step in range(each):
        i = first + step * threads
        with b.when(i < n):
            b.store(y + i, a * b.load(x + i) + b.load(y + i))
    launch = ws.BundleLaunch(b.finish(), f"ceil_div(x.size, {threads * each})", {"n": "x.size"})
    return ws.BundleVariant(f"{threads} threads with {each} each", [launch])


def bundle_of(variants: list[ws.BundleVariant]) -> ws.BundleSpec:
    same_size = ws.Requirement("x.size == y.size", "x has {x.size} elements, and y has {y.size}.")
    return ws.BundleSpec("saxpy", variants, requirements=[same_size])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--long", type=int, default=1 << 18, help="the elements of a long array")
    parser.add_argument("--quick", action="store_true", help="time one launch of each")
    options = parser.parse_args()

    device = ws.Device.open(options.device)
    candidates = bundle_of([saxpy(device.target, threads, each) for threads in (64, 256) for each in (1, 4)])
    once = ws.TimingMethod(rotated_bytes=0, graph_seconds=0, pause_seconds=0, rounds=1)
    winners = []
    for count, when in [(options.long // 64, f"x.size <= {options.long // 8}"), (options.long, "1")]:
        x, y = (device.upload(np.ones(count, np.float32)) for _ in range(2))
        result = ws.tune_variants(device, candidates, x, y, 2.0, method=once if options.quick else None)
        for timing in result.timings:
            print(f"{count} elements, {timing.name}: {timing.seconds * 1e6:.1f} us")
        winner = result.winner
        winner.name = f"tuned at {count}: {winner.name}"
        winner.when = f"({winner.when}) && {when}"
        winners.append(winner)
    ws.save_bundle(bundle_of(winners), options.folder)
    print(f"saved for {device.target.name}: " + "; ".join(winner.name for winner in winners))


if __name__ == "__main__":
    main()
