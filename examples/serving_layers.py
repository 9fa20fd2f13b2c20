"""A hybrid stack with random weights, for serving.py. It makes plait's layers and their pool."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

import plait
from plait.models import Model
from plait.models.shapes import CACHE_DTYPES, DTYPES, DeltaRuleShape, Mamba2Shape

#: No request has this slot, so rows that only pad a batch can name it.
PAD_SLOT = 0
PAGE_SIZE = 64
EPS = 1e-5


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, (DTYPES | CACHE_DTYPES)[name])
    return dtype


@dataclasses.dataclass
class Batch:
    """What a pass needs to know of its requests. A prefill has `offsets` and `resumed`."""

    tokens: Tensor  #: [tokens] for a prefill, and [requests, 1 + drafts] for a decode
    slots: Tensor
    pages: Tensor  #: [requests, columns]
    lengths: Tensor  #: with these tokens
    offsets: Tensor | None = None
    resumed: Tensor | None = None  #: whether the slot holds the request's earlier tokens


@dataclasses.dataclass
class Setup:
    """The model, the sizes of its pools, and a source of tensors."""

    model: Model
    device: torch.device
    slots: int
    pages: int
    drafts: int = 0
    cache: str | None = None  #: a key of CACHE_DTYPES; by default the weights' dtype
    mlp_width: int = 256
    state_format: str | None = None  #: as a pool names it; by default the model's dtype for states
    log_length: int = 16

    def __post_init__(self) -> None:
        self.dtype = torch_dtype(self.model.dtype)
        self.generator = torch.Generator(self.device).manual_seed(0)

    def zeros(self, *shape: int, dtype: str | None = None) -> Tensor:
        return torch.zeros(shape, dtype=torch_dtype(dtype or self.model.dtype), device=self.device)

    def normal(self, *shape: int, mean: float = 0, std: float = 1) -> Tensor:
        return self.zeros(*shape).normal_(mean, std, generator=self.generator)

    def matrix(self, *shape: int) -> Tensor:
        return self.normal(*shape, std=shape[-1] ** -0.5)


class Recurrent:
    """One of plait's layers between two projections."""

    layer: plait.Layer
    pool: plait.Pool  #: The stack makes one for all its layers.
    #: Safe: the batch and the slots are in place before a pass starts.
    dependent_launch = True

    def __init__(self, setup: Setup, width: int, gates: int) -> None:
        model = self.model = setup.model
        self.width, self.channels = width, model.recurrence.conv_channels
        self.in_proj = setup.matrix(width + self.channels + gates, model.hidden_size)
        self.out_proj = setup.matrix(model.hidden_size, width)
        self.conv_weight = setup.matrix(self.channels, model.conv_width)
        self.conv_bias = setup.normal(self.channels, std=0.2) if model.conv_bias else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return linear(self.mix(linear(x, self.in_proj), batch), self.out_proj)

    def inputs(self, projection: Tensor) -> tuple[Tensor, dict[str, Any]]:
        return projection, {}

    def mix(self, projection: Tensor, batch: Batch) -> Any:
        projection, gates = self.inputs(projection)
        if batch.offsets is None:
            return self.layer.step(
                self.pool, projection, batch.slots, **gates,
                enable_pdl=self.dependent_launch, early_state_load=self.dependent_launch,
            )  # fmt: skip
        return self.layer.prefill(
            self.pool, projection, batch.slots, **gates,
            query_start_loc=batch.offsets, has_initial_state=batch.resumed,
        )  # fmt: skip


class Mamba2(Recurrent):
    """The projection holds z, x, B, C and dt."""

    def __init__(self, setup: Setup) -> None:
        model = setup.model
        assert isinstance(model.recurrence, Mamba2Shape)
        heads, head_dim, dstate, _ = self.shape = model.recurrence
        super().__init__(setup, heads * head_dim, gates=heads)
        self.A, self.D = -setup.normal(heads).float().exp(), setup.normal(heads)
        self.dt_bias = setup.normal(heads, mean=-3)
        self.norm_weight = setup.normal(self.width, mean=1, std=0.2) if model.normed else None
        self.layer = plait.Mamba2Layer(
            self.conv_weight, self.A, conv_bias=self.conv_bias, head_dim=head_dim, dstate=dstate,
            D=self.D, dt_bias=self.dt_bias, norm_weight=self.norm_weight, norm_eps=EPS,
            norm_before_gate=model.norm_before_gate,
        )  # fmt: skip


