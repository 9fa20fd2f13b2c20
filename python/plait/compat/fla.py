"""Flash Linear Attention 0.6's signatures, forward only, for PyTorch."""

from typing import Any

from plait import _delta_rule
from plait._native import Tensor
from plait.compat import _dtypes, _shared

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]

_Result = tuple[Tensor, Tensor | None]


def _decay(
    g: Tensor | None,
    raw: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
) -> dict[str, Any]:
    if not raw:
        return {"log_alpha": g}
    if g is None:
        raise ValueError("g is None; expected a tensor, as use_gate_in_kernel is set")
    if dt_bias is not None and g.ndim == 4 and dt_bias.numel() == g.shape[2] * g.shape[3]:
        dt_bias = dt_bias.reshape(g.shape[2:])
    A_log = None if A_log is None else A_log.flatten()
    return {"a": g, "A_log": A_log, "dt_bias": dt_bias, "lower_bound": lower_bound}


def _strength(beta: Tensor | None, raw: bool, doubled: bool) -> dict[str, Any]:
    if doubled and not raw:
        raise ValueError("allow_neg_eigval was given without use_beta_sigmoid_in_kernel; pass both")
    return {"b": beta, "beta_scale": 2.0 if doubled else 1.0} if raw else {"beta": beta}


def _v_first(state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    """The state's order, under either of its names."""
    if kwargs.get("head_first"):
        raise TypeError("head_first is set; expected inputs of [batch, length, heads, ...]")
    return bool(kwargs.pop("transpose_state_layout", False) or state_v_first)


def _step(operands: dict[str, Any], initial: Tensor | None, final: Tensor) -> Tensor:
    """A few tokens. Unlike plait's step, it leaves the initial state as it was."""
    if initial is None:
        return _delta_rule.gated_delta_rule_update(final.zero_(), **operands)
    alike = (initial.dtype, initial.stride()) == (final.dtype, final.stride())
    if operands["v"].shape[1] > 1 or not alike:
        return _delta_rule.gated_delta_rule_update(final.copy_(initial), **operands)
    return _delta_rule.gated_delta_rule_update(
        initial, **operands, disable_state_update=True, intermediate_states_buffer=final[:, None]
    )


def _of_one_dtype(operands: dict[str, Any], recurrent: bool) -> dict[str, Tensor]:
    """q, k and v, if they differ. As in FLA, a recurrence takes them in fp32, and chunks in the 16
    bits that tensor cores need."""
    import torch

    inputs = {name: operands[name] for name in ("q", "k", "v")}
    if not _dtypes.differ(*inputs.values()):
        return {}
    has_bf16 = any(tensor.dtype == torch.bfloat16 for tensor in inputs.values())
    dtype = torch.float32 if recurrent else torch.bfloat16 if has_bf16 else torch.float16
    return {name: _dtypes.converted(tensor, dtype) for name, tensor in inputs.items()}


def _run(
    operands: dict[str, Any],
    initial_state: Tensor | None,
    output_final_state: bool,
    v_first: bool,
    cu_seqlens: Tensor | None,
    *,
    recurrent: bool,
) -> _Result:
    import torch

    _shared.require_no_grad(initial_state=initial_state, **operands)
    out_dtype = operands["v" if recurrent else "q"].dtype
    operands = operands | _of_one_dtype(operands, recurrent)
    k, v = operands["k"], operands["v"]
    _shared.require_rank("v", v, "batch", "length", "heads", "value_dim")
    batch, length, heads, value_dim = v.shape
    if cu_seqlens is not None and batch != 1:
        raise ValueError(f"v has batch {batch}; expected 1 with cu_seqlens")
    sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
    shape = [sequences, heads, *(value_dim, k.shape[-1])[:: 1 if v_first else -1]]
    if initial_state is not None and list(initial_state.shape) != shape:
        raise ValueError(f"initial_state has shape {list(initial_state.shape)}; expected {shape}")

    steps = recurrent and cu_seqlens is None and 0 < length <= _shared.STEP_TOKENS
    final_state = v.new_empty(shape, dtype=torch.float32) if output_final_state or steps else None
    initial, final = (s if s is None or v_first else s.mT for s in (initial_state, final_state))
    if steps:
        out = _step(operands, initial, final)
        return _dtypes.converted(out, out_dtype), final_state if output_final_state else None

    by_token = {name: operands.get(name) for name in ("q", "k", "v", "log_alpha", "a", "beta", "b")}
    out = _delta_rule.gated_delta_rule_prefill(
        **operands | _shared.packed(batch, length, **by_token),
        query_start_loc=_shared.row_offsets(batch, length, v) if cu_seqlens is None else cu_seqlens,
        initial_states=initial,
        final_states=final,
    )
    return _dtypes.converted(out.view(v.shape), out_dtype), final_state


def _operands(q: Tensor, k: Tensor, v: Tensor, scale: float | None, norm: bool) -> dict[str, Any]:
    return {"q": q, "k": k, "v": v, "scale": scale, "use_qk_l2norm": bool(norm)}


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> _Result:
    """`fla.ops.gated_delta_rule.fused_recurrent_gated_delta_rule`."""
    _shared.refuse("decay for each value channel", gv=gv)
    if gk is not None:
        _shared.refuse("raw gate beside gk", use_gate_in_kernel=use_gate_in_kernel)
        g = gk if g is None else gk.float() + g[..., None]
    if beta is None and use_beta_sigmoid_in_kernel:  # Its default of 1 is then the logit.
        beta = v.new_ones(()).expand(v.shape[:-1])
    operands = _operands(q, k, v, scale, use_qk_l2norm_in_kernel)
    operands |= _decay(g, use_gate_in_kernel, A_log, dt_bias)
    operands |= _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = _v_first(state_v_first, kwargs)
    if kwargs:  # FLA's other three functions ignore them.
        raise TypeError(f"unexpected keyword arguments: {', '.join(kwargs)}")
    return _run(operands, initial_state, output_final_state, v_first, cu_seqlens, recurrent=True)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> _Result:
    """`fla.ops.kda.fused_recurrent_kda`."""
    operands = _operands(q, k, v, scale, use_qk_l2norm_in_kernel)
    operands |= _decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound)
    operands |= _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = _v_first(state_v_first, kwargs)
    return _run(operands, initial_state, output_final_state, v_first, cu_seqlens, recurrent=True)


