"""Timing one call among many layers, each with its own state, so that no cache holds them."""

import statistics
import time
from collections.abc import Callable

import torch

#: Over four times an H100's L2, and more than most processors' last cache.
_WORKING_SET_BYTES = 256 << 20
_REPLAYS = 7
#: Enough for the smallest built-in state. A tiny one would otherwise get millions of calls a pass.
_MOST_LAYERS = 1024


def layers_for(bytes_per_layer: int) -> int:
    return min(max(4, -(-_WORKING_SET_BYTES // bytes_per_layer)), _MOST_LAYERS)


def microseconds(call: Callable[[int], object], layers: int, device: torch.device) -> float:
    """The median time of one call in a pass of `call(0)` to `call(layers - 1)`."""

    def one_pass() -> None:
        for layer in range(layers):
            call(layer)

    call(0)
    seconds = _graph_seconds(one_pass) if device.type == "cuda" else _wall_seconds(one_pass)
    return statistics.median(seconds) * 1e6 / layers


def _wall_seconds(one_pass: Callable[[], None]) -> list[float]:
    one_pass()
    seconds = []
    for _ in range(_REPLAYS):
        start = time.perf_counter()
        one_pass()
        seconds.append(time.perf_counter() - start)
    return seconds


def _graph_seconds(one_pass: Callable[[], None]) -> list[float]:
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which empties the allocator's cache each time.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            one_pass()
        finally:
            graph.capture_end()
    # Or a kernel whose own lines are the first to leave L2 would keep hitting those of the set-up.
    torch.empty(_WORKING_SET_BYTES, dtype=torch.uint8, device="cuda").max()
    seconds = []
    for _ in range(_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # Keeps the GPU busy while the host enqueues the timed replay.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1e3)
    return seconds


def peak_mebibytes(call: Callable[[int], object]) -> float:
    """The most GPU memory that a call allocates."""
    call(0)  # Past any autotuning.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(0)
    return (torch.cuda.max_memory_allocated() - before) / 2**20
