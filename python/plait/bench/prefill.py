"""The workload of `ssd_prefill`: its rows, its tensors and its contenders."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

import plait
from plait.bench.memory import shortage
from plait.bench.reference import mamba_scan
from plait.bench.scan import ScanRow, ScanWorkload
from plait.bench.workload import Call, NotRun, models, peer_function, prompts
from plait.models.shapes import MAMBA2, RAGGED

OPERATION = "ssd_prefill"

_CHUNK_SIZES = (128, 256)


class Row(ScanRow):
    def bytes_needed(self, on_gpu: bool) -> int:
        heads, head_dim, dstate, groups = MAMBA2[self.model]
        inputs = 2 * (heads * head_dim + heads + 2 * groups * dstate)
        # The check copies two heads' inputs and outputs, and then widens one prompt's.
        inputs += 0 if on_gpu else 8 * dstate + 12 * head_dim
        return self.bytes_for(on_gpu, (heads, head_dim, dstate), inputs, 32 * dstate + 8 * head_dim)

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload(ScanWorkload):
    #: Tensor cores round two factors to bf16, and then the result is rounded.
    tolerance = peer_tolerance = 5e-3

    def __init__(self, row: ScanRow, device: torch.device) -> None:
        heads, head_dim, dstate, groups = MAMBA2[row.model]
        super().__init__(row, device, (heads, head_dim, dstate))
        tokens, random = sum(row.lengths), self.random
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
        self.bytes_moved = sum(t.nbytes for t in (*self.inputs[0], self.out, self.final))

    def plait(self, **options: Any) -> Call:
        options |= self.options | {"query_start_loc": self.offsets, "final_states": self.final}
        return lambda i: (plait.ssd_prefill(*self.inputs[i], out=self.out, **options), self.final)

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        if self.device.type == "cpu":
            return {"transformers": functools.partial(_transformers, self)}
        return {
            "vllm": functools.partial(_vllm, self),
            "mamba_ssm": functools.partial(_mamba_ssm, self),
        }

    @functools.cached_property
    def reference(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        x, dt, A, B, C = self.inputs[0]
        x, dt, B, C = (t[:, [0, -1]].cpu() for t in (x[..., ::8], dt, B, C))
        A, D, bias = (t[[0, -1]].cpu() for t in (A, self.options["D"], self.options["dt_bias"]))
        zero = torch.zeros(*x.shape[1:], B.shape[-1])
        spans = itertools.starmap(slice, itertools.pairwise(self.bounds))
        return [mamba_scan(zero, x[s], dt[s], A, B[s], C[s], D, None, bias, True) for s in spans]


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
    heads, head_dim, dstate, _ = MAMBA2[workload.row.model]
    lengths, chunk = workload.row.lengths, max(_CHUNK_SIZES)
    tokens = len(lengths) * -(-lengths[0] // chunk) * chunk
    # In fp32 for each head, it keeps several copies of the inputs and of a chunk's weights, and a
    # decay between each two chunks.
    floats = 4 * chunk + 5 * dstate + 8 * head_dim + 4 * lengths[0] // min(_CHUNK_SIZES) ** 2
    floats += 4 * head_dim * dstate // min(_CHUNK_SIZES)
    if reason := shortage(4 * tokens * heads * floats, workload.device):
        raise NotRun(reason)

    def with_fp32_steps(x: torch.Tensor, dt: torch.Tensor, *rest: Any, **options: Any) -> Any:
        """It adds the bias in dt's dtype, and in bf16 that alone is off by the tolerance."""
        return scan(x, dt.float(), *rest, **options)

    return _batched(workload, with_fp32_steps, len(workload.row.lengths), return_final_states=True)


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
