"""Runs `plait bench`. Progress goes to standard error, so that standard output can be piped."""

import argparse
import importlib
import json
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from plait._native import library
from plait.bench import report
from plait.bench.measure import measure
from plait.bench.workload import Row
from plait.models import read_model
from plait.models.shapes import ATTENTION, DELTA_RULE, KDA, MAMBA2, Mamba2Shape

_BUILT_IN = [*(MAMBA2 | DELTA_RULE | ATTENTION)]


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    threads, instructions = library.cpu_info()
    return f"{platform.machine()} CPU, {threads} threads, {instructions}"


def _add_shapes(source: str, options: argparse.Namespace) -> str:
    """Lists a config's shapes beside the built-in ones, and returns their name there."""
    if source in _BUILT_IN:
        if options.tp:
            raise ValueError(f"--tp applies to a config, and {source} is a built-in shape")
        return source
    if "/" not in source and not Path(source).exists():
        raise ValueError(
            f"--model is {source}; expected a config.json, its folder, a hub id as owner/name, or "
            f"one of {', '.join(_BUILT_IN)}"
        )
    model = read_model(source, options.tp or 1)
    if options.op in ("layer", "conv", "deferred") and model.conv_width != 4:
        raise ValueError(
            f"{source} has a convolution of width {model.conv_width}; for --op {options.op}, "
            "expected 4"
        )
    if options.op == "attention" and model.attention is None:
        raise ValueError(f"{source} has no attention that plait computes; expected another --op")
    name = f"{source}, tp {options.tp or 1}"
    if isinstance(model.recurrence, Mamba2Shape):
        MAMBA2[name] = model.recurrence
    else:
        DELTA_RULE[name] = model.recurrence
    if model.per_channel:
        KDA.add(name)
    if model.attention is not None:
        ATTENTION[name] = model.attention
    return name


def _resolve_models(options: argparse.Namespace) -> None:
    if options.tp and not options.model:
        raise ValueError("--tp was given without --model; expected a config to share out")
    if options.model:
        options.model = [_add_shapes(source, options) for source in options.model]
        if options.op in ("decode", "prefill") and options.model[0] in DELTA_RULE:
            options.op = f"delta-{options.op}"


def run(options: argparse.Namespace) -> None:
    _resolve_models(options)
    has_gpu = torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise ValueError("--device is cuda, but PyTorch sees no GPU; expected cpu")
    device = torch.device(options.device or ("cuda" if has_gpu else "cpu"))
    name = _device_name(device)

    module = importlib.import_module(f"plait.bench.{options.op.replace('-', '_')}")
    operation: str = module.OPERATION
    rows: Sequence[Row] = module.rows(options, device.type == "cuda")
    results = []
    for number, row in enumerate(rows, 1):
        print(f"[{number}/{len(rows)}] {row.series}, {row.point}", end="", file=sys.stderr)
        sys.stderr.flush()
        try:
            results.append(measure(row, device, peers=not options.no_peers))
            print(f": {results[-1].times['plait']:.2f} us", file=sys.stderr)
        except torch.OutOfMemoryError:
            print(": skipped, as its layers do not fit in this GPU's memory", file=sys.stderr)
    if not results:
        raise RuntimeError("no row fits in this GPU's memory")

    document = json.dumps(report.as_json(results, operation, name), indent=2)
    if options.json == Path("-"):
        print(document)
    else:
        print(f"{operation} on {name}, microseconds per call\n")
        print(report.table(results))
        if options.json:
            options.json.write_text(document + "\n")
    if options.plot:
        from matplotlib import rc_context

        with rc_context({"text.parse_math": False}):  # A config's path may have dollar signs.
            report.plot(results, f"{operation} on {name}", options.plot)
        print(f"wrote {options.plot}", file=sys.stderr)
