# Written by `python -m api` from api/operations. Edit those, not this.
"""Attention over a paged cache."""

from plait._dispatch import library_for
from plait._native import Tensor, Written
from plait._outputs import empty_like, new_workspace


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    kv_layout: str = "NHD",
    cu_seqlens: Tensor | None = None,
    max_query_len: int | None = None,
    draft_mask: Tensor | None = None,
    softmax_scale: float | None = None,
    q_scale: float | Tensor = 1.0,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    out_scale: float | Tensor = 1.0,
    sinks: Tensor | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    out: Written | None = None,
    lse: Written | None = None,
    workspace: Written | None = None,
    algorithm: str = "auto",
    enable_pdl: bool = False,
) -> Tensor:
    """Causal attention of each sequence's last tokens over its cache.

    Decodes, draft tokens and prefill chunks can share a call. The query tokens' own keys and values
    must be in the cache already; see `append_kv`.

    Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. A scale is what a stored
    value is multiplied by to give the real one: a number, or a float32 tensor that broadcasts to
    `[batch, kv_heads]`.

    Args:
        q: `[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3.
        k_cache: `[pages, page_size, kv_heads, head_dim]` in bf16, fp16, fp8 e4m3 or int8.
        v_cache: Like `k_cache`.
        page_table: `[batch, columns]`; each sequence's pages, in order.
        seq_lens: `[batch]`; each sequence's keys, those of its query tokens included.
        kv_layout: "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`.
        cu_seqlens: `[batch + 1]` offsets of packed tokens.
        max_query_len: With `cu_seqlens`, the most tokens that a sequence has. It only picks the
            fastest kernel. By default, what is left if all other sequences have one token.
        draft_mask: int32 `[...]`. Bit j says whether the token sees its sequence's query token j. A
            packed sequence of more than 32 tokens ignores it, and is causal.
        softmax_scale: Of the logits. By default `head_dim ** -0.5`.
        q_scale: Of `q`.
        k_scale: Of `k_cache`.
        v_scale: Of `v_cache`.
        out_scale: Of `out`, so the result is divided by it.
        sinks: `[heads]`; a logit that joins each row's denominator.
        sliding_window: The most keys that a token sees, its own included.
        soft_cap: Turns each key's logit x into `soft_cap * tanh(x / soft_cap)`.
        out: Shaped like `q`, in any of its three dtypes, and may be `q`. By default in the dtype of
            `q`, or in bf16 for fp8. Allocated if absent.
        lse: float32 `[..., heads]`; receives the natural log of each row's denominator.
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
        out = empty_like("q", q)
    library = library_for(out, q, k_cache, v_cache, q_scale, k_scale, v_scale, out_scale, sinks)
    lacking = library.paged_attention(
        q, k_cache, v_cache, page_table, seq_lens, kv_layout, cu_seqlens, max_query_len, draft_mask,
        softmax_scale, q_scale, k_scale, v_scale, out_scale, sinks, sliding_window, soft_cap, out,
        lse, algorithm, enable_pdl, workspace,
    )  # fmt: skip
    if lacking:
        workspace = new_workspace(out, lacking)
        library.paged_attention(
            q, k_cache, v_cache, page_table, seq_lens, kv_layout, cu_seqlens, max_query_len,
            draft_mask, softmax_scale, q_scale, k_scale, v_scale, out_scale, sinks, sliding_window,
            soft_cap, out, lse, algorithm, enable_pdl, workspace,
        )  # fmt: skip
    return out


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Written,
    v_cache: Written,
    page_table: Tensor | None = None,
    seq_lens: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    pad_slot_id: int = -1,
    kv_layout: str = "NHD",
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    enable_pdl: bool = False,
    algorithm: str = "auto",
) -> None:
    """Writes new tokens' keys and values into their pages, rounded to the cache's dtype.

    Say where either with the `page_table`, `seq_lens` and `cu_seqlens` of the `paged_attention`
    call that follows, or with `slot_mapping`.

    Args:
        k: `[..., kv_heads, head_dim]` in bf16 or fp16, with a query's leading axes.
        v: Like `k`.
        k_cache: As for `paged_attention`; updated in place.
        v_cache: Like `k_cache`.
        page_table: `[batch, columns]`.
        seq_lens: `[batch]`, the new tokens included.
        cu_seqlens: `[batch + 1]` offsets of packed tokens.
        slot_mapping: `[...]`; each token's `page * page_size + place in the page`.
        pad_slot_id: A token with this slot, or one outside the cache, is skipped.
        kv_layout: "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`.
        k_scale: What `k` is divided by: a number, or a float32 tensor that broadcasts to
            `[kv_heads]`. 8-bit caches saturate.
        v_scale: Likewise, for `v`.
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).
        algorithm: "auto" or "simple".

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    library = library_for(k, k, v, k_scale, v_scale)
    library.append_kv(
        k, v, k_cache, v_cache, page_table, seq_lens, cu_seqlens, slot_mapping, pad_slot_id,
        kv_layout, k_scale, v_scale, enable_pdl, algorithm,
    )  # fmt: skip
