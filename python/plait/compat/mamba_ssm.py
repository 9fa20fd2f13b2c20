"""mamba_ssm 2.3's signatures."""

from plait import _mamba
from plait._native import Tensor

__all__ = ["selective_state_update"]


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
