"""The prefill with a decay for each key channel, against the recurrence in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from delta_rule import make_states
from harness import (
    BF16,
    F16,
    F32,
    SHARED_BYTES,
    TARGETS,
    Backend,
    copied,
    ints,
    listed_kernels,
    other_order,
    shifted,
)
from prefills import SCENARIOS
from test_delta_rule_prefill import SHAPE, at_size, check, make_call, make_scenario, op

WHOLE = Backend("cuda", "wgmma")
PORTABLE = Backend("cuda", "mma", {"span": 128})
CUT = Backend("cuda", "wgmma", {"span": 128, "units": 2, "summary_units": 2})
BACKENDS = [Backend("cpu"), WHOLE, CUT, PORTABLE]
ON_GPU = [pytest.param(backend, marks=pytest.mark.gpu, id=str(backend)) for backend in (WHOLE, CUT)]


def ready_call(lengths=(150,), **options):
    return make_call(lengths, gates="kda ready", **options)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_sequences_and_states(backend, scenario):
    check(backend, make_scenario(scenario, gates="kda"))


@pytest.mark.parametrize("lengths", [(700,), (100, 28, 400, 0, 257)], ids=str)
def test_long_sequences_in_place_with_checkpoints(backend, lengths):
    call = make_call(lengths, gates="kda")
    call["checkpoint_offsets"] = ints([[3, 64, 350, 699]] + [[0] * 4] * (len(lengths) - 1))
    call["checkpoint_indices"] = ints([[0, 1, 2, 3]] * len(lengths))
    call["checkpoint_states"] = make_states(4, *SHAPE[1:], F32, False)
    check(backend, call | {"out": call["v"], "final_states": call["initial_states"]})


@pytest.mark.gpu
@settings(max_examples=12)
@given(st.integers(1, 600), st.lists(st.integers(0, 600), min_size=4, max_size=4))
def test_any_checkpoints_cut_the_chunks_alike_for_every_warp(length, offsets):
    call = make_call((length,), gates="kda")
    call |= {"checkpoint_offsets": ints([offsets]), "checkpoint_indices": ints([[0, 1, 2, 3]])}
    call["checkpoint_states"] = make_states(4, *SHAPE[1:], F32, False)
    check(Backend("cuda"), call)


@pytest.mark.parametrize(
    ("dims", "inputs", "gates"),
    [((8, 8), BF16, "kda"), ((72, 120), F16, "kda bounded"), ((256, 328), BF16, "kda bounded")],
    ids=str,
)
def test_sizes_and_dtypes(backend, dims, inputs, gates):
    check(backend, make_call((17, 300), (1, 2, *dims), gates=gates, inputs=inputs, state=inputs))


def test_unaligned_inputs_and_strided_decays_without_the_norm(backend):
    call = make_call((40,), (1, 1, 64, 64), gates="kda", use_qk_l2norm=False)
    call |= {"k": shifted(call["k"] / 8), "a": call["a"].repeat_interleave(2, -1)[..., ::2]}
    check(backend, call | {"final_states": other_order(call["final_states"])})
    assert "one by one" in plait.explain(op, **call, target="sm_90").notes[-1]


def test_gates_of_100(backend):
    call = make_call(gates="kda")
    call["a"][::7], call["a"][3::7], call["b"][::2], call["b"][1::4] = 100, -100, 100, -100
    check(backend, call)


@pytest.mark.parametrize(
    ("low", "high", "A_log"), [(10, 400, -9), (-3, 3, -4), (-9, -5, 1), (-16, -10, 6)], ids=str
)
def test_each_range_of_the_softplus_at_a_rate_that_leaves_a_long_memory(backend, low, high, A_log):
    call = make_call((300,), gates="kda")
    call["a"].uniform_(low, high), call["A_log"].fill_(A_log), call["dt_bias"].zero_()
    check(backend, call | {"b": call["b"] - 6})


@pytest.mark.parametrize("bound", [0, -1e-3, -1e3, -3e38])
def test_any_lower_bound(device, bound):
    call = make_call(gates="kda bounded", lower_bound=bound)
    call["a"][::7], call["a"][3::7] = 1e3, -1e3
    check(Backend(device), call)


def test_decays_of_exactly_0_and_1_and_keys_that_are_zero_or_tiny(backend):
    call = ready_call((100, 40, 40))
    call["alpha"] = torch.ones_like(call.pop("log_alpha"))
    call["alpha"][[3, 40, 41]] = call["alpha"][..., :9] = call["alpha"][64:80] = 0
    call["k"][20:30] = call["k"][100:140] = 0
    call["k"][140:] *= 1e-4
    check(backend, call)


@pytest.mark.parametrize("size", [1e-2, 1, 1e3])
def test_channels_that_forget_at_once_beside_ones_that_hardly_decay(backend, size):
    call = ready_call()
    rates = torch.tensor([-1e3, -1e-6, -20, -5, -0.3, -1e-6, -12, -1e3]).repeat(16)
    call["log_alpha"][:] = rates * (torch.rand(150, 2, 128) < 0.8)
    check(backend, call | {"q": call["q"] * size, "k": call["k"] * size})


@pytest.mark.parametrize("beta", [0.99, 1.98])
def test_repeated_identical_keys(backend, beta):
    """As for one decay to a head, the roundings of many cancelling terms add up. Here the decayed
    keys are rounded too, in directions that no later token erases, which doubles the sum."""
    call = ready_call((256,))
    call["k"][:], call["q"][::2] = call["k"][0].clone(), call["k"][0].clone()
    call["log_alpha"].fill_(-1e-3)
    check(backend, call | {"beta": torch.full((256, 2), beta).to(BF16)}, amplified=16)


@pytest.mark.gpu
def test_128k_tokens_with_almost_no_decay_and_weak_writes():
    call = make_call((1 << 17,), (1, 1, 8, 8), gates="kda")
    call["a"].fill_(-7)[..., 0] = 50
    check(WHOLE, call | {"b": call["b"] - 9})


@pytest.mark.parametrize("backend", ON_GPU)
def test_a_later_token_changes_no_bit_of_an_earlier_output(backend):
    call = ready_call((300,))
    first = backend.run(op, copied(call, backend.device))
    for token in (290, 263, 152, 129, 9, 1):
        call["log_alpha"][token:] = -1e3 * torch.rand(300 - token, 2, 128)
        call["k"][token:] *= -3
        call["v"][token:] += 1
        later = backend.run(op, copied(call, backend.device))
        assert later[:token].equal(first[:token]) and not later[token].equal(first[token])


@pytest.mark.parametrize("target", TARGETS)
def test_plans_fit_the_device_are_listed_and_have_a_bounded_workspace(target):
    for shape in [(12, 12, 128, 128), (1, 2, 256, 512)]:
        call = make_call((1,), shape, gates="kda")
        sizes = [(1, 1), (8192, 1), (1 << 20, 1), (8192, 8), (40000, 300)]
        plans = [plait.explain(op, **at_size(call, *size), target=target) for size in sizes]
        algorithm = "wgmma" if target == "sm_90" else "mma"
        assert all(plan.algorithm == algorithm and not plan.notes for plan in plans)
        assert {plan.kernel for plan in plans} <= listed_kernels(op, at_size(call, 1, 1), target)
        assert all(plan.shared_bytes <= SHARED_BYTES[target] for plan in plans)
        assert all(plan.workspace_bytes <= 32 << 20 for plan in plans)
