"""How each of vLLM's KDA layers is made, loaded and called."""

import importlib
from types import SimpleNamespace

import torch
from models import HIDDEN

CLASSES = {
    "kimi-linear": (
        "model_executor.layers.mamba.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention"
    ),
    "kimi-k3": "models.kimi_k3.nvidia.kda.KimiK3DeltaAttention",
    "glm5": "models.glm5next.common.kda.Glm5NextLinearAttention",
    "bailing": "model_executor.models.bailing_moe_v3.BailingMoeV3KimiDeltaAttention",
}
#: Each one's merged projection, and its parts.
MERGED = {
    "kimi-linear": ("in_proj_qkvgfab", "q k v b f_a"),
    "kimi-k3": ("in_proj_qkvgfab", "q k v g f_a b"),
    "glm5": ("in_proj_qkvbfg_a", "q k v b f_a g_a"),
    "bailing": ("qkvb_proj", "q k v b"),
}


def make_layer(model, config, name):
    module, _, kind = CLASSES[model.family].rpartition(".")
    kind = getattr(importlib.import_module(f"vllm.{module}"), kind)
    sizes = {"head_dim": model.head_dim, "short_conv_kernel_size": 4}
    kimi = {"gate_lower_bound": model.lower_bound, "use_full_rank_gate": model.family == "kimi-k3"}
    described = SimpleNamespace(
        hidden_size=HIDDEN, hidden_act="silu", rms_norm_eps=model.eps,
        linear_attn_config=sizes | kimi | {"num_heads": model.heads},
        linear_head_dim=model.head_dim, linear_num_heads=model.heads, linear_conv_kernel_dim=4,
        linear_lower_bound=model.lower_bound,
        **sizes, num_attention_heads=model.heads, no_kda_lora=True,
    )  # fmt: skip
    if model.family == "glm5":  # To choose for itself, it would read a whole model's config.
        config.additional_config = {"decode_backend": "stock"}
    if model.family != "bailing":
        return kind(described, config, name)
    return kind(
        described, prefix=name, model_config=config.model_config, cache_config=config.cache_config,
        num_speculative_tokens=config.num_speculative_tokens,
    )  # fmt: skip


def weights_of(model):
    weights, (merged, parts) = dict(model.weights), MERGED[model.family]
    weights[merged] = [weights.pop(f"{part}_proj") for part in parts.split()]
    if model.family != "bailing":
        weights["conv1d"] = [weights.pop(f"{part}_conv1d") for part in "qkv"]
    bare = ("A_log", "dt_bias")
    return {name if name in bare else f"{name}.weight": each for name, each in weights.items()}


def forward(layer, model, hidden):
    if model.family != "bailing":
        return layer(hidden, None)
    layer(hidden, None, output := torch.empty_like(hidden))
    return output
