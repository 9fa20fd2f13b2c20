"""Mamba-2 layers."""

from typing import Any

import torch

from plait.integrations.transformers._calls import Arguments
from plait.integrations.transformers._layer import Layer, activation_of
from plait.integrations.transformers._layout import Options, Weights


class Mamba2(Layer):
    def project(self, hidden_states: torch.Tensor) -> Arguments:
        return {"projection": self.module.in_proj(hidden_states)}

    def describe(self) -> tuple[Options, Weights]:
        m = self.module
        conv, (low, high) = m._modules["conv1d"], m.time_step_limit
        norm_weight, eps, before_gate, group_size = self._norm()
        options = Options(
            "mamba2", m.head_dim, m.ssm_state_size, activation_of(m), eps, before_gate, group_size,
            dt_min=low, dt_max=high,
        )  # fmt: skip
        return options, Weights(conv.weight, conv.bias, m.A_log, m.dt_bias, norm_weight, m.D)

    def _norm(self) -> tuple[Any, float, bool, int | None]:
        """Its weight and eps, whether it comes before the gate, and the size of its groups."""
        norm = self.module._modules["norm"]
        # In older releases some families' norms have no groups.
        size = getattr(norm, "group_size", self.module.intermediate_size)
        return norm.weight, norm.variance_epsilon, False, size


class FalconH1(Mamba2):
    def project(self, hidden_states: torch.Tensor) -> Arguments:
        m = self.module
        projection = m.in_proj(hidden_states * m.ssm_in_multiplier)
        return {"projection": (projection * m.mup_vector).to(projection.dtype)}

    def _norm(self) -> tuple[Any, float, bool, int | None]:
        m = self.module
        if not m.mamba_rms_norm:
            return None, 1e-6, False, None
        norm = m.norm
        size = m.intermediate_size // norm.n_groups
        return norm.weight, norm.variance_epsilon, norm.norm_before_gate, size
