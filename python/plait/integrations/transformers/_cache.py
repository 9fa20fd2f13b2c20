"""A layer's part of a transformers cache, which is a `LinearAttentionLayer`."""

from typing import Any

import torch

from plait.integrations.transformers._layout import ORDINARY, Memory

Entry = Any

#: A prefill's limit for each sequence.
_MOST_CHECKPOINTS = 256


def entry_of(cache: Any, layer_idx: int, batch: int, state_format: str) -> Entry:
    entry = cache.layers[layer_idx]
    if not hasattr(entry, "recurrent_states"):
        raise ValueError(
            f"cache holds a {type(entry).__name__} for layer {layer_idx}; expected a recurrent "
            "layer's, as in a cache made from this model's config"
        )
    states = entry.recurrent_states[0]
    if states is not None:
        if states.shape[0] != batch:
            raise ValueError(f"cache holds {states.shape[0]} sequences; expected {batch}")
        if (found := getattr(entry, "plait_state_format", ORDINARY)) != state_format:
            raise ValueError(
                f"cache holds states in {found}; expected {state_format}, the state_format that "
                "enable was last given, or a new cache"
            )
    if entry.record_past and _drafts(entry) >= _MOST_CHECKPOINTS:
        raise ValueError(
            f"cache keeps the states of {_drafts(entry)} draft tokens; "
            f"expected at most {_MOST_CHECKPOINTS - 1}"
        )
    return entry


def _drafts(entry: Entry) -> int:
    """Older releases keep no states to roll back to."""
    return int(getattr(entry, "recurrent_states_to_keep", 0))


def memory_of(entry: Entry) -> Memory:
    return Memory(entry.recurrent_states[0], entry.conv_states[0])


def allocate(entry: Entry, like: Memory, state_format: str) -> None:
    """The entry makes zeros with the same strides."""
    entry.lazy_initialization(conv_states=like.conv_states, recurrent_states=like.states)
    if state_format != ORDINARY:
        entry.plait_state_format = state_format


def advance(entry: Entry, tokens: int) -> None:
    entry.has_previous_state[0] = True
    if hasattr(entry, "cumulative_length_linear"):
        entry.cumulative_length_linear.add_(tokens)


def _zeros_like(states: torch.Tensor, rows: int) -> torch.Tensor:
    """In the same order of axes, since the delta rule's kernels are faster on one of them."""
    if states.stride(-1) == 1:
        return states.new_zeros(rows, *states.shape[1:])
    return states.new_zeros(rows, *states.mT.shape[1:]).mT


class Recording:
    """A prefill for a cache that may be rolled back, which needs the slots after its last tokens.

    `memory` has a batch of slots for each of those tokens. The prefill runs in the last batch, and
    leaves checkpoints in the others.
    """

    def __init__(self, entry: Entry, length: int, real: torch.Tensor | None) -> None:
        self.entry, self.length, self.real = entry, length, real
        self.count = min(_drafts(entry) + 1, length)
        if real is not None:
            self._refuse_pads(real)
        states, conv_states = memory_of(entry)
        self.batch, self.width = len(states), entry.conv_kernel_size[0]
        rows = self.count * self.batch
        self.memory = Memory(
            _zeros_like(states, rows),
            conv_states.new_zeros(rows, conv_states.shape[1], self.width),
        )
        if entry.has_previous_state[0]:
            past = conv_states[..., -self.width :]  # After a short prompt, stock keeps fewer.
            self.memory.states[-self.batch :] = states
            self.memory.conv_states[-self.batch :, :, self.width - past.shape[2] :] = past

    def _refuse_pads(self, real: torch.Tensor) -> None:
        """`crop` moves every row's convolution back by as many inputs, and a pad is none."""
        late = ~real if self.entry.has_previous_state[0] else ~real & (real.cumsum(1) > 0)
        if late[:, -self.count :].any():
            raise ValueError(
                f"attention_mask has a pad among the last {self.count} tokens, which this cache "
                "may roll back; expected pads there only before a row's first token"
            )

    def arguments(self) -> dict[str, torch.Tensor]:
        device = self.memory.states.device
        slots = torch.arange(self.count * self.batch, device=device).view(self.count, -1)
        if self.count == 1:
            return {}
        if self.real is None:
            offsets = torch.arange(1, self.length + 1, device=device).expand(self.batch, -1)
        else:
            offsets = self.real.cumsum(1)
        return {
            "state_batch_indices": slots[-1],
            "checkpoint_offsets": offsets[:, -self.count : -1],
            "checkpoint_indices": slots[:-1].T,
        }

    def store(self) -> None:
        """The cache keeps the states in a list, and the convolution's inputs in one row."""
        entry, states = self.entry, self.memory.states.split(self.batch)
        first, *later = self.memory.conv_states.split(self.batch)
        inputs = torch.cat([first, *(window[..., -1:] for window in later)], 2)
        if self.count == self.length:  # So that calls in a row can be rolled back together.
            inputs = torch.cat([entry.conv_states[0], inputs[..., -self.length :]], 2)
        entry.conv_states[0] = inputs
        entry.update_recurrent_state(list(states) if later else states[0])
