"""The calls that each caller makes for a model, on tensors that are never read.

Dtypes, sizes and options choose a call's kernels. The planner adds batches, lengths and alignments.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait.compat._shared import STEP_TOKENS
from plait.integrations.transformers._layout import stand_ins
from plait.models import Model
from plait.models.shapes import CACHE_DTYPES, DTYPES, AttentionShape, DeltaRuleShape, Mamba2Shape

Call = functools.partial[Any]

#: Any count will do but 1, whose stride would say nothing.
_ROWS = 2


def _empty(dtype: str, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, (DTYPES | CACHE_DTYPES)[dtype]))


def _indices(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int32)


class _Layer(abc.ABC):
    """A recurrent layer. Without `finish`, a call leaves the gate and the norm to its caller."""

    def __init__(self, model: Model, one_state: tuple[int, int, int], groups: int) -> None:
        self.model, self.one_state, self.groups = model, one_state, groups
        self.channels, self.width = model.recurrence.conv_channels, one_state[0] * one_state[1]
        self.empty = functools.partial(_empty, model.dtype)
        self.slots, self.offsets = _indices(_ROWS), _indices(_ROWS + 1)
        self.state = _empty(model.state, _ROWS, *one_state)
        self.weight = self.empty(self.channels, model.conv_width)
        self.bias = self.empty(self.channels) if model.conv_bias else None
        self.conv_state = self.empty(_ROWS, model.conv_width + STEP_TOKENS, self.channels).mT

    @abc.abstractmethod
    def step(self, lead: tuple[int, ...], finish: bool = True, **options: Any) -> Call: ...

    @abc.abstractmethod
    def scan(self, finish: bool = True, **options: Any) -> Call: ...

    @abc.abstractmethod
    def norm_sizes(self) -> tuple[int, int]:
        """Of the weight and of a group."""

    def norm_options(self, finish: bool) -> dict[str, Any]:
        if not finish:
            return {}
        return {
            "norm_weight": self.empty(self.norm_sizes()[0]) if self.model.normed else None,
            "norm_before_gate": self.model.norm_before_gate,
            "gate_activation": self.model.gate_activation,
        }

    def convolution(self, **options: Any) -> Call:
        x = self.empty(_ROWS, self.channels)
        return functools.partial(
            plait.causal_conv1d_prefill, x, self.weight, self.bias, activation="silu",
            query_start_loc=self.offsets, **options,
        )  # fmt: skip

    def norm(self) -> Iterator[Call]:
        if self.model.normed:
            weight, size = self.norm_sizes()
            y = self.empty(_ROWS, weight)
            yield functools.partial(
                plait.gated_rms_norm, y, self.empty(weight), y, group_size=size,
                norm_before_gate=self.model.norm_before_gate, activation=self.model.gate_activation,
            )  # fmt: skip

    def prefill_in_place(self, finish: bool) -> Iterator[Call]:
        def on(pool: torch.Tensor) -> dict[str, Any]:
            return {"initial_states": pool, "final_states": pool, "state_batch_indices": self.slots}

        yield self.convolution(**on(self.conv_state))
        yield self.scan(finish, **on(self.state))
        if finish:
            yield from self.norm()


class _Mamba2(_Layer):
    def __init__(self, model: Model, shape: Mamba2Shape) -> None:
        super().__init__(model, shape[:3], shape.groups)
        self.A, vector = _empty("fp32", shape.heads), self.empty(shape.heads)
        self.gates: dict[str, Any] = {"D": vector, "dt_bias": vector, "dt_softplus": True}

    def norm_sizes(self) -> tuple[int, int]:
        return self.width, self.width // self.groups

    def step(self, lead: tuple[int, ...], finish: bool = True, **options: Any) -> Call:
        projection = self.empty(*lead, finish * self.width + self.channels + len(self.A))
        return functools.partial(
            plait.mamba2_layer_step, self.state, self.conv_state, projection, self.weight,
            self.bias, self.A, **self.gates, **self.norm_options(finish), **options,
        )  # fmt: skip

    def scan(self, finish: bool = True, **options: Any) -> Call:
        heads, head_dim, dstate = self.one_state
        x, B = self.empty(_ROWS, heads, head_dim), self.empty(_ROWS, self.groups, dstate)
        z = x if finish and not self.model.normed else None
        return functools.partial(
            plait.ssd_prefill, x, self.empty(_ROWS, heads), self.A, B, B, z=z,
            query_start_loc=self.offsets, **self.gates, **options,
        )  # fmt: skip


class _DeltaRule(_Layer):
    def __init__(self, model: Model, shape: DeltaRuleShape, A_log_dtype: str) -> None:
        key_heads, heads, key_dim, value_dim = shape
        super().__init__(model, (heads, value_dim, key_dim), key_heads)
        self.decays = (heads, key_dim) if model.per_channel else (heads,)
        self.A_log = _empty(A_log_dtype, heads)

    def norm_sizes(self) -> tuple[int, int]:
        return self.one_state[1], self.one_state[1]

    def gates(self, *lead: int) -> dict[str, Any]:
        return {
            "a": self.empty(*lead, *self.decays),
            "b": self.empty(*lead, len(self.A_log)),
            "A_log": self.A_log,
            "dt_bias": self.empty(*self.decays),
            "lower_bound": self.model.lower_bound,
            "use_qk_l2norm": True,
        }

    def step(self, lead: tuple[int, ...], finish: bool = True, **options: Any) -> Call:
        projection = self.empty(*lead, self.channels + finish * self.width)
        return functools.partial(
            plait.gated_delta_rule_layer_step, self.state, self.conv_state, projection,
            self.weight, self.bias, **self.gates(*lead), **self.norm_options(finish), **options,
        )  # fmt: skip

    def scan(self, finish: bool = True, **options: Any) -> Call:
        heads, value_dim, key_dim = self.one_state
        k, v = self.empty(_ROWS, self.groups, key_dim), self.empty(_ROWS, heads, value_dim)
        return functools.partial(
            plait.gated_delta_rule_prefill, k, k, v, query_start_loc=self.offsets,
            **self.gates(_ROWS), **options,
        )  # fmt: skip


def _layer_of(model: Model, A_log_dtype: str = "fp32") -> _Layer:
    if isinstance(model.recurrence, Mamba2Shape):
        return _Mamba2(model, model.recurrence)
    return _DeltaRule(model, model.recurrence, A_log_dtype)


def _attention(shape: AttentionShape, dtype: str, cache: str, drafts: int) -> Iterator[Call]:
    heads, kv_heads, head_dim = shape
    k_cache, v_cache = _empty(cache, 2, _ROWS, 64, kv_heads, head_dim)
    pages = k_cache, v_cache, _indices(_ROWS, _ROWS), _indices(_ROWS)
    for lead, offsets in (((_ROWS, 1 + drafts), None), ((_ROWS,), _indices(_ROWS + 1))):
        q, k = (_empty(dtype, *lead, count, head_dim) for count in (heads, kv_heads))
        yield functools.partial(plait.append_kv, k, k, *pages, cu_seqlens=offsets)
        yield functools.partial(plait.paged_attention, q, *pages, cu_seqlens=offsets)


def _loop(model: Model, drafts: int, cache: str | None) -> Iterator[Call]:
    """examples/serving_layers.py"""
    layer, slots = _layer_of(model), _indices(_ROWS)
    log_shape = plait.log_shape(
        model.log_kind, *layer.one_state, layer.groups, layer.conv_state.dtype,
        length=16 if drafts else 8,
    )  # fmt: skip
    log = layer.empty(_ROWS, *log_shape)
    yield layer.step(
        (_ROWS, 1 + drafts), state_batch_indices=slots, log=log,
        num_accepted_tokens=slots if drafts else None, enable_pdl=True, early_state_load=True,
    )  # fmt: skip
    yield functools.partial(
        plait.reset_states, layer.state, layer.conv_state, slots, slots, log=log
    )
    yield from layer.prefill_in_place(finish=True)
    if model.attention is not None:
        yield from _attention(model.attention, model.dtype, cache or model.dtype, drafts)


def _transformers(model: Model) -> Iterator[Call]:
    layer, pool, inputs = stand_ins(model)
    for each in (None, pool):
        yield functools.partial(layer.prefill, each, query_start_loc=_indices(3), **inputs)
    for slots in (None, _indices(2)):
        yield functools.partial(layer.step, pool, state_batch_indices=slots, **inputs)


def _vllm(model: Model, drafts: int) -> Iterator[Call]:
    layer = _layer_of(model, model.dtype if model.family == "olmo_hybrid" else "fp32")
    slots = _indices(_ROWS, 1 + drafts)
    table = {"state_batch_indices": slots, "dst_state_batch_indices": slots, "enable_pdl": True}
    packed = {"cu_seqlens": layer.offsets, "num_accepted_tokens": layer.slots}
    # With drafts, vLLM may hand Gated DeltaNet's norm over too.
    fusable = drafts > 0 and isinstance(layer, _DeltaRule)
    for finish in (False, True) if fusable else (False,):
        yield layer.step((_ROWS,), finish, **table)
        if drafts:
            yield layer.step((_ROWS,), finish, **table, **packed)
    yield from layer.prefill_in_place(finish=fusable)


def _sglang(model: Model, drafts: int) -> Iterator[Call]:
    finish = isinstance(model.recurrence, Mamba2Shape) and model.normed
    if finish:
        model = dataclasses.replace(model, norm_before_gate=False)  # It has no other order.
    layer, slots, tokens = _layer_of(model), _indices(_ROWS), 1 + drafts
    yield layer.step((_ROWS,), finish, state_batch_indices=slots, enable_pdl=True)
    for tree in (None, _indices(_ROWS, tokens)) if drafts else ():
        yield layer.step(
            (_ROWS, tokens), finish, state_batch_indices=slots, disable_state_update=True,
            intermediate_states_buffer=_empty(model.state, _ROWS, tokens, *layer.one_state),
            intermediate_conv_windows=layer.empty(
                _ROWS, tokens, layer.channels, model.conv_width - 1
            ),
            intermediate_state_indices=slots, retrieve_parent_token=tree, enable_pdl=True,
        )  # fmt: skip
    yield from layer.prefill_in_place(finish)


def calls_of(caller: str, model: Model, drafts: int = 0, cache: str | None = None) -> list[Call]:
    """`cache` is the dtype of the loop's KV cache; by default the weights'."""
    callers: dict[str, Callable[[], Iterator[Call]]] = {
        "loop": lambda: _loop(model, drafts, cache),
        "transformers": lambda: _transformers(model),
        "vllm": lambda: _vllm(model, drafts),
        "sglang": lambda: _sglang(model, drafts),
    }
    return [*callers[caller]()]
