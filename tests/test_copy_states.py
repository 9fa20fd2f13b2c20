"""copy_states against plain indexing, byte for byte."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from harness import (
    BF16,
    assert_refused,
    assert_same_bytes,
    captured,
    copied,
    ints,
    restrided,
    shifted,
    tensors,
)

LISTS = ("pools", "sources", "conv_pools")


def unflattened(call):
    """A call names its lists' tensors one by one, as `pools0`, so that the harness sees them."""
    lists = {name: [v for k, v in call.items() if k.rstrip("0123456789") == name] for name in LISTS}
    return lists | {k: v for k, v in call.items() if not k.startswith(LISTS)}


def op(**call):
    return plait.copy_states(**unflattened(call))


def make_call(src=(1, 1, 4), dst=(0, 2, 5), accepted=None, **options):
    call = {
        "pools0": torch.randn(6, 4, 8, 32),
        "pools1": torch.randint(256, (6, 7), dtype=torch.uint8),
        "conv_pools0": torch.randn(6, 24, 6).to(BF16),
        "conv_pools1": torch.randn(6, 6, 24).to(BF16).transpose(1, 2),
        "src_indices": ints(src),
        "dst_indices": ints(dst),
    }
    return call | ({} if accepted is None else {"num_accepted_tokens": ints(accepted)}) | options


def expected(call):
    after = copied(call)
    old, new = unflattened(call), unflattened(after)
    table = call["src_indices"] if call["src_indices"].ndim == 2 else call["src_indices"][:, None]
    counts = call.get("num_accepted_tokens", torch.ones(len(table))).long().tolist()

    def live(slot, pool):
        return 0 <= slot < len(pool) and slot != call.get("pad_slot_id", -1)

    for row, dst, count in zip(table.tolist(), call["dst_indices"].tolist(), counts, strict=True):
        src = row[min(max(count, 1), len(row)) - 1]
        for source, pool in zip(old["sources"] or old["pools"], new["pools"], strict=True):
            if live(src, source) and live(dst, pool):
                pool[dst] = source[src]
        for source, pool in zip(old["conv_pools"], new["conv_pools"], strict=True):
            if live(row[0], pool) and live(dst, pool):
                kept = source[row[0], ..., min(max(count, 1), pool.shape[-1]) - 1 :]
                pool[dst, ..., : kept.shape[-1]] = kept
    return after


def check(device, call):
    live = copied(call, device)
    assert op(**live) is None
    assert_same_bytes(expected(call), live)


def test_two_rows_read_one_slot_into_two_others(device):
    check(device, make_call())


@pytest.mark.parametrize("accepted", [(1, 2), (3, 3), (0, 9), (-5, 2**31 - 1)], ids=str)
def test_keeping_an_accepted_draft_shifts_the_window_within_its_slot(device, accepted):
    check(device, make_call(((0, 1, 2), (3, 4, 5)), (0, 3), accepted))


def test_keeping_a_snapshot_from_another_buffer(device):
    snapshots = torch.randn(2, 3, 32, 8, 4).permute(0, 1, 4, 3, 2).flatten(0, 1)
    call = make_call(((3, 4, 5), (0, 1, 2)), (5, 1), (2, 3), sources0=snapshots)
    check(device, {k: v for k, v in call.items() if k != "pools1" and "conv" not in k})


@pytest.mark.parametrize("pad", [-1, 0])
def test_sentinel_slots(device, pad):
    src = ints([-1, 6, 2**32 + 1, 0, 1, 1, 1, 1], torch.int64)
    check(device, make_call(dst=(2, 3, 4, 5, -1, 6, pad, -7), src_indices=src, pad_slot_id=pad))


@pytest.mark.parametrize("name", tensors(make_call(accepted=(1, 2, 3))))
def test_each_tensor_one_element_into_its_buffer_and_with_gaps(device, name):
    call = make_call(accepted=(1, 2, 3))
    check(device, call | {name: shifted(call[name])})
    check(device, call | {name: restrided(call[name], [2 * s for s in call[name].stride()])})


def test_layers_stacked_in_one_buffer_with_conv_and_state_sharing_a_page(device):
    pages = torch.randn(3, 6, 24 * 4 + 200 + 5).to(BF16).transpose(0, 1)
    conv = pages[..., :96].unflatten(-1, (4, 24)).transpose(-1, -2)
    indices = {k: v for k, v in make_call(accepted=(2, 1, 4)).items() if "pools" not in k}
    check(device, indices | {"pools0": pages[..., 96:296], "conv_pools0": conv})


