"""mamba_ssm 2.3's signatures."""

from plait import _mamba
from plait._native import Tensor
from plait.compat import _shared

__all__ = ["mamba_chunk_scan_combined", "selective_state_update"]


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """`mamba_ssm.ops.triton.selective_state_update.selective_state_update`."""
    if state.ndim == 4 and B.ndim == 2:  # It lets one group go without its axis.
        B, C = B[:, None], C[:, None]
    return _mamba.selective_state_update(
        state,
        x,
        dt,
        A,
        B,
        C,
        D,
        z=z,
        dt_bias=dt_bias,
        dt_softplus=bool(dt_softplus),
        state_batch_indices=state_batch_indices,
    )


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """`mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined`, forward only, for PyTorch.

    The result does not depend on `chunk_size`. `seq_idx` without `cu_seqlens` waits for the GPU.
    """
    import torch

    constants = {"A": A, "D": D, "dt_bias": dt_bias}
    _shared.require_no_grad(x=x, dt=dt, B=B, C=C, z=z, initial_states=initial_states, **constants)
    _shared.require_rank("x", x, "batch", "length", "heads", "head_dim")
    batch, length, heads, head_dim = x.shape
    by_token = _shared.packed(batch, length, x=x, dt=dt, B=B, C=C, z=z, seq_idx=seq_idx)
    by_token.pop("seq_idx", None)
    if initial_states is not None and len(initial_states) != batch:
        raise ValueError(f"initial_states has {len(initial_states)} rows; expected batch={batch}")
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("return_varlen_states was given without cu_seqlens; pass both")
    if cu_seqlens is not None and batch != 1:
        raise ValueError(f"x has batch {batch}; expected 1 with cu_seqlens")

    row_bounds = _shared.row_offsets(batch, length, x)
    offsets, slots = row_bounds, {}
    if cu_seqlens is not None or (seq_idx is not None and length > 0):
        offsets = _shared.starts_of_runs(seq_idx) if cu_seqlens is None else cu_seqlens
        if initial_states is not None:
            slots = _shared.slots_of_rows(offsets, batch, length)
            slots["dst_state_batch_indices"] = torch.arange(len(offsets) - 1, device=x.device)
    states = None
    if return_final_states or return_varlen_states or slots:
        states = x.new_empty(len(offsets) - 1, heads, head_dim, B.shape[-1], dtype=torch.float32)

    out = _mamba.ssd_prefill(
        **by_token,
        **constants,
        **slots,
        dt_softplus=bool(dt_softplus),
        dt_limit=dt_limit,
        query_start_loc=offsets,
        initial_states=initial_states,
        final_states=states,
    )
    results = [out.view(x.shape)]
    if states is not None and return_final_states:
        one_each = offsets is row_bounds
        results.append(
            states if one_each else states[torch.searchsorted(offsets, row_bounds[1:]) - 1]
        )
    if states is not None and return_varlen_states:
        results.append(states.to(C.dtype))
    return results[0] if len(results) == 1 else tuple(results)
