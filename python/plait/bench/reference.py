"""Float64 references, in plain PyTorch. They share nothing with the kernels."""

import torch


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    """‖result - reference‖ / ‖reference‖. NaN if the result holds one."""
    difference = float((result.double() - reference).norm())
    return difference and difference / max(float(reference.norm()), 1e-300)


def mamba_step(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One token: the output and the new state, for `state` of `[..., heads, head_dim, dstate]`."""
    x, dt = x.double(), dt.double()
    if dt_bias is not None:
        dt = dt + dt_bias.double()
    if dt_softplus:
        dt = torch.logaddexp(dt, torch.zeros_like(dt))
    if dt_limit is not None:
        dt = dt.clamp(*dt_limit)
    heads_per_group = x.shape[-2] // B.shape[-2]
    B, C = (v.double().repeat_interleave(heads_per_group, -2).unsqueeze(-2) for v in (B, C))
    state = state.double() * torch.exp(A.double() * dt[..., None]) + (dt * x)[..., None] * B
    y = (state * C).sum(-1)
    if D is not None:
        y = y + D.double() * x
    if z is not None:
        y = y * z.double() * torch.sigmoid(z.double())
    return y, state
