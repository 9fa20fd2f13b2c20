"""Calls of the fused layer steps, and the same layers as three separate calls."""

import torch

import conv
import delta_rule
import plait
import ssu
from harness import BF16, F32, other_order
from plait.bench.reference import gated_rms_norm
from steps import SCENARIOS, SNAPSHOTS, nan_snapshots, poison_dead_rows

WINDOWS = "intermediate_conv_windows"
PROTOCOL = {name for _, _, _, options in SCENARIOS.values() for name in options} | {
    "accepted_token_indices"
}
STORAGE = ("log", "state_scale", "intermediate_state_scales", "rand_seed")


def _shared(lead, slots, channels, width, inputs, columns=7, conv_width=4):
    return {
        f"conv_{name}": value
        for name, value in conv.make_filter(channels, conv_width, inputs).items()
    } | {
        "conv_state": other_order(torch.randn(slots, channels, columns).to(inputs)),
        "out": torch.full((*lead, width), torch.nan, dtype=inputs),
    }


class Mamba2:
    op, step, model = map(staticmethod, (plait.mamba2_layer_step, ssu.op, ssu.expected_writes))

    @staticmethod
    def make_call(
        lead=(3,),
        shape=(6, 40, 64, 2),
        *,
        slots=None,
        state=F32,
        inputs=BF16,
        gated=True,
        conv_width=4,
        **options,
    ):
        heads, head_dim, dstate, groups = shape
        slots, rows = lead[0] if slots is None else slots, heads * head_dim
        channels = rows + 2 * groups * dstate
        return (
            _shared(lead, slots, channels, rows, inputs, conv_width=conv_width)
            | {
                "state": torch.randn(slots, heads, head_dim, dstate).to(state),
                "projection": torch.randn(*lead, rows * gated + channels + heads).to(inputs),
                "A": -0.1 - torch.rand(heads),
                "D": torch.randn(heads).to(inputs),
                "dt_bias": -torch.rand(heads).to(inputs),
                "dt_softplus": True,
                "norm_weight": torch.randn(rows).to(inputs),
            }
            | options
        )

    @staticmethod
    def split(call):
        """z, the convolution's input, and the step's arguments as a function of its output."""
        _, heads, head_dim, dstate = call["state"].shape
        channels, rows = call["conv_state"].shape[1], heads * head_dim
        projection, groups = call["projection"], (channels - rows) // (2 * dstate)
        z, xBC, dt = projection.split(
            [projection.shape[-1] - channels - heads, channels, heads], -1
        )

        def step_arguments(xBC):
            x, B, C = xBC.split([rows, groups * dstate, groups * dstate], -1)
            arguments = {"x": x.unflatten(-1, (heads, head_dim)), "dt": ssu.tied(dt, head_dim)}
            arguments |= {
                "B": B.unflatten(-1, (groups, dstate)),
                "C": C.unflatten(-1, (groups, dstate)),
            }
            for name in ("D", "dt_bias"):
                if call.get(name) is not None:
                    arguments[name] = call[name].view(heads, -1).expand(heads, head_dim)
            options = {name: call[name] for name in ("dt_softplus", "dt_limit") if name in call}
            return arguments | options | {"A": ssu.tied(call["A"], head_dim, dstate)}

        norm = {
            "group_size": call.get("norm_group_size", rows // groups),
            "norm_before_gate": False,
        }
        return z if z.shape[-1] else None, xBC, step_arguments, norm


class DeltaRule:
    op, step, model = map(
        staticmethod,
        (
            plait.gated_delta_rule_layer_step,
            plait.gated_delta_rule_update,
            delta_rule.expected_writes,
        ),
    )

    @staticmethod
    def make_call(
        lead=(3,),
        shape=(2, 6, 64, 40),
        *,
        slots=None,
        state=F32,
        inputs=BF16,
        gated=True,
        conv_width=4,
        gates="raw",
        transposed=False,
        **options,
    ):
        key_heads, heads, key_dim, value_dim = shape
        slots, rows = lead[0] if slots is None else slots, heads * value_dim
        channels = 2 * key_heads * key_dim + rows
        given = delta_rule.make_gates(gates, lead, heads, key_dim, inputs)
        if gates == "raw":
            given["ba"] = torch.cat([given.pop("b"), given.pop("a")], -1)
        return (
            _shared(lead, slots, channels, rows, inputs, conv_width=conv_width)
            | given
            | {
                "state": delta_rule.make_states(slots, *shape[1:], state, transposed),
                "projection": torch.randn(*lead, channels + rows * gated).to(inputs),
                "use_qk_l2norm": True,
                "norm_weight": torch.randn(value_dim),
            }
            | options
        )

    @staticmethod
    def split(call):
        _, heads, value_dim, key_dim = call["state"].shape
        channels, rows = call["conv_state"].shape[1], heads * value_dim
        keys = (channels - rows) // 2
        pieces = keys // key_dim if call.get("interleaved") else 1

        def parts(tensor, *widths):
            by_piece = tensor.unflatten(-1, (pieces, tensor.shape[-1] // pieces))
            return [part.flatten(-2) for part in by_piece.split([w // pieces for w in widths], -1)]

        *qkv, z = parts(
            call["projection"], keys, keys, rows, call["projection"].shape[-1] - channels
        )
        gates = {n: call[n] for n in (*delta_rule.BY_TOKEN, *delta_rule.CONSTANT) if n in call}
        if "ba" in call:
            gates["b"], gates["a"] = parts(call["ba"], heads, heads)

        def step_arguments(qkv):
            q, k, v = qkv.split([keys, keys, rows], -1)
            q, k = (t.unflatten(-1, (keys // key_dim, key_dim)) for t in (q, k))
            return gates | {"q": q, "k": k, "v": v.unflatten(-1, (heads, value_dim))}

        norm = {"group_size": value_dim, "norm_before_gate": True}
        return z if z.shape[-1] else call.get("z"), torch.cat(qkv, -1), step_arguments, norm


def make_scenario(family, name, **choices):
    lead, slots, snapshots, options = SCENARIOS[name]
    call = family.make_call(lead, slots=slots, **choices, **options)
    call[SNAPSHOTS] = nan_snapshots(call["state"], snapshots)
    call[WINDOWS] = nan_snapshots(
        call["conv_state"],
        snapshots,
        (call["conv_state"].shape[1], call["conv_weight"].shape[1] - 1),
    )
    return poison_dead_rows(call, lead, "projection")


def _stages(family, call):
    z, x, step_arguments, norm = family.split(call)
    protocol = {name: value for name, value in call.items() if name in PROTOCOL}
    conv_call = {
        name.removeprefix("conv_"): v
        for name, v in call.items()
        if name.startswith("conv_") and name != "conv_state"
    }
    conv_call |= protocol | {
        "x": conv.by_token(x),
        "conv_state": call["conv_state"],
        SNAPSHOTS: call.get(WINDOWS),
    }
    protocol |= {"state": call["state"], SNAPSHOTS: call.get(SNAPSHOTS)}
    protocol |= {name: call[name] for name in STORAGE if name in call}
    renamed = {
        "norm_eps": "eps",
        "gate_activation": "activation",
        "norm_before_gate": "norm_before_gate",
    }
    norm |= {theirs: call[ours] for ours, theirs in renamed.items() if ours in call}
    if (weight := call["norm_weight"]) is not None:
        norm["weight"] = weight.repeat(call["out"].shape[-1] // len(weight))
    # Separate calls cannot know which rows are dead, so their gates must be numbers.
    norm["z"] = None if z is None else z.nan_to_num()
    return conv_call, lambda x: protocol | step_arguments(conv.by_token(x)), norm


def run_separately(family, call):
    """Writes what the fused call should. Without a norm, the gate is PyTorch's."""
    conv_call, step_call, norm = _stages(family, call)
    y = family.step(**step_call(plait.causal_conv1d_update(**conv_call))).flatten(-2)
    if "weight" in norm:
        y = plait.gated_rms_norm(y, **norm)
    elif norm["z"] is not None:
        y = y.double() * torch.nn.functional.silu(norm["z"].double())
    call["out"].copy_(y)


def expected_writes(family, call):
    """In float64 throughout, which fp32 inputs follow closely."""
    conv_call, step_call, norm = _stages(family, call)
    (*_, x), *conv_writes = conv.expected_writes(conv_call)
    (*_, y), *step_writes = family.model(step_call(x))
    windows = [(WINDOWS if name == SNAPSHOTS else name, *write) for name, *write in conv_writes]
    return [("out", ..., gated_rms_norm(y.flatten(-2), **norm)), *windows, *step_writes]
