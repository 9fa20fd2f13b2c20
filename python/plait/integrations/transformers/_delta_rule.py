"""Gated DeltaNet layers."""

import abc
from typing import Any

import torch

import plait
from plait.integrations.transformers._layer import Layer, Tensors


class GatedDeltaNet(Layer):
    @abc.abstractmethod
    def _in_projs(self) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def _step_inputs(self, *projections: torch.Tensor) -> dict[str, Any]: ...

    def project(self, hidden_states: torch.Tensor, padding: torch.Tensor | None) -> Tensors:
        if padding is not None:
            hidden_states = hidden_states.masked_fill(padding, 0)
        return tuple(in_proj(hidden_states) for in_proj in self._in_projs())

    def empty_states(self, rows: int) -> torch.Tensor:
        m = self.module
        shape = (rows, m.num_v_heads, m.head_v_dim, m.head_k_dim)
        return torch.empty(shape, dtype=torch.float32, device=m.A_log.device)

    def swap_order(self, states: torch.Tensor) -> torch.Tensor:
        return states.mT

    def step(self, state: torch.Tensor, conv_state: torch.Tensor, projections: Tensors) -> Any:
        weight, bias, activation = self.filter()
        norm = self.module.norm
        return plait.gated_delta_rule_layer_step(
            state, conv_state, conv_weight=weight, conv_bias=bias,
            conv_activation=activation, conv_history=conv_state.shape[2],
            norm_weight=norm.weight, norm_eps=norm.variance_epsilon,
            gate_activation=norm.activation,
            **self._step_inputs(*(part.squeeze(1) for part in projections)), **self._constants(),
        ).unsqueeze(1)  # fmt: skip

    def scan(self, mixed: torch.Tensor, z: torch.Tensor, gates: Tensors, **options: Any) -> Any:
        m = self.module
        q, k = mixed[:, : 2 * m.key_dim].unflatten(1, (2, m.num_k_heads, m.head_k_dim)).unbind(1)
        v = mixed[:, 2 * m.key_dim :].unflatten(1, (m.num_v_heads, m.head_v_dim))
        b, a = gates
        return plait.gated_delta_rule_prefill(q, k, v, a=a, b=b, **self._constants(), **options)

    def normalise(self, y: torch.Tensor, z: torch.Tensor) -> Any:
        norm, size = self.module.norm, self.module.head_v_dim
        # A row of z may hold several heads; taking it as it lies saves a copy.
        y, weight = y.view(z.shape), norm.weight.repeat(z.shape[2] // size)
        return plait.gated_rms_norm(
            y, weight, z, group_size=size, eps=norm.variance_epsilon, activation=norm.activation,
            norm_before_gate=True, out=y,
        )  # fmt: skip

    def _constants(self) -> dict[str, Any]:
        return {"A_log": self.module.A_log, "dt_bias": self.module.dt_bias, "use_qk_l2norm": True}


class Qwen3Next(GatedDeltaNet):
    """Projects [q, k, v, z] and [b, a], each for one key head after another."""

    def projection_widths(self) -> tuple[int, ...]:
        m = self.module
        return m.conv_dim + m.value_dim, 2 * m.num_v_heads

    def split(self, projections: Tensors) -> Tensors:
        m = self.module
        qkvz, ba = (part.unflatten(2, (m.num_k_heads, -1)) for part in projections)
        values = m.value_dim // m.num_k_heads
        q, k, v, z = qkvz.split([m.head_k_dim, m.head_k_dim, values, values], 3)
        x = qkvz.new_empty(*qkvz.shape[:2], m.conv_dim)
        places = x.split([m.key_dim, m.key_dim, m.value_dim], 2)
        for place, part in zip(places, (q, k, v), strict=True):
            place.view(part.shape).copy_(part)
        b, a = (gate.flatten(2) for gate in ba.chunk(2, 3))
        return x, z, b, a

    def _in_projs(self) -> tuple[Any, ...]:
        return self.module.in_proj_qkvz, self.module.in_proj_ba

    def _step_inputs(self, *projections: torch.Tensor) -> dict[str, Any]:
        qkvz, ba = projections
        return {"projection": qkvz, "ba": ba, "interleaved": True}


class Qwen3_5(GatedDeltaNet):
    """Projects [q, k, v], z, b and a."""

    def projection_widths(self) -> tuple[int, ...]:
        m = self.module
        return m.conv_dim, m.value_dim, m.num_v_heads, m.num_v_heads

    def split(self, projections: Tensors) -> Tensors:
        x, z, b, a = projections
        return x, z.unflatten(2, (self.module.num_v_heads, -1)), b, a

    def _in_projs(self) -> tuple[Any, ...]:
        m = self.module
        return m.in_proj_qkv, m.in_proj_z, m.in_proj_b, m.in_proj_a

    def _step_inputs(self, *projections: torch.Tensor) -> dict[str, Any]:
        qkv, z, b, a = projections
        return {"projection": qkv, "z": z, "b": b, "a": a}
