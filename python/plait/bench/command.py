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


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    threads, instructions = library.cpu_info()
    return f"{platform.machine()} CPU, {threads} threads, {instructions}"


def run(options: argparse.Namespace) -> None:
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
        report.plot(results, f"{operation} on {name}", options.plot)
        print(f"wrote {options.plot}", file=sys.stderr)
