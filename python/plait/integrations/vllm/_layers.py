"""Importing this puts these layers in the place of vLLM's.

plait runs inside vLLM's own opaque operators, at which vLLM already splits its graphs.
"""

from typing import Any

import torch
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.utils.torch_utils import _encode_layer_name

import plait
from plait.integrations.vllm._delta_rule import ServedDeltaRule
from plait.integrations.vllm._layout import Layout, gated_delta_net_layer, mamba2_layer
from plait.integrations.vllm._options import (
    is_other_platform,
    is_tested_release,
    leave_kda_to_vllm,
    why_untested,
)
from plait.integrations.vllm._served import ServedLayer, rows_of
from plait.integrations.vllm._sparse import watch_for_sparse_layers


class PlaitMambaMixer2(ServedLayer, MambaMixer2):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shares_norm = self.use_rms_norm and self.norm.n_groups % self.tp_size != 0
        # With several input projections, z does not reach the operator.
        self._gated = not shares_norm and len(getattr(self, "in_proj_groups", ())) <= 1
        self._take_over(self.mamba_config.enable_stochastic_rounding)

    def plait_weights(self) -> dict[str, torch.Tensor | None]:
        return {
            "conv_weight": self.conv_weights, "conv_bias": self.conv1d.bias, "A": self.A,
            "D": self.D, "dt_bias": self.dt_bias, "norm_weight": self.norm.weight,
        }  # fmt: skip

    def plait_layer(self, weights: dict[str, torch.Tensor | None]) -> plait.Layer:
        return mamba2_layer(
            weights, self.head_dim, self.ssm_state_size, gated=self._gated,
            norm_eps=self.norm.variance_epsilon, activation=self.activation,
        )  # fmt: skip

    def forward(self, hidden_states: torch.Tensor, mup_vector: torch.Tensor | None = None) -> Any:
        if self.plait_layout is None or not self._gated:
            return super().forward(hidden_states, mup_vector)
        projection = self.in_proj(hidden_states)[0]
        if mup_vector is not None:
            projection = projection * mup_vector
        out = hidden_states.new_empty(hidden_states.shape[0], self.tped_intermediate_size)
        torch.ops.vllm.mamba_mixer2(projection, out, _encode_layer_name(self.prefix))
        return self.out_proj(out)[0]

    def conv_ssm_forward(self, projected_states: torch.Tensor, output: torch.Tensor) -> None:
        if self.plait_layout is None:
            super().conv_ssm_forward(projected_states, output)
            return
        m, tensors = self._metadata(), {"projection": projected_states, "out": output}
        if m is None:
            self._dummy_run(tensors)
            return
        decoded = m.num_decode_tokens
        if m.num_decodes:
            slots, offsets = m.state_indices_tensor_d[:, 0], m.query_start_loc_d
            slots = slots[:decoded] if offsets is None else slots
            self._step(rows_of(tensors, 0, decoded), slots, offsets)
        if m.num_prefills:
            self._prefill(
                rows_of(tensors, decoded, decoded + m.num_prefill_tokens), m.state_indices_tensor_p,
                m.query_start_loc_p, m.has_initial_states_p, m.checkpoint_meta,
            )  # fmt: skip


class PlaitGatedDeltaNet(ServedDeltaRule, QwenGatedDeltaNetAttention):
    enable_fused_gdn_spec_decode: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fused_by_vllm = self.enable_fused_gdn_spec_decode
        self._take_over()

    def use_layout(self, layout: Layout | None) -> None:
        super().use_layout(layout)
        # With this, vLLM hands whole projections in bf16 to one operator, and takes them normed.
        self.enable_fused_gdn_spec_decode = layout is not None or self._fused_by_vllm

    def plait_weights(self) -> dict[str, torch.Tensor | None]:
        return {
            "conv_weight": self.conv1d.weight, "conv_bias": self.conv1d.bias, "A_log": self.A_log,
            "dt_bias": self.dt_bias, "norm_weight": self.norm.weight,
        }  # fmt: skip

    def plait_layer(self, weights: dict[str, torch.Tensor | None]) -> plait.Layer:
        return gated_delta_net_layer(
            weights, self.head_k_dim, self.head_v_dim, interleaved=self.gqa_interleaved_layout,
            beta_scale=self.beta_scale, gate=self.norm.activation, norm_eps=self.norm.eps,
            activation=self.activation,
        )  # fmt: skip

    def forward_cuda(self, hidden_states: torch.Tensor, qkvz_input: Any = None) -> Any:
        if self.plait_layout is None or hidden_states.dtype == torch.bfloat16:
            return super().forward_cuda(hidden_states, qkvz_input)
        qkvz = self.in_proj_qkvz(hidden_states if qkvz_input is None else qkvz_input)[0]
        out = hidden_states.new_empty(hidden_states.shape[0], self.value_dim // self.tp_size)
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(
            qkvz, self.in_proj_ba(hidden_states)[0], out, _encode_layer_name(self.prefix)
        )
        return self.out_proj(out)[0]

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: torch.Tensor, ba: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        if self.plait_layout is None:
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)
            return
        tensors = {"projection": mixed_qkvz, "out": core_attn_out.flatten(1)}
        if self.disable_tp_for_ba_proj:  # Every rank then projects all the heads' gates.
            tensors["b"], tensors["a"] = self.split_ba(ba)
        else:
            tensors["ba"] = ba
        self._run_batch(tensors)


class PlaitOlmoGatedDeltaNet(PlaitGatedDeltaNet, OlmoHybridGatedDeltaNetAttention):
    """vLLM swaps a class by its name, so a subclass needs a stand-in of its own."""


for _theirs, _ours in [
    (MambaMixer2, PlaitMambaMixer2),
    (QwenGatedDeltaNetAttention, PlaitGatedDeltaNet),
    (OlmoHybridGatedDeltaNetAttention, PlaitOlmoGatedDeltaNet),
]:
    PluggableLayer.register_oot(_ours, name=_theirs.__name__)

_KDA_CLASSES = (
    "KimiGatedDeltaNetAttention", "KimiK3DeltaAttention", "Glm5NextLinearAttention",
    "BailingMoeV3KimiDeltaAttention",
)  # fmt: skip
_vllms_new = PluggableLayer.__new__


def _new(cls: type, *args: Any, **kwargs: Any) -> Any:
    """To register KDA's classes, every server would have to import their whole models."""
    layer = _vllms_new(cls, *args, **kwargs)
    if type(layer).__name__ not in _KDA_CLASSES:
        return layer
    if not is_tested_release():
        leave_kda_to_vllm(f"{why_untested()}.")
    elif is_other_platform():
        leave_kda_to_vllm("The platform is not NVIDIA's.")
    else:
        from plait.integrations.vllm._kda import replacement

        theirs: type = type(layer)
        return object.__new__(replacement(theirs))
    return layer


PluggableLayer.__new__ = staticmethod(_new)
watch_for_sparse_layers()

if is_tested_release():  # Another may lack what these import.
    from plait.integrations.vllm._allocation import hook_allocation
    from plait.integrations.vllm._attention_choice import register_attention

    hook_allocation()
    register_attention()
