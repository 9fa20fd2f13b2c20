"""What the workloads of the recurrent decode steps share."""

import abc
import argparse
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

import plait
from plait._native import tuned
from plait.bench.floor import PIECE, floor_microseconds, is_movable, stand_in_microseconds
from plait.bench.reference import worst_error
from plait.bench.timing import layers_for
from plait.bench.workload import Call, models
from plait.models.shapes import DELTA_RULE, DTYPES, MAMBA2

EARLY = {"enable_pdl": True, "early_state_load": True}
_MOST_CHECKED = 8


@dataclasses.dataclass(frozen=True)
class StepRow:
    model: str
    state: str
    batch: int
    tokens: int = 1

    @property
    def series(self) -> str:
        drafts = f", {self.tokens} drafts" if self.tokens > 1 else ""
        return f"{self.model}, {self.state} state{drafts}"

    @property
    def point(self) -> str:
        return f"batch {self.batch}"

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "state", "tokens", "batch")}

    @property
    def one_state(self) -> tuple[int, int, int]:
        if self.model in MAMBA2:
            return MAMBA2[self.model][:3]
        _, heads, key_dim, value_dim = DELTA_RULE[self.model]
        return heads, value_dim, key_dim

    @property
    def slot_bytes(self) -> int:
        return math.prod(self.one_state) * int(getattr(torch, DTYPES[self.state]).itemsize)

    @property
    def layers(self) -> int:
        return layers_for(self.batch * self.slot_bytes)

    def bytes_needed(self, on_gpu: bool) -> int:
        snapshots = self.tokens if self.tokens > 1 else 0
        states = (self.batch + 1 + self.batch * snapshots) * self.slot_bytes
        if not is_movable(self.slot_bytes):
            states += (1 + self.tokens) * max(self.batch * self.slot_bytes, PIECE)
        # Inputs, outputs and KDA's gates.
        inputs = 3 * self.batch * self.tokens * 2 * (MAMBA2 | DELTA_RULE)[self.model].conv_channels
        # A float64 state and a snapshot for each token, and the reference's temporaries.
        checked = self.tokens * self.slot_bytes + 8 * (self.tokens + 3) * math.prod(self.one_state)
        return self.layers * states + inputs + min(self.batch, _MOST_CHECKED) * checked


