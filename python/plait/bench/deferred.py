"""The workload of deferred writes: a step or a fused layer with a log, beside the peers' own."""

import argparse
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait.bench import decode, delta_decode, layer
from plait.bench.floor import is_movable, read_floor_microseconds, stand_in_microseconds
from plait.bench.reference import relative_error
from plait.bench.step import EARLY, StepRow, step_rows
from plait.bench.workload import Call, peer_function, require_norm
from plait.models.shapes import DELTA_RULE, KDA, MAMBA2

OPERATION = "deferred writes"


@dataclasses.dataclass(frozen=True)
class Row(StepRow):
    fused: int = 0
    #: Of the log. By default 8, or 16 for drafts.
    length: int = 0

    @property
    def series(self) -> str:
        return super().series + (", fused layer" if self.fused else "")

    @property
    def fields(self) -> dict[str, Any]:
        return super().fields | {"fused": "yes" if self.fused else "no", "log": self.entries}

    @property
    def entries(self) -> int:
        return self.length or (8 if self.tokens == 1 else 16)

    @property
    def log_shape(self) -> tuple[int, ...]:
        if self.model in MAMBA2:
            kind, groups = "mamba2", MAMBA2[self.model].groups
        else:
            kind = "kda" if self.model in KDA else "delta_rule"
            groups = DELTA_RULE[self.model].key_heads
        return plait.log_shape(kind, *self.one_state, groups, torch.bfloat16, length=self.entries)

    def bytes_needed(self, on_gpu: bool) -> int:
        logs = self.layers * (self.batch + 1) * 2 * math.prod(self.log_shape)
        return super().bytes_needed(on_gpu) + logs + self.fused * layer.bytes_around_step(self)

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


@dataclasses.dataclass
class _OwnCheck:
    """A call that the ordinary step's check does not suit."""

    call: Call
    error: Callable[[], float]

    def __call__(self, i: int) -> Any:
        return self.call(i)


class Workload:
    """Of several drafts, all but the last are accepted. The sequences of all layers are spread
    evenly over the fold cycle, so each pass has its share of folds. The floor only reads the
    states."""

    def __init__(self, row: Row, device: torch.device) -> None:
        family = decode if row.model in MAMBA2 else delta_decode
        self.ordinary: Any = (layer if row.fused else family).Workload(row, device)
        step = self.step = self.ordinary.step if row.fused else self.ordinary
        self.row, self.device, self.layers = row, device, step.layers
        self.tolerance = self.ordinary.tolerance
        # FlashInfer's replay rounds the state and the weights for its tensor cores.
        self.peer_tolerance = 2**-7
        self.bytes_moved = step.states[0][1:].nbytes
        self.logs = step.mixed.new_zeros(self.layers, row.batch + 1, *row.log_shape)
        self.kept = max(row.tokens - 1, 1)
        self.accepted = torch.full_like(step.slots, self.kept) if row.tokens > 1 else None
        self.cycle = (row.entries - row.tokens) // self.kept + 1
        self.phases = (
            torch.arange(self.layers * row.batch, device=device).view(self.layers, -1) % self.cycle
        )
        self._stagger()

    def _stagger(self) -> None:
        call, slots = self.plait(), self.step.slots.clone()
        for turn, i in itertools.product(range(self.cycle), range(self.layers)):
            self.step.slots.copy_(torch.where(self.phases[i] >= turn, slots, -1))
            call(i)
        self.step.slots.copy_(slots)

    def plait(self, **options: Any) -> Call:
        logging = functools.partial(self.step.logging, self.logs, self.accepted)
        with logging():
            call = self.ordinary.plait(**options)

        def error() -> float:
            with logging():
                return float(self.ordinary.error(call))

        return _OwnCheck(call, error)

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()
        if self.device.type == "cuda":
            yield "plait+pdl", self.plait(**EARLY)
        yield "no log", self.ordinary.plait()

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        replays = self.device.type == "cuda" and self.row.model in MAMBA2 and not self.row.fused
        return dict(self.ordinary.peers()) | ({"replay": self._replay} if replays else {})

    def floor(self) -> float:
        if not is_movable(self.row.slot_bytes):
            return stand_in_microseconds(self.layers, self.bytes_moved, 0, self.device)
        return read_floor_microseconds([state[1:] for state in self.step.states])

    def error(self, call: Call) -> float:
        return call.error() if isinstance(call, _OwnCheck) else float(self.ordinary.error(call))

    def _replay(self) -> list[Call]:
        """FlashInfer's. Its caller moves the cursors, which is not timed; it is checked on empty
        rings."""
        replay = peer_function("flashinfer.mamba", "checkpointing_ssu")
        new_scratch = peer_function("flashinfer.mamba", "allocate_checkpointing_ssu_scratch")
        w, row = self.step, self.row
        heads, head_dim, dstate, groups = w.shape
        slots, ring = row.batch + 1, row.entries + row.tokens
        rings = [
            w.random(self.layers, slots, heads, ring, head_dim),
            w.random(self.layers, slots, groups, ring, dstate),
        ]
        rings.append(0.02 * torch.rand(self.layers, slots, heads, ring, device=self.device))
        zeros = w.slots.new_zeros(slots)
        used = w.slots.new_zeros(self.layers, slots)
        used[:, w.slots.long()] = ((self.phases + 1) * self.kept).int()
        x, dt, A, B, C, D = w.inputs
        x, dt, B, C, out = (t if row.tokens > 1 else t[:, None] for t in (x, dt, B, C, w.out))
        scratch = new_scratch(row.batch, heads, row.tokens, row.entries, x.dtype, self.device)
        options = dict(zip(("cb_scaled", "cumAdt_vec", "cb_old"), scratch, strict=True))
        options |= {
            "D": D,
            "dt_bias": w.dt_bias,
            "dt_softplus": True,
            "state_batch_indices": w.slots,
        }

        def setting(algorithm: str, enable_pdl: bool) -> Call:
            def call(i: int, counts: torch.Tensor = used) -> Any:
                caches = (each[i] for each in rings)
                return replay(
                    w.states[i],
                    *caches,
                    zeros,
                    counts[i],
                    x,
                    dt,
                    A,
                    B,
                    C,
                    out,
                    algorithm=algorithm,
                    enable_pdl=enable_pdl,
                    **options,
                )

            def error() -> float:
                at = (w.picked, 0) if row.tokens > 1 else (w.picked,)
                y, _ = w.reference(w.states[0][w.slots[w.picked].long()], w.mixed[at], at)
                w.out.fill_(torch.nan)
                call(0, zeros[None])
                return relative_error(w.out[at], y)

            return _OwnCheck(call, error)

        return list(
            itertools.starmap(setting, itertools.product(("monolith", "two-kernel"), (False, True)))
        )


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    usual = [("nemotron-3-nano", 1), ("qwen3.5-35b", 1), ("kimi-linear", 1), ("nemotron-3-nano", 4)]
    steps = list(step_rows(options, on_gpu, MAMBA2 | DELTA_RULE, usual))
    if max(options.length or [1]) > 16:
        raise ValueError(f"--length is {max(options.length)}; for --op deferred, expected 1 to 16")
    cases = itertools.product((0, 1), options.length or [0], steps)
    found = [
        Row(model, state, batch, tokens, fused, length)
        for fused, length, (model, state, batch, tokens) in cases
        if not fused or tokens == 1
    ]
    for row in found:
        if row.tokens > row.entries:
            raise ValueError(
                f"--length is {row.length}; for --op deferred, expected at least --tokens, "
                f"{row.tokens}"
            )
        if row.fused:
            require_norm(row.model)
    return found
