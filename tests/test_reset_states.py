import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from harness import (
    BF16,
    F32,
    assert_refused,
    assert_same_bytes,
    captured,
    copied,
    ints,
    restrided,
    shifted,
    tensors,
)

op = plait.reset_states


def make_call(slots=(3, 0, 5, 1), flags=(0, 1, 0, 0), **changes):
    return {
        "ssm_states": torch.randn(6, 4, 16, 128),
        "conv_states": torch.randn(6, 3, 100).to(BF16).mT,
        "state_indices": ints(slots),
        "has_initial_states": ints(flags, torch.bool),
    } | changes


def expected(call):
    result = copied(call)
    requests = zip(call["state_indices"].tolist(), call["has_initial_states"].tolist(), strict=True)
    for slot, has_state in requests:
        if has_state or slot == call.get("pad_slot_id", -1):
            continue
        for pool in (result["ssm_states"], result["conv_states"]):
            if pool is not None and 0 <= slot < len(pool):
                pool[slot] = 0
    return result


def check(device, call):
    live = copied(call, device)
    assert op(**live) is None
    assert_same_bytes(live, expected(call))
    return live


def test_zeroes_the_slots_of_new_requests_only(device):
    call = make_call()
    call["ssm_states"][3] = torch.nan
    live = check(device, call)
    for name in ("ssm_states", "conv_states"):
        zeroed = (live[name] == 0).flatten(1).all(1)
        assert zeroed.tolist() == [False, True, False, True, False, True]


@pytest.mark.parametrize("pad", [-1, 0])
def test_skips_pad_and_out_of_range_slots(device, pad):
    slots = ints([0, -1, 6, -3, 2**32 + 1, 4, 4], torch.int64)
    call = make_call(flags=[0] * 7, state_indices=slots, pad_slot_id=pad)
    check(device, call)
    check(device, call | {"conv_states": call["conv_states"][:3]})


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64], ids=str)
def test_flags_and_indices_of_any_width_and_stride(device, dtype):
    set_flag = 1 if dtype.itemsize == 1 else 2 ** (8 * dtype.itemsize - 2)
    flags = restrided(ints([0, set_flag, 0, 0], dtype), [2], 1)
    indices = restrided(ints([3, 0, 5, 1]), [2], 1)
    check(device, make_call(has_initial_states=flags, state_indices=indices))


@pytest.mark.parametrize("conv_bytes", [96, 100, 104])
def test_pools_interleaved_in_one_buffer(device, conv_bytes):
    pages = torch.randint(1, 256, (6, conv_bytes + 512 + 12), dtype=torch.uint8)
    conv = pages[:, :conv_bytes].view(BF16).unflatten(1, (2, -1)).mT
    ssm = pages[:, conv_bytes : conv_bytes + 512].view(F32).unflatten(1, (2, 8, 8))
    check(device, make_call(ssm_states=ssm, conv_states=conv))


@pytest.mark.parametrize("name", ["ssm_states", "conv_states"])
def test_one_pool_absent_empty_or_unaligned(device, name):
    call = make_call()
    for pool in (None, call[name][:, :0], call[name][:0], shifted(call[name])):
        check(device, call | {name: pool})


def test_no_requests(device):
    check(device, make_call([], []))


def test_more_requests_than_a_grid_axis_holds(device):
    count = 65537
    pools = {"ssm_states": torch.ones(count, 4), "conv_states": torch.ones(count, 1)}
    live = copied(
        make_call(range(count), torch.arange(count).remainder(3).tolist(), **pools), device
    )
    op(**live)
    for name in pools:
        assert torch.equal(live[name].bool().all(1), live["has_initial_states"])
        assert torch.equal(live[name].bool().any(1), live["has_initial_states"])


def test_last_slot_of_a_pool_past_2_to_the_31_elements(device):
    pool = torch.empty(2**11 + 2, 2**20, dtype=BF16, device=device)
    pool[:2] = pool[-2:] = 1
    op(**copied(make_call([len(pool) - 1], [0]), device) | {"ssm_states": pool})
    assert not pool[-1].any() and pool[-2].all() and pool[:2].all()


@given(data=st.data())
def test_any_view_of_any_dtype(device, data):
    dtype = data.draw(st.sampled_from([torch.int8, BF16, F32, torch.float64]))
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=5))
    pool = torch.ones(6, *shape, dtype=dtype)
    cuts = [
        slice(data.draw(st.integers(0, n // 3)), None, data.draw(st.integers(1, 2))) for n in shape
    ]
    order = data.draw(st.permutations(range(pool.dim())))
    check(device, make_call(ssm_states=pool[(slice(None), *cuts)].permute(order)))


@pytest.mark.parametrize(
    ("error", "change", "message"),
    [
        (ValueError, {"ssm_states": None, "conv_states": None}, "both absent"),
        (
            ValueError,
            {"ssm_states": torch.ones(6)},
            r"ssm_states has shape \[6\]; expected \[slots",
        ),
        (ValueError, {"conv_states": torch.ones(3).expand(6, 3)}, "conv_states .* not broadcast"),
        (ValueError, {"state_indices": ints([[0]] * 4)}, r"state_indices has shape \[4, 1\]"),
        (ValueError, {"has_initial_states": ints([0])}, r"has_initial_states .*\[requests=4\]"),
        (TypeError, {"state_indices": torch.ones(4)}, "state_indices has dtype float32"),
        (TypeError, {"has_initial_states": torch.ones(4)}, "has_initial_states has dtype float32"),
        (TypeError, {"has_initial_states": None}, "has_initial_states is None"),
    ],
)
def test_bad_argument(device, error, change, message):
    assert_refused(op, copied(make_call(**change), device), error, message)


def test_precompile_names_its_one_kernel():
    assert plait.precompile(op, **make_call(), target="sm_90") == ["reset::simple{.warps = 8}"]


@pytest.mark.gpu
def test_flags_on_another_device():
    mixed = copied(make_call(), "cuda") | {"has_initial_states": ints([0] * 4)}
    assert_refused(op, mixed, ValueError, "has_initial_states is on cpu; expected cuda:0")


@pytest.mark.gpu
def test_a_graph_replays_with_new_slots_and_flags():
    live, later = copied(make_call(), "cuda"), make_call([2, 4, -1, 0], [0, 1, 0, 0])
    graph = captured(lambda: op(**live))
    for name, tensor in tensors(later).items():
        live[name].copy_(tensor)
    graph.replay()
    assert_same_bytes(live, expected(later))
