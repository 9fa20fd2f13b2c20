"""The workload of `select_runs`: its rows, its tensors and its contenders."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait.bench.reference import run_scores
from plait.bench.sparse import PAGE_SIZE, Sizes, floor_of, sizes
from plait.bench.timing import layers_for
from plait.bench.workload import Call, peer_function, returning, shuffled_table, with_workspace

OPERATION = "select_runs"


@dataclasses.dataclass(frozen=True)
class Row(Sizes):
    @property
    def pages(self) -> list[int]:
        return [-(-length // (PAGE_SIZE * self.shape.run_length)) for length in self.lengths]

    @property
    def cache_bytes(self) -> int:
        return sum(self.pages) * PAGE_SIZE * self.shape.index_dim * self.dtype.itemsize

    @property
    def layers(self) -> int:
        # A prompt reads its keys many times over, so it matters little where it first finds them.
        return 4 if self.tokens > 32 else min(layers_for(self.cache_bytes), 128)

    def bytes_needed(self, on_gpu: bool) -> int:
        scores = 4 * len(self.lengths) * self.tokens * max(self.pages) * PAGE_SIZE
        return (2 * self.layers + 2) * self.cache_bytes + 2 * min(scores, 512 << 20)

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload:
    """A stack of layers, each with its own shuffled pages of pooled keys."""

    #: How far the selected scores fall short of the best, which only fp32's rounding may cause.
    tolerance = 1e-5
    peer_tolerance = 1e-3

    def __init__(self, row: Row, device: torch.device) -> None:
        shape = row.shape
        self.row, self.device, self.layers = row, device, row.layers
        torch.manual_seed(0)
        random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.table = shuffled_table(row.pages, device)
        self.lengths = torch.tensor(row.lengths, dtype=torch.int32, device=device)
        self.visible = ((row.positions(device) + 1) // shape.run_length).int()
        self.q = random(*self.visible.shape, shape.index_heads, shape.index_dim).to(row.dtype)
        size = (sum(row.pages), PAGE_SIZE, shape.index_dim)
        self.caches = [random(size).to(row.dtype) for _ in range(self.layers)]
        self.out = self.visible.new_empty(*self.visible.shape, shape.top_k)
        self.bytes_moved = row.cache_bytes + self.q.nbytes + self.out.nbytes

    def plait(self, **options: Any) -> Call:
        shape = self.row.shape
        options |= {"run_length": shape.run_length, "top_k": shape.top_k, "out": self.out}
        inputs = [(self.q, k, self.table, self.lengths) for k in self.caches]
        return with_workspace(plait.select_runs, inputs, options)

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()
        if self.device.type == "cuda":
            yield "plait+pdl", self.plait(enable_pdl=True)

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        return {"vllm": self._vllm} if self.device.type == "cuda" else {}

    def _vllm(self) -> list[Call]:
        peer_function("vllm._C_stable_libtorch", "__name__")
        shape, tokens = self.row.shape, self.row.tokens
        q, visible, out = (t.flatten(0, 1) for t in (self.q, self.visible, self.out))
        rest = [visible, shape.top_k * shape.run_length, shape.run_length, tokens, out]
        if tokens > 32:
            starts = torch.arange(0, len(q) + 1, tokens, dtype=torch.int32, device=self.device)
            rest = [starts, *rest, max(self.row.lengths)]
        select = peer_function(
            "vllm.models.qwen4_exp.nvidia.ops.qsa_indexer",
            f"qsa_select_paged_{'prefill' if tokens > 32 else 'decode'}",
        )
        caches = [k[:, :, None] for k in self.caches]
        return [returning(self.out, lambda i: select(q, caches[i], self.table, *rest))]

    def floor(self) -> float:
        flop = 2 * int(self.visible.sum()) * self.row.shape.index_heads * self.row.shape.index_dim
        return floor_of(self.layers, self.bytes_moved, flop, self.device)

    def error(self, call: Call) -> float:
        """The worst shortfall of `call(0)` over a few queries."""
        self.out.fill_(-1)
        out, errors = call(0), [0.0]
        for query in self.row.checked():
            stored = self.caches[0].view(torch.uint8)[self.table[query[0]].long()]
            k = stored.view(self.row.dtype).flatten(0, 1)[: int(self.visible[query])]
            scores = run_scores(self.q[query][None], k)[0]
            best = scores.topk(min(len(k), self.row.shape.top_k)).values
            runs = out[query][out[query] >= 0].unique().long()
            if len(runs) != len(best) or (runs >= len(k)).any():
                return 1.0
            if len(best) > 0 and best[0] > 0:
                errors.append(float((best[-1] - scores[runs].min()) / best[0]))
        return max(errors)


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    if "int8" in (options.cache or ()):
        raise ValueError("--cache is int8; for --op select, expected bf16 or fp8")
    return [Row(*each) for each in sizes(options, on_gpu)]
