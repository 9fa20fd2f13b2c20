"""Calls of selective_state_update, and a float64 model of what each should write."""

import torch

import plait
from harness import (
    BF16,
    F32,
    Backend,
    assert_only_writes,
    assert_refused,
    copied,
)
from plait.bench.reference import mamba_step
from steps import offsets_of, recurrence_writes

op = plait.selective_state_update
GPU_BACKENDS = [Backend("cuda", name) for name in ("simple", "vertical", "horizontal")]


def tied(values, *sizes):
    return values[(..., *[None] * len(sizes))].expand(*values.shape, *sizes)


def make_call(
    lead=(3,),
    heads=4,
    head_dim=64,
    dstate=128,
    groups=2,
    *,
    slots=None,
    state=F32,
    inputs=BF16,
    weights=F32,
    mamba1=False,
    gated=False,
    **options,
):
    """`lead` is (batch,), (batch, T), or (tokens,) with cu_seqlens. The output starts as NaN."""

    def weight(*shape, along, low, high, dtype=weights):
        shape = (*shape, *along) if mamba1 else shape
        values = (low + (high - low) * torch.rand(shape)).to(dtype)
        return values if mamba1 else tied(values, *along)

    channels = (*lead, heads, head_dim)
    return {
        "state": torch.randn(lead[0] if slots is None else slots, heads, head_dim, dstate).to(
            state
        ),
        "x": torch.randn(channels).to(inputs),
        "dt": weight(*lead, heads, along=[head_dim], low=-2, high=2, dtype=inputs),
        "A": weight(heads, along=[head_dim, dstate], low=-2, high=-0.1),
        "B": torch.randn(*lead, groups, dstate).to(inputs),
        "C": torch.randn(*lead, groups, dstate).to(inputs),
        "D": weight(heads, along=[head_dim], low=-2, high=2),
        "z": torch.randn(channels).to(inputs) if gated else None,
        "dt_bias": weight(heads, along=[head_dim], low=-2, high=0),
        "dt_softplus": True,
        "out": torch.full(channels, torch.nan, dtype=inputs),
    } | options


def with_snapshots(call, rows, steps):
    shape = (rows, steps, *call["state"].shape[1:])
    buffer = torch.full(shape, torch.nan, dtype=call["state"].dtype)
    return call | {"intermediate_states_buffer": buffer}


def make_ragged(lengths, spare_rows=0, **options):
    options = {"slots": len(lengths), "cu_seqlens": offsets_of(lengths)} | options
    return make_call((sum(lengths) + spare_rows,), **options)


def without_head_axis(call):
    axes = {"state": 1, "A": 0, "D": 0, "dt_bias": 0, "intermediate_states_buffer": 2}
    axes |= dict.fromkeys(["x", "dt", "B", "C", "z", "out"], -2)
    return call | {
        name: call[name].squeeze(axis) for name, axis in axes.items() if call.get(name) is not None
    }


def expected_writes(call):
    """Token by token and sequence by sequence, as docs/selective_state_update.md says."""
    headless = call["state"].dim() == 3
    given = {name for name, value in call.items() if value is not None}

    def step(state, at):
        operands = {name: call[name][at] for name in ("x", "dt", "B", "C", "z") if name in given}
        operands |= {name: call[name] for name in ("A", "D", "dt_bias") if name in given}
        if headless:
            state, operands = state[None], {name: v[None] for name, v in operands.items()}
        rule = {name: call.get(name) for name in ("dt_softplus", "dt_limit")}
        y, state = mamba_step(state, **operands, **rule)
        return (y[0], state[0]) if headless else (y, state)

    return recurrence_writes(call, call["x"], step)


def pipelines_serve(call):
    """The documented conditions of "vertical" and "horizontal", apart from the architecture."""
    if call["A"].shape[-1] > 1 and call["A"].stride(-1) != 0:
        return False
    for pool in (call["state"], call.get("intermediate_states_buffer")):
        if pool is not None:
            *outer, rows, _ = zip(pool.shape, pool.stride(), strict=True)
            spans = [pool.storage_offset(), pool.shape[-1], *(s for n, s in outer if n > 1)]
            if any(span * pool.element_size() % 16 for span in spans):
                return False
            if rows[0] > 1 and rows[1] != pool.shape[-1]:
                return False
    return True


def check(backend, call):
    """Runs the call. It must write exactly what the model says, or be refused as documented."""
    live = copied(call, backend.device)
    if backend.pipelined and not (backend.available and pipelines_serve(call)):
        message = f"algorithm '{backend.algorithm}' cannot serve .* 'auto' and 'simple' can"
        assert_refused(op, live | {"algorithm": backend.algorithm}, ValueError, message)
        return None
    assert backend.run(op, live) is live["out"]
    assert_only_writes(call, live, expected_writes(call))
    return live
