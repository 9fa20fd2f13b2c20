"""The serving example's layers on other libraries' kernels, for serving.py.

A layer is three stages: a convolution, a recurrence and a norm. Each has several candidates. A
candidate takes the example's layer, with its `state` and `conv_state` from the pool, and the batch.
It does there what an engine does once for all layers. A prefill is one fresh prompt.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import plait
from plait.bench.workload import NotRun, peer_function

#: Takes the last stage's output, or for the first the convolution's input, and the projection.
Stage = Callable[[Tensor, Tensor], Tensor]
Candidate = Callable[[Any, Any], Stage]
Stages = dict[str, dict[str, Candidate]]

_VLLM_MAMBA = "vllm.model_executor.layers.mamba.ops"
_VLLM_DELTA = "vllm.third_party.flash_linear_attention.ops"
_EPS = 1e-5


def is_mamba2(layer: Any) -> bool:
    return hasattr(layer, "D")


def _split(layer: Any, projection: Tensor) -> tuple[Tensor, ...]:
    """z, the convolution's input and dt; or that input, z, b and a."""
    if is_mamba2(layer):
        return tuple(projection.split([layer.width, layer.channels, layer.shape.heads], -1))
    return tuple(projection.split([layer.channels, layer.width, *layer.gate_widths], -1))


def _x_B_C(layer: Any, convolved: Tensor) -> tuple[Tensor, ...]:
    B_C = convolved[:, layer.width :].unflatten(1, (2, layer.shape.groups, -1))
    return convolved[:, : layer.width].unflatten(1, layer.shape[:2]), *B_C.unbind(1)


def _q_k_v(layer: Any, convolved: Tensor) -> tuple[Tensor, ...]:
    q_k = convolved[:, : -layer.width].unflatten(1, (2, layer.shape.key_heads, -1))
    return *q_k.unbind(1), convolved[:, -layer.width :].unflatten(1, (-1, layer.shape.value_dim))


def conv_input(layer: Any, projection: Tensor) -> Tensor:
    x: Tensor = _split(layer, projection)[1 if is_mamba2(layer) else 0]
    return x


def _norm_options(layer: Any, projection: Tensor) -> dict[str, Any]:
    groups = layer.shape.groups if is_mamba2(layer) else layer.shape.value_heads
    return {
        "z": _split(layer, projection)[0 if is_mamba2(layer) else 1],
        "eps": _EPS,
        "group_size": layer.width // groups,
        "norm_before_gate": layer.model.norm_before_gate,
    }


