"""A model's calls of plait's separate functions, on tensors that are never read.

Dtypes, sizes and options choose a call's kernels. The planner adds batches, lengths and alignments.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import plait
from plait.models import Model
from plait.models.shapes import CACHE_DTYPES, DTYPES, AttentionShape, Mamba2Shape

Call = functools.partial[Any]

#: Any count will do but 1, whose stride would say nothing.
ROWS = 2


def empty(dtype: str, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, (DTYPES | CACHE_DTYPES)[dtype]))


def indices(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int32)


def blank_weights(model: Model) -> dict[str, Any]:
    """A recurrent layer's, by their names in plait. As in the engines, only the decay is fp32."""
    shape, new = model.recurrence, functools.partial(empty, model.dtype)
    weights = {
        "conv_weight": new(shape.conv_channels, model.conv_width),
        "conv_bias": new(shape.conv_channels) if model.conv_bias else None,
    }
    if isinstance(shape, Mamba2Shape):
        norm = new(shape.heads * shape.head_dim) if model.normed else None
        gates = {name: new(shape.heads) for name in ("D", "dt_bias")}
        return weights | gates | {"A": empty("fp32", shape.heads), "norm_weight": norm}
    _, heads, key_dim, value_dim = shape
    dt_bias = new(heads, key_dim) if model.per_channel else new(heads)
    return weights | {
        "A_log": empty("fp32", heads),
        "dt_bias": dt_bias,
        "norm_weight": new(value_dim),
    }


def attention_calls(shape: AttentionShape, dtype: str, cache: str, drafts: int) -> Iterator[Call]:
    heads, kv_heads, head_dim = shape
    k_cache, v_cache = empty(cache, 2, ROWS, 64, kv_heads, head_dim)
    pages = k_cache, v_cache, indices(ROWS, ROWS), indices(ROWS)
    for lead, offsets in (((ROWS, 1 + drafts), None), ((ROWS,), indices(ROWS + 1))):
        q, k = (empty(dtype, *lead, count, head_dim) for count in (heads, kv_heads))
        yield functools.partial(plait.append_kv, k, k, *pages, cu_seqlens=offsets)
        yield functools.partial(plait.paged_attention, q, *pages, cu_seqlens=offsets)


def loop_calls(model: Model, drafts: int) -> Iterator[Call]:
    """What a loop that keeps its own states and logs needs beyond a layer's kernels.

    Copies of release 0.1.0's serving example are such loops. A layer's prefill has their other
    kernels.
    """
    shape, w, new = model.recurrence, blank_weights(model), functools.partial(empty, model.dtype)
    if isinstance(shape, Mamba2Shape):
        heads, rows, columns, groups = shape
    else:
        groups, heads, columns, rows = shape
    state, slots, lead = empty(model.state, ROWS, heads, rows, columns), indices(ROWS), 1 + drafts
    window = new(ROWS, model.conv_width - 1 + drafts, shape.conv_channels).mT
    log_shape = plait.log_shape(
        model.log_kind, heads, rows, columns, groups, window.dtype, length=16 if drafts else 8
    )
    log, width = new(ROWS, *log_shape), shape.conv_channels + heads * rows
    yield functools.partial(plait.reset_states, state, window, slots, slots, log=log)
    options: dict[str, Any] = w | {
        "norm_before_gate": model.norm_before_gate, "gate_activation": model.gate_activation,
        "state_batch_indices": slots, "log": log, "num_accepted_tokens": slots if drafts else None,
        "enable_pdl": True, "early_state_load": True,
    }  # fmt: skip
    if not isinstance(shape, Mamba2Shape):
        yield functools.partial(
            plait.gated_delta_rule_layer_step, state, window, new(ROWS, lead, width),
            a=new(ROWS, lead, *w["dt_bias"].shape), b=new(ROWS, lead, heads),
            lower_bound=model.lower_bound, use_qk_l2norm=True, **options,
        )  # fmt: skip
        return
    projection = new(ROWS, lead, width + heads)
    yield functools.partial(
        plait.mamba2_layer_step, state, window, projection, dt_softplus=True, **options
    )
    if not model.normed:  # Its scan takes the gate.
        x, B = new(ROWS, heads, rows), new(ROWS, groups, columns)
        yield functools.partial(
            plait.ssd_prefill, x, new(ROWS, heads), w["A"], B, B, D=w["D"], z=x,
            dt_bias=w["dt_bias"], dt_softplus=True, query_start_loc=indices(ROWS + 1),
            initial_states=state, final_states=state, state_batch_indices=slots,
        )  # fmt: skip
