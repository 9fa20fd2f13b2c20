"""Gated DeltaNet and KDA layers."""

from typing import Any

import torch

from plait.integrations.transformers._calls import Arguments
from plait.integrations.transformers._layer import Layer, activation_of
from plait.integrations.transformers._layout import Options, Weights


class DeltaRule(Layer):
    def _described(
        self, kind: str, value_dim: int, key_dim: int, gates: Any, **others: Any
    ) -> tuple[Options, Weights]:
        """`gates` is the module that has A_log and dt_bias."""
        m = self.module
        conv, norm = m._modules["conv1d"], m._modules[self.bypassed[0]]
        options = Options(
            kind, value_dim, key_dim, activation_of(m), norm.variance_epsilon,
            gate_activation=activation_of(norm), **others,
        )  # fmt: skip
        return options, Weights(conv.weight, conv.bias, gates.A_log, gates.dt_bias, norm.weight)


def _joined_qkv(m: Any, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([m.q_proj(x), m.k_proj(x), m.v_proj(x)], -1)


class Qwen3Next(DeltaRule):
    """Projects [q, k, v, z] and [b, a], each for one key head after another."""

    def project(self, hidden_states: torch.Tensor) -> Arguments:
        m, x = self.module, hidden_states
        return {"projection": m.in_proj_qkvz(x), "ba": m.in_proj_ba(x)}

    def describe(self) -> tuple[Options, Weights]:
        m = self.module
        return self._described("delta_rule", m.head_v_dim, m.head_k_dim, m, interleaved=True)


class Qwen3_5(DeltaRule):
    def project(self, hidden_states: torch.Tensor) -> Arguments:
        m, x = self.module, hidden_states
        qkv, z = m.in_proj_qkv(x), m.in_proj_z(x)
        return {"projection": qkv, "z": z, "b": m.in_proj_b(x), "a": m.in_proj_a(x)}

    def describe(self) -> tuple[Options, Weights]:
        m = self.module
        return self._described("delta_rule", m.head_v_dim, m.head_k_dim, m)


class OlmoHybrid(DeltaRule):
    bypassed, out_proj = ("o_norm", "conv1d"), "o_proj"

    def project(self, hidden_states: torch.Tensor) -> Arguments:
        m, x = self.module, hidden_states
        qkv = _joined_qkv(m, x)
        return {"projection": qkv, "z": m.g_proj(x), "b": m.b_proj(x), "a": m.a_proj(x)}

    def describe(self) -> tuple[Options, Weights]:
        m = self.module
        scale = 2.0 if m.allow_neg_eigval else 1.0
        return self._described("delta_rule", m.head_v_dim, m.head_k_dim, m, beta_scale=scale)


class KimiLinear(DeltaRule):
    bypassed, out_proj = ("o_norm", "conv1d", "forget_gate"), "o_proj"

    def project(self, hidden_states: torch.Tensor) -> Arguments:
        m, x = self.module, hidden_states
        z, a = m.g_b_proj(m.g_a_proj(x)), m.forget_gate.f_b_proj(m.forget_gate.f_a_proj(x))
        return {"projection": _joined_qkv(m, x), "z": z, "b": m.b_proj(x), "a": a}

    def describe(self) -> tuple[Options, Weights]:
        size, gate = self.module.head_dim, self.module.forget_gate
        return self._described("kda", size, size, gate, lower_bound=self._lower_bound(gate))

    def dtype(self) -> Any:
        """The convolution's weight may be kept in fp32."""
        return self.module.o_norm.weight.dtype

    def _lower_bound(self, gate: Any) -> Any:
        return None


class Glm5Next(KimiLinear):
    def _lower_bound(self, gate: Any) -> Any:
        return gate.safe_gate_lower_bound


class Bailing(KimiLinear):
    def project(self, hidden_states: torch.Tensor) -> Arguments:
        m, x = self.module, hidden_states
        a = m.forget_gate.f_proj(x)
        return {"projection": _joined_qkv(m, x), "z": m.g_proj(x), "b": m.b_proj(x), "a": a}

    def _lower_bound(self, gate: Any) -> Any:
        return gate.lower_bound if gate.safe_gate else None
