"""The workload of `selective_state_update`: its rows, its tensors and its contenders."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import plait
from plait.bench.floor import floor_microseconds
from plait.bench.reference import mamba_step, relative_error
from plait.bench.shapes import DTYPES, MAMBA2, Mamba2Shape
from plait.bench.timing import layers_for
from plait.bench.workload import Call, NotRun, models, peer_function, returning

OPERATION = "selective_state_update"


@dataclasses.dataclass(frozen=True)
class Row:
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

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload:
    """A stack of layers in decode. With several tokens it is SGLang's verify step, which leaves the
    state alone and keeps a snapshot after each token."""

    #: Two roundings to bf16, which is what a right result can be off by.
    tolerance = peer_tolerance = 2**-8

    def __init__(self, row: Row, device: torch.device, layers: int | None = None) -> None:
        shape: Mamba2Shape = MAMBA2[row.model]
        heads, head_dim, dstate = one_state = shape.heads, shape.head_dim, shape.dstate
        dtype = getattr(torch, DTYPES[row.state])
        state_bytes = row.batch * heads * head_dim * dstate * dtype.itemsize
        self.row, self.device = row, device
        self.bytes_moved = state_bytes * (1 + row.tokens)
        self.layers = layers or layers_for(state_bytes)

        torch.manual_seed(0)
        random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        lead = (row.batch, row.tokens) if row.tokens > 1 else (row.batch,)

        def per_channel(values: torch.Tensor) -> torch.Tensor:
            return values[..., None].expand(*values.shape, head_dim)

        # Slot 0 is left out, as both engines reserve it.
        self.pools = random(self.layers, row.batch + 1, *one_state, dtype=dtype)
        self.states = list(self.pools)
        self.slots = torch.randperm(row.batch, device=device).int() + 1
        self.inputs = (
            random(*lead, heads, head_dim),
            per_channel(random(*lead, heads)),
            (-1 - torch.rand(heads, device=device))[:, None, None].expand(one_state),
            random(*lead, shape.groups, dstate),
            random(*lead, shape.groups, dstate),
            per_channel(random(heads)),
        )
        self.out = random(*lead, heads, head_dim)
        self.options: dict[str, Any] = {
            "dt_bias": per_channel(random(heads) * 0.3 - 3.5),
            "dt_softplus": True,
            "state_batch_indices": self.slots,
        }
        self.snapshots = None
        if row.tokens > 1:
            self.snapshots = random(self.layers, *lead, *one_state, dtype=dtype)
            self.snapshot_rows = torch.arange(row.batch, device=device).int()

    def draft_options(self, layer: int) -> dict[str, Any]:
        if self.snapshots is None:
            return {}
        return {
            "disable_state_update": True,
            "intermediate_states_buffer": self.snapshots[layer],
            "intermediate_state_indices": self.snapshot_rows,
            "cache_steps": self.row.tokens,
        }

    def bind(self, function: Callable[..., Any], **options: Any) -> Call:
        """A call of `function`, which has FlashInfer's argument names, for each layer."""
        per_layer = [self.options | self.draft_options(i) | options for i in range(self.layers)]
        return lambda i: function(self.states[i], *self.inputs, **per_layer[i])

    def plait(self, **options: Any) -> Call:
        return self.bind(plait.selective_state_update, out=self.out, **options)

    def contenders(self) -> Iterator[tuple[str, Call]]:
        """plait's: `auto`, with dependent launch and early load too, and each forced algorithm."""
        yield "plait", self.plait()
        if self.device.type == "cpu":
            return
        yield "plait+pdl", self.plait(enable_pdl=True, early_state_load=True)
        pipelined = torch.cuda.get_device_capability(self.device) >= (9, 0)
        for algorithm in ("simple", "vertical", "horizontal") if pipelined else ("simple",):
            yield algorithm, self.plait(algorithm=algorithm)

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        peers = {"flashinfer": _flashinfer, "vllm": _vllm, "mamba_ssm": _mamba_ssm}
        on_gpu = self.device.type == "cuda"
        return {name: functools.partial(peer, self) for name, peer in peers.items() if on_gpu}

    def floor(self) -> float:
        live = self.pools[:, 1:]
        if self.snapshots is None:
            return floor_microseconds(live.flatten(1)[:, None], live.flatten(1)[:, None, None])
        return floor_microseconds(live.flatten(2), self.snapshots.flatten(3))

    def error(self, call: Call) -> float:
        """The worst error of `call(0)`, in outputs and states, over a few of the sequences."""
        picked = torch.linspace(0, self.row.batch - 1, min(self.row.batch, 8)).long().tolist()
        slots = self.slots[picked].long()
        state = self.states[0][slots]
        self.out.fill_(torch.nan)
        if self.snapshots is not None:
            self.snapshots[0, picked] = torch.nan
            self.snapshots[0, picked, 0] = state  # Where vLLM's protocol reads it.
        out = call(0)

        x, dt, A, B, C, D = self.inputs
        errors = []
        for token in range(self.row.tokens):
            at: Sequence[Any] = (picked,) if self.snapshots is None else (picked, token)
            y, state = mamba_step(
                state, x[at], dt[at], A, B[at], C[at], D, None, self.options["dt_bias"], True
            )
            kept = self.states[0][slots] if self.snapshots is None else self.snapshots[0][at]
            errors += [relative_error(out[at], y), relative_error(kept, state)]
        return float(torch.tensor(errors).max())  # Python's max would drop a NaN.


