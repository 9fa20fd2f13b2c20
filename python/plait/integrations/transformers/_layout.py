"""Which layer and which pool a transformers model gets. It needs PyTorch, but not transformers."""

import functools
import math
import weakref
from typing import Any, NamedTuple

import torch

import plait
from plait._native import library
from plait.models import Model
from plait.models.shapes import DTYPES, Mamba2Shape

#: In this format a pool lies over the cache's ordinary tensors, and has no log.
ORDINARY = "float32"
STATE_FORMATS = (ORDINARY, "byte_planes", "int16", "float16", "bfloat16", "int8")

_LISTS = ("states", "conv_states", "logs", "state_scales")
_ALIGNMENT = 128


class Options(NamedTuple):
    """All of a layer but its weights, in types that a PyTorch operator can take."""

    #: "mamba2", "delta_rule" or "kda".
    kind: str
    #: Of a head's state. For the delta rule they are V and K.
    head_dim: int
    dstate: int
    conv_activation: str
    norm_eps: float = 1e-6
    norm_before_gate: bool = True
    norm_group_size: int | None = None
    gate_activation: str = "silu"
    dt_min: float = 0.0
    dt_max: float = math.inf
    interleaved: bool = False
    beta_scale: float = 1.0
    lower_bound: float | None = None


class Weights(NamedTuple):
    conv_weight: torch.Tensor
    conv_bias: torch.Tensor | None
    #: A module has A_log. `make_layer` takes that for the delta rule, but A for Mamba-2.
    decay: torch.Tensor
    dt_bias: torch.Tensor
    norm_weight: torch.Tensor | None
    D: torch.Tensor | None = None


def as_layer_takes(options: Options, weights: Weights) -> Weights:
    if options.kind != "mamba2":
        return weights
    return weights._replace(decay=-weights.decay.float().exp())


class _Borrowing:
    """Makes a layer or a pool that holds addresses, but keeps no memory alive and cannot be traced.

    It is right for whichever tensors have those addresses, shapes, strides and dtypes.
    """

    requires_grad = False

    def _open(self, constructor: str, **arguments: Any) -> None:
        self._handle = getattr(library, constructor)(*arguments.values())
        weakref.finalize(self, library.release_handle, self._handle)


@functools.cache
def _class(owning: type, borrow: bool) -> Any:
    return type(owning.__name__, (_Borrowing, owning), {}) if borrow else owning


def make_layer(o: Options, w: Weights, dtype: torch.dtype, borrow: bool = False) -> Any:
    """`dtype` is the projections', which under autocast is not the weights'."""
    common: dict[str, Any] = {
        "conv_bias": w.conv_bias,
        "conv_activation": o.conv_activation,
        "dt_bias": w.dt_bias,
        "norm_weight": w.norm_weight,
        "norm_eps": o.norm_eps,
        "norm_before_gate": o.norm_before_gate,
        "gate_activation": o.gate_activation,
        "dtype": str(dtype).removeprefix("torch."),
    }
    if o.kind == "mamba2":
        return _class(plait.Mamba2Layer, borrow)(
            w.conv_weight, w.decay, head_dim=o.head_dim, dstate=o.dstate, D=w.D,
            dt_limit=(o.dt_min, o.dt_max), norm_group_size=o.norm_group_size, **common,
        )  # fmt: skip
    common |= {"key_dim": o.dstate, "value_dim": o.head_dim, "beta_scale": o.beta_scale}
    if o.kind == "kda":
        kind, common["lower_bound"] = _class(plait.KdaLayer, borrow), o.lower_bound
    else:
        kind, common["interleaved"] = _class(plait.GatedDeltaNetLayer, borrow), o.interleaved
    return kind(w.conv_weight, w.decay.flatten(), **common)


def empty_inputs(o: Options, w: Weights, dtype: torch.dtype, *lead: int) -> dict[str, torch.Tensor]:
    """The arguments of a step or a prefill, for planning one."""
    heads = w.decay.numel()
    widths = {"projection": len(w.conv_weight) + heads * (o.head_dim + (o.kind == "mamba2"))}
    if o.interleaved:
        widths["ba"] = 2 * heads
    elif o.kind != "mamba2":
        widths |= {"b": heads, "a": heads * (o.dstate if o.kind == "kda" else 1)}
    return {name: w.conv_weight.new_empty(*lead, n, dtype=dtype) for name, n in widths.items()}


class Memory(NamedTuple):
    """What transformers' cache holds for a layer, with a row for each sequence.

    In the ordinary format these are its own tensors. In the others `states` is whole slots as
    bytes, which transformers can reorder, copy and zero as it does any state, and `conv_states` has
    no channels.
    """

    states: torch.Tensor
    conv_states: torch.Tensor


