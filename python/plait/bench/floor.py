"""The time of a kernel that only moves the bytes an operation must move."""

import itertools

import torch

from plait._native import library, tuned
from plait.bench.timing import microseconds


def floor_microseconds(sources: torch.Tensor, destinations: torch.Tensor) -> float:
    """Reads `[layers, rows, elements]` once, and writes `[layers, rows, copies, elements]`."""
    pairs = list(zip(sources.view(torch.uint8), destinations.view(torch.uint8), strict=True))
    times = []
    for chunks, streaming in (
        itertools.product((1, 2, 4, 8), (0, 1)) if sources.is_cuda else [(1, 0)]
    ):
        with tuned(chunks=chunks, streaming=streaming):
            times.append(
                microseconds(lambda i: library.move_bytes(*pairs[i]), len(pairs), sources.device)
            )
    return min(times)
