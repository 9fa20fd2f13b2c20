"""mamba_ssm 2.3's signatures."""

from plait import _mamba
from plait._native import Tensor
from plait.compat import _dtypes, _shared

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
    """`mamba_ssm.ops.triton.selective_state_update.selective_state_update`.

    If `x`, `B`, `C` and `z` differ in dtype, the step runs on fp32 copies of them.
    """
    if state.ndim == 4 and B.ndim == 2:  # It lets one group go without its axis.
        B, C = B[:, None], C[:, None]
    given_x, mixed = x, _dtypes.differ(x, B, C, z)
    if mixed:
        x, B, C, z = map(_dtypes.widened, (x, B, C, z))
    dt, A, D, dt_bias = _dtypes.mamba_weights(x, dt, A, D, dt_bias)
    out = _mamba.selective_state_update(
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
    return out.to(given_x.dtype) if mixed else out


def _is_captured(tensor: Tensor) -> bool:
    import torch

    eager_on_gpu = tensor.is_cuda and not torch.compiler.is_compiling()
    return bool(eager_on_gpu and torch.cuda.is_current_stream_capturing())


def _cut_into_runs(bounds: Tensor, seq_idx: Tensor) -> tuple[Tensor, Tensor]:
    """Cuts the sequences between `bounds` wherever the packed `seq_idx` changes inside one.

    Returns the runs' offsets, and for each run the sequence that it ends, or -1.
    """
    import torch

    bounds = bounds.long().clamp(0, len(seq_idx))
    tokens = torch.arange(1, len(seq_idx), device=bounds.device)
    # The number of bounds before each token, and the number up to it.
    passed, reached = (torch.searchsorted(bounds, tokens, right=right) for right in (False, True))
    inside = (passed == reached) & (passed > 0) & (passed < len(bounds))
    restarts = inside & (seq_idx[1:] != seq_idx[:-1])
    if _is_captured(bounds):
        # A graph cannot wait for their number, so it has a run for each token, most of them empty.
        cuts = torch.where(restarts, tokens, bounds[-1]).sort().values
    else:
        cuts = tokens[restarts]
    offsets = torch.cat([bounds, cuts]).sort().values
    sequences = torch.arange(len(bounds) - 1, device=bounds.device)
    last_runs = sequences + torch.searchsorted(cuts, bounds[1:])
    return offsets, torch.full_like(offsets[1:], -1).scatter(0, last_runs, sequences)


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

    The result does not depend on `chunk_size`. The state restarts wherever `seq_idx` changes and,
    unlike mamba_ssm's, at each of `cu_seqlens`. Outside a graph, `seq_idx` waits for the GPU.
    `B`, `C` and `z` are rounded to the dtype of `x`.
    """
    import torch

    _shared.require_no_grad(
        x=x, dt=dt, A=A, B=B, C=C, D=D, z=z, dt_bias=dt_bias, initial_states=initial_states
    )
    _shared.require_rank("x", x, "batch", "length", "heads", "head_dim")
    batch, length, heads, head_dim = x.shape
    if seq_idx is not None:
        _shared.require_rank("seq_idx", seq_idx, "batch", "length")
    _shared.require_rows("initial_states", initial_states, "batch", batch)
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("return_varlen_states was given without cu_seqlens; pass both")
    if cu_seqlens is not None:
        _shared.require_offsets("cu_seqlens", cu_seqlens)
        if batch != 1:
            raise ValueError(f"x has batch {batch}; expected 1 with cu_seqlens")

    varlen_dtype = C.dtype
    B, C, z = (_dtypes.converted(tensor, x.dtype) for tensor in (B, C, z))
    dt, A, D, dt_bias = _dtypes.mamba_weights(x, dt, A, D, dt_bias)
    by_token = _shared.packed(batch, length, x=x, dt=dt, B=B, C=C, z=z, seq_idx=seq_idx)
    ids = by_token.pop("seq_idx", None)
    if batch * length == 0:
        ids = None

    offsets = bounds = _shared.row_offsets(batch, length, x) if cu_seqlens is None else cu_seqlens
    states, ended, slots = None, None, {}
    if ids is not None:
        offsets, ended = _cut_into_runs(bounds, ids)
    if initial_states is not None and (ids is not None or cu_seqlens is not None):
        slots = _shared.slots_of_rows(offsets, batch, length)
        if ids is not None:  # There, an initial state belongs to id 0.
            slots["has_initial_state"] &= ids[slots["state_batch_indices"] * length] == 0
    if return_final_states or return_varlen_states:
        states = x.new_empty(len(bounds) - 1, heads, head_dim, B.shape[-1], dtype=torch.float32)
        if ended is None and slots:
            ended = torch.arange(len(states), device=x.device)
        if ended is not None:
            slots["dst_state_batch_indices"] = ended

    out = _mamba.ssd_prefill(
        **by_token,
        **slots,
        A=A,
        D=D,
        dt_bias=dt_bias,
        dt_softplus=bool(dt_softplus),
        dt_limit=dt_limit,
        query_start_loc=offsets,
        initial_states=initial_states,
        final_states=states,
    )
    results = [out.view(x.shape)]
    if states is not None and return_final_states:
        final = states
        if cu_seqlens is not None:  # That of the last sequence with tokens.
            final = states[(cu_seqlens < cu_seqlens[-1].clamp(max=length)).sum(0, True) - 1]
        if ids is not None:  # A negative id is padding, which leaves no state.
            final.masked_fill_(ids[length - 1 :: length, None, None, None] < 0, 0)
        results.append(final)
    if states is not None and return_varlen_states:
        results.append(states.to(varlen_dtype))
    return results[0] if len(results) == 1 else tuple(results)
