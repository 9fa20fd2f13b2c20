"""Planning: the mode that all plans follow, and looking at a call without running it."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from plait._native import instead_of_running, library


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call runs. On the CPU, `kernel` names the instruction set and the launch is zeros."""

    _text: str = dataclasses.field(repr=False)
    algorithm: str
    target: str
    #: The template and every compile-time parameter.
    kernel: str
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    workspace_bytes: int
    dependent_launch: bool
    #: What keeps this call off the fastest path, if anything.
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return self._text


def set_batch_invariant(on: bool) -> None:
    """Makes every later call in the process give a sequence the same bits in any batch.

    That slows attention and prefill where a few long sequences would have been split. A captured
    graph keeps the mode of its capture. At first it is on if ``PLAIT_BATCH_INVARIANT=1``.
    """
    library.set_batch_invariant(on)


def is_batch_invariant() -> bool:
    return bool(library.is_batch_invariant())


def _operation(op: Callable[..., Any] | str) -> Callable[..., Any]:
    function: Any = getattr(sys.modules["plait"], op, None) if isinstance(op, str) else op
    module = getattr(function, "__module__", None) or ""
    if not module.startswith("plait.") or module == __name__:
        raise ValueError(f"op is {op!r}; expected an operation or adapter of plait, or its name")
    return function  # type: ignore[no-any-return]


def explain(
    op: Callable[..., Any] | str, /, *args: Any, target: str | None = None, **kwargs: Any
) -> Plan:
    """Checks the call ``op(*args, **kwargs)`` and returns its plan. No tensor is read or written.

    `target` is "cpu" or an architecture such as "sm_90", for which no GPU is needed. By default it
    is the tensors' device.
    """
    with instead_of_running("explain", target):
        _operation(op)(*args, **kwargs)
    return Plan(*library.last_plan())


def precompile(
    op: Callable[..., Any] | str, /, *args: Any, target: str | None = None, **kwargs: Any
) -> list[str]:
    """Fills the disk cache with every kernel that calls like this one can need.

    That covers any batch size, number of tokens, index width and alignment, at this call's sizes,
    dtypes and options. `target` is as for `explain`. Returns the kernels' names.
    """
    with instead_of_running("precompile", target):
        _operation(op)(*args, **kwargs)
    return list(library.last_kernels())
