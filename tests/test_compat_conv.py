"""The adapters with causal-conv1d's signatures."""

import inspect

import pytest
import torch

from harness import BF16, assert_refused, assert_rounds_to, copied, ints, other_order
from plait.bench.reference import causal_conv1d
from plait.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update


def make_call(length):
    x, weight, bias = (torch.randn(shape).to(BF16) for shape in ((2, 24, length), (24, 4), (24,)))
    return {"x": x, "weight": weight, "bias": bias, "activation": "swish"}


def convolved(call, past, at=...):
    return causal_conv1d(past, call["x"][at], call["weight"], call["bias"], "silu")


def test_the_signatures_are_the_peers():
    assert " ".join(inspect.signature(causal_conv1d_fn).parameters) == (
        "x weight bias seq_idx initial_states return_final_states final_states_out activation"
    )
    assert " ".join(inspect.signature(causal_conv1d_update).parameters) == (
        "x conv_state weight bias activation cache_seqlens conv_state_indices"
    )


@pytest.mark.parametrize("length", [2, 50])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_batch_with_states(device, length, channels_last):
    call = make_call(length) | {"initial_states": torch.randn(2, 24, 3).to(BF16)}
    call["x"] = other_order(call["x"]) if channels_last else call["x"]
    live = copied(call, device)
    out, final = causal_conv1d_fn(**live, return_final_states=True)
    y, inputs = convolved(call, call["initial_states"])
    assert_rounds_to(out, y)
    assert_rounds_to(final, inputs[..., -3:])
    assert out.stride() == call["x"].stride()
    assert torch.equal(causal_conv1d_fn(**live), out)


def test_seq_idx_restarts_the_window_and_marks_padding(device):
    call = make_call(6) | {"seq_idx": ints([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, -1, -1]])}
    past = torch.randn(2, 24, 3).to(BF16)
    expected = convolved(call, past)[0]
    expected[0, :, 2:] = convolved(call, 0 * past[0], (0, slice(None), slice(2, 6)))[0]
    expected[1, :, 4:] = 0
    assert_rounds_to(causal_conv1d_fn(**copied(call | {"initial_states": past}, device)), expected)


@pytest.mark.parametrize("length", [None, 3, 40])
def test_an_update_shifts_the_whole_of_a_wider_state(device, length):
    call, pool = make_call(length or 1), torch.randn(3, 24, 5).to(BF16)
    y, inputs = convolved(call, pool[[2, 0]])
    live = copied(call | {"conv_state": pool, "conv_state_indices": ints([2, 0])}, device)
    out = causal_conv1d_update(**live | {"x": live["x"] if length else live["x"][..., 0]})
    assert_rounds_to(out, y if length else y[..., 0])
    assert_rounds_to(
        live["conv_state"], torch.stack([inputs[1, :, -5:], pool[1], inputs[0, :, -5:]])
    )


def test_what_cannot_be_honoured_is_refused():
    call, state = make_call(2), torch.zeros(2, 24, 3, dtype=BF16)
    circular = {"conv_state": state, "cache_seqlens": ints([0, 0])}
    assert_refused(causal_conv1d_update, call | circular, ValueError, "cache_seqlens was given")
    for changes, message in [
        ({"final_states_out": state}, "without return_final_states"),
        ({"seq_idx": ints([[0, 0]] * 2), "return_final_states": True}, "return_final_states was"),
        ({"seq_idx": ints([[[0], [0]]] * 2)}, r"seq_idx has shape \[2, 2, 1\]"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"bias": call["bias"].clone().requires_grad_()}, "bias requires grad"),
    ]:
        assert_refused(causal_conv1d_fn, call | changes, ValueError, message)


@pytest.mark.parametrize(
    ("ids", "refused"),
    [
        ([0, 1, 0, 0, 0, 0], True),
        ([0, 0, 0, -1, -1, 0], True),
        ([0, 0, 1, 1, 1, 0], False),
        ([-1, 0, -1, 1, 1, 2], False),
    ],
    ids=str,
)
def test_an_id_that_returns_within_a_window_is_refused(ids, refused):
    """causal-conv1d would convolve such tokens with the id's earlier ones."""
    call = make_call(6) | {"seq_idx": ints([ids] * 2)}
    if refused:
        assert_refused(causal_conv1d_fn, call, ValueError, "seq_idx returns to an id within")
        return
    out, ids = causal_conv1d_fn(**call), ints(ids)
    for t in range(6):
        alone = call | {"x": call["x"] * (ids == ids[t])}
        assert_rounds_to(
            out[..., t], convolved(alone, torch.zeros(2, 24, 3))[0][..., t] * (ids[t] >= 0)
        )
