"""Calls plait's layer for a module's present weights, on a pool over a cache's present tensors.

Layers and pools hold addresses, whereas a model can be moved and a cache replaces its tensors.
Making them takes longer than a step, so they are kept, by where their tensors lie.
"""

from typing import Any

import torch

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


#: Beam search replaces a cache's tensors at every step, but the allocator reuses a few addresses.
_MOST_POOLS = 16
_MOST_REPLAYED = 1024


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _keep(kept: dict[Any, Any], most: int, key: object, value: Any) -> Any:
    if len(kept) >= most:
        kept.clear()
    kept[key] = value
    return value


class Caller:
    """Keeps one module's layer, and its pools. Those do not keep a cache's memory alive."""

    def __init__(self) -> None:
        self._made_for: object = None
        self._pools: dict[object, Any] = {}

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
        out = projection.new_empty(*projection.shape[:-1], weights.decay.numel() * options.head_dim)
        if torch.compiler.is_compiling() or (
            library_for(projection) is not library and _is_recorded(torch)
        ):
            # A graph gets tensors, not addresses, so it serves every cache and can be exported.
            torch.ops.plait_transformers.layer(
                method, state_format, out, *((None, None) if memory is None else memory),
                *as_layer_takes(options, weights), *map(arguments.get, _ARGUMENTS), *options,
            )  # fmt: skip
            return out
        dtype = projection.dtype
        layer, pool = self._layer_for(options, weights, dtype), None
        if memory is not None:
            key = _place(memory.states), _place(memory.conv_states), state_format
            if (pool := self._pools.get(key)) is None:
                pool = pool_over(layer, options, weights, dtype, memory, state_format, borrow=True)
                _keep(self._pools, _MOST_POOLS, key, pool)
        return getattr(layer, method)(pool, out=out, **arguments)

    def _layer_for(self, options: Options, weights: Weights, dtype: torch.dtype) -> Any:
        # The layer holds its weights' memory, so no other tensor can come to have their addresses.
        wanted = options, dtype, [w is not None and w.data_ptr() for w in weights]
        if wanted != self._made_for:
            with torch.inference_mode(False), torch.no_grad():
                self._A_log = weights.decay.detach()
                self._weights = as_layer_takes(options, weights)
            self._layer = make_layer(options, self._weights, dtype)
            self._made_for = wanted
            self._pools.clear()
        elif options.kind == "mamba2":  # Nothing tells whether A_log has been written.
            torch.neg(self._A_log.float().exp(), out=self._weights.decay)
        return self._layer


#: Borrowing layers and pools only, since a CUDA graph's memory must not be held after a call.
_replayed: dict[object, tuple[Any, Any]] = {}
_MEMORY = slice(len(Memory._fields))
_WEIGHTS = slice(_MEMORY.stop, _MEMORY.stop + len(Weights._fields))
_INPUTS = slice(_WEIGHTS.stop, _WEIGHTS.stop + len(_ARGUMENTS))


def _replay(method: str, state_format: str, out: torch.Tensor, *rest: Any) -> None:
    places = [None if tensor is None else _place(tensor) for tensor in rest[: _WEIGHTS.stop]]
    key = state_format, out.dtype, rest[_INPUTS.stop :], *places
    if (made := _replayed.get(key)) is None:
        described = Options(*rest[_INPUTS.stop :]), Weights(*rest[_WEIGHTS]), out.dtype
        layer, pool = make_layer(*described, borrow=True), None
        if rest[0] is not None:
            pool = pool_over(layer, *described, Memory(*rest[_MEMORY]), state_format, borrow=True)
        made = _keep(_replayed, _MOST_REPLAYED, key, (layer, pool))
    given = {name: t for name, t in zip(_ARGUMENTS, rest[_INPUTS], strict=True) if t is not None}
    getattr(made[0], method)(made[1], out=out, **given)


_PARAMETERS = [
    "str method, str state_format, Tensor(a!) out, Tensor(b!)? states, Tensor(c!)? conv_states",
    *(f"Tensor? {name}" for name in (*Weights._fields, *_ARGUMENTS)),
    *(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Options.__annotations__.items()),
]
_definitions = torch.library.Library("plait_transformers", "DEF")
_definitions.define(f"layer({', '.join(_PARAMETERS)}) -> ()", tags=[torch.Tag.needs_exact_strides])
_definitions.impl("layer", _replay, "CompositeExplicitAutograd")
torch.library.register_fake("plait_transformers::layer", lambda *_: None, lib=_definitions)
