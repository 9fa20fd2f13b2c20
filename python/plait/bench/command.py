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
from plait.bench.memory import shortage
from plait.bench.workload import Row
from plait.models import read_model
from plait.models._built_in import NAMES, built_in_model, require_path_or_hub_id
from plait.models.shapes import ATTENTION, DELTA_RULE, KDA, MAMBA2, SPARSE, Mamba2Shape


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    threads, instructions = library.cpu_info()
    return f"{platform.machine()} CPU, {threads} threads, {instructions}"


def _add_shapes(source: str, options: argparse.Namespace) -> str:
    """Lists a config's shapes beside the built-in ones, and returns their name there."""
    if source in SPARSE and (options.tp or 1) == 1:
        return source
    if source not in NAMES:
        require_path_or_hub_id(source)
    elif (options.tp or 1) == 1:
        return source
    model = (built_in_model if source in NAMES else read_model)(source, options.tp or 1)
    if options.op in ("layer", "conv", "deferred", "pool") and model.conv_width != 4:
        raise ValueError(
            f"--model {source} has a convolution of width {model.conv_width}; for --op "
            f"{options.op}, expected 4"
        )
    if options.op == "attention" and model.attention is None:
        raise ValueError(
            f"--model {source} has no attention that plait computes; expected another --op"
        )
    if options.op in ("select", "sparse") and model.sparse is None:
        raise ValueError(f"--model {source} has no sparse attention; expected another --op")
    name = f"{source}, tp {options.tp or 1}"
    if isinstance(model.recurrence, Mamba2Shape):
        MAMBA2[name] = model.recurrence
    else:
        DELTA_RULE[name] = model.recurrence
    if model.per_channel:
        KDA.add(name)
    if model.attention is not None:
        ATTENTION[name] = model.attention
    if model.sparse is not None:
        SPARSE[name] = model.sparse
    return name


def _resolve_models(options: argparse.Namespace) -> None:
    if options.tp and not options.model:
        raise ValueError("--tp was given without --model; expected a config to share out")
    if options.model:
        options.model = [_add_shapes(source, options) for source in options.model]
        if options.op in ("decode", "prefill") and options.model[0] in DELTA_RULE:
            options.op = f"delta-{options.op}"


def _rows_that_fit(
    rows: Sequence[Row], options: argparse.Namespace, device: torch.device
) -> list[Row]:
    """On a GPU the others are skipped, so that one table serves every card."""
    on_gpu = device.type == "cuda"
    reasons = {row: shortage(row.bytes_needed(on_gpu), device) for row in rows}
    fitting = [row for row in rows if reasons[row] is None]
    for row, reason in reasons.items():
        if reason is None:
            continue
        if not (on_gpu and fitting):
            sizes = [
                f"--{name}" for name in ("batch", "length", "tokens") if getattr(options, name)
            ]
            smaller = " or ".join(sizes) or "--model"
            raise ValueError(f"{row.series}, {row.point} {reason}; expected a smaller {smaller}")
        print(f"skipped: {row.series}, {row.point} {reason}", file=sys.stderr)
    return fitting


def run(options: argparse.Namespace) -> None:
    _resolve_models(options)
    has_gpu = torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise ValueError("--device is cuda, but PyTorch sees no GPU; expected cpu")
    device = torch.device(options.device or ("cuda" if has_gpu else "cpu"))
    name = _device_name(device)

    module = importlib.import_module(f"plait.bench.{options.op.replace('-', '_')}")
    operation: str = module.OPERATION
    rows = _rows_that_fit(module.rows(options, device.type == "cuda"), options, device)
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
        raise RuntimeError("no row fits in this GPU's memory; try a smaller --batch or --length")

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
