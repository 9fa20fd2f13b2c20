"""How far each format of state drifts from float64 over a long decode, with and without a log."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import plait
from plait.bench import reference

STEPS = 16384
#: One for each head: what a step leaves of the state.
DECAYS = (0.9, 0.99, 0.999, 0.9999)
HEADS, ROWS, COLUMNS = len(DECAYS), 64, 128
#: A span of steps ends at each of these, and the first 16 are one span.
ENDS = [2**power for power in range(4, STEPS.bit_length())]
FORMATS = {
    "fp32": torch.float32,
    "int16": torch.int16,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
}
WAYS = {"nearest": (0, False), "random": (0, True), "log": (8, False), "log, random": (8, True)}

Operands = dict[str, Any]


@dataclasses.dataclass
class Family:
    name: str
    op: Callable[..., torch.Tensor]
    model: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    steps: list[Operands]


def _noise(*shape: int) -> torch.Tensor:
    """After a SiLU, as in the models, so the mean is not zero. In fp32, so no output is rounded."""
    return torch.nn.functional.silu(torch.randn(STEPS, 1, *shape))


def mamba2(device: str) -> Family:
    A = torch.tensor(DECAYS, device=device).log()[:, None, None].expand(-1, ROWS, COLUMNS)
    dt = (0.5 + torch.rand(STEPS, 1, HEADS, 1)).to(device).expand(-1, -1, -1, ROWS)
    x, B, C = (_noise(*s).to(device) for s in ((HEADS, ROWS), (1, COLUMNS), (1, COLUMNS)))
    steps = [{"x": x[t], "dt": dt[t], "A": A, "B": B[t], "C": C[t]} for t in range(STEPS)]
    return Family("mamba2", plait.selective_state_update, reference.mamba_step, steps)


def delta_rule(device: str) -> Family:
    """Writing a key also erases, so a head remembers long only if its beta is small too."""
    forgotten = 1 - torch.tensor(DECAYS)
    log_alpha = (-forgotten * (0.5 + torch.rand(STEPS, 1, HEADS))).to(device)
    beta = ((COLUMNS * forgotten).clamp(max=1) * torch.rand(STEPS, 1, HEADS)).to(device)
    v, q, k = (_noise(*s).to(device) for s in ((HEADS, ROWS), (1, COLUMNS), (1, COLUMNS)))
    steps = [
        {
            "q": q[t],
            "k": k[t],
            "v": v[t],
            "log_alpha": log_alpha[t],
            "beta": beta[t],
            "use_qk_l2norm": True,
        }
        for t in range(STEPS)
    ]
    return Family("delta_rule", plait.gated_delta_rule_update, reference.delta_rule_step, steps)


def exact_outputs(family: Family, device: str) -> torch.Tensor:
    state, outputs = torch.zeros(1, HEADS, ROWS, COLUMNS, device=device), []
    for operands in family.steps:
        y, state = family.model(state, **operands)
        outputs.append(y)
    return torch.cat(outputs)


def outputs(
    family: Family, dtype: torch.dtype, length: int, random: bool, device: str
) -> torch.Tensor:
    state = torch.zeros(1, HEADS, ROWS, COLUMNS, dtype=dtype, device=device)
    options = {}
    if length:
        shape = plait.log_shape(family.name, HEADS, ROWS, COLUMNS, 1, torch.float32, length=length)
        options["log"] = torch.zeros(1, *shape, device=device)
    if not dtype.is_floating_point:
        options["state_scale"] = torch.zeros(1, HEADS, ROWS, device=device)
    if random:
        options["rand_seed"] = torch.tensor([1], device=device)
    return torch.cat([family.op(state, **operands, **options) for operands in family.steps])


def errors(found: torch.Tensor, exact: torch.Tensor) -> list[list[float]]:
    """Of each head's outputs, in each span."""
    spans = [slice(*bounds) for bounds in itertools.pairwise([0, *ENDS])]
    return [
        [reference.relative_error(found[span, head], exact[span, head]) for span in spans]
        for head in range(HEADS)
    ]


Curves = dict[tuple[str, str, str], list[list[float]]]


def measure(device: str) -> Curves:
    torch.manual_seed(0)
    curves = {}
    for name, family in {"Mamba-2": mamba2(device), "Delta rule": delta_rule(device)}.items():
        exact = exact_outputs(family, device)
        for (kind, dtype), (way, (length, random)) in itertools.product(
            FORMATS.items(), WAYS.items()
        ):
            if dtype is not torch.float32 or not random:
                curves[name, kind, way] = errors(
                    outputs(family, dtype, length, random, device), exact
                )
    return curves


def print_table(curves: Curves) -> None:
    print(f"Relative error of the last {STEPS // 2} outputs, in %, at decays of {DECAYS}")
    for (name, kind, way), heads in curves.items():
        print(f"{name:12}{kind:7}{way:13}", *(f"{100 * head[-1]:9.2g}" for head in heads))


def plot(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(13, 6.8), layout="constrained")
    panels = figure.subplots(2, HEADS, sharex=True, sharey=True)
    names = list(dict.fromkeys(name for name, _, _ in curves))
    styles = dict(zip(WAYS, (":", "-.", "--", "-"), strict=True))
    for (name, kind, way), heads in curves.items():
        colour = f"C{list(FORMATS).index(kind)}"
        for axes, decay, head in zip(panels[names.index(name)], DECAYS, heads, strict=True):
            axes.loglog(ENDS, head, colour + styles[way], label=f"{kind}, {way}", linewidth=1.2)
            axes.set(title=f"{name}, decay {decay}", ylim=(3e-8, 10))
    figure.supxlabel("steps")
    figure.supylabel("relative error of the outputs")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    curves = measure(arguments.device)
    print_table(curves)
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
