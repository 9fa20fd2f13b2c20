"""Chooses how a call reaches the library, by what PyTorch is doing on this thread."""

import sys
from collections.abc import Callable
from typing import Any

from plait._native import Tensor, library

#: The bits of `library.torch_observers`.
_MODE, _AUTOGRAD = 1, 2


def library_for(result: Tensor, *operands: Tensor | None) -> Any:
    """The library, or while PyTorch traces, the same functions as operators that it can record.

    If one of `operands` needs a gradient, a backward pass through what the call writes will raise.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return library
    if torch.compiler.is_dynamo_compiling():
        observers = _MODE
    elif not (observers := library.torch_observers(operands)):
        return library
    chosen = library
    if observers & _MODE and isinstance(result, torch.Tensor):
        if _is_recorded(torch):
            from plait.torch_ops import _operators

            return _operators
        chosen = _WITHOUT_MODES
    if observers & _AUTOGRAD:
        from plait.torch_ops import _guarded

        return _guarded
    return chosen


def _is_recorded(torch: Any) -> bool:
    if torch.compiler.is_compiling():
        return True
    if getattr(torch._C, "_is_tracing", bool)():
        raise RuntimeError(
            "torch.jit.trace cannot record a call of plait; use torch.export or torch.compile"
        )
    tracers = sys.modules.get("torch.fx.experimental.proxy_tensor")
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake is not None or (tracers is not None and tracers.get_proxy_mode() is not None)


class _WithoutModes:
    """A mode such as a default device would take microseconds over each question to a tensor."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            with sys.modules["torch"]._C.DisableTorchFunction():
                return getattr(library, name)(*values)

        setattr(self, name, call)
        return call


_WITHOUT_MODES = _WithoutModes()
