"""What the plug-in chooses for layers and pools. It imports no SGLang, for `plait precompile`."""

from typing import Any

import torch

#: No request has it. A graph's capture and some padding name it, and other padding -1.
_RESERVED_SLOT = 0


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


def pool_options(state_format: str, philox_rounds: int, device: torch.device) -> dict[str, Any]:
    """With 0 rounds, states are rounded to the nearest."""
    options: dict[str, Any] = {"state_format": state_format, "pad_slot_id": _RESERVED_SLOT}
    if philox_rounds and state_format not in ("float32", "byte_planes"):
        seed = torch.randint(2**62, (1,), device=device)
        options |= {"rand_seed": seed, "philox_rounds": philox_rounds}
    return options
