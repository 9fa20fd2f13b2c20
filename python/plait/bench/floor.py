"""The time of a kernel that only moves the bytes an operation must move."""

import torch

from plait._native import library, tuned
from plait.bench.timing import microseconds


def floor_microseconds(sources: torch.Tensor, destinations: torch.Tensor) -> float:
    """For `[layers, rows, elements]` read once and written to `[layers, rows, copies, elements]`."""
    pairs = list(zip(sources.view(torch.uint8), destinations.view(torch.uint8), strict=True))
    times = []
    for chunks in (1, 2, 4, 8) if sources.is_cuda else (1,):
        with tuned(chunks=chunks):
            times.append(
                microseconds(lambda i: library.move_bytes(*pairs[i]), len(pairs), sources.device)
            )
    return min(times)
