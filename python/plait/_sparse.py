# Written by `python -m api` from api/operations. Edit those, not this.
"""Attention over runs of tokens that an indexer picks."""

from plait._dispatch import library_for
from plait._native import Tensor, Written
from plait._outputs import empty_runs, empty_values, new_workspace


def select_runs(
    q: Tensor,
    k_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    run_length: int,
    top_k: int,
    cu_seqlens: Tensor | None = None,
    max_query_len: int | None = None,
    positions: Tensor | None = None,
    out: Written | None = None,
    workspace: Written | None = None,
    algorithm: str = "auto",
    enable_pdl: bool = False,
) -> Tensor:
    """Picks the runs of tokens that each query is to attend to in `sparse_attention`.

    A run's score is the sum over heads of `relu(q . k)`, with the run's pooled key. A query gets
    the `top_k` best of the complete runs up to its position. Of equal scores, the earlier run wins.

    Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`.

    Args:
        q: `[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3; the indexer's queries.
        k_cache: `[pages, page_size, head_dim]` in the dtype of `q`; a key for each run.
        page_table: `[batch, columns]`; each sequence's pages, in order.
        seq_lens: `[batch]`; each sequence's tokens, its query tokens included.
        run_length: The tokens in a run, from 1 to 64.
        top_k: The most runs that a query gets.
        cu_seqlens: `[batch + 1]` offsets of packed tokens.
        max_query_len: With `cu_seqlens`, the most tokens that a sequence has. It only picks the
            fastest kernel. By default, what is left if all other sequences have one token.
        positions: `[...]`; the last token that each query may see, or -1 for none. By default the
            queries are their sequence's last tokens.
        out: int32 `[..., top_k]`; receives the runs in ascending order, and then -1. Allocated if
            absent.
        workspace: uint8, of at least the plan's `workspace_bytes`; it may hold anything. Allocated
            if absent and needed.
        algorithm: "auto" or "portable".
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).

    Returns:
        `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_runs(q, top_k)
    library = library_for(out, q, k_cache)
    lacking = library.select_runs(
        q, k_cache, page_table, seq_lens, run_length, top_k, cu_seqlens, max_query_len, positions,
        out, workspace, algorithm, enable_pdl,
    )  # fmt: skip
    if lacking:
        workspace = new_workspace(out, lacking)
        library.select_runs(
            q, k_cache, page_table, seq_lens, run_length, top_k, cu_seqlens, max_query_len,
            positions, out, workspace, algorithm, enable_pdl,
        )  # fmt: skip
    return out


def sparse_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    runs: Tensor,
    *,
    run_length: int,
    gate: Tensor | None = None,
    kv_layout: str = "NHD",
    cu_seqlens: Tensor | None = None,
    max_query_len: int | None = None,
    positions: Tensor | None = None,
    softmax_scale: float | None = None,
    q_scale: float | Tensor = 1.0,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    out: Written | None = None,
    workspace: Written | None = None,
    algorithm: str = "auto",
    enable_pdl: bool = False,
) -> Tensor:
    """Attention of each query over its own runs of a paged cache, and its unfinished last run.

    Decodes, draft tokens and prefill chunks can share a call. The query tokens' own keys and values
    must be in the cache already; see `append_kv`.

    Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. A scale is what a stored
    value is multiplied by to give the real one: a number, or a float32 tensor that broadcasts to
    `[batch, kv_heads]`.

    Args:
        q: `[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3.
        k_cache: `[pages, page_size, kv_heads, head_dim]` in bf16, fp16, fp8 e4m3 or int8.
        v_cache: Like `k_cache`, with a last axis of `value_dim`.
        page_table: `[batch, columns]`; each sequence's pages, in order.
        seq_lens: `[batch]`; each sequence's tokens, its query tokens included.
        runs: `[..., top_k]`, in any order. Run r starts at token `r * run_length`. One that is
            negative, repeated or past the query's position adds nothing.
        run_length: The tokens in a run, from 1 to 64.
        gate: Shaped like `out`, in bf16 or fp16. The result is multiplied by its sigmoid.
        kv_layout: "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`.
        cu_seqlens: `[batch + 1]` offsets of packed tokens.
        max_query_len: With `cu_seqlens`, the most tokens that a sequence has. It only picks the
            fastest kernel. By default, what is left if all other sequences have one token.
        positions: `[...]`; the last token that each query may see, or -1 for none. By default the
            queries are their sequence's last tokens.
        softmax_scale: Of the logits. By default `head_dim ** -0.5`.
        q_scale: Of `q`.
        k_scale: Of `k_cache`.
        v_scale: Of `v_cache`.
        out: `[..., heads, value_dim]` in bf16 or fp16. By default in the dtype of `q`, or in bf16
            for fp8. Allocated if absent.
        workspace: uint8, of at least the plan's `workspace_bytes`; it may hold anything. Allocated
            if absent and needed.
        algorithm: "auto", "hopper" or "portable".
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).

    Returns:
        `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_values(q, v_cache)
    library = library_for(out, q, k_cache, v_cache, gate, q_scale, k_scale, v_scale)
    lacking = library.sparse_attention(
        q, k_cache, v_cache, page_table, seq_lens, runs, run_length, gate, kv_layout, cu_seqlens,
        max_query_len, positions, softmax_scale, q_scale, k_scale, v_scale, out, workspace,
        algorithm, enable_pdl,
    )  # fmt: skip
    if lacking:
        workspace = new_workspace(out, lacking)
        library.sparse_attention(
            q, k_cache, v_cache, page_table, seq_lens, runs, run_length, gate, kv_layout,
            cu_seqlens, max_query_len, positions, softmax_scale, q_scale, k_scale, v_scale, out,
            workspace, algorithm, enable_pdl,
        )  # fmt: skip
    return out
