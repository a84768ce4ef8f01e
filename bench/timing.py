"""The method of `wavesmith bench`, for contenders that are called from Python."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

ROTATED_BYTES = 200 << 20
GRAPH_SECONDS = 0.005
PAUSE_SECONDS = 0.02
MOST_SETS = 256

# Queues one launch, on the input set that it is given the number of.
Contender = Callable[[int], object]


def on_gpu() -> bool:
    return bool(torch.get_default_device().type == "cuda")


def sets_for(input_bytes: int) -> int:
    """How many input sets must take turns for L2 to hold none of them."""
    return min(math.ceil(ROTATED_BYTES / input_bytes), MOST_SETS) if on_gpu() else 1


def recorded(contender: Contender, sets: int, laps: int, stream: "torch.cuda.Stream") -> Callable[[], float]:
    """A function that replays the launches from a graph, and gives the seconds of one."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        contender(0)  # Whatever it compiles or allocates for a new stream, it must do outside the graph.
        stream.synchronize()
        # `torch.cuda.graph` would also empty the allocator's cache each time, which is slow.
        graph.capture_begin()
        for launch in range(sets * laps):
            contender(launch % sets)
        graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / (sets * laps)

    replay()  # The first also uploads the graph.
    return replay


def seconds_on_host(contender: Contender) -> float:
    start = time.perf_counter()
    contender(0)
    return time.perf_counter() - start


def median_seconds(contenders: Sequence[Contender], sets: int, is_search: bool = False) -> list[float]:
    """Of one launch of each. They take turns, and all make the same number of launches."""
    rounds, scale = (3, 0.4) if is_search else (7, 1)
    if not on_gpu():
        return [seconds_on_host(contender) for contender in contenders]
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # Earlier graphs leave their memory there.
    stream = torch.cuda.Stream()
    laps = math.ceil(scale * GRAPH_SECONDS / (sets * recorded(contenders[0], sets, 1, stream)()))
    replays = [recorded(contender, sets, laps, stream) for contender in contenders]
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for replay, taken in zip(replays, samples, strict=True):
            time.sleep(scale * PAUSE_SECONDS)
            taken.append(replay())
    return [statistics.median(taken) for taken in samples]
