"""transformers' caches as pages. It imports no transformers, so that kernels can be listed."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import plait
from plait.models.shapes import SparseShape


def pages_of_one_token(cache: torch.Tensor) -> torch.Tensor:
    """Token t of row r in ``[batch, kv_heads, length, dim]`` is page ``r * kv_heads * length + t``.

    With those, a table can leave out the pads.
    """
    batch, heads, length, dim = cache.shape
    pages = ((batch - 1) * heads + 1) * length
    return cache.contiguous().as_strided((pages, 1, heads, dim), (dim, dim, length * dim, 1))


class Texts:
    """Where each text's keys lie, found with no wait for the GPU.

    `counts` is transformers' mask. It has the number of real tokens before each place, after some
    negative numbers for the room that is left. Packed texts have one row, and in its count each
    starts a new run.
    """

    def __init__(
        self,
        counts: torch.Tensor,
        offsets: torch.Tensor | None,
        keys: torch.Tensor,
        queries: int,
        run_length: int,
    ) -> None:
        batch, heads, length, _ = keys.shape
        counts, tokens = counts.to(keys.device), torch.arange(length, device=keys.device)
        self.packed = counts.ndim == 1
        self.batch: dict[str, Any] = {"run_length": run_length}
        if self.packed:
            if offsets is None:
                raise ValueError("attention_mask is that of packed texts; expected cu_seq_lens_q")
            offsets = offsets.to(keys.device)
            starts = offsets[:-1, None].long()
            self.batch |= {"seq_lens": offsets.diff().int(), "cu_seqlens": offsets.int()}
            self.token_table = (starts + tokens).int()
            self.first_runs = counts[-queries:][starts.clamp(max=queries - 1)].sub(1) // run_length
            return
        self.rows = torch.arange(batch, device=keys.device)[:, None]
        own = counts[:, -queries - 1 :]
        positions = torch.where(own.diff() > 0, own[:, :-1], -1)
        self.batch |= {"seq_lens": counts[:, -1].int(), "positions": positions.int()}
        places = torch.searchsorted(counts, tokens.repeat(batch, 1), right=True) + counts[:, :1] - 1
        self.token_table = (places + self.rows * (heads * length)).int()

    def queries(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[0] if self.packed else rows

    def pooled_pages(self, pooled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """``[batch, runs, dim]``, which has no pads, as pages and their table."""
        if not self.packed:
            return pooled, self.rows.int()
        table = self.first_runs + torch.arange(pooled.shape[1], device=pooled.device)
        return pooled.transpose(0, 1), table.int()


def blank_calls(
    shape: SparseShape, dtype: torch.dtype, device: torch.device
) -> Iterator[functools.partial[Any]]:
    """A layer's calls for rows and for packed texts, on memory that is never read."""
    heads, kv_heads, head_dim, index_heads, index_dim, run_length, top_k = shape
    new, length = functools.partial(torch.empty, dtype=dtype, device=device), 2 * run_length
    counts = torch.arange(length + 1, device=device)
    for batch, mask in [(2, counts.repeat(2, 1)), (1, counts)]:
        keys = new(batch, kv_heads, length, head_dim)
        texts = Texts(mask, counts[::run_length], keys, length, run_length)
        yield functools.partial(
            plait.select_runs, texts.queries(new(batch, length, index_heads, index_dim)),
            *texts.pooled_pages(new(batch, 2, index_dim)), top_k=top_k, **texts.batch,
        )  # fmt: skip
        q, pages = texts.queries(new(batch, length, heads, head_dim)), pages_of_one_token(keys)
        runs = new(*q.shape[:-2], top_k, dtype=torch.int32)
        yield functools.partial(
            plait.sparse_attention, q, pages, pages, texts.token_table, runs=runs, gate=q,
            **texts.batch,
        )  # fmt: skip
