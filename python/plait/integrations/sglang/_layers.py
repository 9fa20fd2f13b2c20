"""plait's layers for a model's, on the weights that SGLang has loaded."""

import functools
from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, hybrid_kda_config
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

import plait
from plait.integrations._engine import name_of
from plait.integrations.sglang._options import delta_rule_options, mamba2_options


def _names_backend(model_config: Any, name: str) -> bool:
    spec, _ = model_config.linear_attn_registry_result or (None, None)
    return spec is not None and spec.backend_class_name.endswith(f".{name}")


def is_kda(model_config: Any) -> bool:
    built_in = hybrid_kda_config(model_config) is not None
    return built_in or _names_backend(model_config, "KDAAttnBackend")


def recurrent_modules(model: torch.nn.Module, model_config: Any) -> list[Any]:
    """Those of this rank that plait can take, in order."""
    # Other recurrences share that class, and differ in their back end.
    delta_rule = (
        hybrid_gdn_config(model_config) is not None
        or _names_backend(model_config, "GDNAttnBackend")
        or is_kda(model_config)
    )
    kind = RadixLinearAttention if delta_rule else MambaMixer2
    return [module for module in model.modules() if isinstance(module, kind)]


def takes_norm(mixer: Any) -> bool:
    """A group that is split over ranks needs SGLang's all-reduce."""
    return bool(mixer.norm.use_rms_norm and mixer.norm.n_groups % mixer.norm.tp_size == 0)


def layer_of(module: Any, model_config: Any, dtype: torch.dtype) -> plait.Layer:
    activation = "silu" if module.activation == "swish" else module.activation
    if isinstance(module, MambaMixer2):
        norm, fused = module.norm, takes_norm(module)
        return plait.Mamba2Layer(
            module.conv1d.weight, module.A, conv_bias=module.conv1d.bias,
            conv_activation=activation, head_dim=module.head_dim, dstate=module.ssm_state_size,
            D=module.D, dt_bias=module.dt_bias, dtype=name_of(dtype),
            norm_eps=norm.variance_epsilon, norm_group_size=norm.group_size if fused else None,
            **mamba2_options(norm.weight if fused else None),
        )  # fmt: skip
    kind: Any = plait.GatedDeltaNetLayer
    if is_kda(model_config):
        kind = functools.partial(plait.KdaLayer, lower_bound=module.lower_bound)
    return kind(  # type: ignore[no-any-return]
        module.conv_weights, module.A_log.view(-1), conv_bias=module.bias,
        conv_activation=activation, key_dim=module.head_k_dim, value_dim=module.head_v_dim,
        dt_bias=module.dt_bias, dtype=name_of(dtype), **delta_rule_options(),
    )  # fmt: skip
