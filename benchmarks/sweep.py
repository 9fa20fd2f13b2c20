"""Times tile parameters against the floor, to choose the planner's.

    python benchmarks/sweep.py 'decode nemotron-3-nano bf16,fp32 16,64 1 pdl=early rows=2,4'

Each sweep is an operation, the words that make its rows, and then options of the call or parameters
of the plan (the names that plan.cpp passes to `tune`). A parameter that a row's plan does not read
is an error. Lists are crossed. The words are:

    decode, delta-decode, layer  MODEL STATE BATCH TOKENS
    prefill                      MODEL STATE PROMPTS             PROMPTS is like 8x1024, or ragged
    deferred                     MODEL STATE BATCH TOKENS [FUSED [LENGTH]]
    pool                         MODEL STATE BATCH TOKENS [LENGTH]
    delta-prefill                MODEL STATE PROMPTS [L2 [BOUNDED]]  each is 1 or 0
    conv                         MODEL CONTIGUOUS PROMPTS        CONTIGUOUS is channels or tokens
    attention                    MODEL CACHE KEYS TOKENS [PAGE]  KEYS is like 16x8192, or skewed
    sparse, select               MODEL CACHE KEYS TOKENS
    norm                         MODEL TOKENS
"""

import argparse
import concurrent.futures
import contextlib
import importlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from plait._native import instead_of_running, tuned
from plait.bench.attention import SKEWED
from plait.bench.step import StepWorkload
from plait.bench.timing import microseconds
from plait.bench.workload import Call, Row, Workload
from plait.models.shapes import RAGGED

Setting = dict[str, str]


@contextlib.contextmanager
def applied(workload: Workload, setting: Setting) -> Iterator[Call]:
    parameters = dict(setting)
    options: dict[str, Any] = {}
    if algorithm := parameters.pop("algorithm", None):
        options["algorithm"] = algorithm
    if pdl := parameters.pop("pdl", None):
        options["enable_pdl"] = pdl != "off"
    if pdl == "early":
        options["early_state_load"] = True
    with tuned(**{name: int(value) for name, value in parameters.items()}):
        yield workload.plait(**options)


def compile_setting(workload: Workload, setting: Setting) -> None:
    with applied(workload, setting) as call, instead_of_running("compile"):
        call(0)


def sweep_row(row: Row, settings: list[Setting], show: int, ordered: bool) -> dict[str, Any]:
    workload = row.workload(torch.device("cuda"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda setting: compile_setting(workload, setting), settings))
    if ordered and isinstance(workload, StepWorkload):
        workload.slots.copy_(workload.slots.sort().values)
    floor = workload.floor()
    times = {}
    for setting in settings:
        name = " ".join(f"{key}={value}" for key, value in setting.items())
        with applied(workload, setting) as call:
            if (error := workload.error(call)) <= workload.tolerance:
                times[name] = microseconds(call, workload.layers, workload.device)
            else:
                print(f"WRONG by {error:.2g}: {name}")
    print(f"{row.series}, {row.point}: floor {floor:.2f} us")
    for name in sorted(times, key=times.__getitem__)[:show]:
        print(f"  {times[name]:8.2f} {floor / times[name]:6.1%} {name}", flush=True)
    return {"row": row.fields, "floor": floor, "times": times}


def lengths_of(text: str) -> tuple[int, ...]:
    if text in ("ragged", "skewed"):
        return RAGGED if text == "ragged" else SKEWED
    batch, length = map(int, text.split("x"))
    return (length,) * batch


def row_of(operation: str, model: str, *words: str) -> Row:
    kind: Callable[..., Row] = importlib.import_module(
        f"plait.bench.{operation.replace('-', '_')}"
    ).Row
    if operation == "norm":
        return kind(model, int(words[0]))
    variant, first, *sizes = words
    return kind(
        model, variant, int(first) if first.isdecimal() else lengths_of(first), *map(int, sizes)
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sweeps", nargs="+")
    parser.add_argument("--show", type=int, default=5, help="how many of the best to print")
    parser.add_argument("--ordered", action="store_true", help="do not shuffle decode's slots")
    parser.add_argument("--json", type=Path, help="a file for every time")
    arguments = parser.parse_args()

    rows: dict[Row, list[Setting]] = {}
    for sweep in arguments.sweeps:
        words = sweep.split()
        lists = dict(word.split("=") for word in words if "=" in word)
        crossed = itertools.product(*(values.split(",") for values in lists.values()))
        settings = [dict(zip(lists, values, strict=True)) for values in crossed]
        for parts in itertools.product(*(word.split(",") for word in words if "=" not in word)):
            rows.setdefault(row_of(*parts), []).extend(settings)

    results = []
    for row, settings in rows.items():
        results.append(sweep_row(row, settings, arguments.show, arguments.ordered))
        if arguments.json:
            arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
