"""Calls of ssd_prefill, and a float64 model of what each should write."""

import itertools

import torch

import plait
from harness import BF16, F32, Backend, assert_only_writes, assert_refused, copied, ints
from plait.bench.reference import mamba_scan, relative_error
from prefills import prefill_writes

op = plait.ssd_prefill
GPU_BACKENDS = [
    Backend("cuda", "sequential"),
    Backend("cuda", "mma"),
    Backend("cuda", "mma", {"span": 64, "stages": 1}),
    Backend("cuda", "wgmma"),
    Backend("cuda", "wgmma", {"span": 128, "units": 2}),
]


def make_call(
    lengths=(5, 130),
    heads=4,
    head_dim=64,
    dstate=128,
    groups=2,
    *,
    slots=None,
    spare_rows=0,
    state=F32,
    inputs=BF16,
    weights=F32,
    gated=False,
    **options,
):
    """With `slots`, one pool is both the initial and the final states. Outputs start as NaN."""
    tokens = sum(lengths) + spare_rows
    channels = (tokens, heads, head_dim)
    initial = torch.randn(slots or len(lengths), heads, head_dim, dstate).to(state)
    return {
        "x": torch.randn(channels).to(inputs),
        "dt": torch.randn(tokens, heads).to(inputs),
        "A": -torch.logspace(-2, 0.5, heads).to(weights),  # From a long memory to a short one.
        "B": torch.randn(tokens, groups, dstate).to(inputs),
        "C": torch.randn(tokens, groups, dstate).to(inputs),
        "D": torch.randn(heads).to(weights),
        "z": torch.randn(channels).to(inputs) if gated else None,
        "dt_bias": (torch.rand(heads) - 3).to(weights),
        "dt_softplus": True,
        "query_start_loc": ints([0, *itertools.accumulate(lengths)]),
        "initial_states": initial,
        "final_states": initial if slots else torch.full_like(initial, torch.nan),
        "out": torch.full(channels, torch.nan, dtype=inputs),
    } | options


def expected_writes(call):
    """Token by token and sequence by sequence, as docs/ssd_prefill.md says."""
    get = call.get

    def scan(state, rows):
        operands = {n: call[n][rows] for n in ("x", "dt", "B", "C", "z") if get(n) is not None}
        operands |= {name: get(name) for name in ("A", "D", "dt_bias", "dt_softplus", "dt_limit")}
        return mamba_scan(state, **operands)

    zeros = torch.zeros(*call["x"].shape[1:], call["B"].shape[-1])
    return prefill_writes(call, call["x"], zeros, scan)


def within_rounding(inputs):
    """Tensor cores round two factors to the inputs' dtype, and the result is rounded to its own.
    Each rounding is a fifth of eps in norm, so all three stay well under this."""

    def compare(result, reference, name):
        eps = max(torch.finfo(dtype).eps for dtype in (inputs, result.dtype))
        error = relative_error(result.cpu(), reference)
        assert error <= max(0.625 * eps, 2e-5), f"{name} is off by {error:.2g}"

    return compare


def tensor_cores_serve(call):
    views = [call[name] for name in ("x", "B", "C", "z", "out") if call.get(name) is not None]
    return call["x"].dtype != F32 and all(
        view.shape[-1] % 8 == 0 and (view.stride(-1) == 1 or not len(view)) for view in views
    )


def check(backend, call):
    """Runs the call. It must write exactly what the model says, or be refused as documented."""
    live = copied(call, backend.device)
    if "mma" in backend.algorithm and not (backend.available and tensor_cores_serve(call)):
        message = f"algorithm '{backend.algorithm}' cannot serve .* and 'sequential' can"
        assert_refused(op, live | {"algorithm": backend.algorithm}, ValueError, message)
        return None
    assert backend.run(op, live) is live["out"]
    assert_only_writes(call, live, expected_writes(call), within_rounding(call["x"].dtype))
    return live
