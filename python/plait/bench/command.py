"""Runs `plait bench`. Progress goes to standard error, so that standard output can be piped."""

import argparse
import itertools
import json
import platform
import sys
from pathlib import Path

import torch

from plait._native import library
from plait.bench import report
from plait.bench.decode import Row
from plait.bench.measure import measure


def _rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    main_model = "nemotron-3-nano"
    if options.model or options.tokens or not on_gpu:
        cases = list(itertools.product(options.model or [main_model], options.tokens or [1]))
    else:
        cases = [(main_model, 1), ("nemotron-nano-v2", 1), (main_model, 4)]
    batches = sorted(set(options.batch or ((1, 4, 16, 64, 256) if on_gpu else (1, 4, 16))))
    return [
        Row(model, state, batch, tokens)
        for (model, tokens), state, batch in itertools.product(cases, options.state, batches)
    ]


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

    rows = _rows(options, device.type == "cuda")
    results = []
    for number, row in enumerate(rows, 1):
        print(f"[{number}/{len(rows)}] {row.series}, batch {row.batch}", end="", file=sys.stderr)
        sys.stderr.flush()
        try:
            results.append(measure(row, device, peers=not options.no_peers))
            print(f": {results[-1].times['plait']:.2f} us", file=sys.stderr)
        except torch.OutOfMemoryError:
            print(": skipped, as its layers do not fit in this GPU's memory", file=sys.stderr)
    if not results:
        raise RuntimeError("no row fits in this GPU's memory; try a smaller --batch")

    document = json.dumps(report.as_json(results, name), indent=2)
    if options.json == Path("-"):
        print(document)
    else:
        print(f"selective_state_update on {name}, microseconds per call\n")
        print(report.table(results))
        if options.json:
            options.json.write_text(document + "\n")
    if options.plot:
        report.plot(results, name, options.plot)
        print(f"wrote {options.plot}", file=sys.stderr)
