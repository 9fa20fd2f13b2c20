"""What the workloads of the recurrent prefills share."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from plait.bench.floor import floor_microseconds
from plait.bench.reference import worst_error
from plait.bench.workload import Call, lengths_label
from plait.models.shapes import DTYPES

_H100_BYTES_PER_MICROSECOND = 3e6


@dataclasses.dataclass(frozen=True)
class ScanRow:
    model: str
    state: str
    lengths: tuple[int, ...]

    @property
    def series(self) -> str:
        return f"{self.model}, {self.state} state"

    @property
    def point(self) -> str:
        return lengths_label(self.lengths, "ragged")

    @property
    def fields(self) -> dict[str, Any]:
        return {"model": self.model, "state": self.state, "prompts": self.point}


class ScanWorkload(abc.ABC):
    """Fresh prompts, whose final states are kept. A call returns the output and those states."""

    bytes_moved: int

    def __init__(self, row: ScanRow, device: torch.device, one_state: Sequence[int]) -> None:
        self.row, self.device, self.layers = row, device, 4 if device.type == "cuda" else 1
        torch.manual_seed(0)
        self.random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.bounds = [0, *itertools.accumulate(row.lengths)]
        self.offsets = self.ints(self.bounds)
        self.out = self.random(self.bounds[-1], *one_state[:2])
        self.final = self.random(
            len(row.lengths), *one_state, dtype=getattr(torch, DTYPES[row.state])
        )

    @abc.abstractmethod
    def plait(self, **options: Any) -> Call: ...

    @functools.cached_property
    @abc.abstractmethod
    def reference(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each sequence's output and final state, in every eighth channel of two heads."""

    def ints(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()
        if self.device.type == "cuda":
            yield "mma", self.plait(algorithm="mma")

    def floor(self) -> float:
        """On a GPU, the bytes at an H100's copy rate. On the CPU, at this machine's."""
        if self.device.type == "cuda":
            return self.bytes_moved / _H100_BYTES_PER_MICROSECOND
        pool = torch.ones(1, 1, 1 << 26)
        return floor_microseconds(pool, pool[:, :, None]) * self.bytes_moved / (2 * pool.nbytes)

    def error(self, call: Call) -> float:
        self.out.fill_(torch.nan)
        self.final.fill_(torch.nan)
        out, final = call(0)
        out, final = out[..., [0, -1], ::8], final[:, [0, -1], ::8]
        ys, states = zip(*self.reference, strict=True)
        return worst_error(
            [(out.flatten().cpu(), torch.cat(ys).flatten()), (final.cpu(), torch.stack(states))]
        )
