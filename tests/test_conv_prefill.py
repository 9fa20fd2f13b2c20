"""causal_conv1d_prefill against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from conv import convolved, history_of, make_filter
from harness import (
    BF16,
    CPU_BACKENDS,
    F16,
    F32,
    TARGETS,
    Backend,
    assert_only_writes,
    assert_refused,
    assert_rounds_to,
    copied,
    far_apart,
    ints,
    listed_kernels,
    other_order,
    replayed,
    restrided,
    shifted,
    tensors,
)
from prefills import SCENARIOS, prefill_writes, with_states
from steps import offsets_of

op = plait.causal_conv1d_prefill
BACKENDS = [*CPU_BACKENDS, Backend("cuda")]


def make_call(tokens=72, channels=264, width=4, inputs=BF16, transposed=False, **options):
    x = torch.randn(tokens, channels).to(inputs)
    x = other_order(x) if transposed else x
    return (
        {"x": x, "out": torch.full_like(x, torch.nan)}
        | make_filter(channels, width, inputs)
        | options
    )


def make_scenario(name, transposed=False, columns=5, state=BF16, **choices):
    call = make_call(SCENARIOS[name][0], transposed=transposed, **choices)

    def make_states(slots):
        states = torch.randn(slots, len(call["weight"]), columns).to(state)
        return states if transposed else other_order(states)

    return with_states(call, name, make_states, "x")


def expected_writes(call):
    history = history_of(call)

    def scan(past, rows):
        y, inputs = convolved(call, past, call["x"][rows].T)
        return y.T, inputs[:, -history:]

    zeros = torch.zeros(len(call["weight"]), history)
    return prefill_writes(call, call["x"], zeros, scan, (slice(None), slice(history)))


def check(backend, call):
    live = copied(call, backend.device)
    assert backend.run(op, live) is live["out"]
    assert_only_writes(call, live, expected_writes(call))
    return live


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_sequences_and_states(backend, scenario, transposed):
    check(backend, make_scenario(scenario, transposed))


@pytest.mark.parametrize(("width", "inputs"), [(2, F16), (3, F32), (7, BF16), (8, F32)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_widths_in_place_with_a_longer_history(backend, width, inputs, transposed):
    call = make_scenario(
        "checkpoints", transposed, 9, F32, width=width, inputs=inputs, history=width
    )
    check(backend, call | {"out": call["x"]})


@pytest.mark.parametrize("absent", ["bias", "activation"])
def test_an_absent_term_is_left_out(backend, absent):
    check(backend, make_call() | {absent: None})


def test_a_bias_of_100(backend):
    call = make_call()
    call["bias"][::2], call["bias"][1::2] = 100, -100
    check(backend, call)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_batch_of_rows(device, transposed):
    x, past = torch.randn(3, 40, 264).to(BF16), torch.randn(3, 40, 3).to(BF16)
    call = make_filter(40) | {
        "x": x.mT if transposed else x.mT.contiguous(),
        "initial_states": past,
    }
    live = copied(call, device)
    out = op(**live, final_states=live["initial_states"])
    y, inputs = convolved(call, past, x)
    assert out.stride() == call["x"].stride()
    assert_rounds_to(out, y.mT)
    assert_rounds_to(live["initial_states"], inputs[..., -3:])
    assert op(**make_filter(40) | {"x": x[:0].mT}).shape == (0, 264, 40)


def test_prefill_then_decode_has_the_bits_of_one_prefill(device):
    call = copied(make_call(9), device)
    whole, state = op(**call).clone(), torch.empty(1, 264, 3, dtype=BF16, device=device)
    op(**call | {"x": call["x"][:2], "out": None, "final_states": state})
    rest = call | {"x": call["x"][2:].T[None], "out": None, "conv_state": state}
    assert torch.equal(plait.causal_conv1d_update(**rest)[0].T, whole[2:])


@pytest.mark.parametrize("name", tensors(make_scenario("checkpoints")))
def test_each_tensor_one_element_into_its_buffer(backend, name):
    call = make_scenario("checkpoints")
    check(backend, call | {name: shifted(call[name])})


@pytest.mark.parametrize("strides", [(514, 1), (1, 74), (600, 2)], ids=str)
def test_other_layouts_of_x(backend, strides):
    call = make_call(transposed=strides[0] == 1)
    check(backend, call | {"x": restrided(call["x"], strides)})
    check(backend, call | {"out": restrided(call["out"], (1, 80))})


def test_far_tokens_and_far_slots(device):
    call = make_call(3, width=2, query_start_loc=ints([0, 0, 0, 3]))
    x, final = far_apart(call["x"], device), far_apart(torch.ones(3, 264, 1).to(BF16), device)
    op(**copied(call, device) | {"x": x, "out": x, "final_states": final})
    assert_rounds_to(x.contiguous(), convolved(call, torch.zeros(264, 1), call["x"].T)[0].T)
    assert torch.equal(final[2, :, 0].cpu(), call["x"][2]) and not final[:2].any()


def test_more_sequences_than_a_grid_axis_holds(device):
    call = make_call(65537 * 5, 8, query_start_loc=torch.arange(65538) * 5)
    y, _ = convolved(call, torch.zeros(65537, 8, 3), call["x"].view(-1, 5, 8).mT)
    assert_rounds_to(op(**copied(call, device)), y.mT.flatten(0, 1))


@pytest.mark.gpu
def test_a_graph_replays_with_new_offsets_and_a_dirty_workspace():
    later = make_scenario("sentinel slots")
    later["out"] = later["x"]
    first = copied(later) | {"query_start_loc": offsets_of([25] * 6)}
    workspace = torch.full((later["x"].nbytes,), 255, dtype=torch.uint8, device="cuda")
    live = replayed(lambda call: op(**call, workspace=workspace), first, later)
    assert_only_writes(later, live, expected_writes(later))


@settings(max_examples=15)
@given(
    st.lists(st.integers(0, 90), min_size=1, max_size=9),
    st.integers(1, 300),
    st.integers(2, 8),
    st.booleans(),
)
def test_random_sequences(backend, lengths, channels, width, transposed):
    states = torch.randn(len(lengths), channels, width - 1).to(BF16)
    call = make_call(
        sum(lengths), channels, width, BF16, transposed, query_start_loc=offsets_of(lengths)
    )
    check(backend, call | {"initial_states": states, "final_states": states})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"x": torch.zeros(1, 72, 264), "query_start_loc": ints([0, 72])},
            r"expected \[tokens, channels\] with",
        ),
        ({"x": torch.zeros(264, 72)}, r"weight has shape \[264, 4\]; expected \[channels=72"),
        (
            {"final_states": torch.zeros(1, 264, 2)},
            "final_states has 2 columns; expected at least 3",
        ),
        ({"initial_states": torch.zeros(1, 264)}, "initial_states has shape"),
        ({"has_initial_state": ints([1])}, "has_initial_state was given without initial_states"),
    ],
)
def test_refused(device, change, message):
    assert_refused(op, copied(make_call() | change, device), ValueError, message)


@pytest.mark.parametrize("target", TARGETS)
def test_slower_paths_are_named_and_listed(target):
    call = make_call(transposed=True)
    calls = [call, call | {"x": shifted(call["x"], 2)}, make_call(1)]
    plans = [plait.explain(op, **each, target=target) for each in calls]
    assert {plan.kernel for plan in plans} < listed_kernels(op, call, target)
    assert [bool(plan.notes) for plan in plans] == [False, True, False]
    in_place = plait.explain(op, **call | {"out": call["x"]}, target=target)
    assert in_place.workspace_bytes == call["x"].nbytes and "copied" in in_place.notes[0]
