"""A hybrid stack with random weights, for serving.py. Every call of plait is in this file."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

import plait
from plait.bench.configs import Model
from plait.bench.shapes import CACHE_DTYPES, DTYPES, DeltaRuleShape, Mamba2Shape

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
    accepted: Tensor | None = None  #: with drafts, how many of the last step's tokens were kept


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

    def __post_init__(self) -> None:
        self.dtype = torch_dtype(self.model.dtype)
        self.generator = torch.Generator(self.device).manual_seed(0)

    def zeros(self, *shape: int, dtype: str | None = None) -> Tensor:
        return torch.zeros(shape, dtype=torch_dtype(dtype or self.model.dtype), device=self.device)

    def normal(self, *shape: int, mean: float = 0, std: float = 1) -> Tensor:
        return self.zeros(*shape).normal_(mean, std, generator=self.generator)

    def matrix(self, *shape: int) -> Tensor:
        return self.normal(*shape, std=shape[-1] ** -0.5)


class Recurrent(abc.ABC):
    """What Mamba-2 and Gated DeltaNet layers share: weights, pools, and how they use the pools."""

    #: Safe: the batch is in place before a pass starts, and no other layer has these pools.
    dependent_launch = True

    def __init__(
        self, setup: Setup, one_state: tuple[int, int, int], groups: int, gates: int
    ) -> None:
        model = self.model = setup.model
        self.width, self.channels = one_state[0] * one_state[1], model.recurrence.conv_channels
        self.in_proj = setup.matrix(self.width + self.channels + gates, model.hidden_size)
        self.out_proj = setup.matrix(model.hidden_size, self.width)
        self.conv_weight = setup.matrix(self.channels, model.conv_width)
        self.conv_bias = setup.normal(self.channels, std=0.2) if model.conv_bias else None

        self.state = setup.zeros(setup.slots, *one_state, dtype=model.state)
        # A step keeps all its drafts' inputs, since only the next one knows which were accepted.
        columns = model.conv_width - 1 + setup.drafts
        self.conv_state = setup.zeros(setup.slots, columns, self.channels).mT
        log_shape = plait.log_shape(
            model.log_kind, *one_state, groups, setup.dtype,
            length=16 if setup.drafts else 8,
        )  # fmt: skip
        self.log = setup.zeros(setup.slots, *log_shape)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        mix = self.decode if batch.offsets is None else self.prefill
        return linear(mix(linear(x, self.in_proj), batch), self.out_proj)

    @abc.abstractmethod
    def decode(self, projection: Tensor, batch: Batch) -> Tensor:
        """The convolution, the recurrence and the gated norm, in one call."""

    @abc.abstractmethod
    def prefill(self, projection: Tensor, batch: Batch) -> Tensor:
        """The same, in three."""

    def step_options(self, batch: Batch) -> dict[str, Any]:
        return {
            "norm_eps": EPS,
            "norm_before_gate": self.model.norm_before_gate,
            "gate_activation": self.model.gate_activation,
            "state_batch_indices": batch.slots,
            "pad_slot_id": PAD_SLOT,
            # Tokens go to the log, and the next step drops the drafts that were rejected.
            "log": self.log,
            "num_accepted_tokens": batch.accepted,
            "enable_pdl": self.dependent_launch,
            "early_state_load": self.dependent_launch,
        }

    def in_place(self, pool: Tensor, batch: Batch) -> dict[str, Any]:
        return {
            "query_start_loc": batch.offsets,
            "initial_states": pool,
            "final_states": pool,
            "state_batch_indices": batch.slots,
            "pad_slot_id": PAD_SLOT,
        }

    def start_prefill(self, x: Tensor, batch: Batch) -> Tensor:
        """Clears what a new request's slot still holds of the last one, and convolves."""
        plait.reset_states(
            self.state, self.conv_state, batch.slots, batch.resumed,
            pad_slot_id=PAD_SLOT, log=self.log,
        )  # fmt: skip
        convolved: Tensor = plait.causal_conv1d_prefill(
            x, self.conv_weight, self.conv_bias, activation="silu",
            **self.in_place(self.conv_state, batch),
        )  # fmt: skip
        return convolved


