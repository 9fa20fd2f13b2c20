"""The short causal convolution."""

from plait._native import Tensor, Written, empty_like, library_for, new_workspace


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
) -> Tensor:
    """One step of the convolution, or up to 16 draft tokens per sequence. Returns the output.

    The options for slots and drafts are those of `selective_state_update`, but that a table of
    slots is read at column 0.

    Args:
        x: ``[batch, channels]``, ``[batch, channels, T]``, or with ``cu_seqlens``
            ``[tokens, channels]``.
        conv_state: ``[slots, channels, columns]``, updated in place.
        weight: ``[channels, width]``, oldest input first.
        bias: ``[channels]``.
        activation: "silu" or None.
        history: How many of a state's first columns are past inputs. By default ``width - 1``.
        out: Shaped like ``x``, and may be ``x``. Allocated if absent.
        num_accepted_tokens: ``[batch]``; the window starts at column ``count - 1``. The state then
            keeps every new token, and needs ``T - 1`` more columns.
        intermediate_states_buffer: ``[rows, steps, channels, history]``; receives the window after
            each token.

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
        retrieve_parent_token, enable_pdl, early_state_load,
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
    out: Written | None = None,
    workspace: Written | None = None,
) -> Tensor:
    """The convolution of `causal_conv1d_update` over sequences of any length. Returns the output.

    The options for offsets, states and checkpoints are those of `ssd_prefill`. States are
    ``[sequences or slots, channels, columns]``.

    Args:
        x: ``[tokens, channels]``, or without ``query_start_loc`` also
            ``[sequences, length, channels]``.
        out: Shaped like ``x``, and may be ``x``. Allocated if absent, in the memory order of ``x``.
        workspace: uint8. A GPU needs one only if ``out`` is ``x``. Allocated if absent and needed.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_like("x", x, same_order=True)
    arguments = (
        x, weight, bias, activation, history, query_start_loc, initial_states, has_initial_state,
        final_states, state_batch_indices, dst_state_batch_indices, pad_slot_id, checkpoint_offsets,
        checkpoint_indices, checkpoint_states, out,
    )  # fmt: skip
    library = library_for(out, x, weight, bias, initial_states)
    if lacking := library.causal_conv1d_prefill(*arguments, workspace):
        library.causal_conv1d_prefill(*arguments, new_workspace(x, lacking))
    return out
