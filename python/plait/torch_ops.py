"""Importing this defines ``torch.ops.plait``, the operators that stand for calls in a graph.

Tracing imports it when needed. An operator takes the arguments of the binding's function, and
returns nothing: Python has already allocated ``out``.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from plait._handles import LayerHandle
from plait._native import Tensor, library
from plait._outputs import new_workspace
from plait._schemas import PARAMETERS

__all__: list[str] = []

_NO_GRADIENT = "plait is for inference and has no gradients; call it under torch.no_grad()"

_definitions = torch.library.Library("plait", "DEF")


def _need_gradients(values: Sequence[Any]) -> list[torch.Tensor]:
    weights = values[0]._weights if isinstance(values[0], LayerHandle) else []
    tensors = [value for value in (*values, *weights) if isinstance(value, torch.Tensor)]
    return [tensor for tensor in tensors if tensor.requires_grad]


def _refuse_gradients(values: Sequence[Any]) -> None:
    """A graph cannot wait for the backward pass to raise: compiling traces that pass too."""
    if torch.is_grad_enabled() and _need_gradients(values):
        raise RuntimeError(_NO_GRADIENT)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, written: Tensor, *_: Tensor) -> Tensor:
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(_NO_GRADIENT)


class _Operator:
    """Defines one. Its schema has the binding's arguments, and one more for each scale or pool."""

    def __init__(self, name: str) -> None:
        schema = f"{name}({', '.join(PARAMETERS[name])}) -> ()"
        # Strides carry meaning: they pick the kernel, and stride 0 says that heads share a value.
        _definitions.define(schema, tags=[torch.Tag.needs_exact_strides])
        _definitions.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"plait::{name}", lambda *_: None, lib=_definitions)
        self.native, self.operator = getattr(library, name), getattr(torch.ops.plait, name).default

        arguments = self.operator._schema.arguments
        names = [argument.name for argument in arguments]
        self.defaults = [argument.default_value for argument in arguments]
        #: For each scale, its place in the schema and its number's.
        self.scales = tuple(
            (names.index(name.removesuffix("_number")), i)
            for i, name in enumerate(names)
            if name.endswith("_number")
        )
        #: For each pool, its place and that of the tensor which keeps its calls in order.
        self.pools = tuple(
            (names.index(name.removesuffix("_order")), i)
            for i, name in enumerate(names)
            if name.endswith("_order")
        )
        bound = [a for a in arguments if not a.name.endswith(("_number", "_order"))]
        self.names = [argument.name for argument in bound]
        self.written = [i for i, a in enumerate(bound) if a.alias_info and a.alias_info.is_write]

    def _run(self, *given: Any) -> None:
        _refuse_gradients(given)
        values = [*given, *self.defaults[len(given) :]]  # The dispatcher drops trailing defaults.
        for _, place in reversed(self.pools):
            del values[place]
        for scale, place in reversed(self.scales):
            number = values.pop(place)
            if values[scale] is None:
                values[scale] = number
        if lacking := self.native(*values):
            beside = values[self.names.index("out")]
            values[self.names.index("workspace")] = new_workspace(beside, lacking)
            self.native(*values)

    def recorded(self) -> Callable[..., None]:
        """Calls the operator as one calls the binding."""
        operator, scales, pools = self.operator, self.scales, self.pools
        has_layer = self.names[0] == "layer"

        def call(*given: Any) -> None:
            _refuse_gradients(given)
            values = list(given)
            for scale, place in scales:
                is_tensor = isinstance(values[scale], torch.Tensor)
                values.insert(place, 1.0 if is_tensor else values[scale])
                values[scale] = values[scale] if is_tensor else None
            for pool, place in pools:
                values.insert(place, None if values[pool] is None else values[pool]._order)
                values[pool] = None if values[pool] is None else values[pool]._handle
            if has_layer:
                values[0] = values[0]._handle
            operator(*values)

        return call

    def guarded(self, *given: Any) -> Any:
        """Calls the binding, so that a backward pass through anything that it writes raises."""
        sources = _need_gradients(given)
        forbid_backward: Callable[..., Any] = _NoGradient.apply
        for i in self.written:
            if isinstance(given[i], torch.Tensor) and given[i].is_floating_point():
                try:
                    forbid_backward(given[i], *sources)
                except RuntimeError as error:  # Autograd lets no one write it, such as a leaf.
                    raise RuntimeError(_NO_GRADIENT) from error
        return self.native(*given)


_defined = {name: _Operator(name) for name in PARAMETERS}
#: What `library_for` returns in place of the binding: while tracing, and with gradients on.
_operators = types.SimpleNamespace(**{name: op.recorded() for name, op in _defined.items()})
_guarded = types.SimpleNamespace(**{name: op.guarded for name, op in _defined.items()})
