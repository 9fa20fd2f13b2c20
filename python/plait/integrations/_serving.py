"""One rank's share of a recurrent layer, in the form that both serving engines call."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch

import plait
from plait.compat._shared import STEP_TOKENS

_announced: set[tuple[str, str]] = set()


def refuse_options(variable: str, draft_tokens: int, options: dict[str, object]) -> None:
    """Raises if the engine was started with one of `options`, or verifies too many tokens."""
    for name, given in options.items():
        if given:
            raise ValueError(
                f"plait's plug-in cannot serve {name}. Change that, or unset {variable}."
            )
    if draft_tokens > STEP_TOKENS:
        raise ValueError(
            f"a speculative step has {draft_tokens} tokens; plait takes at most {STEP_TOKENS}. "
            f"Draft fewer, or unset {variable}."
        )


def random_rounding(beside: torch.Tensor, rounds: int) -> dict[str, Any]:
    """A step's options for the engines' stochastic rounding. Their 0 rounds means the default."""
    seed = torch.randint(2**62, (1,), device=beside.device)
    return {"rand_seed": seed, "philox_rounds": rounds or 10}


def _has_pdl(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@dataclasses.dataclass
class Norm:
    weight: torch.Tensor
    eps: float
    group_size: int
    activation: str = "silu"


@dataclasses.dataclass
class _Layer:
    """Methods take an operation's options for slots, drafts and checkpoints, and write `out`."""

    logger: logging.Logger
    #: ``[slots, channels, columns]``
    conv_state: torch.Tensor
    state: torch.Tensor
    conv_weight: torch.Tensor
    conv_bias: torch.Tensor | None
    activation: str | None

    def __post_init__(self) -> None:
        if self.activation == "swish":
            self.activation = "silu"

    def _run(self, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Runs `op`. Each kind of work is logged the first time, with its plan."""
        if (
            not torch.compiler.is_compiling()
            and (key := (op.__name__, _work(options))) not in _announced
        ):
            plan = plait.explain(op, *args, **options)
            _announced.add(key)
            self.logger.info(
                "plait %s takes %s: %s, %s on %s", plait.__version__, key[1], op.__name__,
                plan.algorithm, plan.target,
            )  # fmt: skip
            for note in plan.notes:
                self.logger.warning("plait's %s is off its fastest path: %s", op.__name__, note)
        return op(*args, **options)

    def _convolve(self, x: torch.Tensor, options: dict[str, Any]) -> Any:
        return self._run(
            plait.causal_conv1d_prefill, x, self.conv_weight, self.conv_bias,
            activation=self.activation, initial_states=self.conv_state,
            final_states=self.conv_state, **options,
        )  # fmt: skip


def _work(options: dict[str, Any]) -> str:
    if "query_start_loc" in options:
        return "prefill with checkpoints" if "checkpoint_offsets" in options else "prefill"
    if options.get("retrieve_parent_token") is not None:
        return "draft trees"
    drafts = options.get("cu_seqlens") is not None or "cache_steps" in options
    return "drafts" if drafts else "decode"


@dataclasses.dataclass
class Mamba2(_Layer):
    """`projection` holds z, x, B, C and dt. Without a `norm`, gating is left to the caller too."""

    A: torch.Tensor
    D: torch.Tensor
    dt_bias: torch.Tensor
    norm: Norm | None = None

    def step(self, projection: torch.Tensor, out: torch.Tensor, **options: Any) -> None:
        if norm := self.norm:
            options.update(
                norm_weight=norm.weight, norm_eps=norm.eps, norm_group_size=norm.group_size
            )
        else:
            projection = projection[..., out.shape[-1] :]
        self._run(
            plait.mamba2_layer_step, self.state, self.conv_state, projection, self.conv_weight,
            self.conv_bias, self.A, D=self.D, dt_bias=self.dt_bias, dt_softplus=True,
            conv_activation=self.activation, out=out, enable_pdl=_has_pdl(out.device), **options,
        )  # fmt: skip

    def prefill(self, projection: torch.Tensor, out: torch.Tensor, **options: Any) -> None:
        _, heads, head_dim, dstate = self.state.shape
        width, channels = heads * head_dim, self.conv_state.shape[1]
        z, xBC, dt = projection.split_with_sizes([width, channels, heads], -1)
        xBC = self._convolve(xBC, options)
        B, C = xBC[:, width:].unflatten(1, (2, -1, dstate)).unbind(1)
        self._run(
            plait.ssd_prefill, xBC[:, :width].unflatten(1, (heads, head_dim)), dt, self.A, B, C,
            D=self.D, dt_bias=self.dt_bias, dt_softplus=True, initial_states=self.state,
            final_states=self.state, out=out.unflatten(1, (heads, head_dim)), **options,
        )  # fmt: skip
        if norm := self.norm:
            plait.gated_rms_norm(
                out, norm.weight, z, group_size=norm.group_size, eps=norm.eps, out=out
            )


@dataclasses.dataclass
class DeltaRule(_Layer):
    """`projection` holds q, k and v, and with a `norm` also z."""

    A_log: torch.Tensor
    dt_bias: torch.Tensor
    beta_scale: float = 1.0
    norm: Norm | None = None

    def _gates(self, b: torch.Tensor, a: torch.Tensor) -> dict[str, Any]:
        return {
            "a": a, "A_log": self.A_log, "dt_bias": self.dt_bias, "b": b,
            "beta_scale": self.beta_scale, "use_qk_l2norm": True,
        }  # fmt: skip

    def step(
        self,
        projection: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        out: torch.Tensor,
        **options: Any,
    ) -> None:
        if norm := self.norm:
            options.update(
                norm_weight=norm.weight, norm_eps=norm.eps, gate_activation=norm.activation
            )
        self._run(
            plait.gated_delta_rule_layer_step, self.state, self.conv_state, projection,
            self.conv_weight, self.conv_bias, conv_activation=self.activation, out=out,
            enable_pdl=_has_pdl(out.device), **self._gates(b, a), **options,
        )  # fmt: skip

    def prefill(
        self,
        projection: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        out: torch.Tensor,
        **options: Any,
    ) -> None:
        _, heads, value_dim, key_dim = self.state.shape
        channels = self.conv_state.shape[1]
        qkv, keys = self._convolve(projection[:, :channels], options), channels - heads * value_dim
        q, k = qkv[:, :keys].unflatten(1, (2, -1, key_dim)).unbind(1)
        out = out.unflatten(1, (heads, value_dim))
        self._run(
            plait.gated_delta_rule_prefill, q, k, qkv[:, keys:].unflatten(1, (heads, value_dim)),
            initial_states=self.state, final_states=self.state, out=out, **self._gates(b, a),
            **options,
        )  # fmt: skip
        if norm := self.norm:
            z = projection[:, channels:].unflatten(1, (heads, value_dim))
            plait.gated_rms_norm(
                out, norm.weight, z, eps=norm.eps, activation=norm.activation,
                norm_before_gate=True, out=out,
            )  # fmt: skip
