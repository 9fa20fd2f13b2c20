"""The Mamba step."""

from plait import _mamba
from plait._native import Tensor
from plait.compat import _dtypes, _shared


def _first_rows(table: Tensor | None, batch: int) -> Tensor:
    """FlashInfer takes tables that are longer than the batch."""
    return table[:batch] if table is not None and table.ndim > 0 and len(table) > batch else table


def _without_empty_sequences(destinations: Tensor, cu_seqlens: Tensor) -> Tensor:
    """plait's step would pass their states on. With a column for each token, it writes none."""
    batch = len(cu_seqlens) - 1
    if tuple(destinations.shape) not in ((batch,), (batch, 1)):
        return destinations
    return (destinations.reshape(batch) + 1) * (cu_seqlens[1:] > cu_seqlens[:-1]) - 1


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    state_scale: Tensor | None = None,
    out: Tensor | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    intermediate_state_scales: Tensor | None = None,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
    cache_steps: int = 0,
    algorithm: str = "auto",
    dst_state_batch_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`flashinfer.mamba.selective_state_update`.

    As there, `philox_rounds` means nothing without `rand_seed`, and a sequence that reads
    `pad_slot_id` gets the output of a zero state.
    """
    _shared.require_own_backend(backend)
    if state_scale is not None and state_scale.ndim == 4 and state_scale.shape[3] == 1:
        state_scale = state_scale[..., 0]
    if state.ndim == 4 and B.ndim == 2:  # It lets one group go without its axis.
        B, C = B[:, None], C[:, None]
    if algorithm == "async_horizontal":
        algorithm = "simple"
    if algorithm in ("vertical", "horizontal") and not (state_scale is None and rand_seed is None):
        algorithm = "simple"  # The only one of plait's that takes those.

    batch = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    sources, destinations, accepted = (
        _first_rows(table, batch)
        for table in (state_batch_indices, dst_state_batch_indices, num_accepted_tokens)
    )
    if accepted is not None and sources is not None and sources.ndim == 1:
        sources = sources[:, None]
    # With snapshots too it is no call of FlashInfer's, and follows plait's rules.
    if destinations is not None and cu_seqlens is not None and intermediate_states_buffer is None:
        destinations = _without_empty_sequences(destinations, cu_seqlens)
    dt, A, D, dt_bias = _dtypes.mamba_weights(x, dt, A, D, dt_bias)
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
        state_batch_indices=sources,
        dst_state_batch_indices=destinations,
        pad_slot_id=pad_slot_id,
        pad_reads_zero=True,
        out=out,
        disable_state_update=bool(disable_state_update),
        cu_seqlens=cu_seqlens,
        num_accepted_tokens=accepted,
        # For a fixed number of tokens, cache_steps only repeats the buffer's shape.
        cache_steps=0 if cu_seqlens is None else cache_steps,
        intermediate_states_buffer=intermediate_states_buffer,
        intermediate_state_indices=intermediate_state_indices,
        state_scale=state_scale,
        intermediate_state_scales=intermediate_state_scales,
        rand_seed=rand_seed,
        philox_rounds=philox_rounds,
        algorithm=algorithm,
    )
