"""The workload of `paged_attention`: its rows, its tensors and its contenders."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait.bench.floor import is_movable, read_floor_microseconds, stand_in_microseconds
from plait.bench.reference import attention, relative_error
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
from plait.models.shapes import ATTENTION, CACHE_DTYPES

OPERATION = "paged_attention"

#: One long sequence beside many short ones.
SKEWED = (*(1024,) * 31, 131072, *(1024,) * 32)
_MOST_DRAFTS = 32
_CHECKED_TOKENS = 16


@dataclasses.dataclass(frozen=True)
class Row:
    model: str
    cache: str
    lengths: tuple[int, ...]
    #: Query tokens of each sequence; or with `mixed`, of the first, while the rest decode.
    tokens: int = 1
    page_size: int = 64
    sinks: bool = False
    mixed: bool = False

    @property
    def queries(self) -> str:
        decodes = " + decodes" if self.mixed else ""
        return f"{self.tokens}{decodes}{', sinks' if self.sinks else ''}"

    @property
    def series(self) -> str:
        return f"{self.model}, {self.cache}, pages of {self.page_size}, queries {self.queries}"

    @property
    def point(self) -> str:
        return lengths_label(self.lengths, "skewed")

    @property
    def fields(self) -> dict[str, Any]:
        named = {"model": self.model, "cache": self.cache, "page": self.page_size}
        return named | {"queries": self.queries, "keys": self.point}

    @property
    def key_bytes(self) -> int:
        """Of one token's keys and values."""
        _, kv_heads, head_dim = ATTENTION[self.model]
        return 2 * kv_heads * head_dim * int(getattr(torch, CACHE_DTYPES[self.cache]).itemsize)

    @property
    def query_bytes(self) -> int:
        """Of all the queries and outputs."""
        heads, _, head_dim = ATTENTION[self.model]
        others = (len(self.lengths) - 1) * (1 if self.mixed else self.tokens)
        return 2 * (self.tokens + others) * heads * head_dim * 2

    def layers(self, on_gpu: bool) -> int:
        moved = sum(self.lengths) * self.key_bytes
        if self.tokens > _MOST_DRAFTS:
            return layers_for(moved + self.query_bytes)
        # plait lets most of the cache leave L2 first, so the few megabytes that it does not would
        # stay there from replay to replay if there were few layers.
        return max(layers_for(moved), min(32, (16 << 30) // moved) if on_gpu else 0)

    def bytes_needed(self, on_gpu: bool) -> int:
        heads, kv_heads, head_dim = ATTENTION[self.model]
        keys = sum(-(-length // self.page_size) * self.page_size for length in self.lengths)
        # An 8-bit cache is drawn in bf16.
        caches = keys * self.key_bytes * (self.layers(on_gpu) + 2 * (self.cache != "bf16"))
        logits = 3 * min(self.tokens, _CHECKED_TOKENS) * heads
        checked = max(self.lengths) * (self.key_bytes + 8 * (kv_heads * head_dim + logits))
        return caches + self.query_bytes + checked

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload:
    """A stack of layers, each with its own NHD cache of shuffled pages. Queries are bf16."""

    #: The weights and the result are rounded to 16 bits.
    tolerance = 4e-3

    def __init__(self, row: Row, device: torch.device, layers: int | None = None) -> None:
        heads, kv_heads, head_dim = ATTENTION[row.model]
        dtype = getattr(torch, CACHE_DTYPES[row.cache])
        batch = len(row.lengths)
        self.row, self.device = row, device
        self.bytes_moved = sum(row.lengths) * row.key_bytes
        self.layers = layers or row.layers(device.type == "cuda")
        # With an fp8 cache the peers round queries and weights to fp8 too.
        self.peer_tolerance = 0.08 if row.cache == "fp8" else 2 * self.tolerance

        torch.manual_seed(0)
        random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        ints = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        counts = [-(-length // row.page_size) for length in row.lengths]
        self.table = shuffled_table(counts, device)
        self.lengths = ints(row.lengths)
        shape = (2, sum(counts), row.page_size, kv_heads, head_dim)
        self.caches = [random(shape).to(dtype) for _ in range(self.layers)]
        tokens = [row.tokens, *[1 if row.mixed else row.tokens] * (batch - 1)]
        self.bounds = [0, *itertools.accumulate(tokens)]
        self.offsets = ints(self.bounds)
        self.q = random(self.bounds[-1], heads, head_dim)
        self.out = torch.empty_like(self.q)
        self.sinks = (random(heads) + 8).float() if row.sinks else None

    def plait(self, **options: Any) -> Call:
        q, out = self.q, self.out
        if self.row.mixed:
            options["cu_seqlens"] = self.offsets
        else:
            q, out = (tensor.unflatten(0, (-1, self.row.tokens)) for tensor in (q, out))
        options |= {"sinks": self.sinks, "out": out}
        inputs = [(q, k, v, self.table, self.lengths) for k, v in self.caches]
        return returning(self.out, with_workspace(plait.paged_attention, inputs, options))

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()
        if self.device.type == "cuda":
            yield "plait+pdl", self.plait(enable_pdl=True)
            yield "portable", self.plait(algorithm="portable")

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        peers = {"xqa": _xqa, "fa3": _flash_attention_3}
        on_gpu = self.device.type == "cuda"
        return {name: functools.partial(peer, self) for name, peer in peers.items() if on_gpu}

    def floor(self) -> float:
        if not is_movable(self.caches[0].nbytes):
            return stand_in_microseconds(self.layers, self.caches[0].nbytes, 0, self.device)
        return read_floor_microseconds(self.caches)

    def error(self, call: Call) -> float:
        """The worst error of `call(0)` over a few sequences, the longest among them."""
        self.out.fill_(torch.nan)
        out = call(0)
        lengths = self.row.lengths
        errors = []
        for sequence in {0, lengths.index(max(lengths)), len(lengths) - 1}:
            length, (first, end) = lengths[sequence], self.bounds[sequence : sequence + 2]
            stored = self.caches[0].view(torch.uint8)[:, self.table[sequence].long()]
            k, v = stored.view(self.caches[0].dtype).flatten(1, 2)[:, :length]
            tokens = torch.arange(
                first, end, -(-(end - first) // _CHECKED_TOKENS), device=self.device
            )
            visible = torch.arange(length, device=self.device) <= (length - end + tokens)[:, None]
            y, _ = attention(self.q[tokens], k, v, visible, k.shape[-1] ** -0.5, self.sinks)
            errors.append(relative_error(out[tokens], y))
        return float(torch.tensor(errors).max())  # Python's max would drop a NaN.


def _xqa(w: Workload) -> list[Call]:
    xqa = peer_function("flashinfer.xqa", "xqa")
    batch, tokens, kv_heads = len(w.row.lengths), w.row.tokens, ATTENTION[w.row.model].kv_heads
    if w.row.mixed or tokens > _MOST_DRAFTS:
        raise NotRun("takes decodes and drafts only")
    lead = (batch, 1) if tokens == 1 else (batch, 1, tokens)
    causal = ((2 << torch.arange(tokens, device=w.device)) - 1).int().repeat(batch, 1)
    options = {
        "page_table": w.table,
        "seq_lens": w.lengths[:, None].view(torch.uint32),
        "output": w.out.unflatten(0, lead),
        "workspace_buffer": torch.zeros(256 << 20, dtype=torch.uint8, device=w.device),
        "semaphores": torch.zeros(1 << 20, dtype=torch.int32, device=w.device).view(torch.uint32),
        "num_kv_heads": kv_heads,
        "page_size": w.row.page_size,
        "sinks": None if w.sinks is None else w.sinks.view(kv_heads, -1),
        "q_seq_len": tokens,
        "mask": None if tokens == 1 else causal[..., None].view(torch.uint16),
    }
    q = w.q.unflatten(0, lead)

    def launched(dependent: bool) -> Call:
        return returning(w.out, lambda i: xqa(q, *w.caches[i], **options, enable_pdl=dependent))

    return [launched(False), launched(True)]


def _flash_attention_3(w: Workload) -> list[Call]:
    """vLLM's build, through the operators that its Python interface calls."""
    peer_function("vllm.vllm_flash_attn._vllm_fa3_C", "__name__")
    operators = torch.ops._vllm_fa3_C
    heads, kv_heads, head_dim = ATTENTION[w.row.model]
    q = w.q.to(w.caches[0].dtype)
    sizes = (w.row.tokens, max(w.row.lengths))
    sinks = None if w.sinks is None else w.sinks.bfloat16()

    def scheduled(schedule: torch.Tensor | None) -> Call:
        arguments = (
            None, None, None, w.out, w.offsets, None, None, None, w.lengths, *sizes, w.table,
            *[None] * 8, head_dim**-0.5, True, -1, -1, 0.0, True, schedule, 0, None, 0, sinks, 1, 0,
            None,
        )  # fmt: skip
        return returning(w.out, lambda i: operators.fwd(q, *w.caches[i], *arguments))

    # vLLM works the schedule out once for all layers, so that is not timed.
    ahead = operators.get_scheduler_metadata(
        len(w.row.lengths), *sizes, heads, kv_heads, head_dim, head_dim, q.dtype, w.lengths,
        w.offsets, None, None, None, None, w.row.page_size, 0, True, -1, -1, False, 0, None, 0,
    )  # fmt: skip
    return [scheduled(None), scheduled(ahead)]


def _standard_rows() -> list[Row]:
    main, wide, narrow = "nemotron-3-nano", "qwen3.5-35b", "gpt-oss"
    batches = [(32768,), (8192,) * 16, (4096,) * 128]
    dtypes = ("bf16", "fp8")
    prompts = [((8192,), 512), ((1024,) * 8, 1024), ((8192,), 8192), ((32768,), 2048)]
    prompted = [(main, "bf16"), (wide, "bf16"), (wide, "fp8")]
    return [
        *(Row(*row) for row in itertools.product((main, wide, narrow), dtypes, batches)),
        *(Row(model, "fp8", keys, 4) for model in (main, narrow) for keys in batches),
        *(Row(main, "fp8", keys, 4, sinks=True) for keys in batches),
        *(Row(main, cache, SKEWED) for cache in dtypes),
        *(Row(main, cache, batches[1], page_size=16) for cache in dtypes),
        *(Row(*heads, *prompt) for heads in prompted for prompt in prompts),
        *(Row(model, "bf16", (4096,) * 64, 512, mixed=True) for model in (main, wide)),
    ]


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    chosen = ("model", "cache", "batch", "length", "tokens")
    if on_gpu and not any(getattr(options, name) for name in chosen):
        return _standard_rows()
    cases = itertools.product(
        models(options, ATTENTION) or ["nemotron-3-nano"],
        options.cache or ["bf16", "fp8"],
        options.tokens or [1],
        options.batch or [1, 16],
        options.length or [8192],
    )
    found = [Row(model, cache, (keys,) * n, tokens) for model, cache, tokens, n, keys in cases]
    for row in found:
        if row.tokens > row.lengths[0]:
            raise ValueError(
                f"--tokens is {row.tokens}; expected at most --length, {row.lengths[0]}"
            )
    return found
