"""Tells which tokens belong to which text, given pads, and texts that are packed into one row."""

import inspect
from typing import Any

import torch

from plait.compat._shared import row_offsets, starts_of_runs

#: Under this keyword `TextsHook` gives the layers each row's slot in a step, which is -1 at a pad.
SLOTS = "plait_slots"

_RESTART = (
    "position_ids start again within a row, as if it held several texts, but transformers does not "
    "show them to recurrent layers; expected a row for each text, or cu_seq_lens_q too"
)


class TextsHook:
    """Runs before the module that holds the layers, and reads what that would not pass on to them:
    the positions, and the mask of a single token."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.names = tuple(inspect.signature(module.forward).parameters)

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        if tokens is None or tokens.ndim < 2:
            return None
        length, mask = tokens.shape[1], given.get("attention_mask")
        if isinstance(mask, dict):
            mask = mask.get("linear_attention")
        real = mask[:, -length:] != 0 if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None
        if length == 1 and real is not None:
            return args, kwargs | {SLOTS: slots_of(real)}
        marked = given.get("cu_seq_lens_q") is not None or given.get("seq_idx") is not None
        if length > 1 and given.get("position_ids") is not None and not marked:
            _refuse_restarts(given["position_ids"], real)
        return None


def slots_of(real: torch.Tensor) -> torch.Tensor:
    return torch.where(real[:, 0], torch.arange(len(real), device=real.device), -1)


def _refuse_restarts(positions: torch.Tensor, real: torch.Tensor | None) -> None:
    """Keeping such texts apart would not do: with a cache or a mask, attention mixes them too."""
    if positions.ndim == 3 and len(positions) in (1, 4):  # The others are an image's axes.
        positions = positions[0]
    if positions.ndim != 2:
        return
    if real is not None:
        real = real.to(positions.device)
        positions = torch.where(real, positions, -1)
    again = positions[:, 1:] <= positions.cummax(1).values[:, :-1]
    found = (again if real is None else again & real[:, 1:]).any()
    if torch.compiler.is_compiling() or (
        found.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        torch._assert_async(~found, _RESTART)
    elif found:
        raise ValueError(_RESTART)


def packed_offsets(kwargs: dict[str, Any], cached: bool) -> Any:
    """The offsets of texts that the caller packed into one row, if it did."""
    offsets, ids = kwargs.get("cu_seq_lens_q"), kwargs.get("seq_idx")
    if offsets is None and ids is None:
        return None
    if cached:
        raise ValueError(
            f"{'seq_idx' if offsets is None else 'cu_seq_lens_q'} came with a cache, which has "
            "one state for each row; expected use_cache=False"
        )
    return starts_of_runs(ids) if offsets is None else offsets


class Packing:
    """Lays a batch's texts end to end for a prefill. Pads go behind them all, where no text has
    them, so no shape depends on the mask and nothing waits for the GPU."""

    def __init__(
        self, like: torch.Tensor, real: torch.Tensor | None, offsets: torch.Tensor | None
    ) -> None:
        self.shape = batch, length = like.shape[:2]
        if offsets is None and (batch > 1 or real is not None):
            offsets = row_offsets(batch, length, like)
        self.offsets, self.real = offsets, real
        if real is not None and offsets is not None:
            flat = real.flatten()
            before = torch.nn.functional.pad(flat.cumsum(0), (1, 0))
            self.places = torch.where(flat, before[:-1], len(flat) - (~flat).cumsum(0))
            self.offsets = before[offsets.clamp(0, len(flat))]

    def pack(self, rows: torch.Tensor) -> torch.Tensor:
        rows = rows.flatten(0, 1)
        if self.real is None:
            return rows
        return torch.empty_like(rows).index_copy_(0, self.places, rows)

    def unpack(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.real is not None:
            tokens = tokens.index_select(0, self.places).masked_fill_(~self.real.view(-1, 1), 0)
        return tokens.view(*self.shape, tokens.shape[1])
