"""Steps with a log, beside a float64 model of their pool that has none."""

import torch

import delta_rule
import plait
import ssu
from harness import BF16, copied, ints
from plait.bench.reference import relative_error
from steps import offsets_of, token_positions


class Mamba2:
    """`shape` is heads, head_dim, dstate and groups."""

    op, model = staticmethod(ssu.op), staticmethod(ssu.expected_writes)
    recurrence = "mamba2"

    @staticmethod
    def make_call(lead, shape, **options):
        return ssu.make_call(lead, *shape, gated=True, **options)


class DeltaNet:
    op, model = (
        staticmethod(plait.gated_delta_rule_update),
        staticmethod(delta_rule.expected_writes),
    )
    recurrence = "delta_rule"

    @classmethod
    def make_call(cls, lead, shape, **options):
        heads, value_dim, key_dim, groups = shape
        gates = "kda" if cls.recurrence == "kda" else "raw"
        return delta_rule.make_call(
            lead, (groups, heads, key_dim, value_dim), gates=gates, **options
        )


class Kda(DeltaNet):
    recurrence = "kda"


FAMILIES = [Mamba2, DeltaNet, Kda]
SHAPE = (4, 40, 128, 2)


def new_log(slots, shape, dtype=BF16, length=8, recurrence="mamba2"):
    """Empty, with NaN in every entry."""
    size = plait.log_shape(recurrence, *shape, dtype, length=length)
    log = torch.full((slots, *size), torch.nan, dtype=dtype)
    log[:, :, 0] = 0
    return log


def path_to(token, parents):
    return [] if token < 0 else [*path_to(parents[token], parents), token]


def acceptance(paths, by_path=True):
    """The options that say that each sequence's last step was accepted along its path."""
    options = {"num_accepted_tokens": ints([len(path) for path in paths])}
    if by_path:
        options["accepted_token_indices"] = ints([path + [-1] * (16 - len(path)) for path in paths])
    return options


class Pool:
    """Runs steps with a log, and checks each against the model."""

    def __init__(self, backend, family, shape=SHAPE, slots=4, length=8, tolerance=None, **choices):
        self.backend, self.family, self.shape, self.choices = (
            backend,
            family,
            shape,
            choices | {"slots": slots},
        )
        first = family.make_call((1,), shape, **self.choices)
        self.inputs, self.model = first["out"].dtype, first["state"].double()
        log = new_log(slots, shape, self.inputs, length, family.recurrence)
        self.live = copied({"state": first["state"], "log": log}, backend.device)
        #: A 16-bit state is rounded at each fold.
        self.tolerance = tolerance or max(torch.finfo(first["state"].dtype).eps, 2e-5)
        #: For each slot, its last step's parents and its state after each of those tokens.
        self.drafts = {}

    def accept(self, slots, tokens, by_path=True):
        paths = [
            path_to(token, self.drafts[slot][0]) for slot, token in zip(slots, tokens, strict=True)
        ]
        for slot, token in zip(slots, tokens, strict=True):
            self.model[slot] = self.drafts[slot][1][token]
        return acceptance(paths, by_path)

    def step(self, slots, tokens=1, **options):
        """`tokens` is a number, or a list of lengths."""
        lead = (sum(tokens) + 1,) if isinstance(tokens, list) else (len(slots), tokens)
        call = self.family.make_call(lead, self.shape, **self.choices) | options
        call |= {"state_batch_indices": ints(slots)}
        if isinstance(tokens, list):
            call["cu_seqlens"] = offsets_of(tokens)
        del call["state"]
        live = copied(call, self.backend.device)
        self.backend.run(self.family.op, live | self.live)

        snapshots = torch.zeros(len(self.model), 16, 1, 1, 1).expand(-1, -1, *self.model.shape[1:])
        (*_, out), *writes = self.family.model(
            call | {"state": self.model, "intermediate_states_buffer": snapshots}
        )
        rounding = max(torch.finfo(self.inputs).eps / 2, self.tolerance)
        assert relative_error(live["out"].cpu(), out) <= rounding
        trees = call.get("retrieve_parent_token")
        for i, (slot, at) in enumerate(zip(slots, token_positions(call, lead), strict=True)):
            if at and 0 <= slot < len(self.model):
                states = [
                    value for name, index, value in writes if name != "state" and index[0] == slot
                ]
                self.drafts[slot] = (range(-1, 16) if trees is None else trees[i].tolist(), states)
                self.model[slot] = states[-1]
        return live["out"]

    def states(self):
        return self.live["state"].cpu().double()

    def flush(self, slots, **options):
        options = copied(options | {"state_batch_indices": ints(slots)}, self.backend.device)
        plait.flush(**self.live, **options)
        live = [slot for slot in slots if 0 <= slot < len(self.model)]
        assert relative_error(self.states()[live], self.model[live]) <= self.tolerance
