"""The workload of `ssd_prefill`: its rows, its tensors and its contenders."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait.bench.floor import floor_microseconds
from plait.bench.reference import mamba_scan, worst_error
from plait.bench.shapes import DTYPES, MAMBA2, RAGGED
from plait.bench.workload import Call, NotRun, lengths_label, models, peer_function, prompts

OPERATION = "ssd_prefill"

_H100_BYTES_PER_MICROSECOND = 3e6
_CHUNK_SIZES = (128, 256)


@dataclasses.dataclass(frozen=True)
class Row:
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

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload:
    """Fresh prompts, whose final states are kept. A call returns the output and those states."""

    #: Tensor cores round two factors to bf16, and then the result is rounded.
    tolerance = peer_tolerance = 5e-3

    def __init__(self, row: Row, device: torch.device) -> None:
        heads, head_dim, dstate, groups = MAMBA2[row.model]
        tokens = sum(row.lengths)
        self.row, self.device, self.layers = row, device, 4 if device.type == "cuda" else 1

        torch.manual_seed(0)
        random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        A = -1 - torch.rand(heads, device=device)
        self.inputs = [
            (
                random(tokens, heads, head_dim),
                random(tokens, heads),
                A,
                *random(2, tokens, groups, dstate),
            )
            for _ in range(self.layers)
        ]
        self.options: dict[str, Any] = {
            "D": random(heads, dtype=torch.float32),
            "dt_bias": torch.rand(heads, device=device) - 4,
            "dt_softplus": True,
        }
        self.bounds = [0, *itertools.accumulate(row.lengths)]
        self.offsets = self.ints(self.bounds)
        self.out = random(tokens, heads, head_dim)
        self.final = random(
            len(row.lengths), heads, head_dim, dstate, dtype=getattr(torch, DTYPES[row.state])
        )
        self.bytes_moved = sum(t.nbytes for t in (*self.inputs[0], self.out, self.final))

    def ints(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def plait(self, **options: Any) -> Call:
        options |= self.options | {"query_start_loc": self.offsets, "final_states": self.final}
        return lambda i: (plait.ssd_prefill(*self.inputs[i], out=self.out, **options), self.final)

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()
        if self.device.type == "cuda":
            yield "mma", self.plait(algorithm="mma")

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        if self.device.type == "cpu":
            return {"transformers": functools.partial(_transformers, self)}
        return {
            "vllm": functools.partial(_vllm, self),
            "mamba_ssm": functools.partial(_mamba_ssm, self),
        }

    def floor(self) -> float:
        """On a GPU, the bytes at an H100's copy rate. On the CPU, at this machine's."""
        if self.device.type == "cuda":
            return self.bytes_moved / _H100_BYTES_PER_MICROSECOND
        pool = torch.ones(1, 1, 1 << 26)
        return floor_microseconds(pool, pool[:, :, None]) * self.bytes_moved / (2 * pool.nbytes)

    @functools.cached_property
    def _reference(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each sequence's output and final state, in every eighth channel of two heads."""
        x, dt, A, B, C = self.inputs[0]
        x, dt, B, C = (t[:, [0, -1]].cpu() for t in (x[..., ::8], dt, B, C))
        A, D, bias = (t[[0, -1]].cpu() for t in (A, self.options["D"], self.options["dt_bias"]))
        zero = torch.zeros(*x.shape[1:], B.shape[-1])
        spans = itertools.starmap(slice, itertools.pairwise(self.bounds))
        return [mamba_scan(zero, x[s], dt[s], A, B[s], C[s], D, None, bias, True) for s in spans]

    def error(self, call: Call) -> float:
        self.out.fill_(torch.nan)
        self.final.fill_(torch.nan)
        out, final = call(0)
        out, final = out[..., [0, -1], ::8], final[:, [0, -1], ::8]
        ys, states = zip(*self._reference, strict=True)
        return worst_error(
            [(out.flatten().cpu(), torch.cat(ys).flatten()), (final.cpu(), torch.stack(states))]
        )


def _batched(
    workload: Workload, scan: Callable[..., Any], batch: int, **options: Any
) -> list[Call]:
    inputs = [
        [t.unflatten(0, (batch, -1)) if t.dim() > 1 else t for t in layer]
        for layer in workload.inputs
    ]

    def with_chunks_of(size: int) -> Call:
        return lambda i: scan(*inputs[i], size, **workload.options, **options)

    return [with_chunks_of(size) for size in _CHUNK_SIZES]


def _mamba_ssm(workload: Workload) -> list[Call]:
    scan = peer_function("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    lengths = workload.row.lengths
    if len(set(lengths)) == 1:
        return _batched(workload, scan, len(lengths), return_final_states=True)
    owners = workload.ints([i for i, length in enumerate(lengths) for _ in range(length)])
    return _batched(
        workload,
        scan,
        1,
        seq_idx=owners[None],
        cu_seqlens=workload.offsets,
        return_varlen_states=True,
    )


def _transformers(workload: Workload) -> list[Call]:
    scan = peer_function("transformers.models.mamba2.modeling_mamba2", "mamba2_chunk_scan")
    if len(set(workload.row.lengths)) > 1:
        raise NotRun("takes prompts of one length only")
    return _batched(workload, scan, len(workload.row.lengths), return_final_states=True)


def _vllm(workload: Workload) -> list[Call]:
    module = "vllm.model_executor.layers.mamba.ops.ssd_combined"
    scan = peer_function(module, "mamba_chunk_scan_combined_varlen")

    def with_chunks_of(size: int) -> Call:
        starts = [range(*span, size) for span in itertools.pairwise(workload.bounds)]
        tables = (
            workload.offsets,
            workload.ints([*itertools.chain(*starts), workload.bounds[-1]]),
            workload.ints([count - 1 for count in itertools.accumulate(map(len, starts))]),
            workload.ints([i for i, chunks in enumerate(starts) for _ in chunks]),
        )
        options = workload.options | {"state_dtype": workload.final.dtype}
        out = workload.out
        return lambda i: (out, scan(*workload.inputs[i], size, *tables, out, **options))

    return [with_chunks_of(size) for size in _CHUNK_SIZES]


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    # The peers tune themselves on the first row, so it is a typical one.
    lengths = prompts(options, on_gpu, [(1024,) * 8, (512,), (8192,), (32768,), RAGGED])
    names = models(options, MAMBA2) or ["nemotron-3-nano", "granite-4-small-tp8"]
    return [Row(*row) for row in itertools.product(names, options.state or ["fp32"], lengths)]
