"""Every way that a step with a log is cut into blocks, through a few folds."""

import random

import pytest

from harness import BF16, F16, F32
from pools import Engine, Spec


def case(family, heads, state_format, tokens, tuning=None, **spec):
    name = f"{family}-{'x'.join(map(str, heads))}-{state_format}-{tokens}"
    return pytest.param(Spec(family, *heads, **spec), state_format, tokens, tuning or {}, id=name)


CASES = [
    # Models' heads.
    case("delta_rule", (4, 128, 128, 2), "byte_planes", 1, {"kib": 32}),
    case("delta_rule", (2, 128, 128, 1), "byte_planes", 4),
    case("delta_rule", (2, 128, 128, 1), "float32", 1, dtype=F32),
    case("delta_rule", (2, 128, 128, 1), "int16", 4, interleaved=True),
    case("delta_rule", (2, 192, 96, 2), "byte_planes", 8),
    case("mamba2", (12, 80, 128, 1), "byte_planes", 1, {"kib": 32}),
    case("mamba2", (12, 80, 128, 1), "float32", 4),
    case("mamba2", (16, 64, 128, 2), "float16", 1, dtype=F16),
    case("mamba2", (4, 128, 256, 1), "byte_planes", 4),
    case("kda", (2, 128, 128, 2), "byte_planes", 1),
    case("kda", (2, 128, 128, 2), "float32", 4),
    # A norm group of more blocks than a cluster, of several groups, and of part of a head.
    case("mamba2", (22, 32, 128, 1), "bfloat16", 4, {"kib": 8, "most_kib": 8}),
    case("mamba2", (4, 32, 64, 2), "int8", 1, options=(("norm_group_size", 128),)),
    case("mamba2", (4, 32, 64, 1), "int16", 2, options=(("norm_group_size", 16),)),
    # Many heads to a block, and many tokens.
    case("mamba2", (16, 16, 16, 1), "byte_planes", 16, z="absent", normed=False, width=2),
    case("delta_rule", (3, 64, 256, 1), "float16", 16, dtype=F16, z="apart", width=7),
    case("kda", (2, 48, 256, 1), "bfloat16", 16, normed=False),
    # Rows and columns that are padded, and that move one by one.
    case("mamba2", (3, 21, 37, 1), "float32", 3, dtype=F32),
    case("mamba2", (6, 20, 100, 2), "byte_planes", 4),
    case("delta_rule", (2, 100, 60, 1), "byte_planes", 4, dtype=F32),
    case("kda", (2, 60, 100, 2), "int16", 1, dtype=BF16),
    # The state's other way to shared memory, which is the only one before sm_90.
    case("delta_rule", (2, 128, 128, 1), "bfloat16", 1, {"bulk": 0}),
]


@pytest.mark.parametrize(("spec", "state_format", "tokens", "tuning"), CASES)
def test_steps_through_folds(device, spec, state_format, tokens, tuning):
    pick = random.Random(tokens).randint
    engine = Engine(
        spec, device, slots=3, state_format=state_format, max_tokens=tokens,
        log_length=max(tokens, 5), tuning={} if device == "cpu" else tuning,
    )  # fmt: skip
    engine.prefill([2], [3], [0])
    for _ in range(12 if tokens == 1 else 5):
        engine.step([2, -1, 0], [tokens] * 3)
        engine.accept([0], [pick(1, tokens)])
    if tokens > 1:
        parents = [[pick(-1, t - 1) for t in range(tokens)] for _ in range(2)]
        engine.step([0, 2], [tokens - 1, tokens], parents)
        engine.step([0, 2], [tokens, 1], parents)
    engine.export([0, 2])
