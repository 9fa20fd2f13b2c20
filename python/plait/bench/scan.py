"""What the workloads of the recurrent prefills share."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from plait.bench.floor import floor_microseconds
from plait.bench.reference import worst_error
from plait.bench.workload import Call, lengths_label
from plait.models.shapes import DTYPES

_H100_BYTES_PER_MICROSECOND = 3e6
_FLOOR_ELEMENTS = 1 << 26


def _layers(on_gpu: bool) -> int:
    return 4 if on_gpu else 1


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

    def bytes_for(self, on_gpu: bool, one_state: Sequence[int], inputs: int, checked: int) -> int:
        """Given the bytes of a token's inputs, and of their part of the float64 check."""
        itemsize: int = getattr(torch, DTYPES[self.state]).itemsize
        states = len(self.lengths) * math.prod(one_state) * itemsize
        per_token = _layers(on_gpu) * inputs + 2 * math.prod(one_state[:2])
        checked_states = 8 * len(self.lengths) * math.prod(one_state[1:])
        on_host = max(self.lengths) * checked + checked_states + 4 * _FLOOR_ELEMENTS
        return sum(self.lengths) * per_token + states + (0 if on_gpu else on_host)


class ScanWorkload(abc.ABC):
    """Fresh prompts, whose final states are kept. A call returns the output and those states."""

    bytes_moved: int

    def __init__(self, row: ScanRow, device: torch.device, one_state: Sequence[int]) -> None:
        self.row, self.device, self.layers = row, device, _layers(device.type == "cuda")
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
            if len(self.row.lengths) > 1:
                yield "plait+max_query_len", self.plait(max_query_len=max(self.row.lengths))
            yield "mma", self.plait(algorithm="mma")

    def floor(self) -> float:
        """On a GPU, the bytes at an H100's copy rate. On the CPU, at this machine's."""
        if self.device.type == "cuda":
            return self.bytes_moved / _H100_BYTES_PER_MICROSECOND
        pool = torch.ones(1, 1, _FLOOR_ELEMENTS)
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
