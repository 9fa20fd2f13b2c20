"""Any order of a pool's verbs gives the recurrence over the tokens that were kept."""

import random

import pytest

from harness import BF16, F32
from pools import FAMILIES, FORMATS, Engine, Spec

SLOTS, TOKENS = 6, 4


class Walk:
    """Takes random turns. Each method whose name starts with `any_` is one."""

    def __init__(self, engine, seed, logged=True):
        self.engine, self.random, self.logged = engine, random.Random(seed), logged
        self.parents = {}

    def run(self, turns):
        others = [getattr(self, name) for name in dir(self) if name.startswith("any_")]
        for _ in range(turns):
            self.random.choice([self.any_step] * 4 + others)()
        self.engine.export(range(SLOTS))

    def slots(self, most=3):
        """Some are pads."""
        return self.random.sample([*range(SLOTS), -1, SLOTS], self.random.randint(1, most))

    def any_step(self):
        slots, pick = self.slots(5), self.random.randint
        lengths = self.random.choice([[1] * len(slots), [pick(0, TOKENS)] * len(slots), None])
        lengths = lengths or [pick(0, TOKENS) for _ in slots]
        tree = self.logged and self.random.random() < 0.3
        parents = [[pick(-1, t - 1) if tree else t - 1 for t in range(TOKENS)] for _ in slots]
        self.engine.step(slots, lengths, parents if tree else None)
        for slot, length, row in zip(slots, lengths, parents, strict=True):
            if length:
                self.parents[slot] = row[:length]
        if self.random.random() < 0.5:
            self.any_accept(slots)

    def any_accept(self, slots=None):
        if not self.logged:
            return
        slots = slots or self.slots()
        rows = [self.parents.get(slot, [-1]) for slot in slots]
        if all(row == list(range(-1, len(row) - 1)) for row in rows):
            return self.engine.accept(slots, [self.random.randint(-1, TOKENS + 2) for _ in slots])
        paths = []
        for row in rows:
            paths.append([self.random.randrange(len(row))])
            while row[paths[-1][0]] >= 0:
                paths[-1].insert(0, row[paths[-1][0]])
        padded = [path + [-1] * (TOKENS - len(path)) for path in paths]
        self.engine.accept(slots, list(map(len, paths)), padded)

    def any_prefill(self):
        slots, pick = self.slots(6), self.random.randint
        slots, targets = slots[::2], [*slots[1::2], -1]
        lengths = [self.random.choice([0, 1, 2, 5, 19]) for _ in slots]
        resumes = self.random.choice([None, [pick(0, 1) for _ in slots]])
        checkpoints = [
            (pick(0, n + 1) if n else 0, to) for n, to in zip(lengths, targets, strict=False)
        ]
        self.engine.prefill(slots, lengths, resumes, self.random.choice([None, checkpoints]))

    def any_fork(self):
        source, *destinations = self.slots(3)
        self.engine.copy([source] * len(destinations), destinations)
        if self.engine.is_live(source):
            self.parents |= dict.fromkeys(destinations, self.parents.get(source, [-1]))

    def any_clear(self):
        self.engine.clear(self.slots(1))

    def any_settle(self):
        self.engine.settle(self.slots(2))

    def any_export(self):
        self.engine.export(self.slots(2))


@pytest.mark.parametrize("state_format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_orders_of_every_verb(device, family, state_format):
    seed = FORMATS.index(state_format) + 6 * FAMILIES.index(family)
    # fp32 inputs let the finer formats be held to their own error.
    dtype = F32 if state_format in ("float32", "int16") else BF16
    engine = Engine(
        Spec(family, dtype=dtype), device, layers=2, slots=SLOTS, state_format=state_format,
        max_tokens=TOKENS, log_length=(16, 7)[seed % 2],
    )  # fmt: skip
    Walk(engine, seed).run(70)


@pytest.mark.parametrize("state_format", ["float32", "int16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_orders_without_a_log(device, family, state_format):
    engine = Engine(
        Spec(family), device, layers=2, slots=SLOTS, state_format=state_format, max_tokens=TOKENS,
        log_length=0,
    )  # fmt: skip
    Walk(engine, 1, logged=False).run(30)


@pytest.mark.parametrize(
    ("family", "value_dim", "key_dim"),
    [("delta_rule", 512, 256), ("delta_rule", 100, 60), ("kda", 60, 100)],
)
def test_long_and_odd_heads_of_the_delta_rule(device, family, value_dim, key_dim):
    spec = Spec(family, heads=2, head_dim=value_dim, dstate=key_dim, groups=1)
    Walk(Engine(spec, device, slots=SLOTS, max_tokens=TOKENS, log_length=7), 3).run(20)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_second_turn_of_a_chat(device, family):
    """Each line is an order that the separate functions need a rule for."""
    engine = Engine(Spec(family, dtype=F32), device, layers=2, slots=SLOTS, max_tokens=TOKENS)
    e = engine
    e.prefill([1], [9], [0]), e.step([1], [4]), e.accept([1], [3]), e.prefill([1], [5])
    e.step([1], [4]), e.accept([1], [2]), e.step([1], [4]), e.step([1], [4]), e.accept([1], [1])
    e.step([1], [4]), e.step([1, 2], [0, 1]), e.accept([1], [3]), e.accept([1], [1]), e.settle([1])
    e.step([2], [4]), e.copy([1], [2]), e.step([2], [1])
    e.step([2], [4]), e.copy([2], [3]), e.accept([2, 3], [1, 3]), e.step([2, 3], [1, 1])
    e.step([2], [3]), e.prefill([2], [2], [0]), e.step([2], [1])
    e.export([1, 2, 3])
