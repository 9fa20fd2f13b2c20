# Written by `python -m api` from api/operations. Edit those, not this.
"""Gated DeltaNet and KDA."""

from plait._dispatch import library_for
from plait._native import Tensor, Written
from plait._outputs import empty_like, empty_rows, new_workspace


def gated_delta_rule_update(
    state: Written,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    alpha: Tensor | None = None,
    log_alpha: Tensor | None = None,
    a: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta: Tensor | None = None,
    b: Tensor | None = None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    use_qk_l2norm: bool = False,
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
    log: Written | None = None,
    state_scale: Written | None = None,
    intermediate_state_scales: Written | None = None,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
    algorithm: str = "auto",
) -> Tensor:
    """One decode step, or up to 16 draft tokens per sequence.

    For each token and value head, in fp32:

        S = S * alpha
        S += beta * (v - S @ k) * k.T
        o = S @ (scale * q)

    Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`.

    Args:
        state: `[slots, heads, value_dim, key_dim]`, updated in place. Either of its last two axes
            may be the contiguous one.
        q: `[..., key_heads, key_dim]`.
        k: Shaped like `q`.
        v: `[..., heads, value_dim]`.
        alpha: `[..., heads]`, or for KDA `[..., heads, key_dim]`. By default 1.
        log_alpha: In place of `alpha`.
        a: In place of `alpha`, whose log is then `-exp(A_log) * softplus(a + dt_bias)`.
        A_log: `[heads]`.
        dt_bias: `[heads]`, or for KDA also `[heads, key_dim]`.
        lower_bound: Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
        beta: `[..., heads]`. By default 1.
        b: In place of `beta`, which is then `beta_scale * sigmoid(b)`.
        beta_scale: Multiplies `sigmoid(b)`.
        scale: Of q. By default `key_dim ** -0.5`.
        use_qk_l2norm: Divides q and k by the root of 1e-6 plus their sum of squares.
        out: Shaped like `v`, and may be `v`. Allocated if absent.
        state_batch_indices: The slot that each sequence reads, `[batch]` or `[batch, columns]`. By
            default sequence i reads slot i.
        dst_state_batch_indices: `[batch]` slots for the final states, or `[batch, columns]` slots
            for the state after each token. By default the final state replaces the one read.
        pad_slot_id: A sequence that reads this slot, or one outside the pool, changes no state and
            outputs zeros. Such a destination is skipped.
        disable_state_update: Writes no slot.
        cu_seqlens: `[batch + 1]` offsets of packed sequences.
        num_accepted_tokens: `[batch]`; picks column `count - 1` of `state_batch_indices`, or with
            `log` keeps that many of the last step's tokens, even if this step has none.
        accepted_token_indices: `[batch, T]`; after a tree, which tokens were accepted.
        intermediate_states_buffer: `[rows, steps]`, then one state's axes; receives the state after
            each token.
        intermediate_state_indices: `[batch]` rows of that buffer. By default, the slots read.
        cache_steps: The most tokens that a sequence has, or 0 if not known.
        retrieve_parent_token: `[batch, T]`; the earlier token whose state each token continues.
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).
        early_state_load: With `enable_pdl`, reads the slots and states before that kernel ends. No
            kernel that may still be running may write those, the log, the scales or what says which
            tokens were accepted.
        log: `[slots]`, then `log_shape`, in the inputs' dtype. Tokens are appended to it, and
            `state` is written only when it is full. Calls that are not given it cannot know:
            `flush` before one reads the slot, and `reset_states` with it before one replaces it.
        state_scale: `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state.
        intermediate_state_scales: The same for `intermediate_states_buffer`.
        rand_seed: One int64. With it, states are rounded at random, so that errors do not add up.
        philox_rounds: Of the generator for that.
        algorithm: "auto" or "simple".

    Returns:
        `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_like("v", v)
    library = library_for(out, state, q, k, v, alpha, log_alpha, a, A_log, dt_bias, beta, b)
    first = (
        state, q, k, v, alpha, log_alpha, a, A_log, dt_bias, lower_bound, beta, b, beta_scale,
        scale, use_qk_l2norm, out, state_batch_indices, dst_state_batch_indices, pad_slot_id,
        disable_state_update, cu_seqlens, num_accepted_tokens, accepted_token_indices,
        intermediate_states_buffer, intermediate_state_indices, cache_steps, retrieve_parent_token,
        enable_pdl, early_state_load, log,
    )  # fmt: skip
    rest = (state_scale, intermediate_state_scales, rand_seed, philox_rounds, algorithm)
    library.gated_delta_rule_update(*first + rest)
    return out


def gated_delta_rule_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    alpha: Tensor | None = None,
    log_alpha: Tensor | None = None,
    a: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta: Tensor | None = None,
    b: Tensor | None = None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    use_qk_l2norm: bool = False,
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
    max_query_len: int | None = None,
) -> Tensor:
    """The recurrence of `gated_delta_rule_update` over packed sequences.

    Below, `...` is `tokens`. KDA has no "wgmma" algorithm.

    A state is `[heads, value_dim, key_dim]`, contiguous along either of the last two.

    Args:
        q: `[tokens, key_heads, key_dim]`.
        k: Shaped like `q`.
        v: `[tokens, heads, value_dim]`.
        alpha: `[..., heads]`, or for KDA `[..., heads, key_dim]`. By default 1.
        log_alpha: In place of `alpha`.
        a: In place of `alpha`, whose log is then `-exp(A_log) * softplus(a + dt_bias)`.
        A_log: `[heads]`.
        dt_bias: `[heads]`, or for KDA also `[heads, key_dim]`.
        lower_bound: Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
        beta: `[..., heads]`. By default 1.
        b: In place of `beta`, which is then `beta_scale * sigmoid(b)`.
        beta_scale: Multiplies `sigmoid(b)`.
        scale: Of q. By default `key_dim ** -0.5`.
        use_qk_l2norm: Divides q and k by the root of 1e-6 plus their sum of squares.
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
        out: Shaped like `v`, and may be `v`. Allocated if absent.
        workspace: uint8, of at least the plan's `workspace_bytes`; it may hold anything. Allocated
            if absent and needed.
        algorithm: "auto", "wgmma", "mma" or "sequential".
        max_query_len: With `query_start_loc`, the most tokens that a sequence has. It only decides
            whether long ones are cut along time, so a wrong value costs speed alone.

    Returns:
        `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_like("v", v)
    library = library_for(
        out, q, k, v, alpha, log_alpha, a, A_log, dt_bias, beta, b, initial_states
    )
    lacking = library.gated_delta_rule_prefill(
        q, k, v, alpha, log_alpha, a, A_log, dt_bias, lower_bound, beta, b, beta_scale, scale,
        use_qk_l2norm, query_start_loc, initial_states, has_initial_state, final_states,
        state_batch_indices, dst_state_batch_indices, pad_slot_id, checkpoint_offsets,
        checkpoint_indices, checkpoint_states, out, workspace, algorithm, enable_pdl, max_query_len,
    )  # fmt: skip
    if lacking:
        workspace = new_workspace(out, lacking)
        library.gated_delta_rule_prefill(
            q, k, v, alpha, log_alpha, a, A_log, dt_bias, lower_bound, beta, b, beta_scale, scale,
            use_qk_l2norm, query_start_loc, initial_states, has_initial_state, final_states,
            state_batch_indices, dst_state_batch_indices, pad_slot_id, checkpoint_offsets,
            checkpoint_indices, checkpoint_states, out, workspace, algorithm, enable_pdl,
            max_query_len,
        )  # fmt: skip
    return out


def gated_delta_rule_layer_step(
    state: Written,
    conv_state: Written,
    projection: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    *,
    conv_activation: str | None = "silu",
    conv_history: int | None = None,
    ba: Tensor | None = None,
    z: Tensor | None = None,
    interleaved: bool = False,
    alpha: Tensor | None = None,
    log_alpha: Tensor | None = None,
    a: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta: Tensor | None = None,
    b: Tensor | None = None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    use_qk_l2norm: bool = False,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-06,
    gate_activation: str = "silu",
    norm_before_gate: bool = True,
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
    log: Written | None = None,
    state_scale: Written | None = None,
    intermediate_state_scales: Written | None = None,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
    intermediate_conv_windows: Written | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """A layer's decode step, between its input and output projections.

    It is `causal_conv1d_update`, `gated_delta_rule_update` and `gated_rms_norm` in one call. `...`
    is as for `gated_delta_rule_update`.

    With drafts, `conv_state` does not record where its window is: `num_accepted_tokens` says so.
    Give a count to every step or to none, and 1 after a prefill or `copy_states`. Repeat it after
    `flush` or a step of no tokens, which leave the window where it is. Before a prefill or a step
    without a count, move the window with `copy_states`. A `Pool` has none of these rules.

    Args:
        state: `[slots, heads, value_dim, key_dim]`, updated in place. Either of its last two axes
            may be the contiguous one.
        conv_state: `[slots, channels, columns]`, updated in place. The channels are q, k and v.
        projection: `[..., width]`, holding q, k, v and, if it has room, z.
        conv_weight: `[channels, conv width]`, oldest input first.
        conv_bias: `[channels]`.
        conv_activation: "silu", or none.
        conv_history: How many of a convolution state's first columns are past inputs. By default
            one fewer than the width.
        ba: `[..., 2 * heads]`, holding `b` and `a`.
        z: `[..., heads * value_dim]`, if it is not in the projection. With neither, there is no
            gate.
        interleaved: `projection` and `ba` hold their parts key head by key head, as in Qwen3-Next.
        alpha: `[..., heads]`, or for KDA `[..., heads, key_dim]`. By default 1.
        log_alpha: In place of `alpha`.
        a: In place of `alpha`, whose log is then `-exp(A_log) * softplus(a + dt_bias)`.
        A_log: `[heads]`.
        dt_bias: `[heads]`, or for KDA also `[heads, key_dim]`.
        lower_bound: Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
        beta: `[..., heads]`. By default 1.
        b: In place of `beta`, which is then `beta_scale * sigmoid(b)`.
        beta_scale: Multiplies `sigmoid(b)`.
        scale: Of q. By default `key_dim ** -0.5`.
        use_qk_l2norm: Divides q and k by the root of 1e-6 plus their sum of squares.
        norm_weight: `[value_dim]`; each head is normed alone. Without it, there is no norm.
        norm_eps: Added to the norm's mean.
        gate_activation: "silu" or "sigmoid".
        norm_before_gate: Whether the norm comes before the gate. By default as in the family's
            models.
        out: `[..., heads * value_dim]`. Allocated if absent.
        state_batch_indices: The slot that each sequence reads, `[batch]` or `[batch, columns]`. By
            default sequence i reads slot i.
        dst_state_batch_indices: `[batch]` slots for the final states, or `[batch, columns]` slots
            for the state after each token. By default the final state replaces the one read.
        pad_slot_id: A sequence that reads this slot, or one outside the pool, changes no state and
            outputs zeros. Such a destination is skipped.
        disable_state_update: Writes no slot.
        cu_seqlens: `[batch + 1]` offsets of packed sequences.
        num_accepted_tokens: `[batch]`; picks column `count - 1` of `state_batch_indices`, or with
            `log` keeps that many of the last step's tokens, even if this step has none.
        accepted_token_indices: `[batch, T]`; after a tree, which tokens were accepted.
        intermediate_states_buffer: `[rows, steps]`, then one state's axes; receives the state after
            each token.
        intermediate_state_indices: `[batch]` rows of that buffer. By default, the slots read.
        cache_steps: The most tokens that a sequence has, or 0 if not known.
        retrieve_parent_token: `[batch, T]`; the earlier token whose state each token continues.
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).
        early_state_load: With `enable_pdl`, reads the slots and states before that kernel ends. No
            kernel that may still be running may write those, the log, the scales or what says which
            tokens were accepted.
        log: `[slots]`, then `log_shape`, in the inputs' dtype. Tokens are appended to it, and
            `state` is written only when it is full. Calls that are not given it cannot know:
            `flush` before one reads the slot, and `reset_states` with it before one replaces it.
        state_scale: `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state.
        intermediate_state_scales: The same for `intermediate_states_buffer`.
        rand_seed: One int64. With it, states are rounded at random, so that errors do not add up.
        philox_rounds: Of the generator for that.
        intermediate_conv_windows: `[rows, steps, channels, conv_history]`; goes with
            `intermediate_states_buffer`.
        algorithm: "auto", "cluster" or "split".

    Returns:
        `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_rows(projection, state)
    library = library_for(
        out, state, conv_state, projection, conv_weight, conv_bias, norm_weight, ba, z, alpha,
        log_alpha, a, A_log, dt_bias, beta, b,
    )  # fmt: skip
    first = (
        state, conv_state, projection, conv_weight, conv_bias, conv_activation, conv_history,
        norm_weight, norm_eps, gate_activation, norm_before_gate, out, state_batch_indices,
        dst_state_batch_indices, pad_slot_id, disable_state_update, cu_seqlens, num_accepted_tokens,
        accepted_token_indices, intermediate_states_buffer, intermediate_state_indices, cache_steps,
        retrieve_parent_token, enable_pdl, early_state_load, log, state_scale,
        intermediate_state_scales, rand_seed, philox_rounds,
    )  # fmt: skip
    rest = (
        intermediate_conv_windows, algorithm, ba, z, interleaved, alpha, log_alpha, a, A_log,
        dt_bias, lower_bound, beta, b, beta_scale, scale, use_qk_l2norm,
    )  # fmt: skip
    library.gated_delta_rule_layer_step(*first + rest)
    return out
