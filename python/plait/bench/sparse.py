"""The workload of `sparse_attention`: its rows, its tensors and its contenders."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait.bench.floor import stand_in_microseconds
from plait.bench.reference import attention, relative_error, selected_keys
from plait.bench.timing import layers_for
from plait.bench.workload import (
    Call,
    NotRun,
    lengths_label,
    models,
    peer_function,
    returning,
    shuffled_table,
    with_workspace,
)
from plait.models.shapes import CACHE_DTYPES, SPARSE, SparseShape

OPERATION = "sparse_attention"

PAGE_SIZE = 64
#: What an H100's tensor cores reach, for the floor of a row that they bound.
_FLOP_PER_MICROSECOND = 790e6
#: A query ranks runs by a score that its sequence shares, plus this much of its own.
_NOISE = {"alike": 0.2, "identical": 0.0, "independent": 1e3}
_CHECKED_TOKENS = 12
#: Sequences, keys and queries.
_STANDARD = [
    (1, 32768, 1),
    (16, 32768, 1),
    (256, 8192, 1),
    (16, 32768, 4),
    (64, 16384, 4),
    (1, 8192, 8192),
    (1, 32768, 2048),
]


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What a row has in common with one of `select_runs`."""

    model: str
    cache: str
    lengths: tuple[int, ...]
    tokens: int = 1

    @property
    def shape(self) -> SparseShape:
        return SPARSE[self.model]

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, CACHE_DTYPES[self.cache])  # type: ignore[no-any-return]

    @property
    def series(self) -> str:
        return f"{self.model}, {self.cache}, queries {self.tokens}"

    @property
    def point(self) -> str:
        return lengths_label(self.lengths, "skewed")

    @property
    def fields(self) -> dict[str, Any]:
        named = {"model": self.model, "cache": self.cache}
        return named | {"queries": self.tokens, "keys": self.point}

    def positions(self, device: torch.device) -> torch.Tensor:
        ends = torch.tensor(self.lengths, device=device)
        return ends[:, None] + torch.arange(-self.tokens, 0, device=device)

    def checked(self) -> list[tuple[int, int]]:
        """A few queries, as their sequence and their place in it."""
        tokens = range(self.tokens - 1, -1, self.tokens // -_CHECKED_TOKENS)
        return list(itertools.product({0, len(self.lengths) - 1}, tokens))


def floor_of(layers: int, size: int, flop: int, device: torch.device) -> float:
    moving = stand_in_microseconds(layers, size, 0, device)
    return max(moving, flop / _FLOP_PER_MICROSECOND) if device.type == "cuda" else moving


@dataclasses.dataclass(frozen=True)
class Row(Sizes):
    selections: str = "alike"

    @property
    def series(self) -> str:
        return f"{super().series}, {self.selections}"

    @property
    def fields(self) -> dict[str, Any]:
        return super().fields | {"selections": self.selections}

    @property
    def key_bytes(self) -> int:
        """Of one token's keys and values."""
        return 2 * self.shape.kv_heads * self.shape.head_dim * self.dtype.itemsize

    @property
    def caches(self) -> int:
        """Enough that what is read of them is over four times L2. Most of each is never read."""
        budget = self.shape.top_k * self.shape.run_length
        keys = sum(min(length, budget * self.tokens) for length in self.lengths)
        return min(-(-(256 << 20) // (keys * self.key_bytes)), 64)

    def bytes_needed(self, on_gpu: bool) -> int:
        keys = sum(-(-length // PAGE_SIZE) * PAGE_SIZE for length in self.lengths)
        queries = 6 * len(self.lengths) * self.tokens * self.shape.heads * self.shape.head_dim
        scores = 16 * self.tokens * max(self.lengths) // self.shape.run_length
        # An 8-bit cache is drawn in bf16.
        caches = keys * self.key_bytes * (self.caches + 2 * (self.cache != "bf16"))
        return caches + queries + scores + (256 << 20)

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload:
    """A stack of layers, each with an NHD cache of shuffled pages. Queries are bf16."""

    #: The weights and the result are rounded to 16 bits.
    tolerance = 4e-3

    def __init__(self, row: Row, device: torch.device) -> None:
        shape = row.shape
        self.row, self.device = row, device
        # With an fp8 cache vLLM rounds the queries to fp8 too.
        self.peer_tolerance = 0.08 if row.cache == "fp8" else 2 * self.tolerance
        torch.manual_seed(0)
        random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        pages = [-(-length // PAGE_SIZE) for length in row.lengths]
        self.table = shuffled_table(pages, device)
        self.lengths = torch.tensor(row.lengths, dtype=torch.int32, device=device)
        self.positions = row.positions(device)
        self.runs = torch.stack([self._select(positions) for positions in self.positions])
        self.q, self.gate, self.out = random(3, *self.positions.shape, shape.heads, shape.head_dim)
        size = (2, sum(pages), PAGE_SIZE, shape.kv_heads, shape.head_dim)
        caches = [random(size).to(row.dtype) for _ in range(row.caches)]
        self.layers = max(len(caches), 4)
        self.caches = [caches[i % len(caches)] for i in range(self.layers)]
        distinct = sum(len(runs[runs >= 0].unique()) for runs in self.runs)
        self.bytes_moved = distinct * shape.run_length * row.key_bytes + 3 * self.q.nbytes

    def _select(self, positions: torch.Tensor) -> torch.Tensor:
        shape = self.row.shape
        visible = (positions + 1) // shape.run_length
        runs = torch.arange(max(int(visible[-1]), shape.top_k), device=self.device)
        scores = torch.randn(len(positions), len(runs), device=self.device)
        scores = scores * _NOISE[self.row.selections] + torch.randn_like(scores[0])
        best = scores.masked_fill_(runs >= visible[:, None], -torch.inf).topk(shape.top_k)
        return best.indices.masked_fill(best.values.isinf(), -1).int()

    def plait(self, **options: Any) -> Call:
        options |= {"run_length": self.row.shape.run_length, "gate": self.gate, "out": self.out}
        inputs = [(self.q, k, v, self.table, self.lengths, self.runs) for k, v in self.caches]
        return with_workspace(plait.sparse_attention, inputs, options)

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()
        if self.device.type == "cuda":
            yield "plait+pdl", self.plait(enable_pdl=True)
            yield "portable", self.plait(algorithm="portable")

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        return {"vllm": self._vllm} if self.device.type == "cuda" else {}

    def _vllm(self) -> list[Call]:
        module = "vllm.models.qwen4_exp.nvidia.ops.qsa"
        attend = peer_function(module, "qsa_sparse_paged_attention")
        if self.row.cache == "int8":
            raise NotRun("takes no int8 cache")
        q, gate, out, runs, positions = (
            t.flatten(0, 1) for t in (self.q, self.gate, self.out, self.runs, self.positions)
        )
        owners = torch.arange(len(q), dtype=torch.int32, device=self.device) // self.row.tokens
        rest = (runs, self.table, owners, self.row.tokens > 32, out, 1.0, 1.0)
        options = {
            "output_gate": gate,
            "positions": positions,
            "compress_ratio": self.row.shape.run_length,
        }
        q = q.to(self.row.dtype)
        return [returning(self.out, lambda i: attend(q, *self.caches[i], *rest, **options))]

    def floor(self) -> float:
        shape = self.row.shape
        keys = int((self.runs >= 0).sum()) * shape.run_length
        flop = 4 * keys * shape.heads * shape.head_dim
        layers = min(layers_for(self.bytes_moved), self.layers)
        return floor_of(layers, self.bytes_moved, flop, self.device)

    def error(self, call: Call) -> float:
        """The worst error of `call(0)` over a few queries."""
        self.out.fill_(torch.nan)
        out, errors = call(0), []
        for query in self.row.checked():
            position, runs = int(self.positions[query]), self.runs[query].cpu()
            keys = selected_keys(runs, position, self.row.shape.run_length).to(self.device)
            pages = self.table[query[0]].long()[keys // PAGE_SIZE]
            k, v = self.caches[0].view(torch.uint8)[:, pages, keys % PAGE_SIZE].view(self.row.dtype)
            y, _ = attention(self.q[query][None], k, v, keys[None] >= 0, k.shape[-1] ** -0.5)
            errors.append(relative_error(out[query], y[0] * self.gate[query].double().sigmoid()))
        return float(torch.tensor(errors).max())  # Python's max would drop a NaN.


def sizes(options: argparse.Namespace, on_gpu: bool) -> list[tuple[str, str, tuple[int, ...], int]]:
    cases = _STANDARD
    if not on_gpu or options.batch or options.length or options.tokens:
        chosen = options.batch or [1, 16], options.length or [8192], options.tokens or [1]
        cases = list(itertools.product(*chosen))
    for _, keys, tokens in cases:
        if tokens > keys:
            raise ValueError(f"--tokens is {tokens}; expected at most --length, {keys}")
    kinds = itertools.product(
        models(options, SPARSE) or ["qwen3.8-flash-next"], options.cache or ["bf16"]
    )
    return [
        (model, cache, (keys,) * n, tokens) for model, cache in kinds for n, keys, tokens in cases
    ]


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    found = [Row(*each, selections) for selections in _NOISE for each in sizes(options, on_gpu)]
    return [row for row in found if row.selections == "alike" or row.tokens > 1]
