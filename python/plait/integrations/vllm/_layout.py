"""The layers and pools that vLLM gets. It imports no vLLM, so that kernels can be listed without.

Weights are one rank's, and have the model's dtype. Only `A`, `A_log` outside Olmo, and KDA's
`conv_weight` and `dt_bias` are fp32.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

import plait
from plait.integrations._engine import name_of

#: vLLM's null block.
PAD_SLOT = 0
#: Of each part of a page.
ALIGNMENT = 128

_Weights = dict[str, torch.Tensor | None]


def _activation(name: str | None) -> str | None:
    return "silu" if name == "swish" else name


def mamba2_layer(
    weights: _Weights,
    head_dim: int,
    dstate: int,
    *,
    gated: bool = True,
    norm_eps: float = 1e-5,
    activation: str | None = "silu",
) -> plait.Layer:
    """`weights` has conv_weight, conv_bias, A, D, dt_bias and norm_weight.

    Where ranks share a norm group it is not `gated`: the gate and the norm stay vLLM's.
    """
    return plait.Mamba2Layer(
        **(weights if gated else weights | {"norm_weight": None}),  # type: ignore[arg-type]
        head_dim=head_dim,
        dstate=dstate,
        conv_activation=_activation(activation),
        gate_activation="silu" if gated else None,
        norm_eps=norm_eps,
    )


def gated_delta_net_layer(
    weights: _Weights,
    key_dim: int,
    value_dim: int,
    *,
    interleaved: bool = False,
    beta_scale: float = 1.0,
    gate: str = "silu",
    norm_eps: float = 1e-6,
    activation: str | None = "silu",
) -> plait.Layer:
    """`weights` has conv_weight, conv_bias, A_log, dt_bias and norm_weight."""
    return plait.GatedDeltaNetLayer(
        **weights,  # type: ignore[arg-type]
        key_dim=key_dim,
        value_dim=value_dim,
        interleaved=interleaved,
        beta_scale=beta_scale,
        conv_activation=_activation(activation),
        gate_activation=_activation(gate),
        norm_eps=norm_eps,
    )


def kda_layer(
    weights: _Weights,
    head_dim: int,
    dtype: torch.dtype,
    *,
    lower_bound: float | None,
    norm_eps: float = 1e-5,
) -> plait.Layer:
    """`weights` has conv_weight, A_log, dt_bias and norm_weight."""
    return plait.KdaLayer(
        **weights,  # type: ignore[arg-type]
        key_dim=head_dim,
        value_dim=head_dim,
        lower_bound=lower_bound,
        gate_activation="sigmoid",
        norm_eps=norm_eps,
        dtype=name_of(dtype),
    )


def attention_cache(
    pages: torch.Tensor, k_scale: torch.Tensor, v_scale: torch.Tensor
) -> dict[str, Any]:
    """The arguments for `pages` of ``[pages, kv_heads, page_size, 2 * head_dim]``.

    vLLM keeps fp8 as bytes. It has scales for every cache, but applies them to that one alone.
    """
    scales = {}
    if pages.itemsize == 1:
        pages, scales = pages.view(torch.float8_e4m3fn), {"k_scale": k_scale, "v_scale": v_scale}
    k_cache, v_cache = pages.chunk(2, -1)
    return {"k_cache": k_cache, "v_cache": v_cache, "kv_layout": "HND", **scales}


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a layer's slots lie in vLLM's pages.

    With a log, vLLM sees a page as one run of bytes, and so can only copy it whole. Without, the
    page is vLLM's own: a convolution state and a recurrent state, always settled.
    """

    state_format: str
    #: One more than the drafts.
    max_tokens: int = 1
    logged: bool = True
    #: Of stochastic rounding; 0 rounds to the nearest.
    philox_rounds: int = 0

    def _options(self, device: torch.device) -> dict[str, Any]:
        options = {
            "state_format": self.state_format,
            "max_tokens": self.max_tokens,
            "log_length": 16 if self.logged else 0,
            "pad_slot_id": PAD_SLOT,
        }
        if self.philox_rounds:
            seed = torch.randint(2**62, (1,), device=device)
            options |= {"rand_seed": seed, "philox_rounds": self.philox_rounds}
        return options

    def new_pool(self, layer: plait.Layer, slots: int, device: torch.device) -> plait.Pool:
        """One with memory of its own. It needs the same kernels as one over vLLM's pages."""
        return plait.Pool([layer], slots, **self._options(device))

    def _parts(self, layer: plait.Layer) -> dict[str, tuple[torch.Tensor, int, int]]:
        """For each list of a pool: a tensor of no slots, and its bytes' range in a page."""
        empty = plait.Pool([layer], 0, state_format=self.state_format, max_tokens=self.max_tokens)
        parts, start = {}, 0
        for name in ("states", "logs", "conv_states", "state_scales"):
            for like in getattr(empty, name):
                size = like.shape[1:].numel() * like.itemsize
                parts[name] = like, start, start + size
                start += _aligned(size)
        return parts

    def page_bytes(self, layer: plait.Layer) -> int:
        """With a log."""
        return _aligned(max(end for _, _, end in self._parts(layer).values()))

    def pool_over_pages(
        self, layers: Sequence[plait.Layer], pages: Sequence[torch.Tensor]
    ) -> plait.Pool:
        """With a log. Each layer's `pages` are uint8 ``[slots, page_bytes]``."""
        lists: dict[str, Any] = {}
        for name, (like, start, end) in self._parts(layers[0]).items():
            rows = [each[:, start:end].view(like.dtype) for each in pages]
            if name == "conv_states":  # The convolutions are fastest along channels.
                lists[name] = [each.unflatten(1, like.mT.shape[1:]).mT for each in rows]
            else:
                lists[name] = [each.unflatten(1, like.shape[1:]) for each in rows]
        return plait.Pool(layers, **lists, **self._options(pages[0].device))

    def pool_over_states(
        self, layer: plait.Layer, conv_state: torch.Tensor, state: torch.Tensor
    ) -> plait.Pool:
        """Without a log."""
        return plait.Pool(
            [layer], states=[state], conv_states=[conv_state], **self._options(state.device)
        )


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