def _flashinfer(workload: Workload) -> list[Call]:
    step = peer_function("flashinfer.mamba", OPERATION)
    # On Hopper it has no other algorithm for drafts.
    others = ("vertical", "horizontal") if workload.row.tokens == 1 else ()
    return [workload.bind(step, out=workload.out, algorithm=a) for a in ("auto", "simple", *others)]


def _vllm(workload: Workload) -> list[Call]:
    step = peer_function("vllm.model_executor.layers.mamba.ops.mamba_ssm", OPERATION)
    if workload.snapshots is None:
        return [returning(workload.out, workload.bind(step, out=workload.out))]

    # Its own protocol moves the same bytes: it reads a table's first slot and writes every one.
    batch, tokens = workload.row.batch, workload.row.tokens
    pools = list(workload.snapshots.flatten(1, 2))
    x, dt, A, B, C, D = workload.inputs
    x, dt, B, C, out = (tensor.flatten(0, 1) for tensor in (x, dt, B, C, workload.out))
    count = functools.partial(torch.arange, dtype=torch.int32, device=workload.device)
    options = workload.options | {
        "state_batch_indices": count(batch * tokens).view(batch, tokens),
        "null_block_id": -1,
        "cu_seqlens": count(batch + 1) * tokens,
        "num_accepted_tokens": torch.ones_like(workload.slots),
        "out": out,
    }
    return [returning(workload.out, lambda i: step(pools[i], x, dt, A, B, C, D, **options))]


def _mamba_ssm(workload: Workload) -> list[Call]:
    step = peer_function("mamba_ssm.ops.triton.selective_state_update", OPERATION)
    if workload.row.tokens > 1:
        raise NotRun("takes one token only")
    return [workload.bind(step)]


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    main_model = "nemotron-3-nano"
    if max(options.tokens or [1]) > 16:
        raise ValueError(f"--tokens is {max(options.tokens)}; for --op decode, expected 1 to 16")
    if options.model or options.tokens or not on_gpu:
        cases = list(
            itertools.product(models(options, MAMBA2) or [main_model], options.tokens or [1])
        )
    else:
        cases = [(main_model, 1), ("nemotron-nano-v2", 1), (main_model, 4)]
    batches = sorted(set(options.batch or ((1, 4, 16, 64, 256) if on_gpu else (1, 4, 16))))
    return [
        Row(model, state, batch, tokens)
        for (model, tokens), state, batch in itertools.product(
            cases, options.state or ["bf16", "fp32"], batches
        )
    ]
