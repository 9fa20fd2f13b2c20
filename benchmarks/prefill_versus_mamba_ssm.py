"""Prefill's errors on hard inputs, and its memory, beside mamba_ssm's."""

from collections.abc import Callable
from typing import Any

import torch

from plait.bench import prefill
from plait.bench.reference import mamba_scan, relative_error
from plait.bench.timing import peak_mebibytes

#: Tokens, A, and the size of one dt in every 100.
CASES = {
    "typical": (4096, -1.5, None),
    "strong decay": (4096, -500.0, None),
    "almost no decay": (4096, -1e-4, None),
    "one huge dt": (4096, -1.0, 3e5),
    "128K tokens": (1 << 17, -1.5, None),
    "128K tokens, almost no decay": (1 << 17, -1e-4, None),
}


def workload_of(model: str, tokens: int) -> prefill.Workload:
    return prefill.Row(model, "fp32", (tokens,)).workload(torch.device("cuda"))


def contenders(workload: prefill.Workload) -> dict[str, Callable[[int], Any]]:
    return {
        "plait": workload.plait(),
        "mma": workload.plait(algorithm="mma"),
        "mamba_ssm": workload.peers()["mamba_ssm"]()[0],
    }


def print_errors() -> None:
    print("relative error in bf16, of the output without its D term / of the final state")
    for case, (tokens, decay_rate, huge) in CASES.items():
        workload = workload_of("granite-4-small-tp8", tokens)
        x, dt, A, B, C = workload.inputs[0]
        A.fill_(decay_rate)
        workload.options["D"].zero_()
        if huge:
            dt[3::100] = huge
            x[3::100] /= huge  # Or this token's own input would hide the errors of the rest.
        tensors = {"x": x[:, :1, ::4], "dt": dt[:, :1], "A": A[:1], "B": B, "C": C}
        tensors["dt_bias"] = workload.options["dt_bias"][:1]
        sample: dict[str, Any] = {name: tensor.cpu() for name, tensor in tensors.items()}
        y, state = mamba_scan(torch.zeros(1, 16, 128), **sample, dt_softplus=True)
        print(f"  {case:30}", end="")
        for name, call in contenders(workload).items():
            out, final = call(0)
            out_error = relative_error(out.view(x.shape)[:, :1, ::4].cpu(), y)
            state_error = relative_error(final[0, :1, ::4].cpu(), state)
            print(f"  {name} {out_error:.2e} / {state_error:.2e}", end="")
        print()


def print_memory() -> None:
    print("MiB allocated by a call of 8,192 tokens; mamba_ssm's includes its output")
    for model in ("nemotron-3-nano", "granite-4-small-tp8"):
        peaks = {
            name: peak_mebibytes(call)
            for name, call in contenders(workload_of(model, 8192)).items()
        }
        print(f"  {model:30}", *(f" {name} {peak:.1f}" for name, peak in peaks.items()))


if __name__ == "__main__":
    print_errors()
    print_memory()