def test_nothing_to_copy(device):
    check(device, make_call((), ()))
    check(device, make_call(pools0=torch.zeros(6, 0, 3), conv_pools0=torch.zeros(6, 3, 0)))


def test_a_large_slot_far_into_its_pool(device):
    pool = torch.empty_strided((3, 300_001), (2**31 + 2, 1), dtype=BF16, device=device).normal_()
    before = pool.contiguous()
    plait.copy_states([pool], ints([0]).to(device), ints([2]).to(device))
    assert torch.equal(pool, before[[0, 1, 0]])


def test_more_requests_than_a_grid_axis_holds(device):
    pool = torch.randn(2 * 65537, 2, device=device)
    plait.copy_states([pool], *torch.arange(len(pool), device=device).view(2, -1))
    assert torch.equal(*pool.chunk(2))


@given(data=st.data())
def test_any_orders_of_axes(device, data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))

    def pool():
        order = data.draw(st.permutations(range(len(shape) + 1)))
        dense = torch.randn([[6, *shape][axis] for axis in order])
        return dense.permute([order.index(axis) for axis in range(len(order))])

    call = {k: v for k, v in make_call(accepted=(1, 2, 4)).items() if "pools" not in k}
    check(device, call | {"pools0": pool(), "sources0": pool(), "conv_pools0": pool()})


def test_numpy_views_that_run_backwards_and_a_read_only_pool():
    source, pool = numpy.arange(48.0).reshape(2, 4, 6), numpy.zeros((2, 4, 6))
    indices = numpy.array([1]), numpy.array([0])
    plait.copy_states([pool[:, ::-1]], *indices, sources=[source[..., ::-1]])
    assert (pool[0] == source[1, ::-1, ::-1]).all() and not pool[1].any()
    source.flags.writeable = False
    with pytest.raises(ValueError, match="pools is read-only"):
        plait.copy_states([source, pool], *indices)


@pytest.mark.gpu
def test_a_graph_replays_with_new_indices():
    call = make_call(accepted=(1, 1, 1))
    live = copied(call, "cuda")
    graph = captured(lambda: op(**live))
    for name, values in {"src_indices": [3, -1, 3], "num_accepted_tokens": [4, 1, 2]}.items():
        call[name] = ints(values)
        live[name].copy_(call[name])
    graph.replay()
    assert_same_bytes(expected(call), live)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"pools0": torch.zeros(6)}, ValueError, r"pools has shape \[6\]; expected \[slots, ...\]"),
        ({"pools0": torch.zeros(1, 4).expand(6, 4)}, ValueError, "pools .* may not broadcast"),
        ({"pools0": None}, TypeError, "pools is None; expected a tensor"),
        ({f"pools{i}": torch.zeros(6, 1) for i in range(11)}, ValueError, "13 tensors in all"),
        (
            {"sources0": torch.zeros(6, 4, 8, 32)},
            ValueError,
            "sources has 1 tensors; expected none",
        ),
        (
            {f"sources{i}": torch.zeros(6, 4, 8, 3) for i in (0, 1)},
            ValueError,
            r"sources\[0\] has shape",
        ),
        (
            {f"sources{i}": torch.zeros(6, 4, 8, 3).half() for i in (0, 1)},
            TypeError,
            r"sources\[0\] has dtype",
        ),
        (
            {"dst_indices": ints([0])},
            ValueError,
            r"dst_indices has shape \[1\]; expected \[requests=3\]",
        ),
        ({"src_indices": torch.zeros(3)}, TypeError, "src_indices has dtype float32"),
    ],
)
def test_refused(device, change, error, message):
    assert_refused(op, copied(make_call() | change, device), error, message)


def test_a_tensor_is_not_taken_for_a_list_of_its_slots():
    with pytest.raises(TypeError, match="pools is Tensor; expected a list of tensors"):
        plait.copy_states(torch.zeros(6, 4, 8), ints([0]), ints([1]))


def test_an_accepted_count_that_would_change_nothing_is_refused():
    call = {k: v for k, v in make_call(accepted=(1, 2, 3)).items() if "conv" not in k}
    assert_refused(op, call, ValueError, "num_accepted_tokens was given without conv_pools")
