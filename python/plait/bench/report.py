"""Results as a table, as JSON and as a plot."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plait.bench.measure import Result


def _contenders(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.times))


def _cells(result: Result, contenders: Sequence[str]) -> dict[str, str]:
    def time(microseconds: float | None) -> str:
        return "-" if microseconds is None else f"{microseconds:.{2 if microseconds < 100 else 1}f}"

    cells = {name: str(value) for name, value in result.row.fields.items()}
    cells |= {
        "floor": time(result.floor),
        "plait": time(result.times["plait"]),
        "GB/s": f"{result.gigabytes_per_second:.0f}",
        "of floor": f"{result.share_of_floor:.1%}",
    }
    cells |= {name: time(result.times.get(name)) for name in contenders}
    if peer := result.best_peer:
        cells["vs best peer"] = f"{peer / result.times['plait']:.2f}x"
    if peer and "plait+pdl" in result.times:
        cells["with pdl"] = f"{peer / result.times['plait+pdl']:.2f}x"
    return cells


def table(results: Sequence[Result]) -> str:
    """A Markdown table, padded so that it reads in a terminal too. Times are in microseconds."""
    rows = [_cells(result, _contenders(results)) for result in results]
    columns = list(dict.fromkeys(itertools.chain(*rows)))
    grid = [columns, *([row.get(column, "-") for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    grid.insert(1, ["-" * (width - 1) + ":" for width in widths])
    lines = ["| " + " | ".join(map(str.rjust, cells, widths)) + " |" for cells in grid]
    reasons = dict.fromkeys(pair for result in results for pair in result.not_run.items())
    notes = [f"{name} not run: {reason}" for name, reason in reasons]
    return "\n".join([*lines, "", *notes]).rstrip()


def as_json(results: Sequence[Result], operation: str, device: str) -> dict[str, Any]:
    return {
        "operation": operation,
        "device": device,
        "rows": [
            result.row.fields
            | {
                "floor_us": result.floor,
                "gb_per_s": result.gigabytes_per_second,
                "share_of_floor": result.share_of_floor,
                "us": result.times,
                "error": result.errors,
                "not_run": result.not_run,
            }
            for result in results
        ],
    }


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """One panel for each series: each contender's share of the floor."""
    from matplotlib.figure import Figure

    names = _contenders(results)
    series = [list(group) for _, group in itertools.groupby(results, lambda r: r.row.series)]
    columns = min(len(series), 2)
    lines = -(-len(series) // columns)
    figure = Figure(figsize=(5.5 * columns, 3.2 * lines + 0.8), layout="constrained")
    legend = {}
    for index, panel in enumerate(series):
        axes = figure.add_subplot(lines, columns, index + 1)
        for colour, name in enumerate(names):
            timed = [result for result in panel if name in result.times]
            (legend[name],) = axes.plot(
                [result.row.point for result in timed],
                [100 * result.floor / result.times[name] for result in timed],
                f"C{colour}o-" if name.startswith("plait") else f"C{colour}.--",
            )
        axes.set(title=panel[0].row.series, ylabel="floor / time, %")
        axes.axhline(100, color="grey", linewidth=0.8)
    figure.suptitle(f"{title} (higher is faster)")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4 * columns)
    figure.savefig(path, dpi=110)
