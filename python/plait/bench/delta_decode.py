"""The workload of `gated_delta_rule_update`: its rows, its tensors and its contenders."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

import plait
from plait.bench.reference import delta_rule_step
from plait.bench.step import StepRow, StepWorkload, step_rows
from plait.bench.workload import Call, NotRun, peer_function, returning
from plait.models.shapes import DELTA_RULE, KDA

OPERATION = "gated_delta_rule_update"


class Row(StepRow):
    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload(StepWorkload):
    """Raw gates and the L2 norm, as the engines call it."""

    def __init__(self, row: StepRow, device: torch.device) -> None:
        _, heads, key_dim, _ = self.shape = DELTA_RULE[row.model]
        super().__init__(row, device, self.shape.conv_channels)
        self.per_channel = row.model in KDA
        decays = (heads, key_dim) if self.per_channel else (heads,)
        self.a, self.b = self.random(*self.lead, *decays), self.random(*self.lead, heads)
        self.A_log = self.random(heads, dtype=torch.float32) - 2
        self.dt_bias = self.random(*decays, dtype=torch.float32)
        self.constants: dict[str, Any] = {
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "use_qk_l2norm": True,
        }

    def inputs_from(self, mixed: torch.Tensor) -> dict[str, torch.Tensor]:
        key_heads, heads, key_dim, value_dim = self.shape
        keys = 2 * key_heads * key_dim
        q, k = mixed[..., :keys].unflatten(-1, (2, key_heads, key_dim)).unbind(-3)
        return {"q": q, "k": k, "v": mixed[..., keys:].unflatten(-1, (heads, value_dim))}

    def reference(
        self, state: torch.Tensor, mixed: torch.Tensor, at: tuple[Any, ...]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return delta_rule_step(
            state, **self.inputs_from(mixed), a=self.a[at], b=self.b[at], **self.constants
        )

    def plait(self, **options: Any) -> Call:
        options |= (
            self.inputs_from(self.mixed)
            | self.constants
            | {"a": self.a, "b": self.b, "out": self.out}
        )
        per_layer = [self.protocol(i) | options for i in range(self.layers)]
        return lambda i: plait.gated_delta_rule_update(self.states[i], **per_layer[i])

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        peers = {"flashinfer": _flashinfer, "vllm": _vllm, "fla": _fla}
        on_gpu = self.device.type == "cuda"
        return {name: functools.partial(peer, self) for name, peer in peers.items() if on_gpu}

    def by_sequence(self, dense: bool = False) -> list[torch.Tensor]:
        """q, k, v, a, b and the output as [batch, T, ...]. `dense` copies them, untimed."""
        tensors = [*self.inputs_from(self.mixed).values(), self.a, self.b, self.out]
        tensors = [t if self.row.tokens > 1 else t[:, None] for t in tensors]
        return [t.contiguous() for t in tensors] if dense else tensors


def _flashinfer(workload: Workload) -> list[Call]:
    w = workload
    if w.per_channel and w.snapshots is not None:
        raise NotRun("its KDA kernel keeps no snapshots")
    if w.per_channel:
        step = peer_function("flashinfer.kda_decode", "recurrent_kda")
    else:
        step = peer_function("flashinfer.gdn_decode", "gated_delta_rule_decode_pretranspose")

    def from_inputs(dense: bool) -> Call:
        q, k, v, a, b, out = w.by_sequence(dense)

        def call(i: int) -> Any:
            options: dict[str, Any] = {"initial_state": w.states[i], "output": out}
            if w.per_channel:
                options |= {
                    "use_gate_in_kernel": True,
                    "beta_is_logit": True,
                    "ssm_state_indices": w.slots,
                }
                return step(q, k, v, a, b, w.A_log, w.dt_bias.flatten(), **options)[0]
            if w.snapshots is not None:
                options |= {
                    "intermediate_states_buffer": w.snapshots[i],
                    "disable_state_update": True,
                }
            return step(
                q, k, v, None, w.A_log, a, w.dt_bias, b, initial_state_indices=w.slots, **options
            )[0]

        return call

    return [from_inputs(dense) for dense in (False, True)]


def _vllm(workload: Workload) -> list[Call]:
    w, ops = workload, "vllm.third_party.flash_linear_attention.ops"
    if w.per_channel or w.snapshots is not None:
        raise NotRun("its packed step takes one token of Gated DeltaNet only")
    step = peer_function(f"{ops}.fused_recurrent", "fused_recurrent_gated_delta_rule_packed_decode")
    inputs = (w.mixed, w.a, w.b, w.A_log, w.dt_bias, w.shape.key_dim**-0.5)
    return [returning(w.out, lambda i: step(*inputs, w.states[i], w.out[:, None], w.slots, True))]


def _fla(workload: Workload) -> list[Call]:
    w = workload
    q, k, v, a, b, out = w.by_sequence(dense=True)
    options: dict[str, Any] = {
        "A_log": w.A_log,
        "dt_bias": w.dt_bias.flatten(),
        "state_v_first": True,
    }
    options |= dict.fromkeys(
        ["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True
    )
    if not w.per_channel:
        return [_fla_without_slots(w, {"q": q, "k": k, "v": v, "g": a, "beta": b} | options)]
    step = peer_function("fla.ops.kda.fused_recurrent", "fused_recurrent_kda_fwd")
    pools, options["ssm_state_indices"] = w.states, w.slots
    if w.snapshots is not None:
        pools, table = list(w.snapshots.flatten(1, 2)), w.slot_table()
        options |= {
            "ssm_state_indices": table["table"],
            "num_accepted_tokens": table["num_accepted_tokens"],
        }
    return [lambda i: step(q, k, v, a, b, initial_state=pools[i], out=out, **options)[0]]


def _fla_without_slots(w: Workload, options: dict[str, Any]) -> Call:
    """Its Gated DeltaNet step has no pool. It is timed on states in address order, with a fresh
    tensor for each layer's result."""
    step = peer_function("fla.ops.gated_delta_rule", "fused_recurrent_gated_delta_rule")
    if w.snapshots is not None or w.row.state != "fp32":
        raise NotRun("its Gated DeltaNet step keeps one fp32 state only")
    results, slots = {}, w.slots.long()

    def call(i: int) -> Any:
        timed = torch.cuda.is_current_stream_capturing()
        states = w.states[i][1:] if timed else w.states[i][slots]
        out, results[i] = step(initial_state=states, output_final_state=True, **options)
        if not timed:
            w.states[i][slots] = results[i]
        return out

    return call


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    usual = [("qwen3.5-35b", 1), ("kimi-linear", 1), ("qwen3.5-35b", 4)]
    return [Row(*row) for row in step_rows(options, on_gpu, DELTA_RULE, usual)]
