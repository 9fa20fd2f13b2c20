"""A model of the offsets, slots and checkpoints of every prefill, by docs/sequences.md."""

import itertools

import torch

from harness import ints
from steps import is_live, offsets_of, row_of


def prefill_writes(call, x, zero_state, scan, part=()):
    """`scan(state, rows)` gives the outputs of a slice of rows, and the state after them. A state
    is the index `part` of a slot."""
    get = call.get

    def live(slot, pool):
        return is_live(call, slot, len(call[pool]))

    out = torch.zeros(x.shape, dtype=torch.float64)
    owned = torch.zeros(len(x), dtype=torch.bool)
    writes = []
    offsets = get("query_start_loc")
    bounds = [0, len(x)] if offsets is None else offsets.clamp(0, len(x)).tolist()
    checkpoints = "final_states" if get("checkpoint_states") is None else "checkpoint_states"
    sources = "final_states" if get("initial_states") is None else "initial_states"
    for sequence, (first, end) in enumerate(itertools.pairwise(bounds)):
        (source,) = row_of(call, "state_batch_indices", sequence) or [sequence]
        if get("state_batch_indices") is not None and not live(source, sources):
            continue
        state = zero_state
        if get("initial_states") is not None and row_of(call, "has_initial_state", sequence) != [0]:
            state = call["initial_states"][(source, *part)]

        stops = row_of(call, "checkpoint_offsets", sequence) or []
        slots = row_of(call, "checkpoint_indices", sequence) or []
        position = first
        for stop, slot in sorted(zip(stops, slots, strict=True)):
            rows = slice(position, min(first + max(stop, 0), end))
            position = rows.stop
            out[rows], state = scan(state, rows)
            if stop > 0 and live(slot, checkpoints):
                writes.append((checkpoints, (slot, *part), state))
        out[position:end], state = scan(state, slice(position, end))
        writes.append(("out", slice(first, end), out[first:end].clone()))
        owned[first:end] = True

        (destination,) = row_of(call, "dst_state_batch_indices", sequence) or [source]
        redirected = get("dst_state_batch_indices") is not None
        if get("final_states") is not None and (
            not redirected or live(destination, "final_states")
        ):
            writes.append(("final_states", (destination, *part), state))
    return [*writes, ("out", ~owned, out[~owned])]


def _separate(*lengths):
    return sum(lengths), len(lengths), {"query_start_loc": offsets_of(lengths)}


#: Each use of the protocol: the tokens, the slots, and the options. With indices, one pool is both
#: the initial and the final states.
SCENARIOS = {
    "one sequence": (65, 1, {}),
    "boundary inside a chunk": _separate(5, 130),
    "short and empty sequences": _separate(3, 0, 1, 2, 5, 64, 0),
    "no sequence": (3, 0, {"query_start_loc": ints([0])}),
    "no tokens": _separate(0, 0),
    "left padding and unowned rows": (80, 2, {"query_start_loc": ints([3, 9, 75])}),
    "clamped offsets": (70, 2, {"query_start_loc": ints([-4, 3, 2**40], torch.int64)}),
    "sentinel slots": (
        150,
        5,
        {
            "query_start_loc": offsets_of([20, 70, 5, 2, 50, 3]),
            "state_batch_indices": ints([4, -1, 0, 2, 5, 1]),
            "has_initial_state": ints([1, 1, 1, 0, 1, 1], torch.bool),
            "pad_slot_id": 0,
        },
    ),
    "checkpoints": (
        400,
        12,
        {
            "query_start_loc": offsets_of([60, 337, 3]),
            "state_batch_indices": ints([1, 1, 2]),
            "dst_state_batch_indices": ints([3, 4, 2]),
            "has_initial_state": ints([1, 1, 0]),
            "checkpoint_offsets": ints([[46, 0, 1], [256, 2, 999], [2, 2, 1]]),
            "checkpoint_indices": ints([[5, 0, 6], [7, 8, 9], [10, 11, -1]]),
        },
    ),
    "checkpoints of empty sequences": (
        5,
        10,
        {
            "query_start_loc": offsets_of([0, 5, 0, 0]),
            "state_batch_indices": ints([0, 1, 2, -1]),
            "has_initial_state": ints([1, 1, 0, 1]),
            "checkpoint_offsets": ints([[5, 0], [0, 9], [-1, 1], [5, 0]]),
            "checkpoint_indices": ints([[3, 4], [4, 5], [6, 7], [8, 9]]),
        },
    ),
    "checkpoints of no tokens": (
        0,
        2,
        {
            "state_batch_indices": ints([0]),
            "checkpoint_offsets": ints([5]),
            "checkpoint_indices": ints([1]),
        },
    ),
}


def with_states(call, scenario, make_states, *inputs):
    """Adds the scenario's options and states. What no live sequence owns holds NaN."""
    tokens, slots, options = SCENARIOS[scenario]
    initial = make_states(slots)
    pooled = "state_batch_indices" in options
    final = initial if pooled else torch.full_like(initial, torch.nan)
    call = call | options | {"initial_states": initial, "final_states": final}

    owned = torch.zeros(tokens, dtype=torch.bool)
    read = torch.zeros(slots, dtype=torch.bool)
    bounds = options.get("query_start_loc", ints([0, tokens])).clamp(0, tokens).tolist()
    for sequence, span in enumerate(itertools.pairwise(bounds)):
        (slot,) = row_of(call, "state_batch_indices", sequence) or [sequence]
        if not pooled or is_live(call, slot, slots):
            owned[slice(*span)] = True
            read[slot] |= row_of(call, "has_initial_state", sequence) != [0]
    initial[~read] = torch.nan
    for name in inputs:
        call[name][~owned] = torch.nan
    return call
