"""gated_delta_rule_update against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from delta_rule import BY_TOKEN, GATES, expected_writes, make_call, make_scenario, operands_at
from harness import (
    BF16,
    CPU_BACKENDS,
    F16,
    F32,
    FLOATS,
    SHARED_BYTES,
    Backend,
    assert_only_writes,
    assert_refused,
    assert_rounds_to,
    copied,
    far_apart,
    ints,
    listed_kernels,
    replayed,
    restrided,
    shifted,
    tensors,
)
from plait.bench.reference import delta_rule_step
from plait.models.shapes import DELTA_RULE
from steps import SCENARIOS, SNAPSHOTS

op = plait.gated_delta_rule_update
BACKENDS = [*CPU_BACKENDS, Backend("cuda")]


def check(backend, call):
    live = copied(call, backend.device)
    assert backend.run(op, live) is live["out"]
    assert_only_writes(call, live, expected_writes(call))
    return live


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_slots_and_drafts(backend, scenario, transposed):
    state = BF16 if len(scenario) % 2 else F32
    check(backend, make_scenario(scenario, state=state, transposed=transposed))


@pytest.mark.parametrize("lead", [(2,), (2, 5)], ids=str)
@pytest.mark.parametrize("gates", GATES)
def test_each_form_of_the_gates(backend, gates, lead):
    check(backend, make_call(lead, (2, 6, 32, 24), gates=gates))


@pytest.mark.parametrize("absent", ["A_log", "dt_bias", "b"])
def test_an_absent_term_is_left_out(backend, absent):
    check(backend, make_call() | {absent: None})


def test_without_the_norm_and_with_a_scale(backend):
    call = make_call(use_qk_l2norm=False, scale=-0.3)
    check(backend, call | {"k": call["k"] / 8})


@pytest.mark.parametrize(
    ("state", "transposed"), [(F32, False), (BF16, False), (F32, True), (F16, True)], ids=str
)
@pytest.mark.parametrize(
    "dims",
    [
        (8, 8),
        (128, 128),
        (96, 192),
        (256, 72),
        (200, 256),
        (224, 16),
        (256, 512),
        (60, 100),
        (101, 11),
    ],
    ids=str,
)
def test_sizes(backend, dims, state, transposed):
    check(backend, make_call((2,), (2, 4, *dims), state=state, transposed=transposed, gates="kda"))


@pytest.mark.parametrize("state", [F32, BF16], ids=str)
@pytest.mark.parametrize("scenario", ["sglang tree", "empty sequence and unowned rows"])
def test_odd_sizes_in_a_transposed_pool_with_drafts(backend, scenario, state):
    check(backend, make_scenario(scenario, shape=(1, 2, 61, 100), state=state, transposed=True))


@pytest.mark.parametrize("inputs", [F32, F16], ids=str)
def test_other_inputs(backend, inputs):
    check(backend, make_call(inputs=inputs, state=F16))


@pytest.mark.parametrize("gates", ["raw", "kda bounded"])
def test_gates_of_100(backend, gates):
    call = make_call(gates=gates)
    call["a"][0], call["a"][1], call["b"][0], call["b"][2] = 100, -100, -100, 100
    assert check(backend, call)["out"].isfinite().all()


def test_decays_of_exactly_0_and_1_and_keys_that_are_zero_or_tiny(backend):
    call = make_call((4, 2), gates="ready")
    call["log_alpha"][0], call["log_alpha"][1] = -torch.inf, 0
    call["k"][2], call["q"][2, 0] = 0, 0
    call["k"][3] *= 1e-5
    check(backend, call)


def test_a_chain_has_the_bits_of_single_steps(backend):
    call = make_call((2, 5))
    chain, steps = copied(call, backend.device), copied(call, backend.device)
    backend.run(op, chain)
    for t in range(5):
        backend.run(op, steps | {n: steps[n][:, t] for n in (*BY_TOKEN, "out") if n in steps})
    assert torch.equal(chain["out"], steps["out"]) and torch.equal(chain["state"], steps["state"])


def every_argument(**choices):
    call = make_scenario("sglang tree", gates="kda", state=F16, **choices)
    return call | {"disable_state_update": False}


@pytest.mark.parametrize("name", tensors(every_argument()))
def test_each_tensor_one_element_into_its_buffer(backend, name):
    call = every_argument(transposed=name == SNAPSHOTS)
    check(backend, call | {name: shifted(call[name])})


def test_every_stride_doubled_and_gaps_in_the_pool(backend):
    call = every_argument()
    for name, tensor in tensors(call).items():
        strides = [2 * stride for stride in tensor.stride()]
        call[name] = restrided(
            tensor, [*strides[:-1], 1] if name in ("state", SNAPSHOTS) else strides
        )
    check(backend, call)


def test_vllms_packed_views_in_place(backend):
    mixed, ba = torch.randn(3, 514).to(BF16), torch.randn(3, 8).to(BF16)
    q, k, v, _ = mixed.split([128, 128, 256, 2], dim=1)
    call = make_call(shape=(2, 4, 64, 64), b=ba[:, :4], a=ba[:, 4:], pad_slot_id=0)
    call |= {name: t.unflatten(1, (-1, 64)) for name, t in zip("qkv", (q, k, v), strict=True)}
    pages = torch.randn(4, 1530 + 4 * 64 * 64 + 40)
    call["state"] = pages[:, 1530:-40].unflatten(1, (4, 64, 64))
    check(
        backend,
        call | {"out": call["v"], "state_batch_indices": ints([[3, 9], [0, 9], [1, 9]])[:, 0]},
    )


def test_far_tokens_and_far_slots(device):
    call = make_call(state=BF16)
    v, state = far_apart(call["v"], device), far_apart(call["state"], device)
    op(**copied(call, device) | {"v": v, "out": v, "state": state})
    y, after = delta_rule_step(call["state"], **operands_at(call, ...))
    assert_rounds_to(v.contiguous(), y)
    assert_rounds_to(state.contiguous(), after)


@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (2050, 32)])
def test_more_sequences_than_a_grid_axis_holds(device, batch, heads):
    call = make_call((batch,), (1, heads, 8, 8))
    live = copied(call, device)
    y, state = delta_rule_step(call["state"], **operands_at(call, ...))
    assert_rounds_to(op(**live), y)
    assert_rounds_to(live["state"], state)


@pytest.mark.gpu
@pytest.mark.parametrize("state", [F32, BF16], ids=str)
def test_a_sequence_has_the_same_bits_in_any_batch(state):
    call = make_call((40,), DELTA_RULE["qwen3.5-35b"], state=state)
    whole = copied(call, "cuda")
    op(**whole)
    for batch in (1, 3, 8):
        part = copied(call, "cuda")
        part |= {name: part[name][:batch] for name in (*BY_TOKEN, "out", "state") if name in part}
        assert torch.equal(op(**part), whole["out"][:batch])
        assert torch.equal(part["state"], whole["state"][:batch])


@pytest.mark.gpu
def test_a_graph_replays_with_new_indices_and_lengths():
    later = make_scenario("vllm verify")
    first = copied(later) | {
        "cu_seqlens": ints([0, 1, 2, 3, 4, 5]),
        "num_accepted_tokens": ints([1] * 5),
    }
    assert_only_writes(
        later, replayed(lambda call: op(**call), first, later), expected_writes(later)
    )


@settings(max_examples=15)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 6)),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(8, 256), st.integers(8, 512)),
    st.sampled_from(FLOATS),
    st.sampled_from(GATES),
    st.booleans(),
)
def test_random_shapes(backend, lead, sizes, state, gates, transposed):
    key_heads, ratio, k, v = sizes
    shape = (key_heads, key_heads * ratio, k, v)
    check(backend, make_call(lead, shape, state=state, gates=gates, transposed=transposed))


ZEROS = torch.zeros(3, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": torch.zeros(3, 4, 513)}, "v has value_dim 513; expected 8 to 512"),
        ({"k": torch.zeros(3, 2, 264)}, "k has key_dim 264; expected 8 to 256"),
        (
            {"k": torch.zeros(3, 3, 64)},
            "k has 3 key heads; expected a divisor of the 4 value heads",
        ),
        (
            {"v": torch.zeros(3, 160)},
            r"v has shape \[3, 160\]; expected \[batch, heads, value_dim\]",
        ),
        ({"state": torch.zeros(3, 4, 64, 40)}, r"state has shape .* value_dim=40, key_dim=64\]"),
        ({"state": torch.zeros(3, 4, 40, 128)[..., ::2]}, "state has strides .* expected stride 1"),
        ({SNAPSHOTS: torch.zeros(3, 1, 4, 64, 40).mT}, f"{SNAPSHOTS} has strides"),
        ({"log_alpha": ZEROS}, "a was given with log_alpha; pass one or the other"),
        ({"beta": ZEROS}, "b was given with beta; pass one or the other"),
        ({"a": None, "alpha": ZEROS}, "A_log was given without a"),
        ({"b": None, "beta_scale": 2.0}, "beta_scale was given without b"),
        ({"beta_scale": 3.0}, "beta_scale is 3; expected more than 0, up to 2"),
        ({"lower_bound": 5.0}, "lower_bound is 5; expected a finite log decay"),
        ({"scale": float("nan")}, "scale is nan; expected a finite number"),
        ({"dt_bias": torch.zeros(4, 64)}, r"dt_bias has shape \[4, 64\]; expected \[heads=4\]"),
    ],
)
def test_refused(device, change, message):
    assert_refused(op, copied(make_call() | change, device), ValueError, message)


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_traffic_picks_from_the_listed_kernels_and_fits(target):
    call = make_call((1, 1), (1, 32, 256, 8), gates="kda", state=BF16)
    plans = []
    for batch in (1, 5, 33, 70, 300, 5000):
        for tokens in (1, 3, 16):
            grown = {
                n: call[n].expand(batch, tokens, *call[n].shape[2:]) for n in BY_TOKEN if n in call
            }
            grown |= {"out": None, "state_batch_indices": ints([0]).expand(batch)}
            plans.append(plait.explain(op, **call | grown, target=target))
    assert {plan.kernel for plan in plans} <= listed_kernels(op, call | grown, target)
    assert all(plan.shared_bytes <= SHARED_BYTES[target] for plan in plans)
