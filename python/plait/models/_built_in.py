"""The models that `shapes` names, as configs. Fields that choose no kernel keep their defaults."""

import os
from pathlib import Path
from typing import Any

from plait.models._config import Model, model_of
from plait.models.shapes import ATTENTION, DELTA_RULE, MAMBA2

NAMES = [*(MAMBA2 | DELTA_RULE | ATTENTION)]


def _attention(heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}


def _nemotron(name: str, attention: tuple[int, int, int] | None = None) -> dict[str, Any]:
    fields = "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups"
    sizes = dict(zip(fields, MAMBA2[name], strict=True))
    return {"model_type": "nemotron_h"} | sizes | _attention(*attention or ATTENTION[name])


def _bamba_like(name: str, attention: tuple[int, int, int] | None) -> dict[str, Any]:
    fields = "mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups"
    return dict(zip(fields, MAMBA2[name], strict=True)) | _attention(*attention or ATTENTION[name])


def _granite(name: str, attention: tuple[int, int, int] | None = None) -> dict[str, Any]:
    family = {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}
    return family | _bamba_like(name, attention)


def _falcon(name: str, attention: tuple[int, int, int] | None = None) -> dict[str, Any]:
    family = {"model_type": "falcon_h1", "mamba_rms_norm": True, "mamba_norm_before_gate": False}
    return family | _bamba_like(name, attention)


def _qwen(family: str, value_heads: int, attention: tuple[int, int, int]) -> dict[str, Any]:
    return {"model_type": family, "linear_num_value_heads": value_heads} | _attention(*attention)


_KIMI_K3 = {"num_heads": 96, "gate_lower_bound": -5}
#: Each name's config, and the number of ranks that the name stands for one of.
_CONFIGS: dict[str, tuple[dict[str, Any], int]] = {
    "nemotron-3-nano": (_nemotron("nemotron-3-nano"), 1),
    "nemotron-nano-v2": (_nemotron("nemotron-nano-v2"), 1),
    "nemotron-h-8b": (_nemotron("nemotron-h-8b"), 1),
    "nemotron-h-56b": (_nemotron("nemotron-h-56b", (64, 8, 128)), 1),
    "granite-4-350m": (_granite("granite-4-350m"), 1),
    "granite-4-tiny": (_granite("granite-4-tiny", (12, 4, 128)), 1),
    "granite-4-small": (_granite("granite-4-small", (32, 8, 128)), 1),
    "granite-4-small-tp8": (_granite("granite-4-small", (32, 8, 128)), 8),
    "falcon-h1-1.5b": (_falcon("falcon-h1-1.5b", (8, 2, 128)), 1),
    "falcon-h1-7b": (_falcon("falcon-h1-7b"), 1),
    "qwen3.5-35b": (_qwen("qwen3_5_moe", 32, ATTENTION["qwen3.5-35b"]), 1),
    "qwen3.5-27b": (_qwen("qwen3_5", 48, ATTENTION["qwen3.5-27b"]), 1),
    "qwen3.5-122b-tp8": (_qwen("qwen3_5_moe", 64, (32, 2, 256)), 8),
    "olmo-hybrid": ({"model_type": "olmo_hybrid"}, 1),
    "kimi-linear": ({"model_type": "kimi_linear"}, 1),
    "kimi-k3-tp8": ({"model_type": "kimi_linear", "linear_attn_config": _KIMI_K3}, 8),
    "glm-5.3-flash": ({"model_type": "glm5_next"}, 1),
}
#: The names of which plait knows only the attention.
ATTENTION_ONLY = [name for name in NAMES if name not in _CONFIGS]


def built_in_model(name: str, tp: int = 1) -> Model:
    """One of `tp` ranks' share. Only its layers' sizes and options are the named model's."""
    if name in ATTENTION_ONLY or (tp > 1 and _CONFIGS[name][1] > 1):
        raise ValueError(f"--tp applies to a config, and {name} is a built-in shape")
    config, ranks = _CONFIGS[name]
    try:
        return model_of(config, tp * ranks)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def require_path_or_hub_id(source: str) -> None:
    """For a --model that is not one of `NAMES`."""
    if "/" not in source and not os.path.exists(Path(os.path.expanduser(source))):
        raise ValueError(
            f"--model is {source}; expected a config.json, its folder, a hub id as owner/name, or "
            f"one of {', '.join(NAMES)}"
        )
