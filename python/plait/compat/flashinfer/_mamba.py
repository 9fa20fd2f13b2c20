"""The Mamba step."""

from plait import _mamba
from plait._native import Tensor
from plait.compat import _shared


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

    As there, `philox_rounds` means nothing without `rand_seed`.
    """
    _shared.require_own_backend(backend)
    if state_scale is not None and state_scale.ndim == 4 and state_scale.shape[3] == 1:
        state_scale = state_scale[..., 0]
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
        dst_state_batch_indices=dst_state_batch_indices,
        pad_slot_id=pad_slot_id,
        out=out,
        disable_state_update=bool(disable_state_update),
        cu_seqlens=cu_seqlens,
        num_accepted_tokens=num_accepted_tokens,
        intermediate_states_buffer=intermediate_states_buffer,
        intermediate_state_indices=intermediate_state_indices,
        cache_steps=cache_steps,
        state_scale=state_scale,
        intermediate_state_scales=intermediate_state_scales,
        rand_seed=rand_seed,
        philox_rounds=philox_rounds,
        algorithm="simple" if algorithm == "async_horizontal" else algorithm,
    )
