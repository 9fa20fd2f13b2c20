"""A model of the slots and drafts of every decode step, as docs/sequences.md gives them."""

import itertools

import torch

from harness import ints

SNAPSHOTS = "intermediate_states_buffer"


def is_live(call, slot, slots):
    return 0 <= slot < slots and slot != call.get("pad_slot_id", -1)


def row_of(call, name, sequence):
    return None if call.get(name) is None else call[name][sequence].reshape(-1).tolist()


def token_positions(call, lead, most=16):
    """For each sequence, the index of each of its tokens in the leading axes `lead`."""
    offsets = call.get("cu_seqlens")
    if offsets is None and len(lead) == 1:
        return [[(b,)] for b in range(lead[0])]
    if offsets is None:
        return [[(b, t) for t in range(lead[1])] for b in range(lead[0])]
    limits = [most, call.get("cache_steps") or 16]
    for name in (SNAPSHOTS, "retrieve_parent_token", "dst_state_batch_indices"):
        table = call.get(name)
        if table is not None and table.dim() > 1:
            final_only = name == "dst_state_batch_indices" and table.shape[1] == 1
            limits.append(16 if final_only else table.shape[1])
    spans = itertools.pairwise(offsets.clamp(0, lead[0]).tolist())
    return [[(t,) for t in range(first, end)][: min(limits)] for first, end in spans]


def walk(call, sequence, positions, first, step, out):
    """Fills the sequence's rows of `out`, and returns its state after each token from -1 on."""
    states = {-1: first}
    parents = row_of(call, "retrieve_parent_token", sequence) or range(-1, 16)
    for t, at in enumerate(positions):
        out[at], states[t] = step(states[min(max(parents[t], -1), t - 1)], at)
    return states


def snapshot_writes(call, sequence, source, states):
    if call.get(SNAPSHOTS) is None:
        return []
    (row,) = row_of(call, "intermediate_state_indices", sequence) or [source]
    kept = range(len(states) - 1) if 0 <= row < len(call[SNAPSHOTS]) else []
    return [(SNAPSHOTS, (row, t), states[t]) for t in kept]


def recurrence_writes(call, x, step):
    """What a recurrent step writes. `step(state, index of a token)` gives its output and state."""
    pool = call["state"]
    out = torch.zeros(x.shape, dtype=torch.float64)
    writes = [("out", ..., out)]
    for sequence, positions in enumerate(
        token_positions(call, x.shape[: x.dim() - (pool.dim() - 2)])
    ):
        source = sequence
        if table := row_of(call, "state_batch_indices", sequence):
            (accepted,) = row_of(call, "num_accepted_tokens", sequence) or [1]
            source = table[min(max(accepted, 1), len(table)) - 1]
            if not is_live(call, source, len(pool)):
                continue

        states = walk(call, sequence, positions, pool[source].double(), step, out)
        final = states[len(positions) - 1]
        destinations = row_of(call, "dst_state_batch_indices", sequence)
        if destinations is None:
            writes += [] if call.get("disable_state_update") else [("state", source, final)]
        else:
            kept = [final] if len(destinations) == 1 else [states[t] for t in range(len(positions))]
            pairs = zip(destinations, kept, strict=False)
            writes += [("state", *w) for w in pairs if is_live(call, w[0], len(pool))]
        writes += snapshot_writes(call, sequence, source, states)
    return writes


def offsets_of(lengths):
    return ints([0, *lengths]).cumsum(0).int()


_TABLE = ints([[1, 2, 3, 4], [8, 7, 0, 0], [5, 6, 0, 9], [0, 0, 0, 0], [10, 11, 12, 13]])
_TREES = ints([[7, 0, 0, 1, 1, 2], [-1, -1, 1, 0, 9, -8], list(range(-1, 5)), [0] * 6])
_PDL = {"enable_pdl": True, "early_state_load": True}

#: Each use of the protocol: the leading axes, the pool's slots, the snapshots' (rows, steps), and
#: the options.
SCENARIOS = {
    "one token": ((3,), 3, None, {}),
    "sentinel slots": (
        (7,),
        6,
        None,
        {
            "state_batch_indices": ints([4, -1, 0, 6, 3, 2**32 + 1, 5], torch.int64),
            "pad_slot_id": 3,
        },
    ),
    "two read one slot": (
        (4, 2),
        8,
        None,
        {"state_batch_indices": ints([1, 1, 2, -1]), "dst_state_batch_indices": ints([5, 6, 8, 7])},
    ),
    "early load": ((3,), 4, None, {"state_batch_indices": ints([2, -1, 0]), **_PDL}),
    "chain of 16": ((2, 16), 2, (2, 16), _PDL),
    "empty sequence and unowned rows": (
        (16,),
        6,
        None,
        {"cu_seqlens": ints([2, 5, 5, 11]), "dst_state_batch_indices": ints([5, 4, 3])},
    ),
    "clamped lengths": ((9,), 3, None, {"cu_seqlens": ints([-4, 3, 4, 99]), "cache_steps": 4}),
    "no sequence": ((3,), 1, None, {"cu_seqlens": ints([0])}),
    "no tokens": ((0,), 1, None, {}),
    "vllm verify": (
        (14,),
        14,
        None,
        {
            "state_batch_indices": _TABLE,
            "dst_state_batch_indices": _TABLE,
            "num_accepted_tokens": ints([9, 0, 2, 1, 3]),
            "cu_seqlens": ints([0, 4, 5, 9, 11, 11]),
            "pad_slot_id": 0,
            **_PDL,
        },
    ),
    "sglang tree": (
        (4, 6),
        4,
        (4, 7),
        {
            "state_batch_indices": ints([3, 1, 2, -1]),
            "disable_state_update": True,
            "intermediate_state_indices": ints([2, 0, 4, 3]),
            "cache_steps": 6,
            "retrieve_parent_token": _TREES,
        },
    ),
    "tree kept": ((4, 6), 4, None, {"retrieve_parent_token": _TREES}),
}


def poison_dead_rows(call, lead, *names):
    """Puts NaN in the rows of the inputs that no live sequence owns, and in the pad slot."""
    live = torch.zeros(lead, dtype=torch.bool)
    pools = [call[name] for name in ("state", "conv_state") if name in call]
    for sequence, positions in enumerate(token_positions(call, lead)):
        table = row_of(call, "state_batch_indices", sequence)
        if table is None or is_live(call, table[0], len(pools[0])):
            for at in positions:
                live[at] = True
    for name in names:
        call[name][~live] = torch.nan
    for pool in pools if call.get("pad_slot_id", -1) >= 0 else ():
        pool[call["pad_slot_id"]] = torch.nan
    return call


def nan_snapshots(pool, size, shape=None):
    """A buffer of `size` (rows, steps), for states like the pool's and in their memory order."""
    if size is None:
        return None
    buffer = torch.full((*size, *(shape or pool.shape[1:])), torch.nan, dtype=pool.dtype)
    return buffer if pool.stride(-1) == 1 else buffer.mT.contiguous().mT
