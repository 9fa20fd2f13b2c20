"""What the plug-in chooses for its layers. `plait precompile` reads it too, without SGLang."""

from typing import Any

import torch


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def mamba2_options(norm_weight: torch.Tensor | None) -> dict[str, Any]:
    """Without the norm, the gate stays SGLang's too. It always gates first."""
    return {
        "norm_weight": norm_weight,
        "gate_activation": None if norm_weight is None else "silu",
        "norm_before_gate": False,
    }


def delta_rule_options() -> dict[str, Any]:
    """Each model gates and normalises by itself, after the back end returns."""
    return {"norm_weight": None, "gate_activation": None}
