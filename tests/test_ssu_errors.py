"""A bad call names its argument, what came and what is allowed, and touches nothing."""

import pytest
import torch

from harness import BF16, F16, assert_refused, copied, ints
from ssu import make_call, make_ragged, op, tied, with_snapshots

zeros = torch.zeros
SNAPSHOTS = "intermediate_states_buffer"

# Changes to a call of 3 sequences, 2 tokens, 4 heads, head_dim 8, dstate 16 and 2 groups.
BAD_VALUES = [
    ({"state": zeros(3, 16)}, r"state has shape \[3, 16\]; expected \[slots, heads"),
    ({"state": zeros(2, 4, 8, 16)}, "state has 2 slots; without state_batch_indices"),
    ({"state": zeros(3, 4, 8, 257)}, "state has dstate 257; expected 1 to 256"),
    ({"state": zeros(3, 4, 8, 0)}, "state has dstate 0"),
    ({"state": zeros(3, 4, 0, 16)}, "state has head_dim 0"),
    ({"state": zeros(3, 0, 8, 16)}, "state has heads 0"),
    ({"state": zeros(3, 4, 16, 8).mT}, "state has strides .* expected stride 1 on its last axis"),
    ({"state": zeros(4, 8, 16).expand(3, -1, -1, -1)}, "state has shape .* may not broadcast"),
    (
        {"state": zeros(2000).as_strided((3, 4, 8, 16), (500, 128, 16, 1))},
        "state .* overlap itself",
    ),
    ({"x": zeros(3, 2, 4, 9, dtype=BF16)}, r"x has shape \[3, 2, 4, 9\]; .* head_dim=8\]"),
    ({"x": zeros(3, 32, dtype=BF16)}, r"x has shape \[3, 32\]; expected \[batch, heads"),
    ({"x": zeros(3, 17, 4, 8, dtype=BF16)}, "x has tokens per sequence 17; expected 0 to 16"),
    ({"x": zeros([1] * 7)}, "x has rank 7"),
    ({"dt": zeros(3, 2, 4)}, r"dt has shape \[3, 2, 4\]; expected \[batch=3, T=2, heads=4, head"),
    ({"A": zeros(4)}, r"A has shape \[4\]; expected \[heads=4, head_dim=8, dstate=16\]"),
    ({"B": zeros(3, 2, 3, 16, dtype=BF16)}, "B has 3 groups; expected a divisor of the 4 heads"),
    ({"B": zeros(3, 2, 0, 16, dtype=BF16)}, "B has 0 groups"),
    ({"B": zeros(3, 16, dtype=BF16)}, r"B has shape \[3, 16\]"),
    ({"C": zeros(3, 2, 1, 16, dtype=BF16)}, "C has shape .* groups=2"),
    ({"D": zeros(4)}, r"D has shape \[4\]"),
    ({"z": zeros(3, 4, 8, dtype=BF16)}, "z has shape"),
    ({"dt_bias": zeros(4, 8, 1)}, "dt_bias has shape"),
    ({"out": zeros(2, 2, 4, 8, dtype=BF16)}, "out has shape .*batch=3"),
    ({"out": tied(zeros(3, 2, 4, dtype=BF16), 8)}, "out has shape .* may not broadcast"),
    ({"dt_limit": (1.0, 0.5)}, r"dt_limit is \(1, 0.5\); expected .* low <= high"),
    ({"dt_limit": (float("nan"), 1)}, r"dt_limit is \(nan, 1\)"),
    ({"state_batch_indices": ints([0, 1])}, r"state_batch_indices has shape \[2\]; .*\[batch=3\]"),
    ({"state_batch_indices": ints([[], [], []])}, "state_batch_indices has columns 0"),
    ({"dst_state_batch_indices": ints([[[0]]] * 3)}, "dst_state_batch_indices has shape"),
    (
        {"dst_state_batch_indices": ints([0, 1, 2]), "disable_state_update": True},
        "dst_state_batch_indices was given with disable_state_update",
    ),
    ({"num_accepted_tokens": ints([1] * 3)}, "num_accepted_tokens was given without a state_batch"),
    ({"cu_seqlens": ints([0, 3])}, r"x has shape .* expected \[tokens, heads, head_dim\] with cu_"),
    ({"cache_steps": 17}, "cache_steps is 17; expected 0 to 16"),
    ({"cache_steps": 1}, "cache_steps has 1 steps; expected at least 2"),
    ({SNAPSHOTS: zeros(3, 1, 4, 8, 16)}, f"{SNAPSHOTS} has 1 steps; expected at least 2"),
    ({SNAPSHOTS: zeros(2, 2, 4, 8, 16)}, f"{SNAPSHOTS} has 2 rows"),
    ({SNAPSHOTS: zeros(3, 4, 8, 16)}, f"{SNAPSHOTS} has shape"),
    ({SNAPSHOTS: zeros(3, 2, 4, 16, 8).mT}, f"{SNAPSHOTS} has strides"),
    ({"intermediate_state_indices": ints([0, 1, 2])}, f"indices was given without {SNAPSHOTS}"),
    ({"retrieve_parent_token": ints([[0]] * 3)}, "retrieve_parent_token has 1 columns"),
    ({"algorithm": "fast"}, "algorithm is 'fast'; expected 'auto', 'simple', 'vertical' or 'hor"),
    ({"algorithm": "vertical", "A": zeros(4, 8, 16)}, "algorithm 'vertical' cannot serve"),
    ({"early_state_load": True}, "early_state_load was given without enable_pdl"),
]

