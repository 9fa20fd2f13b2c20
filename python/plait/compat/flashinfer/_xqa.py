"""Paged attention."""

import sys

from plait import _attention
from plait._native import Tensor
from plait.compat import _shared


def _as_int32(tensor: Tensor, *unsigned: str) -> Tensor:
    """The same bytes as int32, if the dtype is one of those named."""
    if str(tensor.dtype).removeprefix("torch.") not in unsigned:
        return tensor
    torch = sys.modules.get("torch")
    return tensor.view(torch.int32 if torch and isinstance(tensor, torch.Tensor) else "int32")


def _without_beams(name: str, tensor: Tensor, rank: int) -> Tensor:
    if tensor.ndim != rank or tensor.shape[1] != 1:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected {rank} axes, the second a beam width "
            "of 1"
        )
    return tensor[:, 0]


def _draft_mask(mask: Tensor | None, q_seq_len: int) -> Tensor | None:
    if q_seq_len == 1:
        return None
    if not 1 < q_seq_len <= 32:
        raise ValueError(f"q_seq_len is {q_seq_len}; expected 1 to 32")
    if mask is None:
        raise ValueError(f"mask is None; expected one, as q_seq_len is {q_seq_len}")
    words = _as_int32(mask, "uint16", "int16", "uint32") if mask.shape[-1] <= 2 else mask
    if words.shape[-1] != 1:
        raise ValueError(f"mask has shape {list(mask.shape)}; expected rows of two uint16")
    return words[..., 0]


def xqa(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    output: Tensor,
    workspace_buffer: Tensor,
    semaphores: Tensor,
    num_kv_heads: int,
    page_size: int,
    sinks: Tensor | None = None,
    q_scale: float | Tensor = 1.0,
    kv_scale: float | Tensor = 1.0,
    sliding_win_size: int = 0,
    kv_layout: str = "NHD",
    sm_count: int | None = None,
    enable_pdl: bool | None = None,
    rcp_out_scale: float = 1.0,
    q_seq_len: int = 1,
    mask: Tensor | None = None,
    *,
    q_cu_seq_lens: Tensor | None = None,
    k_sf_cache: Tensor | None = None,
    v_sf_cache: Tensor | None = None,
) -> None:
    """`flashinfer.xqa.xqa`.

    plait needs no `semaphores`, and plans for the whole GPU whatever `sm_count` says. As there,
    `rcp_out_scale` applies to an fp8 output only, and `mask` only if `q_seq_len` is above 1.
    """
    _shared.refuse("NVFP4 cache", k_sf_cache=k_sf_cache, v_sf_cache=v_sf_cache)
    stated = (num_kv_heads, page_size) if kv_layout == "HND" else (page_size, num_kv_heads)
    if kv_layout in ("NHD", "HND") and tuple(k_cache.shape[1:3]) != stated:
        raise ValueError(
            f"k_cache has shape {list(k_cache.shape)}; expected num_kv_heads {num_kv_heads} and "
            f"page_size {page_size} in kv_layout {kv_layout!r}"
        )
    draft_mask = _draft_mask(mask, q_seq_len)
    ragged = q_cu_seq_lens is not None
    if not ragged:
        rank = 5 if q_seq_len > 1 else max(q.ndim, 4)
        q, output = _without_beams("q", q, rank), _without_beams("output", output, rank)
        if rank == 5 and q.shape[1] != q_seq_len:
            raise ValueError(f"q has {q.shape[1]} draft tokens; expected q_seq_len, {q_seq_len}")
    if seq_lens.ndim > 1:
        seq_lens = _without_beams("seq_lens", seq_lens, 2)
    quantised = "float8" in str(output.dtype)
    if quantised and not rcp_out_scale > 0:
        raise ValueError(f"rcp_out_scale is {rcp_out_scale}; expected a positive number")
    # As there, a 16-bit cache has no scale.
    kv_scale = kv_scale if k_cache.dtype.itemsize == 1 else 1.0
    _attention.paged_attention(
        q,
        k_cache,
        v_cache,
        page_table,
        _as_int32(seq_lens, "uint32"),
        kv_layout=kv_layout,
        cu_seqlens=_as_int32(q_cu_seq_lens, "uint32") if ragged else None,
        max_query_len=q_seq_len if ragged else None,
        draft_mask=draft_mask,
        q_scale=q_scale,
        k_scale=kv_scale,
        v_scale=kv_scale,
        out_scale=1 / rcp_out_scale if quantised else 1.0,
        sinks=None if sinks is None else sinks.reshape(-1),
        sliding_window=sliding_win_size or None,
        out=output,
        workspace=workspace_buffer,
        enable_pdl=enable_pdl is None or bool(enable_pdl),
    )
