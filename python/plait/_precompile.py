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
from plait._model_calls import Call, _attention, calls_of
from plait._native import instead_of_running, library
from plait.bench.memory import shortage
from plait.models import Model, read_model
from plait.models._built_in import ATTENTION_ONLY, NAMES, built_in_model, require_path_or_hub_id
from plait.models.shapes import ATTENTION, DTYPES, Mamba2Shape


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
    if options.cache and caller != "loop":
        raise ValueError(f"--cache does not apply to --caller {caller}, which attends by itself")
    if options.cache and model.attention is None:
        raise ValueError(f"--cache does not apply: plait computes no attention of {options.model}")
    if model.per_channel and caller != "loop":
        raise ValueError(
            f"--caller is {caller}, whose KDA layers plait does not take; expected loop"
        )
    if caller == "vllm" and not options.state:
        raise ValueError("--caller vllm needs --state, as vLLM's --mamba-ssm-cache-dtype will be")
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
    return dataclasses.replace(model, dtype=options.dtype or model.dtype, state=state)


def _attention_calls(options: argparse.Namespace) -> list[Call]:
    """For a built-in shape that has no recurrent layer."""
    for name, default in {"caller": "loop", "tp": 1, "state": None}.items():
        if getattr(options, name) != default:
            raise ValueError(f"--{name} does not apply to {options.model}, which is attention only")
    shape, dtype = ATTENTION[options.model], options.dtype or "bf16"
    calls = [*_attention(shape, dtype, options.cache or dtype, options.drafts)]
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
    """The calls are made on two slots, or SGLang's on two rows of snapshots. They are never
    touched, but the system must grant them."""
    shape = model.recurrence
    elements = math.prod(shape[:3] if isinstance(shape, Mamba2Shape) else shape[1:])
    states = 2 * (1 + options.drafts if options.caller == "sglang" else 1)
    size = getattr(torch, DTYPES[model.state]).itemsize
    if reason := shortage(states * elements * size, torch.device("cpu")):
        raise ValueError(f"--model {options.model} with --drafts {options.drafts} {reason}")


def _calls(options: argparse.Namespace) -> tuple[list[Call], str]:
    """And what they are for."""
    if _is_built_in(options.model) and options.model in ATTENTION_ONLY:
        return _attention_calls(options), f"the attention of {options.model} only"
    model = _model(options)
    _require_memory(options, model)
    purpose = f"--caller {options.caller}, with {model.dtype} weights and {model.state} states"
    return calls_of(options.caller, model, options.drafts, options.cache), purpose


def _kernels(call: Call, action: str, arch: str) -> list[str]:
    with instead_of_running(action, arch):
        call()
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


def _compile(calls: list[Call], arch: str, folder: Path, total: int) -> int:
    """Returns the number of new entries."""
    start, at_first, done = time.perf_counter(), _entries(folder), set[str]()
    interval, end = (0.5, "\r") if sys.stderr.isatty() else (5, "\n")
    # The library shares out each call's kernels. Calls run together, so none leaves cores idle.
    with _interrupted_at_once(), concurrent.futures.ThreadPoolExecutor(len(calls)) as workers:
        pending = {workers.submit(_kernels, call, "precompile", arch) for call in calls}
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
    calls, purpose = _calls(options)
    names = dict.fromkeys(name for call in calls for name in _kernels(call, "list", arch))
    if options.list:
        print(*names, sep="\n")
        return
    if (folder := library.cache_folder()) is None:
        raise RuntimeError("there is no kernel cache: set PLAIT_CACHE_DIR or HOME")
    print(f"compiling for {purpose}", file=sys.stderr)
    library.set_hosts_cuda(options.cuda or 0)
    try:
        added = _compile(calls, arch, Path(folder), len(names))
    finally:
        library.set_hosts_cuda(0)
    print(f"{len(names)} kernels for {arch} are in {Path(folder).absolute()}; {added} are new")