BAD_TYPES = [
    ({"state": zeros(3, 4, 8, 16).double()}, "state has dtype float64; expected float32, bfloat16"),
    ({"state": zeros(3, 4, 8, 16).cfloat()}, "state has dtype complex64"),
    ({"state": None}, "state is None; expected a tensor"),
    ({"x": zeros(3, 2, 4, 8).int()}, "x has dtype int32"),
    ({"x": [1.0], "out": None}, "x is list"),
    ({"dt": zeros(3, 2, 4, 8, dtype=F16)}, "dt has dtype float16; expected float32 or bfloat16"),
    ({"A": -1.0}, "A is float; expected a tensor"),
    ({"B": zeros(3, 2, 2, 16)}, "B has dtype float32; expected bfloat16"),
    ({"D": [1.0]}, "D is list; expected a tensor"),
    ({"z": object()}, "z is object; expected a tensor"),
    ({"out": zeros(3, 2, 4, 8)}, "out has dtype float32; expected bfloat16"),
    ({"dt_softplus": "no"}, "dt_softplus is str; expected True or False"),
    ({"dt_limit": (0.1,)}, "dt_limit is tuple; expected two numbers"),
    ({"pad_slot_id": None}, "pad_slot_id is None; expected an int"),
    ({"state_batch_indices": zeros(3)}, "state_batch_indices has dtype float32; expected int32 or"),
    ({SNAPSHOTS: zeros(3, 2, 4, 8, 16).half()}, f"{SNAPSHOTS} has dtype float16; expected float32"),
    ({"algorithm": 1}, "algorithm is int; expected a str"),
]


def good_call():
    return make_call((3, 2), 4, 8, 16, 2)


@pytest.mark.parametrize(
    ("error", "change", "message"),
    [
        pytest.param(error, change, message, id=message)
        for error, cases in ((ValueError, BAD_VALUES), (TypeError, BAD_TYPES))
        for change, message in cases
    ],
)
def test_bad_argument(device, error, change, message):
    assert_refused(op, copied(good_call() | change, device), error, message)


def test_head_dim_past_the_limit(device):
    call = copied(make_call((1,), 2, 1025, 4, 1), device)
    assert_refused(op, call, ValueError, "state has head_dim 1025; expected 1 to 1024")


def test_slot_table_narrower_than_the_tokens(device):
    call = make_call((1, 3), slots=2, dst_state_batch_indices=ints([[0, 1]]))
    assert_refused(op, copied(call, device), ValueError, "has 2 columns; expected at least 3")


def test_cu_seqlens_without_any_offset(device):
    call = copied(make_ragged([1]) | {"cu_seqlens": ints([])}, device)
    assert_refused(op, call, ValueError, "cu_seqlens has length 0")


def test_written_tensors_that_overlap_others(device):
    call = with_snapshots(make_call((3, 2), 4, 8, 8, 4), 3, 2)
    rows = torch.zeros(4, 2, 4, 8, dtype=BF16)
    for change, message in [
        ({"out": call["B"]}, "out overlaps B"),
        ({"x": rows[:3], "out": rows[1:]}, "out overlaps x"),
        ({"state": call[SNAPSHOTS][:, 0]}, f"{SNAPSHOTS} overlaps state"),
    ]:
        assert_refused(op, copied(call | change, device), ValueError, message)


@pytest.mark.parametrize("make", [torch.Tensor.to_sparse, lambda t: t.to("meta")])
def test_tensor_without_plain_memory(make):
    call = good_call()
    with pytest.raises(TypeError, match="D cannot be exported through DLPack"):
        op(**call | {"D": make(call["D"])})
    assert call["out"].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x", "A", "out", "state_batch_indices"])
def test_tensor_on_another_device(name):
    call = good_call() | {"state_batch_indices": ints([0, 1, 2])}
    mixed = copied(call, "cuda") | {name: call[name]}
    assert_refused(op, mixed, ValueError, f"{name} is on cpu; expected cuda:0, where state is")
