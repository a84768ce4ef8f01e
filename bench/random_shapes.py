"""Prints a seeded list of aligned GEMM shapes, as `wavesmith bench gemm --shapes` reads it."""

import argparse
import math
import random
from collections.abc import Callable

Shape = tuple[int, int, int]

# The hidden and the feed-forward widths of some language, vision and speech models.
WIDTHS = [
    (768, 3072),
    (896, 4864),
    (1152, 4304),
    (1280, 5120),
    (1600, 6400),
    (2048, 10944),
    (2304, 9216),
    (2880, 2880),
    (3584, 18944),
    (4096, 11008),
    (4096, 13696),
    (5120, 13824),
    (7168, 2048),
]


def size(rng: random.Random, least: int, most: int, multiple: int = 8) -> int:
    """Evenly spread over the orders of magnitude."""
    return max(round(math.exp(rng.uniform(math.log(least), math.log(most))) / multiple), 1) * multiple


def depth(rng: random.Random, least: int, most: int) -> int:
    """Mostly a K whose rows straddle cache lines."""
    return size(rng, least, most, rng.choice([8, 8, 16, 64]))


def small(rng: random.Random) -> Shape:
    return size(rng, 128, 1600), size(rng, 256, 2400), depth(rng, 256, 5000)


def middling(rng: random.Random) -> Shape:
    return size(rng, 500, 5000), size(rng, 1000, 6000), depth(rng, 500, 8000)


def few_rows(rng: random.Random) -> Shape:
    return size(rng, 8, 256), size(rng, 1000, 16000), depth(rng, 1000, 12000)


def deep(rng: random.Random) -> Shape:
    return size(rng, 64, 800), size(rng, 128, 1200), depth(rng, 8000, 50000)


def shallow(rng: random.Random) -> Shape:
    """Writing C is most of the work."""
    return size(rng, 500, 16000), size(rng, 500, 16000), depth(rng, 64, 600)


def narrow(rng: random.Random) -> Shape:
    """Several blocks want each row of a long operand, as it arrives from DRAM."""
    long, short, k = size(rng, 900, 9000), size(rng, 96, 900), size(rng, 3000, 20000, 64)
    return rng.choice([(long, short, k), (short, long, k)])


def layer(rng: random.Random) -> Shape:
    hidden, wide = rng.choice(WIDTHS)
    n, k = rng.choice([(3 * hidden, hidden), (hidden, hidden), (wide, hidden), (hidden, wide)])
    return size(rng, 4, 4096, rng.choice([1, 8, 64])), n, k


def vocabulary(rng: random.Random) -> Shape:
    """A language model's last layer."""
    return size(rng, 1, 1024, rng.choice([1, 8])), size(rng, 30000, 260000), size(rng, 512, 5120, 128)


KINDS: list[Callable[[random.Random], Shape]] = [
    small,
    middling,
    few_rows,
    layer,
    small,
    layer,
    deep,
    shallow,
    narrow,
]


def shapes(seed: int, count: int, is_round: bool = False) -> list[tuple[str, int, int, int]]:
    """Each has its kind first. With a round N and K, as most models have, cuBLASLt is at its best."""
    rng = random.Random(seed)
    kinds = [*KINDS, vocabulary] if is_round else KINDS
    chosen = []
    for index in range(count):
        kind = kinds[index % len(kinds)]
        m, n, k = kind(rng)
        if is_round:
            n, k = (max(round(extent / unit), 1) * unit for extent, unit in ((n, 128), (k, 64)))
        chosen.append((kind.__name__, m, n, k))
    return chosen


def experts(rng: random.Random) -> tuple[int, int, int, int]:
    """A count of groups, and their shape. The weights outgrow L2, and the longest take about 1 ms."""
    while True:
        groups, n, k = size(rng, 4, 256, 4), size(rng, 512, 16000, 128), size(rng, 512, 12000, 64)
        m = groups * rng.choice([size(rng, 1, 64, 1), size(rng, 32, 512, 1), size(rng, 64, 2500, 1)])
        if 3e7 < groups * n * k < 1e9 and m * n * k < 4e11:
            return groups, m, n, k


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, default=70)
    parser.add_argument("--grouped", action="store_true", help="mixtures of experts, for gemm_sweep")
    parser.add_argument("--round", action="store_true", help="N in multiples of 128, and K of 64")
    arguments = parser.parse_args()
    print("group,m,n,k")
    if not arguments.grouped:
        for row in shapes(arguments.seed, arguments.count, arguments.round):
            print(*row, sep=",")
        return
    rng = random.Random(arguments.seed)
    for _ in range(arguments.count):
        groups, *shape = experts(rng)
        print(f"groups-{groups}", *shape, sep=",")


if __name__ == "__main__":
    main()
