"""Runs `plait precompile`. Progress goes to standard error, so that a list can be piped."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import plait
from plait._caller_layers import CALLERS, LayerAndPool, Slots, sparse_calls, vllm_attention_calls
from plait._function_calls import ROWS, Call, attention_calls, loop_calls
from plait._native import instead_of_running, library
from plait.bench.memory import shortage
from plait.models import Model, read_model
from plait.models._built_in import ATTENTION_ONLY, NAMES, built_in_model, require_path_or_hub_id
from plait.models.shapes import ATTENTION, DTYPES, Mamba2Shape

#: Something that has kernels.
_Source = Call | LayerAndPool


def _is_built_in(source: str) -> bool:
    """A file or folder of the same name comes first."""
    return source in NAMES and not os.path.exists(source)


def _model(options: argparse.Namespace) -> Model:
    if _is_built_in(options.model):
        model = built_in_model(options.model, options.tp)
    else:
        require_path_or_hub_id(options.model)
        model = read_model(options.model, options.tp)
    caller = options.caller
    if options.cache and caller not in ("loop", "vllm"):
        raise ValueError(f"--cache does not apply to --caller {caller}, which attends by itself")
    if options.cache == "int8" and caller == "vllm":
        raise ValueError("--cache is int8, which plait does not read in vLLM; expected fp8")
    if options.cache and model.attention is None and not (model.sparse and caller == "vllm"):
        raise ValueError(f"--cache does not apply: plait computes no attention of {options.model}")
    if options.state and options.state_format:
        raise ValueError("--state and --state-format were both given; expected one")
    if caller == "vllm" and not (options.state or options.state_format):
        raise ValueError(
            "--caller vllm needs --state, as vLLM's --mamba-ssm-cache-dtype will be, or "
            "--state-format"
        )
    state = options.state or model.state
    if caller == "transformers":
        for name, given in [
            ("tp", options.tp > 1),
            ("drafts", options.drafts),
            ("state", options.state),
        ]:
            if given:
                raise ValueError(f"--{name} does not apply to --caller transformers")
        state = "fp32"
    state = {name: key for key, name in DTYPES.items()}.get(options.state_format, state)
    return dataclasses.replace(model, dtype=options.dtype or model.dtype, state=state)


def _slots(options: argparse.Namespace, model: Model) -> Slots:
    state_format, rounds = options.state_format or DTYPES[model.state], options.philox_rounds
    if rounds and not (
        options.caller in ("vllm", "sglang")
        and isinstance(model.recurrence, Mamba2Shape)
        and state_format not in ("float32", "byte_planes")
    ):
        raise ValueError(
            "--philox-rounds applies only to Mamba-2 in vllm or sglang, with bfloat16, float16, "
            "int16 or int8 states"
        )
    return Slots(state_format, 1 + options.drafts, rounds or 0)


def _attention_calls(options: argparse.Namespace) -> list[Call]:
    """For a built-in shape that has no recurrent layer."""
    defaults = {"caller": "loop", "tp": 1} | dict.fromkeys(
        ["state", "state-format", "philox-rounds"]
    )
    for name, default in defaults.items():
        if getattr(options, name.replace("-", "_")) != default:
            raise ValueError(f"--{name} does not apply to {options.model}, which is attention only")
    shape, dtype = ATTENTION[options.model], options.dtype or "bf16"
    calls = [*attention_calls(shape, dtype, options.cache or dtype, options.drafts)]
    if options.model == "gpt-oss":  # It has sinks, and every other layer a window.
        calls += [
            functools.partial(call, sinks=sinks, sliding_window=window)
            for call in calls
            if call.func is plait.paged_attention
            for sinks in (torch.empty(shape.heads), call.args[0].new_empty(shape.heads))
            for window in (None, 128)
        ]
    return calls


def _require_memory(options: argparse.Namespace, model: Model) -> None:
    """Kernels are listed on two pools at most. They are never read, but must be granted."""
    shape = model.recurrence
    elements = math.prod(shape[:3] if isinstance(shape, Mamba2Shape) else shape[1:])
    if reason := shortage(2 * ROWS * elements * torch.float32.itemsize, torch.device("cpu")):
        raise ValueError(f"--model {options.model} {reason}")


def _sources(options: argparse.Namespace) -> tuple[list[_Source], str]:
    """And what they are for."""
    if _is_built_in(options.model) and options.model in ATTENTION_ONLY:
        return [*_attention_calls(options)], f"the attention of {options.model} only"
    model = _model(options)
    slots = _slots(options, model)
    _require_memory(options, model)
    sources: list[_Source] = [*CALLERS[options.caller](model, slots)]
    if options.caller == "loop" and not options.state_format:
        sources += loop_calls(model, options.drafts)
    cache = options.cache or model.dtype
    if options.caller == "loop" and model.attention is not None:
        sources += attention_calls(model.attention, model.dtype, cache, options.drafts)
    if options.caller == "vllm" and model.attention is not None and model.dtype != "fp32":
        sources += vllm_attention_calls(model.attention, model.dtype, cache)
    if model.sparse is not None and model.dtype != "fp32":
        sources += sparse_calls(options.caller, model.sparse, model.dtype, cache)
    states = options.state_format or model.state
    return sources, f"--caller {options.caller}, with {model.dtype} weights and {states} states"


def _kernels(source: _Source, action: str, arch: str) -> list[str]:
    if isinstance(source, LayerAndPool):
        layer, pool = source
        return (layer.kernels if action == "list" else layer.precompile)(pool, arch)
    with instead_of_running(action, arch):
        source()
    return list(library.last_kernels())


def _require_architecture(arch: str) -> None:
    """The library knows which there are."""
    try:
        _kernels(functools.partial(plait.gated_rms_norm, torch.empty(2, 8)), "list", arch)
    except ValueError as error:
        raise ValueError(f"--arch: {error}") from None


def _entries(folder: Path) -> int:
    return sum(1 for _ in folder.glob("*/*.kernel"))


@contextlib.contextmanager
def _interrupted_at_once() -> Iterator[None]:
    """Python would wait for every compile. An entry appears by rename, so none is left torn."""
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _compile(sources: list[_Source], arch: str, folder: Path, total: int) -> int:
    """Returns the number of new entries."""
    start, at_first, done = time.perf_counter(), _entries(folder), set[str]()
    interval, end = (0.5, "\r") if sys.stderr.isatty() else (5, "\n")
    # The library shares out each source's kernels. Sources go in turn, since they have many alike.
    with _interrupted_at_once(), concurrent.futures.ThreadPoolExecutor(1) as worker:
        pending = {worker.submit(_kernels, source, "precompile", arch) for source in sources}
        while pending:
            finished, pending = concurrent.futures.wait(pending, interval)
            done.update(*(future.result() for future in finished))
            added = _entries(folder) - at_first
            line = (
                f"[{min(max(len(done), added), total)}/{total}] {time.perf_counter() - start:.0f} s"
            )
            print(line, end=end if pending else "\n", file=sys.stderr, flush=True)
    return added


def run(options: argparse.Namespace) -> None:
    arch = options.arch
    _require_architecture(arch)
    sources, purpose = _sources(options)
    names = dict.fromkeys(name for source in sources for name in _kernels(source, "list", arch))
    if options.list:
        print(*names, sep="\n")
        return
    if (folder := library.cache_folder()) is None:
        raise RuntimeError("there is no kernel cache: set PLAIT_CACHE_DIR or HOME")
    print(f"compiling for {purpose}", file=sys.stderr)
    library.set_hosts_cuda(options.cuda or 0)
    try:
        added = _compile(sources, arch, Path(folder), len(names))
    finally:
        library.set_hosts_cuda(0)
    print(f"{len(names)} kernels for {arch} are in {Path(folder).absolute()}; {added} are new")
