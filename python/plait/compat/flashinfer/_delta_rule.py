"""Gated DeltaNet, for PyTorch."""

from typing import Any

from plait import _delta_rule, _plan
from plait._native import Tensor
from plait.compat import _shared

_MOST_CHECKPOINTS = 256


def _snapshots(buffer: Tensor | None, v: Tensor) -> dict[str, Any]:
    """FlashInfer keeps them by a sequence's place in the batch, not by its slot."""
    import torch

    if buffer is None:
        return {}
    if len(buffer) < len(v):
        raise ValueError(
            f"intermediate_states_buffer has {len(buffer)} rows; expected at least batch={len(v)}"
        )
    rows = torch.arange(len(v), device=v.device)
    return {"intermediate_states_buffer": buffer, "intermediate_state_indices": rows}


def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`flashinfer.gdn_decode.gated_delta_rule_decode`, whose states are [K, V]."""
    _shared.require_rank("state", state, "batch", "heads", "key_dim", "value_dim")
    out, _ = gated_delta_rule_decode_pretranspose(
        q, k, v, state.mT, A_log, a, dt_bias, b, scale, output, use_qk_l2norm, backend=backend
    )
    return out, state


def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`flashinfer.gdn_decode.gated_delta_rule_decode_pretranspose`, whose states are [V, K]."""
    _shared.require_own_backend(backend)
    if (state is None) == (initial_state is None):
        given = "neither was" if state is None else "both were"
        raise ValueError(f"of state and initial_state, {given} given; expected one")
    if (initial_state is None) != (initial_state_indices is None):
        raise ValueError("one of initial_state and initial_state_indices was given; pass both")
    return gated_delta_rule_mtp(
        q, k, v, initial_state if state is None else state, initial_state_indices, A_log, a,
        dt_bias, b, scale, output, intermediate_states_buffer, None, bool(disable_state_update),
        use_qk_l2norm, output_state_indices,
    )  # fmt: skip


