"""The workload of a layer's step on a pool with a log, in any state format."""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait._native import tuned
from plait.bench import reference
from plait.bench.floor import PIECE, read_floor_microseconds
from plait.bench.step import EARLY, StepRow, step_rows
from plait.bench.timing import layers_for
from plait.bench.workload import Call, require_norm
from plait.models.shapes import DELTA_RULE, KDA, MAMBA2, STATE_FORMATS

OPERATION = "layer step on a pool"
_WIDTH = 4
_MOST_CHECKED = 8
#: The bytes of an element that a step reads, and the error that it may then have.
_FORMATS = {
    "fp32": (4, 2**-7),
    "fp16": (2, 2**-7),
    "int16": (2, 2**-7),
    "bf16": (2, 2**-7),
    "byte_planes": (1, 2**-6),
    "int8": (1, 2**-6),
}


@dataclasses.dataclass(frozen=True)
class Row(StepRow):
    length: int = 16

    @property
    def fields(self) -> dict[str, Any]:
        return super().fields | {"log": self.length}

    @property
    def slot_bytes(self) -> int:
        """That a step reads of the state."""
        return math.prod(self.one_state) * _FORMATS[self.state][0]

    @property
    def layers(self) -> int:
        """Enough to share the cost of `accept` as a model's do."""
        return max(layers_for(self.batch * self.slot_bytes), 12 if self.tokens > 1 else 0)

    def bytes_needed(self, on_gpu: bool) -> int:
        elements = math.prod(self.one_state)
        channels = (MAMBA2 | DELTA_RULE)[self.model].conv_channels
        stored = self.slot_bytes * (2 if self.state == "byte_planes" else 1)
        slot = stored + 4 * channels * (self.length + 2 * self.tokens + _WIDTH)
        # In turn: a plain pool to fill it from, the floor's memory, and the float64 check.
        passing = (
            4 * (self.batch + 1) * elements,
            self.layers * self.batch * self.slot_bytes,
            36 * min(self.batch, _MOST_CHECKED) * elements,
        )
        return (self.batch + 1) * self.layers * slot + max(passing)

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload:
    """Of several drafts, all but the last are accepted, by one `accept` in each pass. The sequences
    of all layers are spread evenly over the fold cycle. The floor only reads the states."""

    def __init__(self, row: Row, device: torch.device) -> None:
        self.row, self.device, self.layers = row, device, row.layers
        self.tolerance = self.peer_tolerance = _FORMATS[row.state][1]
        self.bytes_moved = row.batch * row.slot_bytes
        torch.manual_seed(0)
        self.random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.heads, self.head_dim, self.dstate = row.one_state
        self.width = self.heads * self.head_dim
        self.channels = (MAMBA2 | DELTA_RULE)[row.model].conv_channels
        self.mamba = row.model in MAMBA2
        self.decays = self.heads * (self.dstate if row.model in KDA else 1)

        self.weights = [self._weights() for _ in range(self.layers)]
        self.made = [self._layer(weights) for weights in self.weights]
        self.options: dict[str, Any] = {
            "state_format": STATE_FORMATS[row.state],
            "max_tokens": row.tokens,
            "log_length": row.length,
        }
        # Slot 0 is left out, as both engines reserve it.
        self.pool = plait.Pool(self.made, row.batch + 1, **self.options)
        self.slots = torch.randperm(row.batch, device=device).int() + 1
        self.kept = max(row.tokens - 1, 1)
        self.accepted = torch.full_like(self.slots, self.kept)

        lead = row.batch, row.tokens
        self.out = self.random(*lead, self.width)
        self.projection = self.random(*lead, self.channels + self.width + self.heads * self.mamba)
        self.gates = {"b": self.random(*lead, self.heads), "a": self.random(*lead, self.decays)}
        self._fill()

    def _weights(self) -> dict[str, torch.Tensor]:
        rates = torch.rand(self.heads, device=self.device)
        weights = {
            "conv_weight": self.random(self.channels, _WIDTH) / 2,
            "dt_bias": self.random(self.decays) - 3,
            "norm_weight": self.random(self.width if self.mamba else self.head_dim),
        }
        if not self.mamba:
            return weights | {"A_log": -2 * rates}
        return weights | {"conv_bias": self.random(self.channels) / 4, "A": -rates, "D": rates / 4}

    def _layer(self, weights: dict[str, Any]) -> plait.Layer:
        if self.mamba:
            return plait.Mamba2Layer(**weights, head_dim=self.head_dim, dstate=self.dstate)
        kind = plait.KdaLayer if self.row.model in KDA else plait.GatedDeltaNetLayer
        return kind(**weights, key_dim=self.dstate, value_dim=self.head_dim)

    def _pool_of(self, layer: int) -> plait.Pool:
        lists = "states", "conv_states", "logs", "state_scales"
        memory = {name: getattr(self.pool, name)[layer : layer + 1] for name in lists}
        return plait.Pool([self.made[layer]], **memory, **self.options)

    def _fill(self) -> None:
        cycle = (self.row.length - self.row.tokens) // self.kept + 1
        phases = torch.arange(self.layers * self.row.batch, device=self.device) % cycle
        for i, layer in enumerate(self.made):
            plain = plait.Pool([layer], self.row.batch + 1, log_length=0)
            plain.states[0].normal_(0, 0.25)
            plain.settle(self.slots, into=self._pool_of(i), dst_state_batch_indices=self.slots)
        for turn in range(cycle):
            slots = torch.where(phases.view(self.layers, -1) >= turn, self.slots, -1)
            for i in range(self.layers):
                self._step(i, slots[i])
            self.pool.accept(self.slots, self.accepted)

    def _step(self, layer: int, slots: torch.Tensor, **options: Any) -> torch.Tensor:
        options |= {} if self.mamba else self.gates
        self.made[layer].step(self.pool, self.projection, slots, out=self.out, **options)
        return self.out

    def plait(self, **options: Any) -> Call:
        def call(i: int) -> torch.Tensor:
            if i == 0 and self.row.tokens > 1:
                with tuned():  # A sweep's knobs are the step's.
                    self.pool.accept(self.slots, self.accepted)
            # The kernel before the first layer's may be writing its slots.
            return self._step(i, self.slots, **options | ({} if i else {"early_state_load": False}))

        return call

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()
        if self.device.type == "cuda":
            yield "plait+pdl", self.plait(**EARLY)

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        return {}

    def floor(self) -> float:
        size = max(self.bytes_moved, PIECE)
        memory = torch.zeros(self.layers, size, dtype=torch.uint8, device=self.device)
        return read_floor_microseconds(list(memory))

    def _exported(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        plain = plait.Pool(self.made[:1], len(slots), log_length=0)
        with tuned():
            self._pool_of(0).settle(slots, into=plain)
        return plain.states[0], plain.conv_states[0]

    def error(self, call: Call) -> float:
        picked = torch.linspace(0, self.row.batch - 1, min(self.row.batch, _MOST_CHECKED)).long()
        with tuned():
            self.pool.accept(self.slots, self.accepted)
        state, window = self._exported(self.slots[picked])
        self.out.fill_(torch.nan)
        out = call(0)[picked]

        w, projection = self.weights[0], self.projection[picked]
        if self.mamba:
            z, mixed, dt = projection.split_with_sizes([self.width, self.channels, self.heads], -1)
            gates = {"dt": dt}
        else:
            mixed, z = projection.split_with_sizes([self.channels, self.width], -1)
            gates = {name: gate[picked] for name, gate in self.gates.items()}
        mixed, _ = reference.causal_conv1d(
            window, mixed.mT, w["conv_weight"], w.get("conv_bias"), "silu"
        )
        recurrence, pairs = self._mamba if self.mamba else self._delta_rule, []
        for t in range(self.row.tokens):
            y, state = recurrence(state, mixed[..., t], **{n: g[:, t] for n, g in gates.items()})
            pairs.append((out[:, t], self._normed(y.flatten(1), z[:, t])))
        return reference.worst_error([*pairs, (self._exported(self.slots[picked])[0], state)])

    def _mamba(self, state: torch.Tensor, mixed: torch.Tensor, **gates: torch.Tensor) -> Any:
        w = self.weights[0]
        x = mixed[:, : self.width].unflatten(1, (self.heads, -1))
        B, C = mixed[:, self.width :].unflatten(1, (2, -1, self.dstate)).unbind(1)
        return reference.mamba_step(
            state, x, gates["dt"][..., None], w["A"][:, None, None], B, C, w["D"][:, None],
            dt_bias=w["dt_bias"][:, None], dt_softplus=True,
        )  # fmt: skip

    def _delta_rule(self, state: torch.Tensor, mixed: torch.Tensor, **gates: torch.Tensor) -> Any:
        w = self.weights[0]
        q, k = mixed[:, : -self.width].unflatten(1, (2, -1, self.dstate)).unbind(1)
        return reference.delta_rule_step(
            state, q=q, k=k, v=mixed[:, -self.width :].unflatten(1, (self.heads, -1)),
            a=gates["a"].unflatten(1, (self.heads, -1)), b=gates["b"], A_log=w["A_log"],
            dt_bias=w["dt_bias"].view(self.heads, -1), use_qk_l2norm=True,
        )  # fmt: skip

    def _normed(self, y: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        weight = self.weights[0]["norm_weight"]
        size = self.width // MAMBA2[self.row.model].groups if self.mamba else self.head_dim
        return reference.gated_rms_norm(
            y, weight.repeat(self.width // len(weight)), z, size, norm_before_gate=not self.mamba
        )


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    models = "qwen3.5-35b", "nemotron-3-nano", "kimi-linear"
    usual = [(model, tokens) for tokens in (1, 4) for model in models]
    options = argparse.Namespace(
        **vars(options) | {"state": options.state or ["byte_planes", "fp32"]}
    )
    found = [
        Row(*step, length)
        for step in step_rows(options, on_gpu, MAMBA2 | DELTA_RULE, usual)
        for length in options.length or [16]
    ]
    for row in found:
        if not row.tokens <= row.length <= 16:
            raise ValueError(
                f"--length is {row.length}; for --op pool, expected {row.tokens} to 16"
            )
        require_norm(row.model)
    return found