def _whole_norm_weight(layer: Any) -> Any:
    return layer.norm_weight.repeat(layer.width // len(layer.norm_weight))


def _slot_state(layer: Any, batch: Any) -> Any:
    """The one prompt's state, as a view, which spares a peer the copy into the pool."""
    return layer.state[int(batch.slots[0])][None]


# Convolutions


def _vllm_conv_step(layer: Any, batch: Any) -> Stage:
    conv = peer_function(f"{_VLLM_MAMBA}.causal_conv1d", "causal_conv1d_update")
    operands = layer.conv_state, layer.conv_weight, layer.conv_bias, "silu"
    return lambda x, _: conv(x, *operands, conv_state_indices=batch.slots, out=x.new_empty(x.shape))


def _causal_conv1d_step(layer: Any, batch: Any) -> Stage:
    conv = peer_function("causal_conv1d_cuda", "causal_conv1d_update")
    operands = layer.conv_state, layer.conv_weight, layer.conv_bias

    def stage(x: Tensor, _: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        conv(x[..., None], *operands, out[..., None], True, None, batch.slots)
        return out

    return stage


def _vllm_conv(layer: Any, batch: Any) -> Stage:
    conv = peer_function(f"{_VLLM_MAMBA}.causal_conv1d", "causal_conv1d_fn")
    block = 8
    places = torch.arange(-(-len(batch.tokens) // block)).to(batch.slots)
    tables = {"batch_ptr": torch.zeros_like(places), "token_chunk_offset_ptr": places}
    schedule = dict.fromkeys(["mlist", "mlist_len", "offsetlist"]) | tables | {"tot": len(places)}
    metadata = types.SimpleNamespace(nums_dict={block: schedule}, **tables)
    operands = layer.conv_weight, layer.conv_bias, layer.conv_state
    indices = batch.offsets, batch.slots, batch.resumed
    return lambda x, _: conv(x.T, *operands, *indices, metadata=metadata).T


def _causal_conv1d(layer: Any, batch: Any) -> Stage:
    conv = peer_function("causal_conv1d", "causal_conv1d_fn")
    kept = {
        "return_final_states": True,
        "final_states_out": layer.conv_state[int(batch.slots[0])][None],
    }
    operands = layer.conv_weight, layer.conv_bias
    return lambda x, _: conv(x.T[None], *operands, activation="silu", **kept)[0][0].T


def _prepared(prepare: Callable[..., Any], layer: Any, projection: Tensor, **options: Any) -> Any:
    """q, k, v, alpha and beta, dense and normalised, from one of vLLM's kernels."""
    *_, b, a = _split(layer, projection)
    gates = {"a": a, "b": b, "A_log": layer.A_log, "dt_bias": layer.dt_bias}
    return prepare(**gates, num_k_heads=layer.shape.key_heads, output_g_exp=True, **options)


def _vllm_fused_conv(layer: Any, batch: Any) -> Stage:
    """Its result is what `_prepared` returns, which only FlashInfer's scan takes."""
    conv = peer_function(f"{_VLLM_MAMBA}.gdn_prefill_conv", "gdn_prefill_conv")
    operands = layer.conv_weight, layer.conv_state, batch.offsets, batch.slots, batch.resumed
    return lambda x, projection: _prepared(
        functools.partial(conv, x, *operands), layer, projection, head_dim=layer.shape.key_dim
    )


# Mamba-2


def _mamba_step(step: Callable[..., Any], layer: Any, batch: Any, **options: Any) -> Stage:
    """`step` has FlashInfer's argument names."""

    def per_channel(values: Tensor) -> Tensor:
        return values[..., None].expand(*values.shape, layer.shape.head_dim)

    A, D = layer.A[:, None, None].expand(layer.state.shape[1:]), per_channel(layer.D)
    options |= {"dt_bias": per_channel(layer.dt_bias), "state_batch_indices": batch.slots}

    def stage(convolved: Tensor, projection: Tensor) -> Tensor:
        (x, B, C), dt = _x_B_C(layer, convolved), per_channel(_split(layer, projection)[2])
        out: Tensor = x.new_empty(x.shape)
        step(layer.state, x, dt, A, B, C, D, dt_softplus=True, out=out, **options)
        return out

    return stage


def _mamba_step_of(module: str, **options: Any) -> Candidate:
    return lambda layer, batch: _mamba_step(
        peer_function(module, "selective_state_update"), layer, batch, **options
    )


def _scan_inputs(layer: Any, convolved: Tensor, projection: Tensor) -> tuple[Tensor, ...]:
    x, B, C = _x_B_C(layer, convolved)
    return x, _split(layer, projection)[2], layer.A, B, C


def _scan_options(layer: Any) -> dict[str, Any]:
    return {"D": layer.D, "dt_bias": layer.dt_bias, "dt_softplus": True}


def _vllm_scan(layer: Any, batch: Any, chunk: int) -> Stage:
    scan = peer_function(f"{_VLLM_MAMBA}.ssd_combined", "mamba_chunk_scan_combined_varlen")
    starts = range(0, len(batch.tokens), chunk)
    tables = [*starts, len(batch.tokens)], [len(starts) - 1], [0] * len(starts)
    chunks = batch.offsets, *map(batch.offsets.new_tensor, tables)
    options = _scan_options(layer) | {"state_dtype": layer.state.dtype}
    options |= {"final_states_out": layer.state, "final_state_indices": batch.slots}

    def stage(convolved: Tensor, projection: Tensor) -> Tensor:
        inputs = _scan_inputs(layer, convolved, projection)
        out = convolved.new_empty(inputs[0].shape)
        scan(*inputs, chunk, *chunks, out, **options)
        return out

    return stage


def _mamba_ssm_scan(layer: Any, batch: Any, chunk: int) -> Stage:
    scan = peer_function("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    state = _slot_state(layer, batch)

    def stage(convolved: Tensor, projection: Tensor) -> Any:
        inputs = (t[None] if t.dim() > 1 else t for t in _scan_inputs(layer, convolved, projection))
        out, final = scan(*inputs, chunk, **_scan_options(layer), return_final_states=True)
        state.copy_(final)
        return out[0]

    return stage


# Gated DeltaNet


def _vllm_delta_step(layer: Any, batch: Any) -> Stage:
    name = "fused_recurrent_gated_delta_rule_packed_decode"
    step = peer_function(f"{_VLLM_DELTA}.fused_recurrent", name)
    constants = layer.A_log, layer.dt_bias, layer.shape.key_dim**-0.5, layer.state

    def stage(convolved: Tensor, projection: Tensor) -> Tensor:
        *_, b, a = _split(layer, projection)
        out = convolved.new_empty(len(a), 1, *layer.state.shape[1:3])
        step(convolved, a, b, *constants, out, batch.slots, True)
        return out

    return stage


def _flashinfer_delta_step(layer: Any, batch: Any, copied: bool) -> Stage:
    step = peer_function("flashinfer.gdn_decode", "gated_delta_rule_decode_pretranspose")
    dt_bias = layer.dt_bias.float()
    pool = {"initial_state": layer.state, "initial_state_indices": batch.slots}

    def stage(convolved: Tensor, projection: Tensor) -> Any:
        inputs = (t[:, None] for t in (*_q_k_v(layer, convolved), *_split(layer, projection)[2:]))
        q, k, v, b, a = (t.contiguous() if copied else t for t in inputs)
        out = v.new_empty(v.shape)
        return step(q, k, v, None, layer.A_log, a, dt_bias, b, output=out, **pool)[0]

    return stage


def _flashinfer_delta_scan(layer: Any, batch: Any, split: Any) -> Stage:
    """It takes dense inputs, which vLLM prepares for it."""
    scan = peer_function("flashinfer.gdn_prefill", "chunk_gated_delta_rule")
    prepare = peer_function(f"{_VLLM_DELTA}.fused_gdn_prefill_post_conv", "fused_post_conv_prep")
    dims = {"head_k_dim": layer.shape.key_dim, "head_v_dim": layer.shape.value_dim}
    options = {"output_final_state": True, "output_state": _slot_state(layer, batch)}
    options |= {
        "cu_seqlens": batch.offsets.long(),
        "max_seqlen": len(batch.tokens),
        "use_cp": split,
    }

    def stage(convolved: Any, projection: Tensor) -> Any:
        if isinstance(convolved, Tensor):
            convolved = _prepared(prepare, layer, projection, conv_output=convolved, **dims)
        return scan(*convolved, output=torch.empty_like(convolved[2]), **options)[0]

    return stage


def _fla_scan(layer: Any, batch: Any) -> Stage:
    scan = peer_function("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")
    state = _slot_state(layer, batch)
    options = {"A_log": layer.A_log, "dt_bias": layer.dt_bias, "output_final_state": True}
    options |= dict.fromkeys(
        ["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True
    )

    def stage(convolved: Any, projection: Tensor) -> Any:
        if not isinstance(convolved, Tensor):
            raise NotRun("it takes the convolution's own output")
        *_, b, a = _split(layer, projection)
        out, final = scan(*(t[None] for t in (*_q_k_v(layer, convolved), a, b)), **options)
        state.copy_(final.mT)
        return out[0]

    return stage


# Norms


def _norm_of(module: str, name: str) -> Candidate:
    def candidate(layer: Any, batch: Any) -> Stage:
        norm, weight = peer_function(module, name), _whole_norm_weight(layer)
        return lambda y, projection: norm(
            y.view(-1, layer.width), weight, None, is_rms_norm=True,
            **_norm_options(layer, projection),
        )[0]  # fmt: skip

    return candidate


def peers(mamba2: bool, decode: bool) -> Stages:
    """A candidate's name starts with its library's."""
    convs: dict[str, Candidate] = {"vllm": _vllm_conv, "causal_conv1d": _causal_conv1d}
    norms = {"vllm": _norm_of(f"{_VLLM_MAMBA}.layernorm_gated", "_layer_norm_fwd")}
    if decode:
        convs = {"vllm": _vllm_conv_step, "causal_conv1d": _causal_conv1d_step}
    if not mamba2:
        norms["vllm by head"] = _norm_of(f"{_VLLM_DELTA}.layernorm_guard", "layer_norm_fwd")

    scans: dict[str, Candidate] = {}
    if mamba2 and decode:
        scans["vllm"] = _mamba_step_of(f"{_VLLM_MAMBA}.mamba_ssm")
        for algorithm in ("auto", "simple", "vertical", "horizontal"):
            scans[f"flashinfer {algorithm}"] = _mamba_step_of(
                "flashinfer.mamba", algorithm=algorithm
            )
    elif mamba2:
        for library, scan in [("vllm", _vllm_scan), ("mamba_ssm", _mamba_ssm_scan)]:
            scans |= {f"{library} {n}": functools.partial(scan, chunk=n) for n in (128, 256)}
    elif decode:
        scans["vllm"] = _vllm_delta_step
        for name, copied in [("flashinfer", False), ("flashinfer on copies", True)]:
            scans[name] = functools.partial(_flashinfer_delta_step, copied=copied)
    else:
        convs["vllm fused"] = _vllm_fused_conv
        for name, split in [("flashinfer", "auto"), ("flashinfer unsplit", False)]:
            scans[name] = functools.partial(_flashinfer_delta_scan, split=split)
        scans["fla"] = _fla_scan
    return {"conv": convs, "scan": scans, "norm": norms}


def separate_steps(mamba2: bool) -> list[Candidate]:
    """A decode from plait's own three calls, with no log, which shows what those two are worth."""

    def conv(layer: Any, batch: Any) -> Stage:
        operands = layer.conv_state, layer.conv_weight, layer.conv_bias
        return lambda x, _: plait.causal_conv1d_update(
            x, *operands, activation="silu", state_batch_indices=batch.slots
        )

    def delta_step(layer: Any, batch: Any) -> Stage:
        def stage(convolved: Tensor, projection: Tensor) -> Any:
            *_, b, a = _split(layer, projection)
            return plait.gated_delta_rule_update(
                layer.state, *_q_k_v(layer, convolved), a=a, b=b, A_log=layer.A_log,
                dt_bias=layer.dt_bias, use_qk_l2norm=True, state_batch_indices=batch.slots,
            )  # fmt: skip

        return stage

    def norm(layer: Any, batch: Any) -> Stage:
        weight = _whole_norm_weight(layer)
        return lambda y, projection: plait.gated_rms_norm(
            y.flatten(1), weight, **_norm_options(layer, projection)
        )

    mamba_step = functools.partial(_mamba_step, plait.selective_state_update)
    return [conv, mamba_step if mamba2 else delta_step, norm]


def flash_attention_3(layer: Any, batch: Any) -> Callable[[Tensor, Any], Tensor]:
    """Stands in for the example's `Attention.attend`. It is vLLM's build."""
    peer_function("vllm.vllm_flash_attn._vllm_fa3_C", "__name__")
    operators, (heads, kv_heads, head_dim) = torch.ops._vllm_fa3_C, layer.shape
    rows, page_size = len(batch.slots), layer.k_cache.shape[1]
    tokens = batch.tokens.numel() // rows
    offsets, sizes = (
        torch.arange(rows + 1).to(batch.slots) * tokens,
        (tokens, int(batch.lengths.max())),
    )
    schedule = operators.get_scheduler_metadata(
        rows, *sizes, heads, kv_heads, head_dim, head_dim, layer.dtype, batch.lengths, offsets,
        None, None, None, None, page_size, 0, True, -1, -1, False, 0, None, 0,
    )  # fmt: skip

    def attend(q: Tensor, _: Any) -> Tensor:
        out = q.new_empty(q.shape)
        operators.fwd(
            q.flatten(0, -3), layer.k_cache, layer.v_cache, None, None, None, out.flatten(0, -3),
            offsets, None, None, None, batch.lengths, *sizes, batch.pages, *[None] * 8,
            head_dim**-0.5, True, -1, -1, 0.0, True, schedule, 0, None, 0, None, 1, 0, None,
        )  # fmt: skip
        return out

    return attend