def _check_chunked(cp_context: object, intermediate: bool) -> None:
    _shared.refuse("context parallelism", cp_context=cp_context)
    _shared.refuse("states by chunk, only checkpoints", return_intermediate_states=intermediate)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> _Result:
    """`fla.ops.gated_delta_rule.chunk_gated_delta_rule`.

    Hints for FLA's launches and its backward pass do not change the result, there or here.
    """
    _check_chunked(cp_context, return_intermediate_states)
    operands = _operands(q, k, v, scale, use_qk_l2norm_in_kernel)
    raw = kwargs.get("use_gate_in_kernel", False)
    operands |= _decay(g, raw, kwargs.get("A_log"), kwargs.get("dt_bias"))
    operands |= _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = _v_first(state_v_first, kwargs)
    return _run(operands, initial_state, output_final_state, v_first, cu_seqlens, recurrent=False)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> _Result:
    """`fla.ops.kda.chunk_kda`, on the sequential kernel.

    Hints for FLA's launches and its backward pass do not change the result, there or here.
    """
    _check_chunked(cp_context, return_intermediate_states)
    operands = _operands(q, k, v, scale, use_qk_l2norm_in_kernel)
    A_log, dt_bias = kwargs.get("A_log"), kwargs.get("dt_bias")
    operands |= _decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound)
    operands |= _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = _v_first(state_v_first, kwargs)
    return _run(operands, initial_state, output_final_state, v_first, cu_seqlens, recurrent=False)
