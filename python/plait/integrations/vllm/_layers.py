"""Importing this puts these layers in the place of vLLM's.

They change only what runs inside vLLM's opaque operators. What `torch.compile` traces stays as it
is, because vLLM's cache of compiled graphs does not know whether the plug-in is on.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from plait.integrations._serving import DeltaRule, Mamba2, Norm, random_rounding, refuse_options

# vLLM's handlers serve only loggers under its own name.
_logger = logging.getLogger("vllm.plait")


def _check(layer: Any) -> None:
    elsewhere = current_platform.is_rocm() or current_platform.is_xpu() or current_platform.is_cpu()
    options = {"--use-replayssm": layer.use_replayssm, "a platform other than NVIDIA's": elsewhere}
    refuse_options("PLAIT_VLLM", 1 + layer.num_spec, options)


def _metadata(layer: Any) -> Any:
    """None in a dummy run, such as the one that measures memory before the pools exist."""
    return (get_forward_context().attn_metadata or {}).get(layer.prefix)


def _pools(layer: Any, metadata: Any, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    if metadata is None:
        layouts = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        conv, state = (torch.empty(2, *shape, dtype=t, device=device) for shape, t in layouts)
    else:
        conv, state = layer.kv_cache
    return conv if is_conv_state_dim_first() else conv.mT, state


def _prefill_options(
    offsets: torch.Tensor, slots: torch.Tensor, resumed: torch.Tensor, checkpoint: Any
) -> dict[str, Any]:
    options = {
        "query_start_loc": offsets,
        "state_batch_indices": slots,
        "has_initial_state": resumed,
        "pad_slot_id": NULL_BLOCK_ID,
    }
    if checkpoint is not None:  # Its rows may start with those of the decodes.
        options["checkpoint_offsets"] = checkpoint.checkpoint_offsets[-len(slots) :]
        options["checkpoint_indices"] = checkpoint.state_indices[-len(slots) :]
    return options


def _dummy_run(layer: Any, prefill: Callable[..., None], *tensors: torch.Tensor) -> None:
    """The first prefills one sequence, so that its kernels compile and its memory counts."""
    out = tensors[-1]
    if getattr(layer, "plait_warm", False):
        out.zero_()
        return
    layer.plait_warm = True
    offsets = torch.arange(2, dtype=torch.int32, device=out.device)
    prefill(*tensors, **_prefill_options(offsets * len(out), offsets[1:], offsets[:1].bool(), None))


def _step_options(
    slots: torch.Tensor, offsets: torch.Tensor | None = None, accepted: torch.Tensor | None = None
) -> dict[str, Any]:
    return {
        "state_batch_indices": slots,
        "dst_state_batch_indices": slots,
        "cu_seqlens": offsets,
        "num_accepted_tokens": accepted,
        "pad_slot_id": NULL_BLOCK_ID,
    }


class PlaitMambaMixer2(MambaMixer2):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check(self)

    def conv_ssm_forward(self, projected_states: torch.Tensor, output: torch.Tensor) -> None:
        m = _metadata(self)
        layer = Mamba2(
            _logger, *_pools(self, m, output.device), self.conv_weights, self.conv1d.bias,
            self.activation, self.A, self.D, self.dt_bias,
        )  # fmt: skip
        if m is None:
            _dummy_run(self, layer.prefill, projected_states, output)
            return
        decodes = slice(m.num_decode_tokens)
        prefills = slice(decodes.stop, decodes.stop + m.num_prefill_tokens)
        if m.num_decodes:
            slots, offsets = m.state_indices_tensor_d, m.query_start_loc_d
            options = _step_options(
                slots[decodes] if offsets is None else slots, offsets, m.num_accepted_tokens
            )
            if (config := self.mamba_config).enable_stochastic_rounding:
                options |= random_rounding(output, config.stochastic_rounding_philox_rounds)
            layer.step(projected_states[decodes], output[decodes], **options)
        if m.num_prefills:
            options = _prefill_options(
                m.query_start_loc_p, m.state_indices_tensor_p, m.has_initial_states_p,
                m.checkpoint_meta,
            )  # fmt: skip
            layer.prefill(projected_states[prefills], output[prefills], **options)


class PlaitGatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check(self)

    def _forward_core(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        self._run(None, core_attn_out, mixed_qkv, b, a)

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: torch.Tensor, ba: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        norm = Norm(self.norm.weight, self.norm.eps, self.head_v_dim, self.norm.activation)
        self._run(norm, core_attn_out, mixed_qkvz, *self.split_ba(ba))

    def _run(self, norm: Norm | None, out: torch.Tensor, *inputs: torch.Tensor) -> None:
        m, out = _metadata(self), out.flatten(1)
        layer = DeltaRule(
            _logger, *_pools(self, m, out.device), self.conv1d.weight[:, 0], self.conv1d.bias,
            self.activation, self.A_log, self.dt_bias, self.beta_scale, norm,
        )  # fmt: skip

        def run(method: Callable[..., None], rows: Any, options: dict[str, Any]) -> None:
            if isinstance(rows, slice):
                method(*(tensor[rows] for tensor in (*inputs, out)), **options)
            else:
                gathered = out.new_empty(len(rows), out.shape[1])
                method(*(tensor.index_select(0, rows) for tensor in inputs), gathered, **options)
                out.index_copy_(0, rows, gathered)

        if m is None:
            _dummy_run(self, layer.prefill, *inputs, out)
            return
        decodes, rest = slice(m.num_decode_tokens), slice(m.num_decode_tokens, m.num_actual_tokens)
        if m.num_spec_decodes:
            options = _step_options(
                m.spec_state_indices_tensor, m.spec_query_start_loc, m.num_accepted_tokens
            )
            # Beside prefills, drafts lie in any order, and plain decodes count as prefills.
            run(layer.step, m.spec_token_indx if m.num_prefills else rest, options)
            rest = m.non_spec_token_indx
        elif m.num_decodes:
            run(layer.step, decodes, _step_options(m.non_spec_state_indices_tensor[decodes]))
        if m.num_prefills:
            options = _prefill_options(
                m.prefill_query_start_loc, m.prefill_state_indices, m.prefill_has_initial_state,
                m.checkpoint,
            )  # fmt: skip
            run(layer.prefill, rest, options)


class PlaitOlmoGatedDeltaNet(PlaitGatedDeltaNet, OlmoHybridGatedDeltaNetAttention):
    """vLLM swaps a class by its name, so a subclass needs a stand-in of its own."""


for _theirs, _ours in [
    (MambaMixer2, PlaitMambaMixer2),
    (QwenGatedDeltaNetAttention, PlaitGatedDeltaNet),
    (OlmoHybridGatedDeltaNetAttention, PlaitOlmoGatedDeltaNet),
]:
    PluggableLayer.register_oot(_ours, name=_theirs.__name__)
