"""Other libraries' decode steps, where they are installed."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from plait.bench.decode import Call, Workload


class NotRun(Exception):
    """Says why a peer has no time in a row."""


@functools.cache
def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        return error


def _step(module: str) -> Callable[..., torch.Tensor]:
    found = _module(module)
    if isinstance(found, ImportError):
        raise NotRun(f"not installed ({found})")
    return found.selective_state_update  # type: ignore[no-any-return]


def _returning_out(workload: Workload, call: Call) -> Call:
    def wrapped(layer: int) -> torch.Tensor:
        call(layer)
        return workload.out

    return wrapped


def _flashinfer(workload: Workload) -> list[Call]:
    step = _step("flashinfer.mamba")
    # On Hopper it has no other algorithm for drafts.
    others = ("vertical", "horizontal") if workload.row.tokens == 1 else ()
    return [workload.bind(step, out=workload.out, algorithm=a) for a in ("auto", "simple", *others)]


def _vllm(workload: Workload) -> list[Call]:
    step = _step("vllm.model_executor.layers.mamba.ops.mamba_ssm")
    if workload.snapshots is None:
        return [_returning_out(workload, workload.bind(step, out=workload.out))]

    # Its own protocol moves the same bytes: it reads a table's first slot and writes every one.
    batch, tokens = workload.row.batch, workload.row.tokens
    pools = list(workload.snapshots.flatten(1, 2))
    x, dt, A, B, C, D = workload.inputs
    x, dt, B, C, out = (tensor.flatten(0, 1) for tensor in (x, dt, B, C, workload.out))
    count = functools.partial(torch.arange, dtype=torch.int32, device=workload.device)
    options = workload.options | {
        "state_batch_indices": count(batch * tokens).view(batch, tokens),
        "null_block_id": -1,
        "cu_seqlens": count(batch + 1) * tokens,
        "num_accepted_tokens": torch.ones_like(workload.slots),
        "out": out,
    }
    return [_returning_out(workload, lambda i: step(pools[i], x, dt, A, B, C, D, **options))]


def _mamba_ssm(workload: Workload) -> list[Call]:
    step = _step("mamba_ssm.ops.triton.selective_state_update")
    if workload.row.tokens > 1:
        raise NotRun("takes one token only")
    return [workload.bind(step)]


#: Each gives one call for each of the peer's settings, or raises NotRun.
PEERS: dict[str, Callable[[Workload], list[Call]]] = {
    "flashinfer": _flashinfer,
    "vllm": _vllm,
    "mamba_ssm": _mamba_ssm,
}
