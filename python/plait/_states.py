"""Upkeep of state pools."""

from collections.abc import Sequence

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


def copy_states(
    pools: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    *,
    conv_pools: Sequence[Tensor] = (),
    sources: Sequence[Tensor] = (),
    num_accepted_tokens: Tensor | None = None,
    pad_slot_id: int = -1,
) -> None:
    """Copies each request's source slot to its destination in up to 12 pools, in one launch.

    Args:
        pools: Each ``[slots, ...]``, of any dtype and strides.
        src_indices: ``[requests]`` or ``[requests, columns]`` slots.
        dst_indices: ``[requests]`` slots. None may be a slot that another request reads.
        conv_pools: Each ``[slots, ..., window]``. They read column 0 of ``src_indices``.
        sources: For each of ``pools``, another pool to read instead.
        num_accepted_tokens: ``[requests]``. ``pools`` read column ``count - 1``, and ``conv_pools``
            drop the first ``count - 1`` steps of the window.
        pad_slot_id: A copy from or to this slot is skipped, like any outside a pool.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    library.copy_states(
        pools, src_indices, dst_indices, conv_pools, sources, num_accepted_tokens, pad_slot_id
    )
