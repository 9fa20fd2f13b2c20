"""What the benchmark asks of each operation."""

import argparse
import functools
import importlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

import torch

import plait
from plait.models.shapes import MAMBA2, MOST_NORMED

#: Runs one layer, and returns its output.
Call = Callable[[int], Any]


class NotRun(Exception):
    """Says why a peer has no time in a row."""


class Row(Protocol):
    @property
    def series(self) -> str:
        """Rows of one series share a panel of the plot."""

    @property
    def point(self) -> str:
        """The row's place in its series."""

    @property
    def fields(self) -> dict[str, Any]: ...

    def bytes_needed(self, on_gpu: bool) -> int:
        """About the most that its workload holds on the device, the float64 check included."""

    def workload(self, device: torch.device) -> "Workload": ...


class Workload(Protocol):
    device: torch.device
    layers: int
    bytes_moved: int
    #: The relative error that a right result stays under.
    tolerance: float
    peer_tolerance: float

    def plait(self, **options: Any) -> Call: ...

    def contenders(self) -> Iterator[tuple[str, Call]]:
        """plait's own, starting with "plait"."""

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        """Each gives one call for each of the peer's settings, or raises NotRun."""

    def floor(self) -> float: ...

    def error(self, call: Call) -> float: ...


def lengths_label(lengths: Sequence[int], uneven: str) -> str:
    return f"{len(lengths)} x {lengths[0]}" if len(set(lengths)) == 1 else uneven


def shuffled_table(pages: list[int], device: torch.device) -> torch.Tensor:
    numbers = torch.randperm(sum(pages), device=device).int().split(pages)
    return torch.nn.utils.rnn.pad_sequence(list(numbers), batch_first=True)


def with_workspace(
    op: Callable[..., Any], layers: Sequence[Sequence[torch.Tensor]], options: dict[str, Any]
) -> Call:
    """Calls `op` on a layer's tensors, with a workspace that all the layers share."""
    size = plait.explain(op, *layers[0], **options).workspace_bytes
    workspace = torch.empty(size, dtype=torch.uint8, device=layers[0][0].device)
    options = options | {"workspace": workspace}
    return lambda i: op(*layers[i], **options)


def models(options: argparse.Namespace, known: Collection[str]) -> list[str]:
    """Those that the command line names, all of which must have the operation."""
    for model in options.model or ():
        if model not in known:
            raise ValueError(
                f"--model is {model}; for --op {options.op}, expected one of {', '.join(known)}"
            )
    return list(options.model or ())


def require_norm(model: str) -> None:
    if model in MAMBA2:
        heads, head_dim, _, groups = MAMBA2[model]
        if (size := heads * head_dim // groups) > MOST_NORMED:
            raise ValueError(
                f"--model {model} has norm groups of {size} channels; expected up to {MOST_NORMED}"
            )


def prompts(
    options: argparse.Namespace, on_gpu: bool, usual: list[tuple[int, ...]]
) -> list[tuple[int, ...]]:
    """The lengths of each row's prompts."""
    if on_gpu and not options.batch and not options.length:
        return usual
    sizes = itertools.product(options.batch or [1], options.length or [512, 2048])
    return [(length,) * batch for batch, length in sizes]


@functools.cache
def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        return error


def peer_function(module: str, name: str) -> Callable[..., Any]:
    found = _module(module)
    if isinstance(found, ImportError):
        raise NotRun(f"not installed ({found})")
    return getattr(found, name)  # type: ignore[no-any-return]


def returning(value: Any, call: Call) -> Call:
    """For a peer that writes its output and returns nothing."""

    def wrapped(layer: int) -> Any:
        call(layer)
        return value

    return wrapped
