"""The workload of `causal_conv1d_prefill`: its rows, its tensors and its contenders."""

import argparse
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait.bench.floor import PIECE, floor_microseconds
from plait.bench.reference import causal_conv1d, worst_error
from plait.bench.timing import layers_for
from plait.bench.workload import Call, NotRun, lengths_label, models, peer_function, prompts
from plait.models.shapes import DELTA_RULE, MAMBA2, RAGGED

OPERATION = "causal_conv1d_prefill"
_WIDTH = 4
_CHECKED_EVERY = 97  # Channels.


@dataclasses.dataclass(frozen=True)
class Row:
    model: str
    contiguous: str  #: "channels" or "tokens"
    lengths: tuple[int, ...]

    @property
    def series(self) -> str:
        return f"{self.model}, {self.contiguous} contiguous"

    @property
    def point(self) -> str:
        return lengths_label(self.lengths, "ragged")

    @property
    def fields(self) -> dict[str, Any]:
        return {"model": self.model, "contiguous": self.contiguous, "prompts": self.point}

    @property
    def channels(self) -> int:
        return (MAMBA2 | DELTA_RULE)[self.model].conv_channels

    @property
    def bytes_moved(self) -> int:
        return 2 * sum(self.lengths) * self.channels * 2

    @property
    def layers(self) -> int:
        return min(layers_for(self.bytes_moved), 256)

    def bytes_needed(self, on_gpu: bool) -> int:
        pool = (len(self.lengths) + 1) * (_WIDTH - 1) * self.channels * 2
        checked = max(self.lengths) * -(-self.channels // _CHECKED_EVERY)
        return self.layers * (self.bytes_moved + 4 * PIECE) + pool + 5 * 8 * checked

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload:
    """Fresh prompts, whose windows go to a pool."""

    #: One rounding to bf16.
    tolerance = peer_tolerance = 2**-8

    def __init__(self, row: Row, device: torch.device) -> None:
        channels, tokens = row.channels, sum(row.lengths)
        self.row, self.device = row, device
        self.bytes_moved, self.layers = row.bytes_moved, row.layers

        torch.manual_seed(0)
        random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.buffers = random(2, self.layers, -(-tokens * channels // PIECE) * PIECE)
        self.x, self.out = (
            t.unflatten(1, (tokens, channels))
            if row.contiguous == "channels"
            else t.unflatten(1, (channels, tokens)).mT
            for t in self.buffers[..., : tokens * channels]
        )
        self.filter = random(channels, _WIDTH) / 2, random(channels)
        self.pool = random(len(row.lengths) + 1, _WIDTH - 1, channels).mT
        self.bounds = [0, *itertools.accumulate(row.lengths)]
        self.offsets = torch.tensor(self.bounds, dtype=torch.int32, device=device)
        self.slots = torch.randperm(len(row.lengths), device=device).int() + 1
        self.resumed = torch.zeros_like(self.slots, dtype=torch.bool)

    def plait(self, **options: Any) -> Call:
        options |= {
            "query_start_loc": self.offsets,
            "state_batch_indices": self.slots,
            "has_initial_state": self.resumed,
        }
        options |= {"initial_states": self.pool, "final_states": self.pool, "activation": "silu"}
        return lambda i: plait.causal_conv1d_prefill(
            self.x[i], *self.filter, out=self.out[i], **options
        )

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        peers = {"vllm": self._vllm, "causal_conv1d": self._causal_conv1d}
        return dict(peers) if self.device.type == "cuda" else {}

    def floor(self) -> float:
        return floor_microseconds(self.buffers[0, :, None], self.buffers[1, :, None, None])

    def error(self, call: Call) -> float:
        self.out[0] = torch.nan
        out, some = call(0), slice(None, None, _CHECKED_EVERY)
        weight, bias = (tensor[some] for tensor in self.filter)
        zeros = torch.zeros(len(bias), _WIDTH - 1, device=self.device)
        spans = itertools.starmap(slice, itertools.pairwise(self.bounds))
        return worst_error(
            (
                out[rows, some].T,
                causal_conv1d(zeros, self.x[0, rows, some].T, weight, bias, "silu")[0],
            )
            for rows in spans
        )

    def _vllm(self) -> list[Call]:
        conv = peer_function(
            "vllm.model_executor.layers.mamba.ops.causal_conv1d", "causal_conv1d_fn"
        )
        if self.row.contiguous != "channels":
            raise NotRun("takes contiguous channels only")
        # Its schedule, which the engine works out on the host once for all layers.
        block = 8
        pieces = [
            (i, piece) for i, n in enumerate(self.row.lengths) for piece in range(-(-n // block))
        ]
        owners, places = torch.tensor(pieces, dtype=torch.int32, device=self.device).T.contiguous()
        tables = {"batch_ptr": owners, "token_chunk_offset_ptr": places}
        schedule = (
            dict.fromkeys(["mlist", "mlist_len", "offsetlist"]) | tables | {"tot": len(pieces)}
        )
        metadata = types.SimpleNamespace(nums_dict={block: schedule}, **tables)
        states = (self.pool, self.offsets, self.slots, self.resumed)
        return [lambda i: conv(self.x[i].T, *self.filter, *states, metadata=metadata).T]

    def _causal_conv1d(self) -> list[Call]:
        conv = peer_function("causal_conv1d", "causal_conv1d_fn")
        lengths = self.row.lengths
        if len(set(lengths)) > 1 or (len(lengths) > 1 and self.row.contiguous != "channels"):
            raise NotRun("keeps no states for packed prompts")
        x = self.x.unflatten(1, (len(lengths), -1)).mT
        return [lambda i: conv(x[i], *self.filter, activation="silu").mT.flatten(0, 1)]


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    names = models(options, MAMBA2 | DELTA_RULE) or ["nemotron-3-nano", "qwen3.5-35b"]
    lengths = prompts(options, on_gpu, [(8192,), (1024,) * 8, RAGGED, (512,)])
    cases = [*itertools.product(["channels"], lengths), ("tokens", lengths[0])]
    return [Row(name, *case) for name in names for case in cases]
