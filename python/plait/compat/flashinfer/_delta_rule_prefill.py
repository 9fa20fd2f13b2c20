"""Gated DeltaNet's prefill, for PyTorch."""

from typing import Any

from plait import _delta_rule, _plan
from plait._native import Tensor
from plait.compat import _shared
from plait.compat.flashinfer._checkpoints import Checkpoints, prefill_with_checkpoints


def _slots(
    initial: Tensor | None,
    final: Tensor | None,
    sources: Tensor | None,
    destinations: Tensor | None,
    offsets: Tensor,
) -> dict[str, Any]:
    """An empty sequence writes nothing. With destinations, a source of -1 is a zero state."""
    import torch

    sequences = len(offsets) - 1
    for name, slots in {"state_indices": sources, "output_state_indices": destinations}.items():
        _shared.require_indices(name, slots)
        _shared.require_rows(name, slots, "sequences", sequences)
    options = {} if initial is None and final is None else {"state_batch_indices": sources}
    if destinations is not None:
        if sources is None:
            raise ValueError("output_state_indices was given without state_indices; pass both")
        if final is None:
            raise ValueError("output_state_indices was given without output_state; pass both")
        resumed = {"state_batch_indices": sources.clamp(min=0), "has_initial_state": sources >= 0}
        options = {} if initial is None else resumed
    elif final is None or final is initial:  # In place, passing a state on changes nothing.
        return options
    elif sources is None:
        _shared.require_rows("output_state", final, "sequences", sequences)
        destinations = torch.arange(sequences, device=offsets.device)
    else:
        destinations = sources
    return options | {"dst_state_batch_indices": destinations.where(offsets.diff() > 0, -1)}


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

    As there, a `scale` of 0 means the default, and `batch_invariant` updates `initial_state` in
    place. plait chooses for itself where to cut a sequence, so the hints for that change nothing.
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
    offsets: Tensor = cu_seqlens
    _shared.require_offsets("cu_seqlens", offsets)
    if (checkpoint_every_n_tokens > 0) != (state_checkpoints is not None):
        raise ValueError(
            "one of state_checkpoints and checkpoint_every_n_tokens was given; pass both"
        )
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        _shared.require_rank(name, tensor, "tokens", "heads", "head_size")
    if 0 < k.shape[1] == v.shape[1] < q.shape[1]:  # Each query head has a state of its own.
        k, v = (shared.repeat_interleave(q.shape[1] // shared.shape[1], 1) for shared in (k, v))

    if batch_invariant and output_state is None:
        output_state = initial_state
    if output_final_state and output_state is None:
        if state_indices is not None or output_state_indices is not None:
            raise ValueError("output_state is None; expected a pool, as state indices are given")
        # Every row of a new tensor is written, an empty sequence's too.
        shape = (len(offsets) - 1, *v.shape[1:], k.shape[2])
        output_state, states = v.new_empty(shape, dtype=torch.float32), {}
    else:
        states = _slots(initial_state, output_state, state_indices, output_state_indices, offsets)
    states |= {"initial_states": initial_state, "final_states": output_state}
    decay = "a" if use_gate_in_kernel else "log_alpha" if gate_domain == "log" else "alpha"
    by_token: dict[str, Any] = {"q": q, "k": k, "v": v, "out": output}
    by_token |= {decay: g, "b" if beta_is_logit else "beta": beta}
    constants: dict[str, Any] = {"A_log": A_log, "dt_bias": dt_bias, "scale": scale or None}
    constants["use_qk_l2norm"] = bool(use_qk_l2norm_in_kernel)
    if state_checkpoints is None:
        out = _delta_rule.gated_delta_rule_prefill(
            **by_token, **constants, **states, query_start_loc=offsets,
            max_query_len=max_seqlen or None,
        )  # fmt: skip
    else:
        checkpoints = Checkpoints(
            state_checkpoints, checkpoint_every_n_tokens, checkpoint_cu_starts,
            checkpoint_state_indices, prefix_lens,
        )  # fmt: skip
        longest = max_seqlen or len(q)
        out = prefill_with_checkpoints(by_token, constants, states, offsets, checkpoints, longest)
    return (out, output_state) if output_final_state else out
