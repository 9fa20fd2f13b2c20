"""The workload of `selective_state_update`: its rows, its tensors and its contenders."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait.bench.reference import mamba_step
from plait.bench.step import StepRow, StepWorkload, step_rows
from plait.bench.workload import Call, NotRun, peer_function, returning
from plait.models.shapes import MAMBA2

OPERATION = "selective_state_update"


class Row(StepRow):
    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload(StepWorkload):
    def __init__(self, row: StepRow, device: torch.device) -> None:
        heads, head_dim, _, _ = self.shape = MAMBA2[row.model]
        super().__init__(row, device, self.shape.conv_channels)

        def per_channel(values: torch.Tensor) -> torch.Tensor:
            return values[..., None].expand(*values.shape, head_dim)

        self.dt = per_channel(self.random(*self.lead, heads))
        self.A = (-1 - torch.rand(heads, device=device))[:, None, None].expand(row.one_state)
        self.D = per_channel(self.random(heads))
        self.dt_bias = per_channel(self.random(heads) * 0.3 - 3.5)
        self.inputs = self.inputs_from(self.mixed, self.dt)

    def inputs_from(self, mixed: torch.Tensor, dt: torch.Tensor) -> tuple[torch.Tensor, ...]:
        heads, head_dim, dstate, groups = self.shape
        x = mixed[..., : heads * head_dim].unflatten(-1, (heads, head_dim))
        B, C = mixed[..., heads * head_dim :].unflatten(-1, (2, groups, dstate)).unbind(-3)
        return x, dt, self.A, B, C, self.D

    def reference(
        self, state: torch.Tensor, mixed: torch.Tensor, at: tuple[Any, ...]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x, dt, A, B, C, D = self.inputs_from(mixed, self.dt[at])
        return mamba_step(state, x, dt, A, B, C, D, None, self.dt_bias, True)

    def bind(self, function: Callable[..., Any], **options: Any) -> Call:
        """A call of `function`, which has FlashInfer's argument names, for each layer."""
        options = {"dt_bias": self.dt_bias, "dt_softplus": True} | options
        per_layer = [self.protocol(i) | options for i in range(self.layers)]
        return lambda i: function(self.states[i], *self.inputs, **per_layer[i])

    def plait(self, **options: Any) -> Call:
        return self.bind(plait.selective_state_update, out=self.out, **options)

    def contenders(self) -> Iterator[tuple[str, Call]]:
        """plait's: `auto`, with dependent launch and early load too, and each forced algorithm."""
        yield from super().contenders()
        if self.device.type == "cpu":
            return
        pipelined = torch.cuda.get_device_capability(self.device) >= (9, 0)
        for algorithm in ("simple", "vertical", "horizontal") if pipelined else ("simple",):
            yield algorithm, self.plait(algorithm=algorithm)

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        peers = {"flashinfer": _flashinfer, "vllm": _vllm, "mamba_ssm": _mamba_ssm}
        on_gpu = self.device.type == "cuda"
        return {name: functools.partial(peer, self) for name, peer in peers.items() if on_gpu}


def _flashinfer(workload: Workload) -> list[Call]:
    step = peer_function("flashinfer.mamba", OPERATION)
    # On Hopper it has no other algorithm for drafts.
    others = ("vertical", "horizontal") if workload.row.tokens == 1 else ()
    return [workload.bind(step, out=workload.out, algorithm=a) for a in ("auto", "simple", *others)]


def _vllm(workload: Workload) -> list[Call]:
    step = peer_function("vllm.model_executor.layers.mamba.ops.mamba_ssm", OPERATION)
    if workload.snapshots is None:
        return [returning(workload.out, workload.bind(step, out=workload.out))]

    pools = list(workload.snapshots.flatten(1, 2))
    x, dt, A, B, C, D = workload.inputs
    x, dt, B, C, out = (tensor.flatten(0, 1) for tensor in (x, dt, B, C, workload.out))
    options: dict[str, Any] = workload.slot_table()
    options["state_batch_indices"] = options.pop("table")
    options |= {"dt_bias": workload.dt_bias, "dt_softplus": True, "null_block_id": -1, "out": out}
    return [returning(workload.out, lambda i: step(pools[i], x, dt, A, B, C, D, **options))]


def _mamba_ssm(workload: Workload) -> list[Call]:
    step = peer_function("mamba_ssm.ops.triton.selective_state_update", OPERATION)
    if workload.row.tokens > 1:
        raise NotRun("takes one token only")
    return [workload.bind(step)]


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    usual = [("nemotron-3-nano", 1), ("nemotron-nano-v2", 1), ("nemotron-3-nano", 4)]
    return [Row(*row) for row in step_rows(options, on_gpu, MAMBA2, usual)]