class GatedDeltaNet(Recurrent):
    """Or KDA, which has a decay for each key channel. The projection holds q, k, v, z, b and a."""

    def __init__(self, setup: Setup) -> None:
        model = setup.model
        assert isinstance(model.recurrence, DeltaRuleShape)
        _, heads, key_dim, value_dim = self.shape = model.recurrence
        decays = (heads, key_dim) if model.per_channel else (heads,)
        self.A_log, self.dt_bias = setup.normal(heads).float(), setup.normal(*decays, mean=-3)
        self.gate_widths = [heads, self.dt_bias.numel()]
        super().__init__(setup, heads * value_dim, sum(self.gate_widths))
        self.norm_weight = setup.normal(value_dim, mean=1, std=0.2)
        kda = functools.partial(plait.KdaLayer, lower_bound=model.lower_bound)
        self.layer = (kda if model.per_channel else plait.GatedDeltaNetLayer)(
            self.conv_weight, self.A_log, conv_bias=self.conv_bias, key_dim=key_dim,
            value_dim=value_dim, dt_bias=self.dt_bias, norm_weight=self.norm_weight, norm_eps=EPS,
            gate_activation=model.gate_activation,
        )  # fmt: skip

    def inputs(self, projection: Tensor) -> tuple[Tensor, dict[str, Any]]:
        q_k_v_z, b, a = projection.split([self.channels + self.width, *self.gate_widths], -1)
        return q_k_v_z, {"b": b, "a": a}


class Attention:
    def __init__(self, setup: Setup) -> None:
        assert setup.model.attention is not None
        heads, kv_heads, head_dim = self.shape = setup.model.attention
        self.in_proj = setup.matrix((heads + 2 * kv_heads) * head_dim, setup.model.hidden_size)
        self.out_proj = setup.matrix(setup.model.hidden_size, heads * head_dim)
        half = "fp16" if setup.model.dtype == "fp32" else setup.model.dtype  # It takes no fp32.
        self.dtype = torch_dtype(half)
        self.k_cache, self.v_cache = setup.zeros(
            2, setup.pages, PAGE_SIZE, kv_heads, head_dim, dtype=setup.cache or half
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        heads, kv_heads, head_dim = self.shape
        q_k_v = linear(x, self.in_proj).to(self.dtype).unflatten(-1, (-1, head_dim))
        q, k, v = q_k_v.split([heads, kv_heads, kv_heads], -2)
        # Rejected drafts need no undoing: the next step's tokens are written over them.
        plait.append_kv(
            k, v, self.k_cache, self.v_cache, batch.pages, batch.lengths,
            cu_seqlens=batch.offsets, enable_pdl=True,
        )  # fmt: skip
        return linear(self.attend(q, batch).flatten(-2).to(x.dtype), self.out_proj)

    def attend(self, q: Tensor, batch: Batch) -> Tensor:
        y: Tensor = plait.paged_attention(
            q, self.k_cache, self.v_cache, batch.pages, batch.lengths,
            cu_seqlens=batch.offsets, enable_pdl=True,
        )  # fmt: skip
        return y


class Mlp:
    """Stands in for the model's own, or for its experts."""

    def __init__(self, setup: Setup) -> None:
        hidden, width = setup.model.hidden_size, setup.mlp_width
        self.up, self.down = setup.matrix(width, hidden), setup.matrix(hidden, width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return linear(silu(linear(x, self.up)), self.down)


Block = Callable[[Tensor, Batch], Tensor]


class Stack:
    def __init__(self, setup: Setup) -> None:
        model, self.setup = setup.model, setup
        recurrent = Mamba2 if isinstance(model.recurrence, Mamba2Shape) else GatedDeltaNet
        kinds: dict[str, Callable[[Setup], Block]]
        kinds = {"recurrent": recurrent, "attention": Attention, "mlp": Mlp}
        self.embedding = setup.normal(model.vocab_size, model.hidden_size)
        self.blocks = [kinds[kind](setup) for kind in model.blocks]
        self.head = setup.matrix(model.vocab_size, model.hidden_size)
        self.recurrent = [block for block in self.blocks if isinstance(block, Recurrent)]
        self.pool = plait.Pool(
            [block.layer for block in self.recurrent], setup.slots,
            state_format=setup.state_format or DTYPES[model.state], max_tokens=1 + setup.drafts,
            log_length=setup.log_length, pad_slot_id=PAD_SLOT,
        )  # fmt: skip
        for block in self.recurrent:
            block.pool = self.pool

    def copy_page(self, page: int, destination: int) -> None:
        for block in self.blocks:
            if isinstance(block, Attention):
                for cache in (block.k_cache, block.v_cache):
                    cache[destination] = cache[page]

    def __call__(self, batch: Batch) -> Tensor:
        """The logits after each token of a decode, or after each prefill's last."""
        x = self.embedding[batch.tokens]
        for block in self.blocks:
            x = x + block(rms_norm(x, x.shape[-1:], eps=EPS), batch)
        if batch.offsets is not None:
            x = x[batch.offsets[1:] - 1]
        return linear(rms_norm(x, x.shape[-1:], eps=EPS), self.head)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
