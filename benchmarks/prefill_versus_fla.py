"""The delta rule's prefill: its errors on hard inputs, and its memory, beside FLA's."""

from collections.abc import Callable
from typing import Any

import torch

import plait
from plait.bench import delta_prefill
from plait.bench.reference import delta_rule_scan, relative_error
from plait.bench.timing import peak_mebibytes
from plait.bench.workload import peer_function

Inputs = dict[str, torch.Tensor]


def repeated_keys(beta: float) -> Callable[[Inputs], None]:
    def change(inputs: Inputs) -> None:
        inputs["k"][:] = inputs["k"][0].clone()
        inputs["beta"].fill_(beta)
        inputs["log_alpha"].fill_(-1e-3)

    return change


def exact_decays(inputs: Inputs) -> None:
    # FLA gives NaN for a log of minus infinity. In fp32, this one's alpha is 0 all the same.
    inputs["log_alpha"].zero_()[3::100] = -200


def zero_keys(inputs: Inputs) -> None:
    inputs["k"][::3] = inputs["k"][1000:1200] = 0


#: Tokens, and what is done to the benchmark's inputs.
CASES: dict[str, tuple[int, Callable[[Inputs], object]]] = {
    "typical": (4096, lambda inputs: inputs["log_alpha"].uniform_(-0.1, 0)),
    "repeated keys, beta 0.99": (4096, repeated_keys(0.99)),
    "repeated keys, beta 1": (4096, repeated_keys(1)),
    "repeated keys, beta 1.9": (4096, repeated_keys(1.9)),
    "repeated keys, beta 1.98": (4096, repeated_keys(1.98)),
    "alpha 0 and 1": (4096, exact_decays),
    "zero keys": (4096, zero_keys),
    "128K tokens, almost no decay": (1 << 17, lambda inputs: inputs["log_alpha"].fill_(-1e-5)),
}


def fast_beside_slow(inputs: Inputs) -> None:
    inputs["log_alpha"][..., ::2], inputs["log_alpha"][..., 1::2] = -1e3, -1e-6


def kda_inputs(tokens: int) -> Inputs:
    """One head, whose channels range from slow to fast."""
    with torch.device("cuda"):
        q, k, v, a = torch.randn(4, tokens, 1, 128).bfloat16()
        log_alpha = -5 * torch.sigmoid(a + torch.linspace(-9, 1, 128))
        return {"q": q, "k": k, "v": v, "log_alpha": log_alpha, "beta": torch.rand(tokens, 1)}


KDA_CASES = CASES | {
    "typical": (4096, lambda inputs: None),
    "beta up to 2": (4096, lambda inputs: inputs["beta"].mul_(2)),
    "fast channels only": (4096, lambda inputs: inputs["log_alpha"].uniform_(-20, 0)),
    "-1,000 beside -1e-6": (4096, fast_beside_slow),
}


def workload_of(model: str, tokens: int) -> delta_prefill.Workload:
    return delta_prefill.Row(model, "fp32", (tokens,)).workload(torch.device("cuda"))


def contenders(workload: delta_prefill.Workload) -> dict[str, Callable[[int], Any]]:
    return {
        "plait": workload.plait(),
        "mma": workload.plait(algorithm="mma"),
        "fla": workload.peers()["fla"]()[0],
    }


def print_errors(case: str, inputs: Inputs, calls: dict[str, Callable[[int], Any]]) -> None:
    sample = {name: tensor[:, :1].cpu() for name, tensor in inputs.items()}
    sample["v"] = sample["v"][..., ::8]
    y, state = delta_rule_scan(torch.zeros(1, 16, 128), use_qk_l2norm=True, **sample)
    print(f"  {case:30}", end="")
    for name, call in calls.items():
        out, final = call(0)
        out_error = relative_error(out.view(inputs["v"].shape)[:, :1, ::8].cpu(), y)
        state_error = relative_error(final[0, :1, ::8].cpu(), state)
        print(f"  {name} {out_error:.2e} / {state_error:.2e}", end="")
    print(flush=True)


def kda_contenders(inputs: Inputs) -> dict[str, Callable[[int], Any]]:
    def ours(_layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        final = torch.empty(1, 1, 128, 128, device="cuda")
        arguments: dict[str, Any] = inputs | {"final_states": final}
        return plait.gated_delta_rule_prefill(**arguments, use_qk_l2norm=True), final

    def fla(_layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        out, final = peer_function("fla.ops.kda", "chunk_kda")(
            *(t[None] for t in inputs.values()),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return out, final.mT

    return {"plait": ours, "fla": fla}


def print_gated_deltanet_errors() -> None:
    print("Gated DeltaNet: relative error in bf16, of the output / of the final state")
    for case, (tokens, change) in CASES.items():
        workload = workload_of("qwen3.5-122b-tp8", tokens)
        change(workload.inputs[0])
        print_errors(case, workload.inputs[0], contenders(workload))


def print_kda_errors() -> None:
    print("KDA: the same")
    for case, (tokens, change) in KDA_CASES.items():
        torch.manual_seed(0)
        inputs = kda_inputs(tokens)
        change(inputs)
        print_errors(case, inputs, kda_contenders(inputs))


def print_memory() -> None:
    print("MiB allocated by a call of 8,192 tokens; FLA's includes its output")
    for model in ("qwen3.5-35b", "qwen3.5-122b-tp8"):
        peaks = {
            name: peak_mebibytes(call)
            for name, call in contenders(workload_of(model, 8192)).items()
        }
        print(f"  {model:30}", *(f" {name} {peak:.1f}" for name, peak in peaks.items()))


if __name__ == "__main__":
    print_gated_deltanet_errors()
    print_kda_errors()
    print_memory()
