"""Upkeep of state pools."""

from plait._native import Tensor, library


def reset_states(
    ssm_states: Tensor | None,
    conv_states: Tensor | None,
    state_indices: Tensor,
    has_initial_states: Tensor,
    *,
    pad_slot_id: int = -1,
) -> None:
    """Zeroes both pools' slots of each request that has no initial state, in one launch.

    Args:
        ssm_states: ``[slots, ...]``, of any dtype and strides. One of the pools may be None.
        conv_states: Likewise.
        state_indices: ``[requests]`` slots, int32 or int64.
        has_initial_states: ``[requests]`` flags; a request whose flag is set keeps its slots.
        pad_slot_id: This slot is skipped, like any outside a pool.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    library.reset_states(ssm_states, conv_states, state_indices, has_initial_states, pad_slot_id)
