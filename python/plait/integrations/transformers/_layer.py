"""The forward that all recurrent layers share: which of plait's calls, on which of the states."""

import abc
from typing import Any

import torch

import plait
from plait._native import instead_of_running, library
from plait.compat._shared import row_offsets, starts_of_runs

#: A layer's part of a transformers cache, a `LinearAttentionLayer`.
Entry = Any
Tensors = tuple[torch.Tensor, ...]

#: A prefill's limit for each sequence.
_MOST_CHECKPOINTS = 256


class Layer(abc.ABC):
    """Stands in for a module's forward. It keeps no tensor, so the module may move or reload."""

    #: Whether the family also zeroes the convolution's output at the padding.
    masks_convolution = False

    def __init__(self, module: torch.nn.Module) -> None:
        self.module: Any = module

    @abc.abstractmethod
    def project(self, hidden_states: torch.Tensor, padding: torch.Tensor | None) -> Tensors:
        """The input projections, each ``[batch, length, width]`` and zero at the padding."""

    @abc.abstractmethod
    def projection_widths(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def empty_states(self, rows: int) -> torch.Tensor:
        """In fp32, and shaped as plait takes them."""

    def swap_order(self, states: torch.Tensor) -> torch.Tensor:
        """Turns transformers' view of recurrent states into plait's, and back."""
        return states

    @abc.abstractmethod
    def step(self, state: torch.Tensor, conv_state: torch.Tensor, projections: Tensors) -> Any:
        """From the projections of one token to the output projection's input."""

    @abc.abstractmethod
    def split(self, projections: Tensors) -> Tensors:
        """The convolution's input, then z, then the recurrence's gates."""

    @abc.abstractmethod
    def scan(self, mixed: torch.Tensor, z: torch.Tensor, gates: Tensors, **options: Any) -> Any:
        """The recurrence over packed tokens. The options are a prefill's offsets and states."""

    @abc.abstractmethod
    def normalise(self, y: torch.Tensor, z: torch.Tensor) -> Any: ...

    def forward(
        self,
        hidden_states: torch.Tensor,
        cache: Any = None,
        attention_mask: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if torch.is_grad_enabled():
            self._refuse_gradients(hidden_states)
        batch, length, _ = hidden_states.shape
        cache = kwargs.get("cache_params", cache)
        entry: Entry = None if cache is None else self._entry(cache, batch)
        offsets = _packed_offsets(kwargs, entry)
        padding = None if attention_mask is None else (attention_mask == 0)[..., None]
        projections = self.project(hidden_states, padding)

        resumed = entry is not None and entry.has_previous_state[0]
        if resumed and length == 1 and padding is None and not entry.record_past:
            state = self.swap_order(entry.recurrent_states[0])
            y = self.step(state, entry.conv_states[0], projections)
            entry.increase_count(0)
        else:
            if offsets is None and batch > 1:
                offsets = row_offsets(batch, length, hidden_states)
            y = self._prefill(projections, padding, entry, offsets)
        return self.module.out_proj(y)

    def check(self, target: str | None = None) -> tuple[str, ...]:
        """Raises what plait would say to this layer's calls, or returns their plans' notes."""
        module = self.module
        weight = module.conv1d.weight
        if weight.device.type not in ("cpu", "cuda"):
            raise ValueError(f"its weights are on {weight.device}; expected the CPU or a CUDA GPU")
        norm = type(module.norm).__name__
        if not norm.endswith(("RMSNormGated", "Identity")):
            raise ValueError(f"its norm is a {norm}; expected the family's own")

        def projections(length: int) -> Tensors:
            return tuple(weight.new_empty(1, length, width) for width in self.projection_widths())

        state = self.empty_states(1)
        with torch.no_grad(), instead_of_running("explain", target):
            self.step(state, weight.new_empty(1, *weight.shape[::2]), projections(1))
            x, z, *gates = (part.flatten(0, 1) for part in self.split(projections(2)))
            y = self.scan(self._convolution(x), z, tuple(gates), final_states=state)
            notes = plait.Plan(*library.last_plan()).notes
            self.normalise(y, z)
        return tuple(f"in prefill, {note}" for note in notes)

    def filter(self) -> tuple[torch.Tensor, torch.Tensor | None, str]:
        """The convolution's weight, bias and activation."""
        conv, activation = self.module.conv1d, self.module.activation
        return conv.weight.squeeze(1), conv.bias, "silu" if activation == "swish" else activation

    def _refuse_gradients(self, hidden_states: torch.Tensor) -> None:
        if any(tensor.requires_grad for tensor in (hidden_states, *self.module.parameters())):
            raise RuntimeError(
                "gradients are on, and plait computes none; run the model under torch.no_grad(), "
                "or first call plait.integrations.transformers.disable(model)"
            )

    def _entry(self, cache: Any, batch: int) -> Entry:
        entry = cache.layers[self.module.layer_idx]
        if not hasattr(entry, "recurrent_states"):
            raise ValueError(
                f"cache holds a {type(entry).__name__} for layer {self.module.layer_idx}; expected "
                "a recurrent layer's, as in a cache made from this model's config"
            )
        states = entry.recurrent_states[0]
        if states is not None and states.shape[0] != batch:
            raise ValueError(f"cache holds {states.shape[0]} sequences; expected {batch}")
        if entry.record_past and entry.recurrent_states_to_keep >= _MOST_CHECKPOINTS:
            raise ValueError(
                f"cache keeps the states of {entry.recurrent_states_to_keep} draft tokens; "
                f"expected at most {_MOST_CHECKPOINTS - 1}"
            )
        return entry

    def _prefill(
        self,
        projections: Tensors,
        padding: torch.Tensor | None,
        entry: Entry,
        offsets: torch.Tensor | None,
    ) -> Any:
        x, *others = self.split(projections)
        z, *gates = (part.flatten(0, 1) for part in others)
        batch, length, _ = x.shape
        options: dict[str, Any] = {"query_start_loc": offsets}
        if entry is None:
            mixed = self._convolution(x.flatten(0, 1), **options)
        else:
            if entry.has_previous_state[0]:
                options["initial_states"] = self.swap_order(entry.recurrent_states[0])
            elif entry.recurrent_states[0] is None:
                # The cache keeps these strides, which are those that plait's step is fastest on.
                entry.lazy_initialization(
                    recurrent_states=self.swap_order(self.empty_states(batch))
                )
            convolve = self._convolve_and_record if entry.record_past else self._convolve_in_place
            mixed = convolve(x, entry).flatten(0, 1)
            if entry.record_past:
                options |= self._checkpoints(batch, length, entry.recurrent_states_to_keep)
            else:
                options["final_states"] = self.swap_order(entry.recurrent_states[0])
        if padding is not None and self.masks_convolution:
            mixed.masked_fill_(padding.flatten(0, 1), 0)

        y = self.scan(mixed, z, tuple(gates), **options)
        if "checkpoint_states" in options:
            past = self.swap_order(options["checkpoint_states"]).split(batch)
            entry.update_recurrent_state(list(past))
        return self.normalise(y, z).view(batch, length, -1)

    def _convolution(self, x: torch.Tensor, **options: Any) -> Any:
        weight, bias, activation = self.filter()
        return plait.causal_conv1d_prefill(x, weight, bias, activation=activation, **options)

    def _convolve_in_place(self, x: torch.Tensor, entry: Entry) -> Any:
        if entry.conv_states[0] is None:
            width = self.module.conv_kernel_size
            entry.lazy_initialization(conv_states=x.mT, conv_kernel_size=width)
        state = entry.conv_states[0]
        past = state if entry.has_previous_state[0] else None
        mixed = self._convolution(
            x, history=state.shape[2], initial_states=past, final_states=state
        )
        entry.has_previous_state[0] = True
        entry.cumulative_length_linear.add_(x.shape[1])
        return mixed

    def _convolve_and_record(self, x: torch.Tensor, entry: Entry) -> Any:
        """A cache that may be rolled back keeps every input until it is cropped."""
        length, width = x.shape[1], self.module.conv_kernel_size
        inputs = entry.update_conv_state(x.mT, conv_kernel_size=width)
        return self._convolution(inputs.mT[:, 1 - width - length :].contiguous())[:, -length:]

    def _checkpoints(self, batch: int, length: int, drafts: int) -> dict[str, torch.Tensor]:
        """Asks for the state after each of the last `drafts` tokens, and after the one before."""
        count = min(drafts + 1, length)
        pool = self.empty_states(count * batch)
        offsets = torch.arange(length - count + 1, length + 1, device=pool.device)
        slots = torch.arange(count * batch, device=pool.device)
        return {
            "checkpoint_offsets": offsets.expand(batch, count),
            "checkpoint_indices": slots.view(count, batch).T,
            "checkpoint_states": pool,
        }


def _packed_offsets(kwargs: dict[str, Any], entry: Entry) -> Any:
    """The offsets of sequences that the caller packed into one row, if it did."""
    offsets, ids = kwargs.get("cu_seq_lens_q"), kwargs.get("seq_idx")
    if offsets is None and ids is None:
        return None
    if entry is not None:
        raise ValueError(
            f"{'seq_idx' if offsets is None else 'cu_seq_lens_q'} came with a cache, which has "
            "one state for each row; expected use_cache=False"
        )
    return starts_of_runs(ids) if offsets is None else offsets
