"""FlashInfer's checkpoints, which come at an interval, as plait's, which come in a list."""

from typing import Any, NamedTuple

from plait import _delta_rule, _plan
from plait._native import Tensor
from plait.compat import _shared

#: The most that one prefill keeps for a sequence.
_MOST_CHECKPOINTS = 256


class Checkpoints(NamedTuple):
    """One wherever a sequence's position is a multiple of `every`."""

    pool: Tensor
    every: int
    #: Each sequence's first entry in `table`, or without one its first slot.
    starts: Tensor
    table: Tensor | None
    prefix_lens: Tensor | None

    def check(self, sequences: int) -> None:
        if self.starts is None:
            raise ValueError("checkpoint_cu_starts is None; expected one, with state_checkpoints")
        _shared.require_rank("state_checkpoints", self.pool, "slots", "heads", "V", "K")
        _shared.require_indices("checkpoint_cu_starts", self.starts)
        _shared.require_indices("checkpoint_state_indices", self.table)
        _shared.require_indices("prefix_lens", self.prefix_lens)
        _shared.require_rows("prefix_lens", self.prefix_lens, "sequences", sequences)
        if len(self.starts) < sequences:
            raise ValueError(
                f"checkpoint_cu_starts has {len(self.starts)} entries; expected one for each of "
                f"the {sequences} sequences"
            )

    def options(self, lengths: Tensor, count: int, done: Tensor | None = None) -> dict[str, Any]:
        """Up to `count` in the `lengths` tokens that follow each sequence's first `done`."""
        import torch

        ordinals = torch.arange(count, device=lengths.device)
        offsets, slots = (ordinals + 1) * self.every, self.starts[: len(lengths), None] + ordinals
        position = None if self.prefix_lens is None else self.prefix_lens % self.every
        if done is not None:
            position = done if position is None else position + done
            slots = slots + position[:, None] // self.every
        if position is not None:
            offsets = offsets - position[:, None] % self.every
        if (table := self.table) is not None:
            last = len(table) - 1
            slots = table[slots.clamp(0, last)] if last >= 0 else torch.full_like(slots, -1)
        return {
            "checkpoint_states": self.pool,
            "checkpoint_offsets": torch.where(offsets <= lengths[:, None], offsets, 0),
            "checkpoint_indices": slots,
        }


def _check_all_windows(
    by_token: dict[str, Tensor], final: Tensor | None, offsets: Tensor, checkpoints: Checkpoints
) -> None:
    """Refuses what only the last window's call would, by which time others have written."""
    for name, tensor in by_token.items():
        _shared.require_rows(name, tensor, "tokens", len(by_token["v"]))
    if final is not None:
        none = offsets[:0]
        _delta_rule.gated_delta_rule_prefill(
            *(by_token[name][:0] for name in ("q", "k", "v")), query_start_loc=offsets[:1],
            final_states=final, dst_state_batch_indices=none, checkpoint_states=checkpoints.pool,
            checkpoint_offsets=none, checkpoint_indices=none,
        )  # fmt: skip


def _prefill_in_windows(
    by_token: dict[str, Any],
    constants: dict[str, Any],
    states: dict[str, Any],
    offsets: Tensor,
    checkpoints: Checkpoints,
) -> Tensor:
    """Cuts the packed tokens into windows that are too short for more checkpoints than a prefill
    takes. Every sequence's state is carried from window to window, so no length need be known."""
    import torch

    v, initial, final = by_token["v"], states["initial_states"], states["final_states"]
    by_token = {name: tensor for name, tensor in by_token.items() if tensor is not None}
    by_token.setdefault("out", v.new_empty(v.shape))
    _check_all_windows(by_token, final, offsets, checkpoints)

    rows = torch.arange(len(offsets) - 1, device=v.device)
    destinations = rows
    if (sources := states.get("state_batch_indices")) is not None:
        destinations = sources
        slots = len(final if initial is None else initial)
        rows = rows.where((sources >= 0) & (sources < slots), -1)  # A pad stays one.
    # A prefill's final states have the dtype of its checkpoints.
    carried = checkpoints.pool.new_empty(len(rows), *checkpoints.pool.shape[1:])
    first_reads = {
        "initial_states": initial,
        "state_batch_indices": rows if initial is None else sources,
        "has_initial_state": states.get("has_initial_state"),
    }
    destinations = states.get("dst_state_batch_indices", destinations)
    last_writes = {"final_states": final, "dst_state_batch_indices": destinations}
    if final is None:
        last_writes = {}
    reads = {"initial_states": carried, "state_batch_indices": rows}
    writes = {"final_states": carried, "dst_state_batch_indices": rows}

    size = _MOST_CHECKPOINTS * checkpoints.every
    for begin in range(0, len(v), size):
        end = min(begin + size, len(v))
        inside = offsets.clamp(begin, end)
        _delta_rule.gated_delta_rule_prefill(
            **{name: tensor[begin:end] for name, tensor in by_token.items()},
            **constants,
            **(first_reads if begin == 0 else reads),
            **(last_writes if end == len(v) else writes),
            **checkpoints.options(inside.diff(), _MOST_CHECKPOINTS, (inside - offsets)[:-1]),
            query_start_loc=inside - begin,
        )
    return by_token["out"]


def prefill_with_checkpoints(
    by_token: dict[str, Any],
    constants: dict[str, Any],
    states: dict[str, Any],
    offsets: Tensor,
    checkpoints: Checkpoints,
    longest: int,
) -> Tensor:
    """The three dicts are arguments of the prefill. No sequence has more than `longest` tokens."""
    checkpoints.check(len(offsets) - 1)
    longest = min(longest, len(by_token["v"]))
    unaligned = 0 if checkpoints.prefix_lens is None else checkpoints.every - 1
    count = max((longest + unaligned) // checkpoints.every, 1)
    if count > _MOST_CHECKPOINTS:
        if _plan.is_batch_invariant():  # Where a window cuts a sequence depends on the batch.
            raise ValueError(
                f"checkpoint_every_n_tokens is {checkpoints.every}, for up to {longest} tokens; in "
                f"the batch-invariant mode, expected at most {_MOST_CHECKPOINTS} checkpoints for "
                "a sequence, which max_seqlen may show"
            )
        return _prefill_in_windows(by_token, constants, states, offsets, checkpoints)
    return _delta_rule.gated_delta_rule_prefill(
        **by_token,
        **constants,
        **states,
        **checkpoints.options(offsets.diff(), count),
        query_start_loc=offsets,
    )
