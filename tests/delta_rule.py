"""Calls of the delta rule, and a float64 model of what a step should write."""

import torch

from harness import BF16, F32, other_order
from plait.bench.reference import delta_rule_step
from steps import SCENARIOS, SNAPSHOTS, nan_snapshots, poison_dead_rows, recurrence_writes

BY_TOKEN = ("q", "k", "v", "alpha", "log_alpha", "a", "beta", "b")
CONSTANT = ("A_log", "dt_bias", "lower_bound", "beta_scale", "scale", "use_qk_l2norm")
GATES = ("raw", "ready", "linear", "kda", "kda bounded", "kda ready", "none")


def make_gates(form, lead, heads, key_dim, dtype=BF16):
    channels = (key_dim,) if "kda" in form else ()
    decay, strength = torch.randn(*lead, heads, *channels), torch.randn(*lead, heads)
    if form == "none":
        return {}
    if form == "linear":
        return {"alpha": (decay + 2).sigmoid(), "beta": (2 * strength.sigmoid()).to(dtype)}
    if "ready" in form:
        return {"log_alpha": -0.2 * decay.abs(), "beta": strength.sigmoid().to(dtype)}
    gates = {"a": decay.to(dtype), "b": strength.to(dtype), "A_log": torch.randn(heads) - 1}
    gates["dt_bias"] = (torch.randn(heads, *channels) - 1).to(dtype)
    return gates | ({"lower_bound": -5.0, "beta_scale": 2.0} if "bounded" in form else {})


def make_operands(lead, key_heads, heads, key_dim, value_dim, gates="raw", inputs=BF16):
    q, k = torch.randn(2, *lead, key_heads, key_dim).to(inputs)
    v = torch.randn(*lead, heads, value_dim).to(inputs)
    operands = {"q": q, "k": k, "v": v, "out": torch.full_like(v, torch.nan), "use_qk_l2norm": True}
    return operands | make_gates(gates, lead, heads, key_dim, inputs)


def make_states(slots, heads, key_dim, value_dim, dtype=F32, transposed=False):
    states = torch.randn(slots, heads, value_dim, key_dim).to(dtype)
    return other_order(states) if transposed else states


def make_call(
    lead=(3,),
    shape=(2, 4, 64, 40),
    *,
    slots=None,
    state=F32,
    transposed=False,
    gates="raw",
    inputs=BF16,
    **options,
):
    """`shape` is key heads, heads, K and V."""
    pool = make_states(lead[0] if slots is None else slots, *shape[1:], state, transposed)
    return {"state": pool} | make_operands(lead, *shape, gates, inputs) | options


def make_scenario(name, **choices):
    lead, slots, snapshots, options = SCENARIOS[name]
    call = make_call(lead, slots=slots, **choices, **options)
    call[SNAPSHOTS] = nan_snapshots(call["state"], snapshots)
    return poison_dead_rows(call, lead, "q", "k", "v")


def operands_at(call, at):
    operands = {name: call[name][at] for name in BY_TOKEN if call.get(name) is not None}
    return operands | {name: call[name] for name in CONSTANT if name in call}


def expected_writes(call):
    return recurrence_writes(
        call, call["v"], lambda state, at: delta_rule_step(state, **operands_at(call, at))
    )