class StepWorkload(abc.ABC):
    """A stack of layers in decode. With several tokens it is SGLang's verify step, which leaves the
    state alone and keeps a snapshot after each token."""

    #: Two roundings to bf16, which is what a right result can be off by.
    tolerance = peer_tolerance = 2**-8

    def __init__(self, row: StepRow, device: torch.device, channels: int) -> None:
        dtype, one_state = getattr(torch, DTYPES[row.state]), row.one_state
        self.row, self.device, self.layers = row, device, row.layers
        self.bytes_moved = row.batch * row.slot_bytes * (1 + row.tokens)

        torch.manual_seed(0)
        self.random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.lead = (row.batch, row.tokens) if row.tokens > 1 else (row.batch,)
        #: The convolution's output, of which the step's inputs are slices.
        self.mixed = self.random(*self.lead, channels)
        self.out = self.random(*self.lead, *one_state[:2])
        # Slot 0 is left out, as both engines reserve it.
        self.pools = self.random(self.layers, row.batch + 1, *one_state, dtype=dtype)
        self.states = list(self.pools)
        self.slots = torch.randperm(row.batch, device=device).int() + 1
        self.snapshots = None
        self._logs: torch.Tensor | None = None
        self._accepted: torch.Tensor | None = None
        if row.tokens > 1:
            self.snapshots = self.random(self.layers, *self.lead, *one_state, dtype=dtype)
            self.snapshot_rows = torch.arange(row.batch, device=device).int()
        #: The sequences whose results are checked.
        self.picked = (
            torch.linspace(0, row.batch - 1, min(row.batch, _MOST_CHECKED)).long().tolist()
        )

    @abc.abstractmethod
    def plait(self, **options: Any) -> Call: ...

    @abc.abstractmethod
    def peers(self) -> dict[str, Callable[[], list[Call]]]: ...

    @abc.abstractmethod
    def reference(
        self, state: torch.Tensor, mixed: torch.Tensor, at: tuple[Any, ...]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and state after the tokens at index `at`, whose inputs are `mixed`."""

    def protocol(self, layer: int) -> dict[str, Any]:
        """The options for slots and drafts."""
        if self._logs is not None:
            return {
                "state_batch_indices": self.slots,
                "log": self._logs[layer],
                "num_accepted_tokens": self._accepted,
            }
        if self.snapshots is None:
            return {"state_batch_indices": self.slots}
        return {
            "state_batch_indices": self.slots,
            "disable_state_update": True,
            "intermediate_states_buffer": self.snapshots[layer],
            "intermediate_state_indices": self.snapshot_rows,
            "cache_steps": self.row.tokens,
        }

    @contextlib.contextmanager
    def logging(self, logs: torch.Tensor, accepted: torch.Tensor | None) -> Iterator[None]:
        """Calls that are made or checked meanwhile defer their writes to each layer's log."""
        self._logs, self._accepted = logs, accepted
        try:
            yield
        finally:
            self._logs = self._accepted = None

    def picked_states(self, accepted: torch.Tensor | None = None) -> torch.Tensor:
        """Those of layer 0, with their logs folded in."""
        slots = self.slots[self.picked].long()
        states: torch.Tensor = self.states[0][slots]
        if self._logs is not None:
            states, rows = states.float(), torch.arange(len(slots), device=self.device)
            counts = None if accepted is None else accepted[self.picked]
            with tuned():  # A sweep's knobs are the step's.
                plait.flush(states, self._logs[0][slots], rows, num_accepted_tokens=counts)
        return states

    def slot_table(self) -> dict[str, torch.Tensor]:
        """For vLLM's protocol on the snapshots, which moves the same bytes: it reads a table's
        first slot and writes every one."""
        count = functools.partial(torch.arange, dtype=torch.int32, device=self.device)
        return {
            "table": count(math.prod(self.lead)).view(self.lead),
            "cu_seqlens": count(self.row.batch + 1) * self.row.tokens,
            "num_accepted_tokens": torch.ones_like(self.slots),
        }

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()
        if self.device.type == "cuda":
            yield "plait+pdl", self.plait(**EARLY)

    def floor(self) -> float:
        live = self.pools[:, 1:]
        if not is_movable(self.row.slot_bytes):
            return stand_in_microseconds(self.layers, live[0].nbytes, self.row.tokens, self.device)
        if self.snapshots is None:
            return floor_microseconds(live.flatten(1)[:, None], live.flatten(1)[:, None, None])
        return floor_microseconds(live.flatten(2), self.snapshots.flatten(3))

    def error(self, call: Call) -> float:
        return self.error_between(call, self.mixed[self.picked], lambda y, at: y)

    def error_between(
        self,
        call: Call,
        mixed: torch.Tensor,
        finish: Callable[[torch.Tensor, tuple[Any, ...]], torch.Tensor],
    ) -> float:
        """The worst error of `call(0)`, in outputs and states, given the picked sequences' inputs
        and what becomes of the step's outputs."""
        picked, state = self.picked, self.picked_states(self._accepted)
        snapshots = self.snapshots if self._logs is None else None
        self.out.fill_(torch.nan)
        if snapshots is not None:
            snapshots[0, picked] = torch.nan
            snapshots[0, picked, 0] = state  # Where vLLM's protocol reads it.
        out = call(0).reshape(self.out.shape)

        pairs = []
        for token in range(self.row.tokens):
            at = (picked, token) if self.row.tokens > 1 else (picked,)
            y, state = self.reference(state, mixed[:, token] if self.row.tokens > 1 else mixed, at)
            pairs.append((out[at], finish(y, at)))
            if snapshots is not None:
                pairs.append((snapshots[0][at], state))
        if snapshots is None:
            pairs.append((self.picked_states(), state))
        return worst_error(pairs)


def step_rows(
    options: argparse.Namespace,
    on_gpu: bool,
    known: Collection[str],
    usual: Sequence[tuple[str, int]],
) -> Iterator[tuple[str, str, int, int]]:
    """`usual` lists the models and tokens of the default table."""
    if max(options.tokens or [1]) > 16:
        raise ValueError(
            f"--tokens is {max(options.tokens)}; for --op {options.op}, expected 1 to 16"
        )
    cases = usual
    if options.model or options.tokens or not on_gpu:
        cases = list(
            itertools.product(models(options, known) or [usual[0][0]], options.tokens or [1])
        )
    batches = sorted(set(options.batch or ((1, 4, 16, 64, 256) if on_gpu else (1, 4, 16))))
    for (model, tokens), state, batch in itertools.product(
        cases, options.state or ["bf16", "fp32"], batches
    ):
        yield model, state, batch, tokens
