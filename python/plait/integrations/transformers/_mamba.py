"""Mamba-2 layers."""

from typing import Any

import torch

import plait
from plait.integrations.transformers._layer import Layer, Tensors


class Mamba2(Layer):
    masks_convolution = True

    def project(self, hidden_states: torch.Tensor, padding: torch.Tensor | None) -> Tensors:
        projection = self._in_proj(hidden_states)
        # Masking the input instead would leave the projection's bias in the convolution's window.
        return (projection if padding is None else projection.masked_fill(padding, 0),)

    def projection_widths(self) -> tuple[int, ...]:
        m = self.module
        return (m.intermediate_size + m.conv_dim + m.num_heads,)

    def empty_states(self, rows: int) -> torch.Tensor:
        m = self.module
        shape = (rows, m.num_heads, m.head_dim, m.ssm_state_size)
        return torch.empty(shape, dtype=torch.float32, device=m.A_log.device)

    def step(self, state: torch.Tensor, conv_state: torch.Tensor, projections: Tensors) -> Any:
        weight, bias, activation = self.filter()
        return plait.mamba2_layer_step(
            state, conv_state, projections[0].squeeze(1), weight, bias,
            conv_activation=activation, conv_history=conv_state.shape[2],
            **self._constants(), **self._norm(),
        ).unsqueeze(1)  # fmt: skip

    def split(self, projections: Tensors) -> Tensors:
        m = self.module
        z, x, dt = projections[0].split([m.intermediate_size, m.conv_dim, m.num_heads], -1)
        return x, z, dt

    def scan(self, mixed: torch.Tensor, z: torch.Tensor, gates: Tensors, **options: Any) -> Any:
        m = self.module
        heads, groups = (m.num_heads, m.head_dim), (2, m.n_groups, m.ssm_state_size)
        x = mixed[:, : m.intermediate_size].unflatten(1, heads)
        B, C = mixed[:, m.intermediate_size :].unflatten(1, groups).unbind(1)
        gate = None if self._norm() else z.unflatten(1, heads)
        return plait.ssd_prefill(x, gates[0], B=B, C=C, z=gate, **self._constants(), **options)

    def normalise(self, y: torch.Tensor, z: torch.Tensor) -> Any:
        y, norm = y.flatten(1), self._norm()
        if not norm:
            return y
        return plait.gated_rms_norm(
            y, norm["norm_weight"], z, group_size=norm["norm_group_size"], eps=norm["norm_eps"],
            norm_before_gate=norm["norm_before_gate"], out=y,
        )  # fmt: skip

    def _in_proj(self, hidden_states: torch.Tensor) -> Any:
        return self.module.in_proj(hidden_states)

    def _constants(self) -> dict[str, Any]:
        m = self.module
        low, high = m.time_step_limit
        return {
            "A": m.A_log.float().exp().neg_(),
            "D": m.D,
            "dt_bias": m.dt_bias,
            "dt_softplus": True,
            "dt_limit": (low, high),
        }

    def _norm(self) -> dict[str, Any]:
        """The step's options for the norm. With none, the output is only gated."""
        norm = self.module.norm
        return {
            "norm_weight": norm.weight,
            "norm_eps": norm.variance_epsilon,
            "norm_group_size": norm.group_size,
            "norm_before_gate": False,
        }


class FalconH1(Mamba2):
    def _in_proj(self, hidden_states: torch.Tensor) -> Any:
        m = self.module
        projection = m.in_proj(hidden_states * m.ssm_in_multiplier)
        return (projection * m.mup_vector).to(projection.dtype)

    def _norm(self) -> dict[str, Any]:
        m = self.module
        if not m.mamba_rms_norm:
            return {}
        return {
            "norm_weight": m.norm.weight,
            "norm_eps": m.norm.variance_epsilon,
            "norm_group_size": m.intermediate_size // m.norm.n_groups,
            "norm_before_gate": m.norm.norm_before_gate,
        }
