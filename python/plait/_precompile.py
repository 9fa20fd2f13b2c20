"""Runs `plait precompile`. Progress goes to standard error, so that a list can be piped."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from plait._model_calls import Call, calls_of
from plait._native import instead_of_running, library
from plait.models import Model, read_model


def _model(options: argparse.Namespace) -> Model:
    caller, model = options.caller, read_model(options.model, options.tp)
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


def _kernels(call: Call, action: str, arch: str) -> list[str]:
    with instead_of_running(action, arch):
        call()
    return list(library.last_kernels())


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
    model, arch = _model(options), options.arch
    calls = calls_of(options.caller, model, options.drafts, options.cache)
    names = dict.fromkeys(name for call in calls for name in _kernels(call, "list", arch))
    if options.list:
        print(*names, sep="\n")
        return
    if (folder := library.cache_folder()) is None:
        raise RuntimeError("there is no kernel cache: set PLAIT_CACHE_DIR or HOME")
    dtypes = f"{model.dtype} weights and {model.state} states"
    print(f"compiling for --caller {options.caller}, with {dtypes}", file=sys.stderr)
    added = _compile(calls, arch, Path(folder), len(names))
    print(f"{len(names)} kernels for {arch} are in {Path(folder).absolute()}; {added} are new")
