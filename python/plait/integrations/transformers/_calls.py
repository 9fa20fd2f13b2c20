"""Calls plait's layer for a module's present weights, on a pool over a cache's present tensors.

Layers and pools hold addresses, whereas a model can be moved and a cache replaces its tensors.
"""

import weakref
from typing import Any

import torch

import plait
from plait._dispatch import _is_recorded, library_for
from plait._native import library
from plait.integrations.transformers._layout import (
    Memory,
    Options,
    Weights,
    as_layer_takes,
    make_layer,
    pool_over,
)

#: The tensors that a layer's step or prefill takes, by name.
Arguments = dict[str, torch.Tensor]

_ARGUMENTS = (
    "projection", "z", "ba", "b", "a", "state_batch_indices", "query_start_loc",
    "has_initial_state", "checkpoint_offsets", "checkpoint_indices",
)  # fmt: skip
_SCHEMA_TYPES: dict[Any, str] = {
    str: "str", int: "int", float: "float", bool: "bool", int | None: "int?", float | None: "float?"
}  # fmt: skip


class Caller:
    """Keeps one module's layer, and a pool for each cache, for as long as they hold."""

    def __init__(self) -> None:
        self._made_for: object = None
        #: By the id of the cache's tensor of states, with whose end an entry goes.
        self._pools: dict[int, tuple[object, plait.Pool, object]] = {}

    def __reduce__(self) -> Any:
        """A copy of a model makes its own."""
        return Caller, ()

    def __call__(
        self,
        method: str,
        options: Options,
        weights: Weights,
        memory: Memory | None,
        state_format: str,
        arguments: Arguments,
    ) -> Any:
        """`method` is "step" or "prefill"."""
        projection = arguments["projection"]
        if torch.compiler.is_compiling() or (
            library_for(projection) is not library and _is_recorded(torch)
        ):
            return _record(method, options, weights, memory, state_format, arguments)
        dtype = projection.dtype
        layer, pool = self._layer_for(options, weights, dtype), None
        if memory is not None:
            states, conv_states = memory
            lies = states.data_ptr(), conv_states.data_ptr(), conv_states.shape, state_format
            kept = self._pools.get(id(states))
            if kept is None or kept[0] != lies:
                pool = pool_over(layer, options, weights, dtype, memory, state_format)
                kept = self._pools[id(states)] = lies, pool, self._forget_with(states)
            pool = kept[1]
        return getattr(layer, method)(pool, **arguments)

    def _forget_with(self, states: torch.Tensor) -> object:
        pools, key = self._pools, id(states)
        return weakref.ref(states, lambda _: pools.pop(key, None))

    def _layer_for(self, options: Options, weights: Weights, dtype: torch.dtype) -> plait.Layer:
        # The layer holds its weights' memory, so no other tensor can come to have their addresses.
        wanted = options, dtype, [w is not None and w.data_ptr() for w in weights]
        if wanted != self._made_for:
            with torch.inference_mode(False), torch.no_grad():
                self._A_log, self._weights = (
                    weights.decay.detach(),
                    as_layer_takes(options, weights),
                )
            self._layer = make_layer(options, self._weights, dtype)
            self._made_for = wanted
            self._pools.clear()
        elif options.kind == "mamba2":  # Nothing tells whether A_log has been written.
            torch.neg(self._A_log.float().exp(), out=self._weights.decay)
        return self._layer


def _record(
    method: str,
    options: Options,
    weights: Weights,
    memory: Memory | None,
    state_format: str,
    arguments: Arguments,
) -> torch.Tensor:
    """A graph gets tensors and no addresses, so that it serves every cache and can be exported."""
    projection = arguments["projection"]
    out = projection.new_empty(*projection.shape[:-1], weights.decay.numel() * options.head_dim)
    torch.ops.plait_transformers.layer(
        method, state_format, out, *((None, None) if memory is None else memory),
        *as_layer_takes(options, weights), *[arguments.get(name) for name in _ARGUMENTS], *options,
    )  # fmt: skip
    return out


def _replay(
    method: str, state_format: str, out: torch.Tensor, states: Any, conv_states: Any, *rest: Any
) -> None:
    """It keeps nothing, since a CUDA graph's memory must not outlive the call."""
    first, last = len(Weights._fields), len(Weights._fields) + len(_ARGUMENTS)
    weights, options = Weights(*rest[:first]), Options(*rest[last:])
    given = zip(_ARGUMENTS, rest[first:last], strict=True)
    layer, pool = make_layer(options, weights, out.dtype), None
    if states is not None:
        memory = Memory(states, conv_states)
        pool = pool_over(layer, options, weights, out.dtype, memory, state_format)
    getattr(layer, method)(pool, out=out, **{name: t for name, t in given if t is not None})


_PARAMETERS = [
    "str method, str state_format, Tensor(a!) out, Tensor(b!)? states, Tensor(c!)? conv_states",
    *(f"Tensor? {name}" for name in (*Weights._fields, *_ARGUMENTS)),
    *(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Options.__annotations__.items()),
]
_definitions = torch.library.Library("plait_transformers", "DEF")
_definitions.define(f"layer({', '.join(_PARAMETERS)}) -> ()", tags=[torch.Tag.needs_exact_strides])
_definitions.impl("layer", _replay, "CompositeExplicitAutograd")
torch.library.register_fake("plait_transformers::layer", lambda *_: None, lib=_definitions)
