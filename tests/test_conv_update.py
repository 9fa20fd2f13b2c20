"""causal_conv1d_update against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from conv import by_token, convolved, expected_writes, history_of, make_filter
from harness import (
    BF16,
    CPU_BACKENDS,
    F16,
    F32,
    FLOATS,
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
    tensors,
)
from steps import SCENARIOS, SNAPSHOTS, nan_snapshots, poison_dead_rows

op = plait.causal_conv1d_update
BACKENDS = [*CPU_BACKENDS, Backend("cuda")]


def make_call(
    lead=(3,),
    channels=300,
    width=4,
    *,
    slots=None,
    columns=None,
    state=BF16,
    inputs=BF16,
    **options,
):
    x = by_token(torch.randn(*lead, channels).to(inputs))
    call = (
        {"x": x, "out": torch.full_like(x, torch.nan)}
        | make_filter(channels, width, inputs)
        | options
    )
    shape = (lead[0] if slots is None else slots, channels, columns or history_of(call))
    return call | {"conv_state": torch.randn(shape).to(state)}


def make_scenario(name, transposed=False, **choices):
    lead, slots, snapshots, options = SCENARIOS[name]
    call = make_call(lead, slots=slots, columns=7, **choices, **options)
    poison_dead_rows(call | {"x": by_token(call["x"])}, lead, "x")
    if transposed:
        call |= {name: other_order(call[name]) for name in ("x", "conv_state")}
    pool = call["conv_state"]
    return call | {SNAPSHOTS: nan_snapshots(pool, snapshots, (pool.shape[1], history_of(call)))}


def check(backend, call):
    live = copied(call, backend.device)
    assert backend.run(op, live) is live["out"]
    assert_only_writes(call, live, expected_writes(call))
    return live


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_slots_and_drafts(backend, scenario, transposed):
    check(backend, make_scenario(scenario, transposed))


@pytest.mark.parametrize("width", range(2, 9))
def test_widths_in_place(backend, width):
    call = make_call((2, 3), 37, width, state=F32, inputs=F16)
    check(backend, call | {"out": call["x"]})


@pytest.mark.parametrize("absent", ["bias", "activation"])
def test_an_absent_term_is_left_out(backend, absent):
    check(backend, make_call() | {absent: None})


def test_a_bias_of_100(backend):
    call = make_call()
    call["bias"][::2], call["bias"][1::2] = 100, -100
    check(backend, call)


@pytest.mark.parametrize(("columns", "history"), [(3, None), (4, None), (6, None), (4, 4), (6, 6)])
def test_steps_equal_one_long_convolution(device, columns, history):
    call = make_call((2, 9), columns=columns, history=history)
    live, kept = copied(call, device), history_of(call)
    for t in range(9):
        op(**live | {"x": live["x"][..., t], "out": live["out"][..., t]})
    y, inputs = convolved(call, call["conv_state"][..., :kept], call["x"])
    writes = [("out", ..., y), ("conv_state", (..., slice(kept)), inputs[..., -kept:])]
    assert_only_writes(call, live, writes)


def test_rolling_back_equals_one_long_convolution_of_the_accepted_tokens(device):
    call = make_call((1, 4), columns=6)
    call["conv_state"][..., 3:] = torch.nan
    live, inputs, accepted = copied(call, device), call["conv_state"][..., :3], 1
    for taken in (2, 4, 1, 3):
        x = torch.randn_like(call["x"])
        y, inputs = convolved(call, inputs, x)
        out = op(**live | {"x": x.to(device), "num_accepted_tokens": ints([accepted]).to(device)})
        assert_rounds_to(out, y)
        inputs, accepted = inputs[..., : inputs.shape[-1] - 4 + taken], taken


def test_accepted_counts_and_lengths_are_clamped_to_the_state(backend):
    options = {"cu_seqlens": ints([0, 5, 7, 8]), "num_accepted_tokens": ints([9, -3, 2])}
    check(backend, make_call((8,), slots=3, columns=5, **options))


@pytest.mark.parametrize("name", tensors(make_scenario("sglang tree")))
def test_each_tensor_one_element_into_its_buffer_with_gaps(backend, name):
    call = make_scenario("sglang tree") | {"disable_state_update": False}
    strides = [2 * stride for stride in call[name].stride()]
    check(backend, call | {name: restrided(call[name], (8, 1) if name == "weight" else strides, 1)})


def test_far_tokens_and_far_slots(device):
    call = make_call()
    x, state = far_apart(call["x"], device), far_apart(call["conv_state"], device)
    op(**copied(call, device) | {"x": x, "out": x, "conv_state": state})
    y, inputs = convolved(call, call["conv_state"], call["x"][..., None])
    assert_rounds_to(x.contiguous(), y[..., 0])
    assert_rounds_to(state.contiguous(), inputs[..., 1:])


def test_more_sequences_than_a_grid_axis_holds(device):
    call = make_call((65537,), 3)
    y, _ = convolved(call, call["conv_state"], call["x"][..., None])
    assert_rounds_to(op(**copied(call, device) | {"out": None}), y[..., 0])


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
    st.integers(1, 16),
    st.integers(1, 600),
    st.integers(2, 8),
    st.integers(0, 3),
    st.sampled_from(FLOATS),
    st.data(),
)
def test_random_trees(backend, tokens, channels, width, extra, inputs, data):
    parents = ints([[data.draw(st.integers(-1, t - 1)) for t in range(tokens)]])
    options = {"history": width - 1 + extra, "retrieve_parent_token": parents}
    check(backend, make_call((1, tokens), channels, width, inputs=inputs, state=inputs, **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(300, 9)}, "weight has width 9; expected 2 to 8"),
        ({"weight": torch.zeros(300, 5)}, "conv_state has 3 columns; expected at least 4"),
        ({"weight": torch.zeros(4, 300).T}, "weight has strides"),
        ({"history": 2}, "history is 2; expected the width less one, 3, to 32"),
        ({"activation": "relu"}, "activation is 'relu'; expected 'silu'"),
        ({"x": torch.zeros(3, 2, 300)}, "x has tokens per sequence 300; expected 0 to 16"),
        (
            {"x": torch.zeros(3, 7, 2)},
            r"x has shape \[3, 7, 2\]; expected \[batch=3, channels=300, T=2\]",
        ),
        (
            {"num_accepted_tokens": ints([1] * 3)},
            "conv_state has 1 columns from its newest past input on; expected at least 2",
        ),
        ({SNAPSHOTS: torch.zeros(3, 2, 300, 4).to(BF16)}, f"{SNAPSHOTS} has shape .*history=3"),
    ],
)
def test_refused(device, change, message):
    assert_refused(op, copied(make_call((3, 2)) | change, device), ValueError, message)


@pytest.mark.parametrize("target", TARGETS)
def test_four_kernels_serve_all_traffic(target):
    used = {plait.explain(op, **make_call((2, t)), target=target).kernel for t in range(17)}
    assert used == listed_kernels(op, make_call(), target) and len(used) == 4
