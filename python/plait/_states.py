# Written by `python -m api` from api/operations. Edit those, not this.
"""Upkeep of state pools."""

from collections.abc import Sequence

from plait._dispatch import library_for
from plait._native import Tensor, Written


def reset_states(
    ssm_states: Written | None,
    conv_states: Written | None,
    state_indices: Tensor,
    has_initial_states: Tensor,
    *,
    pad_slot_id: int = -1,
    log: Written | None = None,
    state_scale: Written | None = None,
    algorithm: str = "auto",
    enable_pdl: bool = False,
) -> None:
    """Zeroes the pools' slots of each request that has no initial state, in one launch.

    Args:
        ssm_states: `[slots, ...]`, of any dtype and strides.
        conv_states: Likewise. One of the two may be absent.
        state_indices: `[requests]` slots, int32 or int64.
        has_initial_states: `[requests]` flags; a request whose flag is set keeps its slots.
        pad_slot_id: This slot is skipped, like any outside a pool.
        log: That of `ssm_states`. Those slots' logs are emptied.
        state_scale: `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state.
        algorithm: "auto" or "simple".
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    library = library_for(state_indices)
    library.reset_states(
        ssm_states, conv_states, state_indices, has_initial_states, pad_slot_id, log, state_scale,
        algorithm, enable_pdl,
    )  # fmt: skip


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
    algorithm: str = "auto",
    enable_pdl: bool = False,
) -> None:
    """Copies each request's source slot to its destination in up to 12 pools, in one launch.

    A destination keeps its old log unless that is in `logs`. With `sources`, empty it with
    `reset_states` first. A copy with `num_accepted_tokens` spends the count, so the destination's
    next step takes 1.

    Args:
        pools: Each `[slots, ...]`, of any dtype and strides.
        src_indices: `[requests]` or `[requests, columns]` slots.
        dst_indices: `[requests]` slots. None may be a slot that another request reads.
        conv_pools: Each `[slots, ..., window]`. They read column 0 of `src_indices`.
        sources: For each of `pools`, another pool to read instead.
        logs: Those of `pools`. Each counts as two.
        num_accepted_tokens: `[requests]`. `pools` read column `count - 1`, and `conv_pools` drop
            the first `count - 1` steps of the window. `logs` keep that many drafts.
        accepted_token_indices: `[batch, T]`; after a tree, which tokens were accepted.
        conv_history: With those and `conv_pools`, the number of past inputs in a window.
        pad_slot_id: This slot is skipped, like any outside a pool.
        algorithm: "auto" or "simple".
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    library = library_for(src_indices)
    library.copy_states(
        pools, src_indices, dst_indices, conv_pools, sources, logs, num_accepted_tokens,
        accepted_token_indices, conv_history, pad_slot_id, algorithm, enable_pdl,
    )  # fmt: skip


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
    algorithm: str = "auto",
    enable_pdl: bool = False,
) -> None:
    """Folds those slots' logs into their states, which are then ordinary, and empties the logs.

    It moves no convolution window. After drafts, give the next step the same count; or before a
    prefill, `copy_states` each slot of `conv_pools` onto itself with that count. For one call over
    many layers, stack them as more heads and groups, or as more slots.

    Args:
        state: `[slots, heads, head_dim, dstate]`.
        log: That of `state`.
        state_batch_indices: `[requests]` slots.
        pad_slot_id: This slot is skipped, like any outside a pool.
        num_accepted_tokens: `[requests]`, as for the slots' next step.
        accepted_token_indices: `[batch, T]`; after a tree, which tokens were accepted.
        state_scale: `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state.
        rand_seed: One int64. With it, states are rounded at random, so that errors do not add up.
        philox_rounds: Of the generator for that.
        algorithm: "auto" or "simple".
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    library = library_for(state)
    library.flush(
        state, log, state_batch_indices, pad_slot_id, num_accepted_tokens, accepted_token_indices,
        state_scale, rand_seed, philox_rounds, algorithm, enable_pdl,
    )  # fmt: skip
