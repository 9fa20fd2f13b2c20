# Written by `python -m api` from api/operations. Edit those, not this.
"""The short causal convolution."""

from plait._dispatch import library_for
from plait._native import Tensor, Written
from plait._outputs import empty_like, new_workspace


def causal_conv1d_update(
    x: Tensor,
    conv_state: Written,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    history: int | None = None,
    out: Written | None = None,
    state_batch_indices: Tensor | None = None,
    dst_state_batch_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    disable_state_update: bool = False,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    accepted_token_indices: Tensor | None = None,
    intermediate_states_buffer: Written | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int = 0,
    retrieve_parent_token: Tensor | None = None,
    enable_pdl: bool = False,
    early_state_load: bool = False,
    algorithm: str = "auto",
) -> Tensor:
    """One step of the convolution, or up to 16 draft tokens per sequence.

    With drafts, `conv_state` does not record where its window is: `num_accepted_tokens` says so.
    Give a count to every step or to none, and 1 after a prefill or `copy_states`. Repeat it after
    `flush` or a step of no tokens, which leave the window where it is. Before a prefill or a step
    without a count, move the window with `copy_states`. A `Pool` has none of these rules.

    A table of slots is read at column 0.

    Args:
        x: `[batch, channels]`, `[batch, channels, T]`, or with `cu_seqlens` `[tokens, channels]`.
        conv_state: `[slots, channels, columns]`, updated in place.
        weight: `[channels, conv width]`, oldest input first.
        bias: `[channels]`.
        activation: "silu", or none.
        history: How many of a convolution state's first columns are past inputs. By default one
            fewer than the width.
        out: Shaped like `x`, and may be `x`. Allocated if absent.
        state_batch_indices: The slot that each sequence reads, `[batch]` or `[batch, columns]`. By
            default sequence i reads slot i.
        dst_state_batch_indices: `[batch]` slots for the final states, or `[batch, columns]` slots
            for the state after each token. By default the final state replaces the one read.
        pad_slot_id: A sequence that reads this slot, or one outside the pool, changes no state and
            outputs zeros. Such a destination is skipped.
        disable_state_update: Writes no slot.
        cu_seqlens: `[batch + 1]` offsets of packed sequences.
        num_accepted_tokens: `[batch]`; the window starts at column `count - 1`. The state then
            keeps every new token, and needs `T - 1` more columns.
        accepted_token_indices: `[batch, T]`; after a tree, which tokens were accepted.
        intermediate_states_buffer: `[rows, steps, channels, history]`; receives the window after
            each token.
        intermediate_state_indices: `[batch]` rows of that buffer. By default, the slots read.
        cache_steps: The most tokens that a sequence has, or 0 if not known.
        retrieve_parent_token: `[batch, T]`; the earlier token whose state each token continues.
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).
        early_state_load: With `enable_pdl`, reads the slots and states before that kernel ends. No
            kernel that may still be running may write those, the log, the scales or what says which
            tokens were accepted.
        algorithm: "auto" or "simple".

    Returns:
        `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_like("x", x, same_order=True)
    library = library_for(out, x, conv_state, weight, bias)
    library.causal_conv1d_update(
        x, conv_state, weight, bias, activation, history, out, state_batch_indices,
        dst_state_batch_indices, pad_slot_id, disable_state_update, cu_seqlens, num_accepted_tokens,
        accepted_token_indices, intermediate_states_buffer, intermediate_state_indices, cache_steps,
        retrieve_parent_token, enable_pdl, early_state_load, algorithm,
    )  # fmt: skip
    return out


def causal_conv1d_prefill(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    history: int | None = None,
    query_start_loc: Tensor | None = None,
    initial_states: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    final_states: Written | None = None,
    state_batch_indices: Tensor | None = None,
    dst_state_batch_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    checkpoint_states: Written | None = None,
    enable_pdl: bool = False,
    out: Written | None = None,
    workspace: Written | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """The convolution of `causal_conv1d_update` over sequences of any length.

    A state is `[channels, columns]`.

    Args:
        x: `[tokens, channels]`, or without `query_start_loc` also `[sequences, length, channels]`.
        weight: `[channels, conv width]`, oldest input first.
        bias: `[channels]`.
        activation: "silu", or none.
        history: How many of a convolution state's first columns are past inputs. By default one
            fewer than the width.
        query_start_loc: `[sequences + 1]` offsets. By default all tokens are one sequence.
        initial_states: `[sequences or slots]`, then one state's axes. By default zero.
        has_initial_state: `[sequences]` flags. A sequence without one starts from zero, and its
            slot is not read.
        final_states: Shaped like `initial_states`, and may be it. If its steps have a log, empty
            that first: with `flush`, or for a new request with `reset_states`.
        state_batch_indices: `[sequences]` slots of both. By default sequence i has row i.
        dst_state_batch_indices: `[sequences]` slots of `final_states`, if they differ.
        pad_slot_id: A sequence that reads this slot, or one outside the pool, changes no state and
            outputs zeros. Such a destination is skipped.
        checkpoint_offsets: `[sequences]` or `[sequences, checkpoints]`. The state after that many
            of the sequence's tokens is kept; 0 means none, and more than it has means all.
        checkpoint_indices: Shaped like `checkpoint_offsets`; the slot for each.
        checkpoint_states: The pool of those slots. By default `final_states`.
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).
        out: Shaped like `x`, and may be `x`. Allocated if absent.
        workspace: uint8, of at least the plan's `workspace_bytes`; it may hold anything. Allocated
            if absent and needed.
        algorithm: "auto", or "tiled" on a GPU and "simple" on the CPU.

    Returns:
        `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_like("x", x, same_order=True)
    library = library_for(out, x, weight, bias, initial_states)
    lacking = library.causal_conv1d_prefill(
        x, weight, bias, activation, history, query_start_loc, initial_states, has_initial_state,
        final_states, state_batch_indices, dst_state_batch_indices, pad_slot_id, checkpoint_offsets,
        checkpoint_indices, checkpoint_states, out, workspace, enable_pdl, algorithm,
    )  # fmt: skip
    if lacking:
        workspace = new_workspace(out, lacking)
        library.causal_conv1d_prefill(
            x, weight, bias, activation, history, query_start_loc, initial_states,
            has_initial_state, final_states, state_batch_indices, dst_state_batch_indices,
            pad_slot_id, checkpoint_offsets, checkpoint_indices, checkpoint_states, out, workspace,
            enable_pdl, algorithm,
        )  # fmt: skip
    return out
