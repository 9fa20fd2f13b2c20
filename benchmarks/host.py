"""Times the host's side of GPU calls: the first, with a cold and a warm cache, and the rest."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import plait
from plait.bench import attention, decode, delta_prefill, prefill
from plait.bench.workload import Row


def measure() -> None:
    workload = decode.Row("nemotron-3-nano", "bf16", 1).workload(torch.device("cuda"))
    state, (x, dt, A, B, C, D) = workload.states[0], workload.inputs
    bias, slots, out = workload.dt_bias, workload.slots, workload.out

    def seconds(calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            plait.selective_state_update(
                state, x, dt, A, B, C, D,
                dt_bias=bias, dt_softplus=True, state_batch_indices=slots, out=out,
            )  # fmt: skip
        return (time.perf_counter() - start) / calls

    first = seconds(1)
    print(f"first decode {first * 1e3:.1f} ms", end="")
    # Few enough calls at a time that the launch queue never fills.
    for gradients in ("off", "on"):
        with torch.set_grad_enabled(gradients == "on"):
            warm = statistics.median(seconds(500) for _ in range(21))
        print(f", later with gradients {gradients} {warm * 1e6:.2f} us", end="")

    rows: dict[str, Row] = {
        "prefill": prefill.Row("nemotron-3-nano", "fp32", (8192,)),
        "delta prefill": delta_prefill.Row("qwen3.5-122b-tp8", "fp32", (8192,)),
        "attention": attention.Row("nemotron-3-nano", "fp8", (8192,), 4, sinks=True),
    }
    for name, row in rows.items():
        call = row.workload(x.device).plait()
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(0)
        print(f", first {name} {(time.perf_counter() - start) * 1e3:.1f} ms", end="")
    print()


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for name in ("cold", "warm"):
            print(f"{name} disk cache: ", end="", flush=True)
            # NVRTC has a cache of its own, which would flatter the cold call.
            environment = os.environ | {"PLAIT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            subprocess.run([sys.executable, __file__, "measure"], env=environment, check=True)


if __name__ == "__main__":
    (measure if sys.argv[1:] else main)()
