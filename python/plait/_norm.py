# Written by `python -m api` from api/operations. Edit those, not this.
"""Normalisation."""

from plait._dispatch import library_for
from plait._native import Tensor, Written
from plait._outputs import empty_like


def gated_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    z: Tensor | None = None,
    *,
    group_size: int | None = None,
    eps: float = 1e-06,
    activation: str = "silu",
    norm_before_gate: bool = False,
    out: Written | None = None,
    enable_pdl: bool = False,
    algorithm: str = "auto",
) -> Tensor:
    """RMSNorm of each group of channels, gated by `z` before or after.

    With `g = activation(z)`, in fp32:

        y = weight * (x * g) / sqrt(mean((x * g) ** 2) + eps)  # Mamba-2
        y = weight * g * x / sqrt(mean(x ** 2) + eps)          # norm_before_gate: the delta rule

    Args:
        x: `[tokens, width]`, or with two leading axes, such as `[tokens, heads, head_dim]`.
        weight: `[width]`. By default ones.
        z: Shaped like `x`. By default there is no gate.
        group_size: The channels that share a mean. By default the width.
        eps: Added to the mean.
        activation: "silu" or "sigmoid".
        norm_before_gate: Whether the norm comes before the gate.
        out: Shaped like `x`, and may be `x` or `z`. Allocated if absent.
        enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).
        algorithm: "auto" or "simple".

    Returns:
        `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
    """
    if out is None:
        out = empty_like("x", x)
    library = library_for(out, x, weight, z)
    library.gated_rms_norm(
        x, weight, z, group_size, eps, activation, norm_before_gate, out, enable_pdl, algorithm
    )
    return out
