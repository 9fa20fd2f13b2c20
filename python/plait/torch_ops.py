"""Importing this defines ``torch.ops.plait``, the operators that stand for calls in a graph.

Tracing imports it when needed. An operator takes the arguments of the binding's function, typed as
the Python function annotates them, and returns nothing: Python has already allocated ``out``.
"""

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from plait import _attention, _conv, _delta_rule, _mamba, _norm, _states
from plait._native import Tensor, Written, library, new_workspace

__all__: list[str] = []

_OPERATIONS: list[Callable[..., Any]] = [
    _attention.append_kv,
    _attention.paged_attention,
    _conv.causal_conv1d_prefill,
    _conv.causal_conv1d_update,
    _delta_rule.gated_delta_rule_layer_step,
    _delta_rule.gated_delta_rule_prefill,
    _delta_rule.gated_delta_rule_update,
    _mamba.mamba2_layer_step,
    _mamba.selective_state_update,
    _mamba.ssd_prefill,
    _norm.gated_rms_norm,
    _states.copy_states,
    _states.flush,
    _states.reset_states,
]

#: A schema has no unions, so a scale is a tensor or None, and its number goes after all the others.
_SCALE = float | Tensor
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    Written: "Tensor({name}!)",
    Written | None: "Tensor({name}!)?",
    Sequence[Written]: "Tensor({name}!)[]",
    _SCALE: "Tensor?",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    tuple[float, float] | None: "float[]?",
    str: "str",
    str | None: "str?",
}
_NO_GRADIENT = "plait is for inference and has no gradients; call it under torch.no_grad()"

_definitions = torch.library.Library("plait", "DEF")


def _binding_arguments(operation: Callable[..., Any]) -> dict[str, object]:
    """The names and annotations of what `operation` hands the binding, in the binding's order.

    Only the function's body states that order. So that no second list can drift from it, a copy of
    the function runs with each parameter set to its own name, on a library that only takes notes.
    """
    parameters = inspect.signature(operation).parameters
    names: list[str] = []
    recorder = types.SimpleNamespace(**{operation.__name__: lambda *given: names.extend(given)})
    copy = types.FunctionType(operation.__code__, {"library_for": lambda *_: recorder})
    copy(**{name: name for name in parameters})
    return {name: parameters[name].annotation for name in names}


def _need_gradients(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]


def _refuse_gradients(values: Sequence[Any]) -> None:
    """A graph cannot wait for the backward pass to raise: compiling traces that pass too."""
    if torch.is_grad_enabled() and _need_gradients(values):
        raise RuntimeError(_NO_GRADIENT)


def _define(operation: Callable[..., Any]) -> Callable[..., None]:
    """Defines its operator. Returns a function that calls that as one calls the binding."""
    name, arguments = operation.__name__, _binding_arguments(operation)
    names, native = list(arguments), getattr(library, operation.__name__)
    scales = tuple(i for i, kind in enumerate(arguments.values()) if kind == _SCALE)
    schema = [f"{_SCHEMA_TYPES[kind].format(name=n)} {n}" for n, kind in arguments.items()]
    schema += [f"float {names[i]}_number" for i in scales]

    def run(*given: Any) -> None:
        _refuse_gradients(given)
        values = list(given[: len(names)])
        for i, number in zip(scales, given[len(names) :], strict=True):
            if values[i] is None:
                values[i] = number
        if lacking := native(*values):
            values[names.index("workspace")] = new_workspace(values[0], lacking)
            native(*values)

    # Strides carry meaning: they pick the kernel, and stride 0 says that heads share a value.
    _definitions.define(f"{name}({', '.join(schema)}) -> ()", tags=[torch.Tag.needs_exact_strides])
    _definitions.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"plait::{name}", lambda *_: None, lib=_definitions)
    operator = getattr(torch.ops.plait, name).default

    def call(*given: Any) -> None:
        _refuse_gradients(given)
        values, numbers = list(given), []
        for i in scales:
            is_tensor = isinstance(given[i], torch.Tensor)
            values[i] = given[i] if is_tensor else None
            numbers.append(1.0 if is_tensor else given[i])
        operator(*values, *numbers)

    return call


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, written: Tensor, *_: Tensor) -> Tensor:
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(_NO_GRADIENT)


def _guard(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Its binding, made so that a backward pass through anything that it writes raises."""
    native = getattr(library, operation.__name__)
    forbid_backward: Callable[..., Any] = _NoGradient.apply
    results = [
        i
        for i, kind in enumerate(_binding_arguments(operation).values())
        if kind in (Written, Written | None)
    ]

    def call(*given: Any) -> Any:
        sources = _need_gradients(given)
        for i in results:
            if isinstance(given[i], torch.Tensor) and given[i].is_floating_point():
                try:
                    forbid_backward(given[i], *sources)
                except RuntimeError as error:  # Autograd lets no one write it, such as a leaf.
                    raise RuntimeError(_NO_GRADIENT) from error
        return native(*given)

    return call


#: What `library_for` returns in place of the binding: while tracing, and with gradients on.
_operators = types.SimpleNamespace(**{op.__name__: _define(op) for op in _OPERATIONS})
_guarded = types.SimpleNamespace(**{op.__name__: _guard(op) for op in _OPERATIONS})