class _Part(NamedTuple):
    """Where one of a pool's lists lies in a slot's bytes."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    end: int

    def of(self, slots: torch.Tensor) -> torch.Tensor:
        part = slots[:, self.start : self.end].view(self.dtype)
        if self.name == "conv_states":  # The convolutions are fastest along channels.
            return part.view(len(slots), *self.shape[::-1]).mT
        return part.view(len(slots), *self.shape)


@functools.cache
def _parts(
    o: Options, heads: int, conv_shape: tuple[int, ...], dtype: torch.dtype, state_format: str
) -> tuple[_Part, ...]:
    vector = torch.empty(heads, device="cpu")
    weights = Weights(vector.new_empty(conv_shape), None, vector, vector, None)
    layer = make_layer(o._replace(norm_group_size=None), weights, dtype)
    pool, parts, start = plait.Pool([layer], 0, state_format=state_format), [], 0
    for name in _LISTS:
        for tensor in getattr(pool, name):
            size = math.prod(tensor.shape[1:]) * tensor.itemsize
            parts.append(_Part(name, tensor.dtype, tensor.shape[1:], start, start + size))
            start += size + -size % _ALIGNMENT
    return tuple(parts)


def slot_bytes(o: Options, w: Weights, dtype: torch.dtype, state_format: str) -> int:
    """For a format other than the ordinary one."""
    size = _parts(o, w.decay.numel(), w.conv_weight.shape, dtype, state_format)[-1].end
    return size + -size % _ALIGNMENT


def empty_memory(o: Options, w: Weights, dtype: torch.dtype, rows: int, size: int = 0) -> Memory:
    """With `size`, of slots of that many bytes. Otherwise it is ordinary."""
    channels, _, width = w.conv_weight.shape
    new = w.conv_weight.new_empty
    if size:
        return Memory(new(rows, size, dtype=torch.uint8), new(rows, 0, width, dtype=dtype))
    states = new(rows, w.decay.numel(), o.head_dim, o.dstate, dtype=torch.float32)
    # transformers has the delta rule's as [K, V]. These strides are the faster ones for plait.
    return Memory(
        states if o.kind == "mamba2" else states.mT, new(rows, channels, width, dtype=dtype)
    )


def pool_over(
    layer: plait.Layer,
    o: Options,
    w: Weights,
    dtype: torch.dtype,
    memory: Memory,
    state_format: str,
    borrow: bool = False,
) -> Any:
    make, (states, conv_states) = _class(plait.Pool, borrow), memory
    if state_format == ORDINARY:
        return make(
            [layer], states=[states if o.kind == "mamba2" else states.mT], log_length=0,
            conv_states=[conv_states], conv_history=conv_states.shape[2],
        )  # fmt: skip
    parts = _parts(o, w.decay.numel(), w.conv_weight.shape, dtype, state_format)
    lists = {part.name: [part.of(states)] for part in parts}
    return make([layer], state_format=state_format, **lists)


def stand_ins(
    model: Model, state_format: str = ORDINARY
) -> tuple[plait.Layer, plait.Pool, dict[str, Any]]:
    """A layer, a pool and two rows of inputs like those that `model` gets as `from_pretrained`
    loads it, on CPU memory that is never read.

    The integration prefills with that pool and with none, and steps with slots and without.
    """
    dtype, shape = getattr(torch, DTYPES[model.dtype]), model.recurrence

    def weight(*sizes: int, fp32_in: tuple[str, ...] = ()) -> torch.Tensor:
        kept = model.family in fp32_in
        return torch.empty(sizes, dtype=torch.float32 if kept else dtype, device="cpu")

    keep_fp32 = ("glm5_next", "bailing_hybrid")
    conv = weight(shape.conv_channels, 1, model.conv_width, fp32_in=keep_fp32)
    bias = weight(shape.conv_channels) if model.conv_bias else None
    if isinstance(shape, Mamba2Shape):
        options = Options("mamba2", shape.head_dim, shape.dstate, "silu")
        norm = weight(shape.heads * shape.head_dim) if model.normed else None
        vector = weight(shape.heads)
        weights = Weights(conv, bias, vector, vector, norm, vector)
    else:
        _, heads, key_dim, value_dim = shape
        options = Options(
            model.log_kind, value_dim, key_dim, "silu", gate_activation=model.gate_activation,
            interleaved=model.family == "qwen3_next", lower_bound=model.lower_bound,
        )  # fmt: skip
        decays = heads * key_dim if model.per_channel else heads
        dt_bias = weight(decays, fp32_in=(*keep_fp32, "kimi_linear"))
        A_log = weight(heads, fp32_in=(*keep_fp32, "olmo_hybrid"))
        weights = Weights(conv, bias, A_log, dt_bias, weight(value_dim))
    options = options._replace(norm_before_gate=model.norm_before_gate)
    layer = make_layer(options, as_layer_takes(options, weights), dtype)
    size = 0 if state_format == ORDINARY else slot_bytes(options, weights, dtype, state_format)
    memory = empty_memory(options, weights, dtype, 2, size)
    pool = pool_over(layer, options, weights, dtype, memory, state_format)
    return layer, pool, empty_inputs(options, weights, dtype, 2)
