"""The calls for vLLM's sparse attention. It imports no vLLM, so that kernels can be listed."""

import functools
from typing import Any

import torch

import plait
from plait.integrations.vllm._layout import attention_cache
from plait.models.shapes import SparseShape

Call = functools.partial[Any]


def batch_of(metadata: Any, page_table: torch.Tensor) -> dict[str, Any]:
    """From an indexer's metadata. These are the runner's buffers, so a replay sees each batch."""
    rows = len(metadata.query_start_loc) - 1
    return {
        "page_table": page_table[:rows],
        "seq_lens": metadata.seq_lens[:rows],
        "cu_seqlens": metadata.query_start_loc,
        "max_query_len": max(metadata.max_query_len, 1),
    }


def blank_calls(
    shape: SparseShape, cache: torch.dtype, index_cache: torch.dtype, page_size: int = 64
) -> list[Call]:
    """A layer's select, its attend, and a draft model's attend, on memory that is never read.

    Queries have their cache's dtype.
    """
    rows, new = 2, functools.partial(torch.empty, device="cpu")
    heads, kv_heads, head_dim, index_heads, index_dim, run_length, top_k = shape
    indices, scale = functools.partial(new, dtype=torch.int32), new((), dtype=torch.float32)
    batch: dict[str, Any] = {"page_table": indices(rows, rows), "seq_lens": indices(rows)}
    batch |= {"cu_seqlens": indices(rows + 1), "run_length": run_length}
    select = functools.partial(
        plait.select_runs, new(rows, index_heads, index_dim, dtype=index_cache),
        new(rows, page_size, index_dim, dtype=index_cache), top_k=top_k, **batch,
    )  # fmt: skip
    pages = new(rows, kv_heads, page_size * run_length, 2 * head_dim, dtype=cache)
    attend = functools.partial(
        plait.sparse_attention, new(rows, heads, head_dim, dtype=cache), runs=indices(rows, top_k),
        gate=new(rows, heads, head_dim, dtype=torch.bfloat16),
        **attention_cache(pages, scale, scale), **batch,
    )  # fmt: skip
    return [select, attend, functools.partial(attend, positions=indices(rows).long())]
