"""Bases that come before vLLM's four KDA layers, which differ in their projections and names."""

import functools
import sys
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config

import plait
from plait.integrations._engine import refuse_options
from plait.integrations.vllm._delta_rule import ServedDeltaRule
from plait.integrations.vllm._layout import kda_layer
from plait.integrations.vllm._options import leave_kda_to_vllm


class _Kda(ServedDeltaRule):
    #: The module of the model's class, if that can choose a decode that goes around its layers.
    _model_module = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        try:
            model = sys.modules.get(self._model_module)
            specialized = model and model.specialized_decode_config(get_current_vllm_config())
            refuse_options("PLAIT_VLLM", 1, {"vLLM's specialized decode": specialized})
            self._take_over()
        except ValueError as error:
            leave_kda_to_vllm(str(error))

    def _conv_weight(self) -> torch.Tensor:
        return self.conv1d.weight  # type: ignore[no-any-return]

    def _lower_bound(self) -> Any:
        return self.gate_lower_bound

    def plait_weights(self) -> dict[str, torch.Tensor | None]:
        return {
            "conv_weight": self._conv_weight(), "A_log": self.A_log.view(-1),
            "dt_bias": self.dt_bias, "norm_weight": self.o_norm.weight,
        }  # fmt: skip

    def plait_layer(self, weights: dict[str, torch.Tensor | None]) -> plait.Layer:
        return kda_layer(
            weights, self.head_dim, self.model_config.dtype, lower_bound=self._lower_bound(),
            norm_eps=self.o_norm.eps,
        )  # fmt: skip

    def _run_heads(
        self,
        qkv: torch.Tensor,
        z: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """vLLM gives all but `qkv` axes for the heads, or for a batch of one."""
        others = {"z": z, "a": a, "b": b, "out": out}
        rows = {name: tensor.view(len(qkv), -1) for name, tensor in others.items()}
        self._run_batch({"projection": qkv, **rows})


class _KimiLinear(_Kda):
    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _forward(
        self,
        mixed_qkv: torch.Tensor,
        g1: torch.Tensor,
        g2: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        if self.plait_layout is None:
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)
        else:
            self._run_heads(mixed_qkv, g2, g1, beta, core_attn_out)


class _KimiK3(_KimiLinear):
    _model_module = "vllm.models.kimi_k3.nvidia.model"


class _Glm5Next(_Kda):
    _model_module = "vllm.models.glm5next.common.model"

    def _lower_bound(self) -> Any:
        return self.kda_lower_bound

    @property
    def _norm_in_forward(self) -> bool:
        return self.plait_layout is not None or bool(super()._norm_in_forward)

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _forward(
        self,
        qkv_proj_states: torch.Tensor,
        g1: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
        g2: torch.Tensor,
    ) -> None:
        if self.plait_layout is None:
            super()._forward(qkv_proj_states, g1, beta, core_attn_out, g2)
        else:
            self._run_heads(qkv_proj_states, g2, g1, beta, core_attn_out)


class _Bailing(_Kda):
    _joined: torch.Tensor | None = None

    def _lower_bound(self) -> Any:
        return self.lower_bound if self.safe_gate else None

    def _conv_weight(self) -> torch.Tensor:
        """Its three become views of one, so that whatever is loaded into them arrives."""
        weights = [conv.weight for conv in (self.q_conv1d, self.k_conv1d, self.v_conv1d)]
        joined = self._joined
        if joined is None or any(
            weight.data_ptr() != joined.data_ptr() + index * weight.nbytes
            for index, weight in enumerate(weights)
        ):
            with torch.inference_mode(False):  # Or they could be written only in that mode.
                joined = self._joined = torch.cat([weight.data for weight in weights])
            for weight, part in zip(weights, joined.chunk(3), strict=True):
                weight.data = part
        return joined

    def forward(
        self, hidden_states: torch.Tensor, positions: torch.Tensor, output: torch.Tensor
    ) -> None:
        if self.plait_layout is None:
            super().forward(hidden_states, positions, output)
            return
        if self.separate_b_proj:
            qkv, b = self.qkv_proj(hidden_states)[0], self.b_proj(hidden_states)[0]
        else:
            qkv, b = self.qkvb_proj(hidden_states)[0].tensor_split([-self.local_num_heads], -1)
        z, a = self.g_proj(hidden_states)[0], self.f_proj(hidden_states)[0]
        out = torch.empty_like(z)
        # The operator hands its tensors on to `_forward`. Those for k and v are to spare.
        torch.ops.vllm.bailing_v3_kda_attention(qkv, z, z, a, b, out, self.prefix)
        output[:] = self.o_proj(out)[0]

    def _forward(
        self,
        q_proj_states: torch.Tensor,
        k_proj_states: torch.Tensor,
        v_proj_states: torch.Tensor,
        g1: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        if self.plait_layout is None:
            super()._forward(q_proj_states, k_proj_states, v_proj_states, g1, beta, core_attn_out)
        else:
            self._run_heads(q_proj_states, k_proj_states, g1, beta, core_attn_out)


_BASES = {
    "KimiGatedDeltaNetAttention": _KimiLinear,
    "KimiK3DeltaAttention": _KimiK3,
    "Glm5NextLinearAttention": _Glm5Next,
    "BailingMoeV3KimiDeltaAttention": _Bailing,
}


@functools.cache
def replacement(theirs: type) -> type:
    name = theirs.__name__
    return type(f"Plait{name}", (_BASES[name], theirs), {"__module__": __name__})
