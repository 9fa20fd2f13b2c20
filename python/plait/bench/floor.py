"""The time of a kernel that only moves the bytes an operation must move."""

import itertools
from collections.abc import Sequence

import torch

from plait._native import library, tuned
from plait.bench.timing import microseconds

#: The kernel takes whole pieces of this many bytes.
PIECE = 16384
_GPU_KNOBS = [
    {"chunks": chunks, "streaming": streaming}
    for chunks, streaming in itertools.product((1, 2, 4, 8), (0, 1))
]


def is_movable(row_bytes: int) -> bool:
    """Whether the kernel takes rows of this size where they lie, side by side."""
    return row_bytes >= PIECE and row_bytes % 16 == 0


def stand_in_microseconds(layers: int, size: int, copies: int, device: torch.device) -> float:
    """For rows that it does not: new memory, read and then written `copies` times."""
    size = max(size // PIECE, 1) * PIECE
    memory = torch.zeros(layers, 1, 1 + copies, size, dtype=torch.uint8, device=device)
    return _best_time([(layer[:, 0], layer[:, 1:], None) for layer in memory])


def _best_time(layers: Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]]) -> float:
    device = layers[0][0].device
    times = []
    for knobs in _GPU_KNOBS if device.type == "cuda" else [{}]:
        with tuned(**knobs):
            times.append(
                microseconds(lambda i: library.move_bytes(*layers[i]), len(layers), device)
            )
    return min(times)


def floor_microseconds(
    sources: torch.Tensor, destinations: torch.Tensor, others: torch.Tensor | None = None
) -> float:
    """Reads `[layers, rows, elements]` once, and `others` like it, and writes
    `[layers, rows, copies, elements]`, but for a last fraction of a piece in each row."""
    whole = sources.shape[-1] - sources.shape[-1] % (PIECE // sources.element_size())
    sources, destinations = sources[..., :whole], destinations[..., :whole]
    also = [None] * len(sources) if others is None else others.view(torch.uint8)
    return _best_time(
        list(zip(sources.view(torch.uint8), destinations.view(torch.uint8), also, strict=True))
    )


def read_floor_microseconds(layers: Sequence[torch.Tensor]) -> float:
    """Reads each layer's dense tensor once, but for a last fraction of a piece."""
    size = layers[0].nbytes // PIECE * PIECE
    sources = [layer.view(torch.uint8).view(1, -1)[:, :size] for layer in layers]
    return _best_time([(source, source[:, None][:, :0], None) for source in sources])
