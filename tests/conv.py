"""Calls of the convolution, and a float64 model of what a step should write."""

import torch

from harness import BF16
from plait.bench.reference import causal_conv1d
from steps import is_live, row_of, snapshot_writes, token_positions, walk


def make_filter(channels, width=4, dtype=BF16):
    weight, bias = (0.5 * torch.randn(channels, width)).to(dtype), torch.randn(channels).to(dtype)
    return {"weight": weight, "bias": bias, "activation": "silu"}


def history_of(call):
    return call.get("history") or call["weight"].shape[1] - 1


def convolved(call, past, x):
    return causal_conv1d(past, x, call["weight"], call.get("bias"), call.get("activation"))


def by_token(x):
    """The update's x, or its output, with the channels last."""
    return x.mT if x.dim() == 3 else x


def expected_writes(call):
    pool, x, history = call["conv_state"], by_token(call["x"]), history_of(call)
    rolls_back = call.get("num_accepted_tokens") is not None
    room = pool.shape[2] - history + 1

    def step(window, at):
        y, inputs = convolved(call, window, x[at][:, None])
        return y[:, 0], inputs[:, 1:]

    out = torch.zeros(x.shape, dtype=torch.float64)
    writes = [("out", ..., by_token(out))]
    for sequence, positions in enumerate(
        token_positions(call, x.shape[:-1], min(room, 16) if rolls_back else 16)
    ):
        table = row_of(call, "state_batch_indices", sequence)
        if table and not is_live(call, table[0], len(pool)):
            continue
        source = table[0] if table else sequence
        (accepted,) = row_of(call, "num_accepted_tokens", sequence) or [1]
        start = max(min(accepted, room, len(table) if table and len(table) > 1 else room), 1) - 1
        past = pool[source, :, start : start + history].double()
        windows = walk(call, sequence, positions, past, step, out)
        writes += snapshot_writes(call, sequence, source, windows)

        kept = windows[len(positions) - 1]
        destinations = row_of(call, "dst_state_batch_indices", sequence)
        if rolls_back and positions:
            kept = torch.cat([past[:, 1:], *(x[at][:, None] for at in positions)], 1)
        elif rolls_back and (not destinations or destinations[0] == source):
            kept = past[:, :0]
        if destinations and not is_live(call, destinations[0], len(pool)):
            continue
        if not call.get("disable_state_update"):
            slot = destinations[0] if destinations else source
            writes.append(("conv_state", (slot, slice(None), slice(kept.shape[1])), kept))
    return writes
