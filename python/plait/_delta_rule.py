"""Gated DeltaNet and KDA."""

from plait._native import Tensor, Written, empty_like, empty_rows, library_for, new_workspace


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
) -> Tensor:
    """One decode step, or up to 16 draft tokens per sequence. Returns the output.

    For each token and value head, in fp32::

        S = S * alpha
        S += beta * (v - S @ k) * k.T
        o = S @ (scale * q)

    ``...``, and the options for slots, drafts and storage, are as for `selective_state_update`.

    Args:
        state: ``[slots, heads, value_dim, key_dim]``, updated in place. Either of its last two axes
            may be the contiguous one.
        q: ``[..., key_heads, key_dim]``.
        k: Shaped like ``q``.
        v: ``[..., heads, value_dim]``.
        alpha: ``[..., heads]``, or for KDA ``[..., heads, key_dim]``. By default 1.
        log_alpha: In place of ``alpha``.
        a: In place of ``alpha``, whose log is then ``-exp(A_log) * softplus(a + dt_bias)``.
        A_log: ``[heads]``.
        dt_bias: ``[heads]``, or for KDA also ``[heads, key_dim]``.
        lower_bound: Makes that log ``lower_bound * sigmoid(exp(A_log) * (a + dt_bias))``.
        beta: ``[..., heads]``. By default 1.
        b: In place of ``beta``, which is then ``beta_scale * sigmoid(b)``.
        scale: By default ``key_dim ** -0.5``.
        use_qk_l2norm: Divides ``q`` and ``k`` by the root of 1e-6 plus their sum of squares.
        out: Shaped like ``v``, and may be ``v``. Allocated if absent.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_like("v", v)
    library = library_for(out, state, q, k, v, alpha, log_alpha, a, A_log, dt_bias, beta, b)
    library.gated_delta_rule_update(
        state, q, k, v, alpha, log_alpha, a, A_log, dt_bias, lower_bound, beta, b, beta_scale,
        scale, use_qk_l2norm, out, state_batch_indices, dst_state_batch_indices, pad_slot_id,
        disable_state_update, cu_seqlens, num_accepted_tokens, accepted_token_indices,
        intermediate_states_buffer, intermediate_state_indices, cache_steps, retrieve_parent_token,
        enable_pdl, early_state_load, log, state_scale, intermediate_state_scales, rand_seed,
        philox_rounds,
    )  # fmt: skip
    return out


def gated_delta_rule_layer_step(
    state: Written,
    conv_state: Written,
    projection: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    *,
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
    conv_activation: str | None = "silu",
    conv_history: int | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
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
    """A layer's decode step, between its input and output projections. Returns the output.

    It is `causal_conv1d_update`, `gated_delta_rule_update` and `gated_rms_norm` in one call, and
    takes their options. ``...`` is as for `selective_state_update`.

    Args:
        state: ``[slots, heads, value_dim, key_dim]``, updated in place.
        conv_state: ``[slots, channels, columns]``, updated in place. The channels are q, k and v.
        projection: ``[..., width]``, holding q, k, v and, if it has room, z.
        conv_weight: ``[channels, conv width]``.
        conv_bias: ``[channels]``.
        ba: ``[..., 2 * heads]``, holding ``b`` and ``a``.
        z: ``[..., heads * value_dim]``, if it is not in the projection. With neither, there is no
            gate.
        interleaved: ``projection`` and ``ba`` hold their parts key head by key head, as in
            Qwen3-Next.
        norm_weight: ``[value_dim]``; each head is normed alone. Without it, there is no norm.
        out: ``[..., heads * value_dim]``. Allocated if absent.
        intermediate_conv_windows: ``[rows, steps, channels, conv_history]``; goes with
            ``intermediate_states_buffer``.
        algorithm: "auto", "cluster" or "split".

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
    library.gated_delta_rule_layer_step(
        state, conv_state, projection, conv_weight, conv_bias, conv_activation, conv_history,
        norm_weight, norm_eps, gate_activation, norm_before_gate, out, state_batch_indices,
        dst_state_batch_indices, pad_slot_id, disable_state_update, cu_seqlens, num_accepted_tokens,
        accepted_token_indices, intermediate_states_buffer, intermediate_state_indices, cache_steps,
        retrieve_parent_token, enable_pdl, early_state_load, log, state_scale,
        intermediate_state_scales, rand_seed, philox_rounds, intermediate_conv_windows, algorithm,
        ba, z, interleaved, alpha, log_alpha, a, A_log, dt_bias, lower_bound, beta, b, beta_scale,
        scale, use_qk_l2norm,
    )  # fmt: skip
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
    out: Written | None = None,
    workspace: Written | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """The recurrence of `gated_delta_rule_update` over packed sequences. Returns the output.

    The gates are that function's, with ``tokens`` as their leading axis. The options for offsets,
    states and checkpoints are those of `ssd_prefill`. States are
    ``[sequences or slots, heads, value_dim, key_dim]``, contiguous along either of the last two.

    Args:
        q: ``[tokens, key_heads, key_dim]``.
        k: Shaped like ``q``.
        v: ``[tokens, heads, value_dim]``.
        out: Shaped like ``v``, and may be ``v``. Allocated if absent.
        workspace: uint8, of at least the plan's ``workspace_bytes``; it may hold anything.
            Allocated if absent and needed.
        algorithm: "auto", "wgmma", "mma" or "sequential". KDA runs on the last only.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_like("v", v)
    arguments = (
        q, k, v, alpha, log_alpha, a, A_log, dt_bias, lower_bound, beta, b, beta_scale, scale,
        use_qk_l2norm, query_start_loc, initial_states, has_initial_state, final_states,
        state_batch_indices, dst_state_batch_indices, pad_slot_id, checkpoint_offsets,
        checkpoint_indices, checkpoint_states, out,
    )  # fmt: skip
    library = library_for(
        out, q, k, v, alpha, log_alpha, a, A_log, dt_bias, beta, b, initial_states,
    )  # fmt: skip
    if lacking := library.gated_delta_rule_prefill(*arguments, workspace, algorithm):
        library.gated_delta_rule_prefill(*arguments, new_workspace(v, lacking), algorithm)
    return out