class Mamba2(Recurrent):
    """The projection holds z, x, B, C and dt."""

    def __init__(self, setup: Setup) -> None:
        assert isinstance(setup.model.recurrence, Mamba2Shape)
        heads, head_dim, dstate, groups = self.shape = setup.model.recurrence
        super().__init__(setup, (heads, head_dim, dstate), groups, gates=heads)
        self.A, self.D = -setup.normal(heads).float().exp(), setup.normal(heads)
        self.dt_bias = setup.normal(heads, mean=-3)
        self.norm_weight = setup.normal(self.width, mean=1, std=0.2) if setup.model.normed else None

    def split(self, projection: Tensor) -> tuple[Tensor, ...]:
        return tuple(projection.split([self.width, self.channels, self.shape.heads], -1))

    def x_B_C(self, convolved: Tensor) -> tuple[Tensor, ...]:
        B_C = convolved[:, self.width :].unflatten(1, (2, self.shape.groups, -1))
        return convolved[:, : self.width].unflatten(1, self.shape[:2]), *B_C.unbind(1)

    def decode(self, projection: Tensor, batch: Batch) -> Tensor:
        y: Tensor = plait.mamba2_layer_step(
            self.state, self.conv_state, projection, self.conv_weight, self.conv_bias, self.A,
            D=self.D, dt_bias=self.dt_bias, dt_softplus=True, norm_weight=self.norm_weight,
            **self.step_options(batch),
        )  # fmt: skip
        return y

    def prefill(self, projection: Tensor, batch: Batch) -> Tensor:
        z, x_B_C, dt = self.split(projection)
        x, B, C = self.x_B_C(self.start_prefill(x_B_C, batch))
        y: Tensor = plait.ssd_prefill(
            x, dt, self.A, B, C, D=self.D, dt_bias=self.dt_bias, dt_softplus=True,
            z=z.view_as(x) if self.norm_weight is None else None,
            **self.in_place(self.state, batch),
        ).flatten(1)  # fmt: skip
        if self.norm_weight is not None:
            plait.gated_rms_norm(
                y, self.norm_weight, z, group_size=self.width // self.shape.groups, eps=EPS,
                norm_before_gate=self.model.norm_before_gate, out=y,
            )  # fmt: skip
        return y


class GatedDeltaNet(Recurrent):
    """The projection holds q, k, v, z, b and a."""

    def __init__(self, setup: Setup) -> None:
        assert isinstance(setup.model.recurrence, DeltaRuleShape)
        key_heads, heads, key_dim, value_dim = self.shape = setup.model.recurrence
        decays = (heads, key_dim) if setup.model.per_channel else (heads,)  # KDA has more.
        self.A_log, self.dt_bias = setup.normal(heads).float(), setup.normal(*decays, mean=-3)
        self.gate_widths = [heads, self.dt_bias.numel()]
        super().__init__(setup, (heads, value_dim, key_dim), key_heads, sum(self.gate_widths))
        self.norm_weight = setup.normal(value_dim, mean=1, std=0.2)

    def split(self, projection: Tensor) -> tuple[Tensor, ...]:
        return tuple(projection.split([self.channels, self.width, *self.gate_widths], -1))

    def q_k_v(self, convolved: Tensor) -> tuple[Tensor, ...]:
        q_k = convolved[:, : -self.width].unflatten(1, (2, self.shape.key_heads, -1))
        return *q_k.unbind(1), convolved[:, -self.width :].unflatten(1, (-1, self.shape.value_dim))

    def gates(self, projection: Tensor) -> dict[str, Any]:
        *_, b, a = self.split(projection)
        return {
            "a": a.unflatten(-1, self.dt_bias.shape),
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "lower_bound": self.model.lower_bound,
            "b": b,
            "use_qk_l2norm": True,
        }

    def decode(self, projection: Tensor, batch: Batch) -> Tensor:
        y: Tensor = plait.gated_delta_rule_layer_step(
            self.state, self.conv_state, projection[..., : self.channels + self.width],
            self.conv_weight, self.conv_bias, norm_weight=self.norm_weight,
            **self.gates(projection), **self.step_options(batch),
        )  # fmt: skip
        return y

    def prefill(self, projection: Tensor, batch: Batch) -> Tensor:
        q_k_v, z, _, _ = self.split(projection)
        q, k, v = self.q_k_v(self.start_prefill(q_k_v, batch))
        y: Tensor = plait.gated_delta_rule_prefill(
            q, k, v, **self.gates(projection), **self.in_place(self.state, batch)
        )
        plait.gated_rms_norm(
            y, self.norm_weight, z.view_as(y), eps=EPS, norm_before_gate=True,
            activation=self.model.gate_activation, out=y,
        )  # fmt: skip
        return y.flatten(1)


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
