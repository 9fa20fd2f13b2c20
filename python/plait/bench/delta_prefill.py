"""The workload of `gated_delta_rule_prefill`: its rows, its tensors and its contenders."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

import plait
from plait.bench.reference import delta_rule_scan
from plait.bench.scan import ScanRow, ScanWorkload
from plait.bench.workload import Call, NotRun, models, peer_function, prompts, returning
from plait.models.shapes import DELTA_RULE, KDA, RAGGED

OPERATION = "gated_delta_rule_prefill"


@dataclasses.dataclass(frozen=True)
class Row(ScanRow):
    l2_norm: int = 1
    #: Whether KDA's gate has a lower bound.
    bounded: int = 1

    @property
    def series(self) -> str:
        norm = "" if self.l2_norm else ", no L2 norm"
        return super().series + norm + ("" if self.bounded else ", unbounded gate")

    @property
    def fields(self) -> dict[str, Any]:
        fields = super().fields | {"l2 norm": "yes" if self.l2_norm else "no"}
        return fields | {"bounded": ("yes" if self.bounded else "no") if self.model in KDA else "-"}

    def bytes_needed(self, on_gpu: bool) -> int:
        key_heads, heads, key_dim, value_dim = DELTA_RULE[self.model]
        decays = key_dim if self.model in KDA else 1
        inputs = 2 * (2 * key_heads * key_dim + heads * value_dim) + heads * (2 * decays + 6)
        # The check copies two heads' inputs and outputs, and then widens one prompt's.
        inputs += 0 if on_gpu else 8 * key_dim + 4 * decays + 12 * value_dim
        checked = 48 * (1 + self.l2_norm) * key_dim + 32 * decays
        return self.bytes_for(on_gpu, (heads, value_dim, key_dim), inputs, checked)

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload(ScanWorkload):
    """Gates are as the peers take them: ready and in fp32, or for KDA raw. Heads, or
    KDA's channels, range from no decay to a fast one."""

    #: Six roundings to bf16 on the way through tensor cores. The peers round q and k once more.
    tolerance, peer_tolerance = 6e-3, 8e-3

    def __init__(self, row: Row, device: torch.device) -> None:
        key_heads, heads, key_dim, value_dim = DELTA_RULE[row.model]
        super().__init__(row, device, (heads, value_dim, key_dim))
        self.l2_norm, self.per_channel, tokens = (
            bool(row.l2_norm),
            row.model in KDA,
            sum(row.lengths),
        )
        rates = torch.logspace(-4, 0, heads, device=device)
        self.weights: dict[str, torch.Tensor] = {}
        self.bound: dict[str, Any] = {}
        if self.per_channel:
            bias = torch.rand(heads, key_dim, device=device) * 10 - 9
            self.weights = {"A_log": torch.zeros(heads, device=device), "dt_bias": bias}
            self.bound = {"lower_bound": -5.0} if row.bounded else {}

        def one_layer() -> dict[str, torch.Tensor]:
            q, k = torch.nn.functional.normalize(self.random(2, tokens, key_heads, key_dim), dim=-1)
            if self.per_channel:
                gates = {"a": self.random(tokens, heads, key_dim), "b": self.random(tokens, heads)}
            else:
                decays, beta = torch.rand(2, tokens, heads, device=device)
                gates = {"log_alpha": -rates * decays, "beta": beta}
            return {"q": q, "k": k, "v": self.random(tokens, heads, value_dim)} | gates

        self.inputs = [one_layer() for _ in range(self.layers)]
        self.bytes_moved = sum(t.nbytes for t in (*self.inputs[0].values(), self.out, self.final))

    def plait(self, **options: Any) -> Call:
        options |= {
            "query_start_loc": self.offsets,
            "final_states": self.final,
            "out": self.out,
            "use_qk_l2norm": self.l2_norm,
        }
        layers: list[dict[str, Any]] = [
            options | self.weights | self.bound | inputs for inputs in self.inputs
        ]
        return lambda i: (plait.gated_delta_rule_prefill(**layers[i]), self.final)

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        own = {"flashkda": self._flashkda} if self.per_channel else {"flashinfer": self._flashinfer}
        return own | {"fla": self._fla} if self.device.type == "cuda" else {}

    @functools.cached_property
    def reference(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        sample = {name: t[:, [0, -1]].cpu() for name, t in self.inputs[0].items()}
        sample["v"] = sample["v"][..., ::8]
        zero = torch.zeros(*sample["v"].shape[1:], sample["k"].shape[-1])
        options = self.bound | {name: t[[0, -1]].cpu() for name, t in self.weights.items()}
        options["use_qk_l2norm"] = self.l2_norm
        return [
            delta_rule_scan(zero, **options, **{name: t[rows] for name, t in sample.items()})
            for rows in itertools.starmap(slice, itertools.pairwise(self.bounds))
        ]

    def _flashinfer(self) -> list[Call]:
        scan = peer_function("flashinfer.gdn_prefill", "chunk_gated_delta_rule")
        layers = [(t["q"], t["k"], t["v"], t["log_alpha"].exp(), t["beta"]) for t in self.inputs]
        options = {
            "output_final_state": True,
            "cu_seqlens": self.offsets.long(),
            "use_qk_l2norm_in_kernel": self.l2_norm,
        }
        options |= {
            "output": self.out,
            "output_state": self.final,
            "max_seqlen": max(self.row.lengths),
        }

        def with_split(use_cp: Any) -> Call:
            return lambda i: scan(*layers[i], use_cp=use_cp, **options)

        return [with_split(use_cp) for use_cp in ("auto", False)]

    def _flashkda(self) -> list[Call]:
        """The build in vLLM's wheel."""
        peer_function("vllm._flashkda_C", "__name__")  # Importing it registers its operators.
        if not self.l2_norm or not self.bound:
            raise NotRun("it always takes the norm, and needs a bounded gate")
        ops, (tokens, heads, key_dim) = torch.ops._flashkda_C, self.inputs[0]["a"].shape
        size = ops.get_workspace_size(tokens, heads, len(self.row.lengths))
        workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
        states = {"initial_state": torch.zeros_like(self.final), "final_state": self.final}

        def call(i: int) -> None:
            ops.fwd(
                *(t[None] for t in self.inputs[i].values()), key_dim**-0.5, self.out[None],
                workspace, *self.weights.values(), *self.bound.values(), cu_seqlens=self.offsets,
                **states,
            )  # fmt: skip

        return [returning((self.out, self.final), call)]

    def _fla(self) -> list[Call]:
        if self.per_channel:
            scan = peer_function("fla.ops.kda", "chunk_kda")
        else:
            scan = peer_function("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")
        even = len(set(self.row.lengths)) == 1
        batch = len(self.row.lengths) if even else 1
        layers = [[t.unflatten(0, (batch, -1)) for t in inputs.values()] for inputs in self.inputs]
        options: dict[str, Any] = {
            "output_final_state": True,
            "use_qk_l2norm_in_kernel": self.l2_norm,
        }
        if self.per_channel:
            flags = "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"
            options |= {name: t.flatten() for name, t in self.weights.items()}
            options |= self.bound | dict.fromkeys(flags, True) | {"safe_gate": bool(self.bound)}
        options["cu_seqlens"] = None if even else self.offsets.long()

        def call(i: int) -> tuple[torch.Tensor, torch.Tensor]:
            out, final = scan(*layers[i], **options)
            return out, final.mT

        return [call]


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    # The peers tune themselves on the first row, so it is a typical one.
    lengths = prompts(options, on_gpu, [(1024,) * 8, (512,), (8192,), (32768,), RAGGED])
    names = models(options, DELTA_RULE) or ["qwen3.5-35b", "qwen3.5-122b-tp8"]
    cases = itertools.product(names, options.state or ["fp32"], (1, 0), lengths)
    # KDA's models all take the norm, but not all bound the gate.
    return [
        Row(model, state, prompt, bounded=usual)
        if model in KDA
        else Row(model, state, prompt, usual)
        for model, state, usual, prompt in cases
    ]
