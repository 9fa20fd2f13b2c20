"""The layers and pools that each caller makes for a model, on memory that is never read.

Each integration chooses the options, and each layer lists its own kernels.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import plait
from plait._function_calls import ROWS, Call, blank_weights, empty, indices
from plait.integrations.sglang import _options as sglang
from plait.integrations.transformers import _layout as transformers
from plait.integrations.transformers import _sparse_calls as transformers_sparse
from plait.integrations.vllm import _layout as vllm
from plait.integrations.vllm import _sparse_calls as vllm_sparse
from plait.models import Model
from plait.models.shapes import DTYPES, AttentionShape, Mamba2Shape, SparseShape


class LayerAndPool(NamedTuple):
    layer: plait.Layer
    pool: plait.Pool | None


@dataclasses.dataclass
class Slots:
    """What the user chooses of a pool."""

    state_format: str
    max_tokens: int = 1
    #: Of an engine's stochastic rounding; 0 rounds to the nearest.
    philox_rounds: int = 0

    @property
    def may_lack_log(self) -> bool:
        """Some of an engine's options keep its own slots, which hold floats."""
        return self.state_format in DTYPES.values()


def _layer(model: Model, **options: Any) -> plait.Layer:
    shape, options = model.recurrence, blank_weights(model) | options
    if isinstance(shape, Mamba2Shape):
        return plait.Mamba2Layer(head_dim=shape.head_dim, dstate=shape.dstate, **options)
    options |= {"key_dim": shape.key_dim, "value_dim": shape.value_dim}
    if model.per_channel:
        return plait.KdaLayer(lower_bound=model.lower_bound, **options)
    return plait.GatedDeltaNetLayer(**options)


def _window(model: Model, dtype: str) -> torch.Tensor:
    return empty(dtype, ROWS, model.recurrence.conv_channels, model.conv_width - 1)


def _loop(model: Model, slots: Slots) -> Iterator[LayerAndPool]:
    layer = _layer(
        model, gate_activation=model.gate_activation, norm_before_gate=model.norm_before_gate
    )
    pool = plait.Pool([layer], ROWS, state_format=slots.state_format, max_tokens=slots.max_tokens)
    yield LayerAndPool(layer, pool)


def _transformers(model: Model, slots: Slots) -> Iterator[LayerAndPool]:
    layer, pool, _ = transformers.stand_ins(model, slots.state_format)
    yield from (LayerAndPool(layer, pool), LayerAndPool(layer, None))


def _engines_kda_weights(model: Model) -> dict[str, Any]:
    """Both keep these in fp32."""
    weights = blank_weights(model)
    return {name: weights[name].float() for name in ("conv_weight", "dt_bias")}


def _vllm(model: Model, slots: Slots) -> Iterator[LayerAndPool]:
    shape, weights = model.recurrence, blank_weights(model)
    if isinstance(shape, Mamba2Shape):
        # Whether z reaches the layer depends on how the checkpoint is quantised too.
        layers = [
            vllm.mamba2_layer(weights, shape.head_dim, shape.dstate, gated=gated)
            for gated in (True, False)
        ]
    elif model.per_channel:
        weights, dtype = weights | _engines_kda_weights(model), weights["norm_weight"].dtype
        layers = [vllm.kda_layer(weights, shape.key_dim, dtype, lower_bound=model.lower_bound)]
    else:
        if model.family == "olmo_hybrid":
            weights["A_log"] = empty(model.dtype, shape.value_heads)
        options = {"interleaved": model.family == "qwen3_next", "gate": model.gate_activation}
        layers = [vllm.gated_delta_net_layer(weights, *shape[2:], **options)]  # type: ignore[arg-type]
    layout = vllm.Layout(slots.state_format, slots.max_tokens, True, slots.philox_rounds)
    for layer in layers:
        pool = layout.new_pool(layer, ROWS, torch.device("cpu"))
        yield LayerAndPool(layer, pool)
        if slots.may_lack_log and slots.max_tokens == 1:  # Otherwise the layers stay vLLM's.
            plain = dataclasses.replace(layout, logged=False)
            for window in (pool.conv_states[0], _window(model, model.dtype)):  # In either order.
                yield LayerAndPool(layer, plain.pool_over_states(layer, window, pool.states[0]))


def vllm_attention_calls(shape: AttentionShape, dtype: str, cache: str) -> Iterator[Call]:
    """Those of the plug-in's attention back end."""
    heads, kv_heads, head_dim = shape
    pages, scale = empty(cache, ROWS, kv_heads, 64, 2 * head_dim), empty("fp32")
    options = vllm.attention_cache(pages, scale, scale)
    k, table = empty(dtype, ROWS, kv_heads, head_dim), indices(ROWS, ROWS)
    yield functools.partial(plait.append_kv, k, k, slot_mapping=indices(ROWS).long(), **options)
    yield functools.partial(
        plait.paged_attention, empty(dtype, ROWS, heads, head_dim), page_table=table,
        seq_lens=indices(ROWS), cu_seqlens=indices(ROWS + 1), **options,
    )  # fmt: skip


def sparse_calls(caller: str, shape: SparseShape, dtype: str, cache: str) -> Iterator[Call]:
    """The serving loop has no sparse attention, and SGLang keeps its own."""
    queries, keys = empty(dtype).dtype, empty(cache).dtype
    if caller == "transformers":
        yield from transformers_sparse.blank_calls(shape, queries, torch.device("cpu"))
    elif caller == "vllm":
        for index_keys in (queries, torch.float8_e4m3fn):  # vLLM has an option for these.
            yield from vllm_sparse.blank_calls(shape, keys, index_keys)


def _sglang(model: Model, slots: Slots) -> Iterator[LayerAndPool]:
    if isinstance(model.recurrence, Mamba2Shape):
        layer = _layer(model, **sglang.mamba2_options(blank_weights(model)["norm_weight"]))
    else:
        kda = _engines_kda_weights(model) if model.per_channel else {}
        layer = _layer(model, **kda, dtype=DTYPES[model.dtype], **sglang.delta_rule_options())
    own = plait.Pool([layer], ROWS, state_format=slots.state_format, max_tokens=slots.max_tokens)
    with_log = {"logs": own.logs, "state_scales": own.state_scales, "max_tokens": slots.max_tokens}
    options = sglang.pool_options(slots.state_format, slots.philox_rounds, torch.device("cpu"))
    for dtype in dict.fromkeys([model.dtype, "bf16"]):  # Its windows are bf16 by default.
        window = _window(model, dtype)
        window = window.mT.contiguous().mT if model.per_channel else window
        memory: dict[str, Any] = {"states": own.states, "conv_states": [window]}
        for log in (with_log, {"log_length": 0}) if slots.may_lack_log else (with_log,):
            yield LayerAndPool(layer, plait.Pool([layer], **memory, **log, **options))


CALLERS: dict[str, Callable[[Model, Slots], Iterator[LayerAndPool]]] = {
    "loop": _loop,
    "transformers": _transformers,
    "vllm": _vllm,
    "sglang": _sglang,
}
