"""Times the host's side of GPU calls: the first, with a cold and a warm cache, and the rest."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import plait
from plait.bench import attention, decode, delta_prefill, prefill
from plait.bench.workload import Row


def report(name: str, run: Callable[[int], None]) -> None:
    """`run` makes that many calls, so that no function of this file is timed with each."""

    def seconds(calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        run(calls)
        return (time.perf_counter() - start) / calls

    print(f"  {name}: first {seconds(1) * 1e3:.1f} ms", end="")
    # Few enough calls at a time that the launch queue never fills.
    for gradients in ("off", "on"):
        with torch.set_grad_enabled(gradients == "on"):
            warm = statistics.median(seconds(500) for _ in range(21))
        print(f", later with gradients {gradients} {warm * 1e6:.2f} us", end="")
    print()


def measure_decode(device: torch.device) -> None:
    workload = decode.Row("nemotron-3-nano", "bf16", 1).workload(device)
    state, (x, dt, A, B, C, D) = workload.states[0], workload.inputs
    bias, slots, out = workload.dt_bias, workload.slots, workload.out

    def run(calls: int) -> None:
        for _ in range(calls):
            plait.selective_state_update(
                state, x, dt, A, B, C, D,
                dt_bias=bias, dt_softplus=True, state_batch_indices=slots, out=out,
            )  # fmt: skip

    report("selective_state_update", run)


def measure_layer_step(device: torch.device) -> None:
    """A layer of Qwen3.5-35B: 16 key heads and 32 value heads of 128."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    layer = plait.GatedDeltaNetLayer(
        random(8192, 4), random(32), key_dim=128, value_dim=128, dt_bias=random(32),
        norm_weight=random(128),
    )  # fmt: skip
    pool = plait.Pool([layer], 2, state_format="byte_planes")
    projection, ba, out = random(1, 12288), random(1, 64), random(1, 4096)
    slots = torch.ones(1, dtype=torch.int32, device=device)

    def run(calls: int) -> None:
        for _ in range(calls):
            layer.step(pool, projection, slots, ba=ba, out=out)

    report("layer.step", run)


def measure() -> None:
    device = torch.device("cuda")
    measure_decode(device)
    measure_layer_step(device)
    rows: dict[str, Row] = {
        "prefill": prefill.Row("nemotron-3-nano", "fp32", (8192,)),
        "delta prefill": delta_prefill.Row("qwen3.5-122b-tp8", "fp32", (8192,)),
        "attention": attention.Row("nemotron-3-nano", "fp8", (8192,), 4, sinks=True),
    }
    for name, row in rows.items():
        call = row.workload(device).plait()
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(0)
        print(f"  {name}: first {(time.perf_counter() - start) * 1e3:.1f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for name in ("cold", "warm"):
            print(f"{name} disk cache", flush=True)
            # NVRTC has a cache of its own, which would flatter the cold call.
            environment = os.environ | {"PLAIT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            subprocess.run([sys.executable, __file__, "measure"], env=environment, check=True)


if __name__ == "__main__":
    (measure if sys.argv[1:] else main)()
