"""Random interleavings of all that happens to a layer's pools, against a float64 model of them."""

import random

import pytest

import layers
import plait
from harness import F32, Backend, copied, ints
from logs import acceptance, new_log, path_to
from plait.bench.reference import relative_error
from steps import offsets_of

SLOTS, HISTORY, DRAFTS = 5, 3, 5
LAYERS = {
    "mamba2": (layers.Mamba2, {"shape": (4, 24, 32, 2)}),
    "delta_rule": (layers.DeltaRule, {"shape": (2, 4, 32, 24)}),
    "kda": (layers.DeltaRule, {"shape": (2, 2, 32, 24), "gates": "kda"}),
}
BACKENDS = [Backend("cpu"), Backend("cpu", "separate")]
BACKENDS += [Backend("cuda", name) for name in ("auto", "split", "separate")]


class Engine:
    def __init__(self, backend, name):
        self.backend, (self.family, self.choices) = backend, LAYERS[name]
        first = self.call((SLOTS,))
        self.weights = {name: first[name] for name in ("conv_weight", "conv_bias")}
        log = new_log(SLOTS, (*first["state"].shape[1:], 2), F32, 7, name)
        self.pools = copied(
            {"state": first["state"], "conv_state": first["conv_state"], "log": log}, backend.device
        )
        #: Each slot's state and window, and the accepted path of its last step.
        self.model = list(
            zip(first["state"].double(), first["conv_state"][..., :HISTORY].double(), strict=True)
        )
        self.paths = [[0]] * SLOTS

    def call(self, lead):
        return self.family.make_call(lead, slots=SLOTS, inputs=F32, **self.choices)

    def on_device(self, **tensors):
        return copied(tensors, self.backend.device)

    def accepted(self, slots):
        return self.on_device(**acceptance([self.paths[slot] for slot in slots]))

    def modelled(self, call, row, before):
        """The output of one row of `call`, and the state and window after it."""
        token = {
            name: call[name][row : row + 1]
            for name in ("projection", "ba", "a", "b", "out")
            if name in call
        }
        pools = {"state": before[0][None], "conv_state": before[1][None]}
        (*_, out), (*_, window), (*_, state) = layers.expected_writes(
            self.family, call | token | pools
        )
        return out[0], (state, window)

    def step(self, slots, drafts, tree):
        lengths = [random.randint(1, drafts) for _ in slots]
        parents = [
            [random.randint(-1, t - 1) if tree else t - 1 for t in range(DRAFTS)] for _ in slots
        ]
        call, offsets = self.call((sum(lengths),)) | self.weights, offsets_of(lengths)
        options = {
            "state_batch_indices": ints(slots),
            "cu_seqlens": offsets,
            "retrieve_parent_token": ints(parents),
        }
        live = self.on_device(**call, **options) | self.pools | self.accepted(slots)
        if self.backend.algorithm == "separate":
            layers.run_separately(self.family, live)
        else:
            self.backend.run(self.family.op, live)
        for slot, first, length, parent in zip(
            slots, offsets.tolist(), lengths, parents, strict=False
        ):
            after = {-1: self.model[slot]}
            for t in range(length):
                out, after[t] = self.modelled(call, first + t, after[parent[t]])
                assert relative_error(live["out"][first + t].cpu(), out) < 1e-4
            last = random.randrange(length)
            self.model[slot], self.paths[slot] = after[last], path_to(last, parent)

    def decode(self, slots):
        self.step(slots, 1, False)

    def chains(self, slots):
        self.step(slots, DRAFTS, False)

    def trees(self, slots):
        self.step(slots, DRAFTS, True)

    def flush(self, slots):
        state = self.pools["state"]
        plait.flush(
            state,
            self.pools["log"],
            **self.on_device(state_batch_indices=ints(slots)),
            **self.accepted(slots),
        )
        for slot in slots:
            assert relative_error(state[slot].cpu(), self.model[slot][0]) < 1e-4

    def copy(self, slots):
        """The first to the last, which may be the same."""
        source, destination = slots[0], slots[-1]
        state, conv_state, log = self.pools.values()
        plait.copy_states(
            [state], **self.on_device(src_indices=ints([source]), dst_indices=ints([destination])),
            conv_pools=[conv_state], logs=[log], conv_history=HISTORY, **self.accepted([source]),
        )  # fmt: skip
        self.model[destination], self.paths[destination] = self.model[source], [0]

    def reuse(self, slots):
        state, conv_state, log = self.pools.values()
        requests = self.on_device(state_indices=ints(slots[:1]), has_initial_states=ints([0]))
        plait.reset_states(state, conv_state, **requests, log=log)
        self.model[slots[0]], self.paths[slots[0]] = tuple(0 * t for t in self.model[slots[0]]), [0]

    def prefill(self, slots):
        self.flush(slots[:1])
        self.copy(slots[:1])
        call = self.call((random.randint(1, 6),)) | self.weights
        live = self.on_device(**call, slot=ints(slots[:1]))

        def in_place(name):
            return dict.fromkeys(["initial_states", "final_states"], self.pools[name]) | {
                "state_batch_indices": live["slot"]
            }

        _, x, step_arguments, _ = self.family.split(live)
        x = plait.causal_conv1d_prefill(
            x, live["conv_weight"], live["conv_bias"], activation="silu", **in_place("conv_state")
        )
        arguments = step_arguments(x) | in_place("state")
        if self.family is layers.Mamba2:
            by_head = {"dt": arguments["dt"][..., 0], "A": live["A"], "dt_bias": live["dt_bias"]}
            plait.ssd_prefill(**arguments | by_head)
        else:
            plait.gated_delta_rule_prefill(**arguments)
        for row in range(len(x)):
            _, self.model[slots[0]] = self.modelled(call, row, self.model[slots[0]])


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("seed", range(2))
def test_any_interleaving(backend, layer, seed):
    random.seed(seed)
    engine = Engine(backend, layer)
    actions = [engine.decode, engine.chains, engine.trees] * 2
    actions += [engine.flush, engine.copy, engine.reuse, engine.prefill]
    for _ in range(50):
        random.choice(actions)(random.sample(range(SLOTS), random.randint(1, 4)))
    engine.decode(list(range(SLOTS)))
    engine.flush(list(range(SLOTS)))