def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
    cache_replayssm: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    verify_parents: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`flashinfer.gdn_decode.gated_delta_rule_mtp`. As there, by default no slot is written."""
    _shared.refuse(
        "replay in FlashInfer's format",
        cache_replayssm=cache_replayssm,
        replayssm_rawv=replayssm_rawv,
        replayssm_rawk=replayssm_rawk,
        replayssm_g=replayssm_g,
        replayssm_beta=replayssm_beta,
    )
    if ssm_state_indices is not None:
        _shared.refuse("second table of destinations", output_state_indices=output_state_indices)
        output_state_indices = ssm_state_indices
    out = _delta_rule.gated_delta_rule_update(
        initial_state,
        q,
        k,
        v,
        a=a,
        A_log=A_log,
        dt_bias=dt_bias,
        b=b,
        scale=scale,
        use_qk_l2norm=bool(use_qk_l2norm),
        out=output,
        state_batch_indices=initial_state_indices,
        dst_state_batch_indices=output_state_indices,
        disable_state_update=disable_state_update is None or bool(disable_state_update),
        retrieve_parent_token=verify_parents,
        **_snapshots(intermediate_states_buffer, v),
    )
    return out, initial_state


def _checkpoints(
    lengths: Tensor,
    longest: int,
    every: int,
    starts: Tensor | None,
    table: Tensor | None,
    prefix_lens: Tensor | None,
) -> dict[str, Any]:
    """One wherever a sequence's position is a multiple of `every`."""
    import torch

    if starts is None:
        raise ValueError("checkpoint_cu_starts is None; expected one, with state_checkpoints")
    count = max(-(-longest // every) if prefix_lens is not None else longest // every, 1)
    if count > _MOST_CHECKPOINTS:
        raise ValueError(
            f"checkpoint_every_n_tokens is {every}, for up to {longest} tokens; expected at most "
            f"{_MOST_CHECKPOINTS} checkpoints for a sequence, which max_seqlen may show"
        )
    ordinals = torch.arange(count, device=lengths.device)
    offsets = (ordinals + 1) * every - (0 if prefix_lens is None else prefix_lens[:, None] % every)
    slots = starts[: len(lengths), None] + ordinals
    if table is not None:
        slots = table[slots.clamp(0, len(table) - 1)] if len(table) else torch.full_like(slots, -1)
    offsets = torch.where(offsets <= lengths[:, None], offsets, 0)
    return {"checkpoint_offsets": offsets, "checkpoint_indices": slots}


def _slots(source: Tensor | None, destination: Tensor | None, offsets: Tensor) -> dict[str, Any]:
    """With destinations, a source of -1 is a zero state, and an empty sequence writes nothing."""
    if destination is None:
        return {"state_batch_indices": source}
    if source is None:
        raise ValueError("output_state_indices was given without state_indices; pass both")
    return {
        "state_batch_indices": source.clamp(min=0),
        "has_initial_state": source >= 0,
        "dst_state_batch_indices": destination.masked_fill(offsets.diff() <= 0, -1),
    }


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    output: Tensor | None = None,
    output_state: Tensor | None = None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    use_cp: str | bool = "auto",
    state_indices: Tensor | None = None,
    _cp_chunk_len: int | None = None,
    backend: str = "auto",
    max_seqlen: int | None = None,
    *,
    gate_domain: str = "linear",
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_is_logit: bool = False,
    cu_seqlens_cpu: object = None,
    output_state_indices: Tensor | None = None,
    checkpoint_state_indices: Tensor | None = None,
    prefix_lens: Tensor | None = None,
    use_affine_split: bool = False,
    _affine_split_count: int | None = None,
    batch_invariant: bool = False,
    train_states: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`flashinfer.gdn_prefill.chunk_gated_delta_rule`. By default `g` is alpha, not its log.

    plait chooses for itself where to cut a sequence, so the hints for that change nothing.
    """
    import torch

    _shared.require_own_backend(backend)
    _shared.refuse("backward pass", train_states=train_states)
    if batch_invariant and not _plan.is_batch_invariant():
        raise ValueError(
            "batch_invariant is True, but plait's mode is off; call "
            "plait.set_batch_invariant(True) first, or set PLAIT_BATCH_INVARIANT=1"
        )
    if gate_domain not in ("linear", "log"):
        raise ValueError(f"gate_domain is {gate_domain!r}; expected 'linear' or 'log'")
    if cu_seqlens is None:
        raise ValueError("cu_seqlens is None; expected [sequences + 1]")
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        _shared.require_rank(name, tensor, "tokens", "heads", "head_size")
    if 0 < k.shape[1] == v.shape[1] < q.shape[1]:  # Each query head has a state of its own.
        k, v = (shared.repeat_interleave(q.shape[1] // shared.shape[1], 1) for shared in (k, v))

    if output_final_state and output_state is None:
        if state_indices is not None:
            raise ValueError("output_state is None; expected a pool, as state_indices is given")
        shape = (len(cu_seqlens) - 1, *v.shape[1:], k.shape[2])
        output_state = v.new_empty(shape, dtype=torch.float32)
    decay = "a" if use_gate_in_kernel else "log_alpha" if gate_domain == "log" else "alpha"
    options = _slots(state_indices, output_state_indices, cu_seqlens)
    options |= {decay: g, "b" if beta_is_logit else "beta": beta}
    if (checkpoint_every_n_tokens > 0) != (state_checkpoints is not None):
        raise ValueError(
            "one of state_checkpoints and checkpoint_every_n_tokens was given; pass both"
        )
    if state_checkpoints is not None:
        options |= _checkpoints(
            cu_seqlens.diff(), max_seqlen or len(q), checkpoint_every_n_tokens,
            checkpoint_cu_starts, checkpoint_state_indices, prefix_lens,
        )  # fmt: skip
    out = _delta_rule.gated_delta_rule_prefill(
        q,
        k,
        v,
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        use_qk_l2norm=bool(use_qk_l2norm_in_kernel),
        query_start_loc=cu_seqlens,
        initial_states=initial_state,
        final_states=output_state,
        checkpoint_states=state_checkpoints,
        out=output,
        **options,
    )
    return (out, output_state) if output_final_state else out
