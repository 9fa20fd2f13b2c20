"""Upkeep of state pools."""

from collections.abc import Sequence
from typing import Any

from plait import _native
from plait._native import Tensor, Written, library_for


def reset_states(
    ssm_states: Written | None,
    conv_states: Written | None,
    state_indices: Tensor,
    has_initial_states: Tensor,
    *,
    pad_slot_id: int = -1,
    log: Written | None = None,
    state_scale: Written | None = None,
) -> None:
    """Zeroes the pools' slots of each request that has no initial state, in one launch.

    Args:
        ssm_states: ``[slots, ...]``, of any dtype and strides. One of the pools may be None.
        conv_states: Likewise.
        state_indices: ``[requests]`` slots, int32 or int64.
        has_initial_states: ``[requests]`` flags; a request whose flag is set keeps its slots.
        pad_slot_id: This slot is skipped, like any outside a pool.
        log: That of ``ssm_states``. Those slots' logs are emptied.
        state_scale: That of ``ssm_states``.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    library = library_for(state_indices)
    library.reset_states(
        ssm_states, conv_states, state_indices, has_initial_states, pad_slot_id, log, state_scale
    )


def copy_states(
    pools: Sequence[Written],
    src_indices: Tensor,
    dst_indices: Tensor,
    *,
    conv_pools: Sequence[Written] = (),
    sources: Sequence[Tensor] = (),
    logs: Sequence[Written] = (),
    num_accepted_tokens: Tensor | None = None,
    accepted_token_indices: Tensor | None = None,
    conv_history: int | None = None,
    pad_slot_id: int = -1,
) -> None:
    """Copies each request's source slot to its destination in up to 12 pools, in one launch.

    Args:
        pools: Each ``[slots, ...]``, of any dtype and strides.
        src_indices: ``[requests]`` or ``[requests, columns]`` slots.
        dst_indices: ``[requests]`` slots. None may be a slot that another request reads.
        conv_pools: Each ``[slots, ..., window]``. They read column 0 of ``src_indices``.
        sources: For each of ``pools``, another pool to read instead.
        logs: Those of ``pools``. Each counts as two.
        num_accepted_tokens: ``[requests]``. ``pools`` read column ``count - 1``, and ``conv_pools``
            drop the first ``count - 1`` steps of the window. ``logs`` keep that many drafts.
        accepted_token_indices: ``[requests, T]``; after a tree, which drafts those were.
        conv_history: With those and ``conv_pools``, the number of past inputs in a window.
        pad_slot_id: A copy from or to this slot is skipped, like any outside a pool.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    library = library_for(dst_indices)
    library.copy_states(
        pools, src_indices, dst_indices, conv_pools, sources, logs, num_accepted_tokens,
        accepted_token_indices, conv_history, pad_slot_id,
    )  # fmt: skip


def log_shape(
    recurrence: str,
    heads: int,
    head_dim: int,
    dstate: int,
    groups: int,
    dtype: Any,
    *,
    length: int = 8,
) -> tuple[int, int, int]:
    """The shape of one slot's log, for deferred writes. A log of zeros is empty.

    Args:
        recurrence: ``"mamba2"``, ``"delta_rule"`` or ``"kda"``.
        heads: Of the state. For the delta rule, ``head_dim`` is V, ``dstate`` is K, and ``groups``
            are key heads.
        dtype: PyTorch's or NumPy's, of the step's inputs. The log has it too.
        length: The most tokens that the log holds, up to 16. No step may have more.
    """
    size = getattr(dtype, "itemsize", None)
    if not isinstance(size, int):
        raise TypeError(f"dtype is {dtype!r}; expected a torch.dtype or a numpy.dtype")
    width: int = _native.library.log_width(
        recurrence, heads, head_dim, dstate, groups, size, length
    )
    return groups, 1 + length, width


def flush(
    state: Written,
    log: Written,
    state_batch_indices: Tensor,
    *,
    pad_slot_id: int = -1,
    num_accepted_tokens: Tensor | None = None,
    accepted_token_indices: Tensor | None = None,
    state_scale: Written | None = None,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
) -> None:
    """Folds those slots' logs into their states, which are then ordinary, and empties the logs.

    ``state_batch_indices`` is ``[requests]``. The others are as for the slots' next step.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    library = library_for(state)
    library.flush(
        state, log, state_batch_indices, pad_slot_id, num_accepted_tokens, accepted_token_indices,
        state_scale, rand_seed, philox_rounds,
    )  # fmt: skip
