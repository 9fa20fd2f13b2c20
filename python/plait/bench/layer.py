"""The workload of the fused layer steps. A peer is a convolution, a step and a norm in a row."""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait.bench import decode, delta_decode
from plait.bench.reference import causal_conv1d, gated_rms_norm
from plait.bench.step import EARLY, StepRow, step_rows
from plait.bench.workload import Call, NotRun, peer_function, require_norm
from plait.models.shapes import DELTA_RULE, MAMBA2

OPERATION = "fused layer step"
_WIDTH = 4

#: Takes the layer and the step's output, and returns the layer's.
Norm = Callable[[int, torch.Tensor], torch.Tensor]


def bytes_around_step(row: StepRow) -> int:
    """Each layer's windows and weights, and the projection."""
    channel = 2 * (MAMBA2 | DELTA_RULE)[row.model].conv_channels
    windows = row.batch + 1 + row.batch * row.tokens
    layer = (_WIDTH - 1) * windows + 2 * _WIDTH
    return channel * (row.layers * layer + 4 * row.batch * row.tokens)


class Row(StepRow):
    def bytes_needed(self, on_gpu: bool) -> int:
        return super().bytes_needed(on_gpu) + bytes_around_step(self)

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload:
    """Each layer has weights of its own, and vLLM's layout of the conv state. The floor and the
    bytes are the recurrent state's alone."""

    #: The step's, and the roundings of its inputs and of the norm's output.
    tolerance = peer_tolerance = 2**-7

    def __init__(self, row: StepRow, device: torch.device) -> None:
        self.step: decode.Workload | delta_decode.Workload
        step = self.step = (decode if row.model in MAMBA2 else delta_decode).Workload(row, device)
        self.device, self.layers, self.bytes_moved = device, step.layers, step.bytes_moved
        channels, width = step.mixed.shape[-1], step.out.shape[-2] * step.out.shape[-1]
        self.conv_states = step.random(self.layers, row.batch + 1, _WIDTH - 1, channels).mT
        self.windows = step.random(self.layers, *step.lead, _WIDTH - 1, channels).mT
        self.conv_weights = step.random(self.layers, channels, _WIDTH) / 2
        self.out = step.random(*step.lead, width)

        self.options: dict[str, Any]
        self.norm: dict[str, Any] = {"eps": 1e-5}
        if isinstance(step, decode.Workload):
            self.op: Callable[..., Any] = plait.mamba2_layer_step
            self.projection = torch.cat(
                [step.random(*step.lead, width + channels), step.dt[..., 0]], -1
            )
            self.z, self.x = (
                self.projection[..., :width],
                self.projection[..., width : width + channels],
            )
            self.options = {
                "A": step.A[:, 0, 0],
                "D": step.D[:, 0],
                "dt_bias": step.dt_bias[:, 0],
                "dt_softplus": True,
            }
            self.conv_biases: Any = step.random(self.layers, channels) / 4
            self.norm_weights = step.random(self.layers, width)
            self.norm |= {"group_size": width // step.shape.groups, "norm_before_gate": False}
        else:
            self.op = plait.gated_delta_rule_layer_step
            self.projection = step.random(*step.lead, channels + width)
            self.x, self.z = self.projection[..., :channels], self.projection[..., channels:]
            self.options = step.constants | {"a": step.a, "b": step.b}
            self.conv_biases = [None] * self.layers
            self.norm_weights = step.random(self.layers, step.shape.value_dim)
            self.norm |= {"group_size": step.shape.value_dim, "norm_before_gate": True}

    def conv_operands(self, layer: int) -> tuple[Any, ...]:
        return self.conv_states[layer], self.conv_weights[layer], self.conv_biases[layer]

    def plait(self, **options: Any) -> Call:
        def bound(i: int) -> Callable[[], Any]:
            conv_state, *filter_ = self.conv_operands(i)
            windows = None if self.step.snapshots is None else self.windows[i]
            return functools.partial(
                self.op, self.step.states[i], conv_state, self.projection, *filter_,
                norm_weight=self.norm_weights[i], norm_eps=self.norm["eps"], out=self.out,
                intermediate_conv_windows=windows, **self.step.protocol(i) | self.options | options,
            )  # fmt: skip

        calls = [bound(i) for i in range(self.layers)]
        return lambda i: calls[i]()

    def by_norm_row(self, tensor: torch.Tensor) -> torch.Tensor:
        """As [tokens, rows, the norm weight's width]."""
        return tensor.view(
            -1, self.out.shape[-1] // self.norm_weights.shape[1], self.norm_weights.shape[1]
        )

    def separate(self) -> Call:
        """plait's own three calls, with dependent launch."""
        x, mixed = (t.mT if t.dim() == 3 else t for t in (self.x, self.step.mixed))
        y, z, out = (self.by_norm_row(t) for t in (self.step.out, self.z, self.out))
        step = self.step.plait(**EARLY)

        def call(i: int) -> Any:
            options: dict[str, Any] = self.step.protocol(i) | EARLY
            if self.step.snapshots is not None:
                options["intermediate_states_buffer"] = self.windows[i]
            plait.causal_conv1d_update(
                x, *self.conv_operands(i), activation="silu", out=mixed, **options
            )
            step(i)
            plait.gated_rms_norm(y, self.norm_weights[i], z, out=out, enable_pdl=True, **self.norm)
            return self.out

        return call

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()
        if self.device.type == "cuda":
            yield "plait+pdl", self.plait(**EARLY)
            yield "separate+pdl", self.separate()

    def _convolutions(self) -> Iterator[Call]:
        x, mixed, slots = self.x, self.step.mixed, self.step.slots
        with contextlib.suppress(NotRun):
            vllm = peer_function(
                "vllm.model_executor.layers.mamba.ops.causal_conv1d", "causal_conv1d_update"
            )
            yield lambda i: vllm(
                x, *self.conv_operands(i), "silu", conv_state_indices=slots, out=mixed
            )
        with contextlib.suppress(NotRun):
            dao = peer_function("causal_conv1d_cuda", "causal_conv1d_update")
            yield lambda i: dao(
                x[..., None], *self.conv_operands(i), mixed[..., None], True, None, slots
            )

    def _norms(self) -> Iterator[Norm]:
        options = self.norm | {"z": self.z, "out": self.out, "is_rms_norm": True}
        if isinstance(self.step, decode.Workload):
            module, name = "vllm.model_executor.layers.mamba.ops.layernorm_gated", "_layer_norm_fwd"
            weights = self.norm_weights
        else:
            module, name = (
                "vllm.third_party.flash_linear_attention.ops.layernorm_guard",
                "layer_norm_fwd",
            )
            weights = self.norm_weights[:, None].expand(-1, self.step.shape.value_heads, -1)
        with contextlib.suppress(NotRun):
            norm = peer_function(module, name)
            yield lambda i, y: norm(y.view_as(self.out), weights[i], None, **options)[0]

    def _around(self, steps: Callable[[], list[Call]]) -> list[Call]:
        def chain(conv: Call, step: Call, norm: Norm) -> Call:
            def call(i: int) -> torch.Tensor:
                conv(i)
                return norm(i, step(i))

            return call

        if self.step.snapshots is not None:
            raise NotRun("peers' layers are timed at one token only")
        chains = itertools.product(self._convolutions(), steps(), self._norms())
        if calls := list(itertools.starmap(chain, chains)):
            return calls
        raise NotRun("vLLM's convolution and norm are not installed")

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        """Named by the step's library. FLA's step would first copy the convolution's slices."""
        return {
            name: functools.partial(self._around, steps)
            for name, steps in self.step.peers().items()
            if name != "fla"
        }

    def floor(self) -> float:
        return self.step.floor()

    def error(self, call: Call) -> float:
        picked = self.step.picked
        conv_state, weight, bias = self.conv_operands(0)
        x = self.x[picked].view(len(picked), -1, self.x.shape[-1]).mT
        mixed, _ = causal_conv1d(
            conv_state[self.step.slots[picked].long()], x, weight, bias, "silu"
        )
        norm_weight = self.norm_weights[0].repeat(self.out.shape[-1] // self.norm_weights.shape[1])

        def finish(y: torch.Tensor, at: tuple[Any, ...]) -> torch.Tensor:
            return gated_rms_norm(y.flatten(1), norm_weight, self.z[at], **self.norm).view_as(y)

        self.out.fill_(torch.nan)
        self.step.mixed.fill_(torch.nan)
        error = self.step.error_between(call, mixed.mT.squeeze(1), finish)
        # Or a peer that copies its inputs beforehand would leave NaN in the states, for the next.
        self.step.mixed.nan_to_num_()
        return error


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    usual = [("nemotron-3-nano", 1), ("qwen3.5-35b", 1)]
    found = [Row(*row) for row in step_rows(options, on_gpu, MAMBA2 | DELTA_RULE, usual)]
    for row in found:
        require_norm(row.model)
    return found
