"""Packing, slots, checkpoints, views and graphs."""

import concurrent.futures

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from harness import (
    BF16,
    CPU_BACKENDS,
    F16,
    Backend,
    assert_only_writes,
    assert_same_bytes,
    captured,
    copied,
    ints,
    restrided,
    shifted,
    tensors,
)
from plait._native import tuned
from ssd import GPU_BACKENDS, check, expected_writes, make_call, op, within_rounding

BACKENDS = CPU_BACKENDS + GPU_BACKENDS
on_each_gpu_algorithm = pytest.mark.parametrize("backend", GPU_BACKENDS, ids=str)


@pytest.mark.parametrize(
    "lengths",
    [(3, 0, 5), (1,), (0,), (), (64, 63, 65, 128, 1), (0, 700, 0, 300), (9,) * 70 + (400,)],
    ids=lambda lengths: f"{sum(lengths)}in{len(lengths)}",
)
def test_sequences_of_any_length(backend, lengths):
    flags = torch.arange(len(lengths)) % 3 != 1
    check(backend, make_call(lengths, has_initial_state=flags))


def test_without_offsets_all_tokens_are_one_sequence(backend):
    check(backend, make_call((300,), query_start_loc=None))


def test_rows_that_no_sequence_owns_are_zero(backend):
    call = make_call(spare_rows=200, query_start_loc=ints([2, 5, 141], torch.int64))
    for name in ("x", "dt", "B", "C"):
        call[name][:2] = call[name][141:] = torch.nan
    check(backend, call)
    check(backend, make_call((), spare_rows=3))
    check(backend, make_call(query_start_loc=ints([-9, 5, 2**40], torch.int64)))


def test_a_neighbours_nan_changes_no_bit(backend):
    call = make_call((30, 200, 70))
    if clean := check(backend, call):
        for name in ("x", "dt", "B", "C"):
            call[name][:30] = call[name][230:] = torch.nan
        call["initial_states"][[0, 2]] = torch.nan
        poisoned = copied(call, backend.device)
        backend.run(op, poisoned)
        assert torch.equal(poisoned["out"][30:230], clean["out"][30:230])
        assert torch.equal(poisoned["final_states"][1], clean["final_states"][1])


def test_offsets_out_of_order_stay_in_bounds(backend):
    backend.skip_unless_available()
    call = make_call((100,) * 5, slots=9, state_batch_indices=ints([2, 3, 4, 5, 6]))
    call["query_start_loc"] = ints([400, 10, 9000, -7, 300, 100])
    padded = torch.full((628, 4, 64), 7.0, dtype=BF16, device=backend.device)
    live = copied(call, backend.device) | {"out": padded[64:564]}
    backend.run(op, live)
    assert (padded[:64] == 7).all() and (padded[564:] == 7).all()
    assert torch.equal(live["final_states"].cpu()[[0, 1, 7, 8]], call["final_states"][[0, 1, 7, 8]])


@pytest.mark.parametrize("pad", [-1, 0])
def test_a_pool_in_place_with_sentinels_and_recycled_slots(backend, pad):
    call = make_call((300, 20, 140, 0, 5, 300), slots=6, pad_slot_id=pad)
    call["state_batch_indices"] = ints([4, -1, 0, 2, 6, 1])
    call["has_initial_state"] = ints([1, 1, 1, 0, 1, 0], torch.bool)
    call["initial_states"][[1, 2, 3, 5]] = torch.nan
    check(backend, call)


def test_two_sequences_resume_one_slot_into_others(backend):
    slots = {"state_batch_indices": ints([1, 1, 1]), "dst_state_batch_indices": ints([3, 0, -1])}
    check(backend, make_call((200, 7, 9), slots=4, **slots))


def test_a_checkpoint_counts_from_the_resumed_token(backend):
    """Resume at token 50, run 60 more: offset 46 holds the state after token 96."""
    whole = make_call((110,), slots=2, state_batch_indices=ints([0]), query_start_loc=None)
    if not check(backend, whole):
        return
    live = copied(whole, backend.device)

    def part(call, span):
        return call | {name: call[name][span] for name in ("x", "dt", "B", "C", "out")}

    checkpoint = copied(
        {"checkpoint_offsets": ints([46]), "checkpoint_indices": ints([1])}, backend.device
    )
    backend.run(op, part(live, slice(50)))
    backend.run(op, part(live, slice(50, 110)) | checkpoint)
    _, (*_, state), _ = expected_writes(part(whole, slice(96)))
    within_rounding(BF16)(live["final_states"][1], state, "the checkpoint")


def test_a_checkpoint_of_no_tokens_holds_the_initial_state(backend):
    call = make_call((0,), checkpoint_offsets=ints([5]), checkpoint_indices=ints([1]))
    call["initial_states"].fill_(7)
    pool = torch.full((2, *call["initial_states"].shape[1:]), torch.nan)
    if live := check(backend, call | {"checkpoint_states": pool}):
        assert (live["checkpoint_states"][1] == 7).all()


def test_many_checkpoints_in_any_order(backend):
    offsets = ints([[128, 1, 299, 0, 64, 65], [999, 3, 3, -2, 2, 1], [5, 0, 0, 0, 0, 0]])
    slots = ints([[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, -1, 12], [10, 11, 11, 11, 11, 11]])
    pool = torch.full((12, 4, 64, 128), torch.nan)
    call = make_call((300, 4, 0), checkpoint_offsets=offsets, checkpoint_indices=slots)
    check(backend, call | {"checkpoint_states": pool})
    check(backend, call | {"checkpoint_states": pool.half(), "final_states": None})


def every_argument():
    return make_call((70, 150), slots=6, gated=True, state=F16) | {
        "has_initial_state": ints([1, 0]),
        "state_batch_indices": ints([1, 2]),
        "dst_state_batch_indices": ints([3, 2], torch.int64),
        "checkpoint_offsets": ints([64, 9]),
        "checkpoint_indices": ints([4, 5]),
    }


@pytest.mark.parametrize("name", tensors(every_argument()))
def test_each_tensor_one_element_into_its_buffer(backend, name):
    call = every_argument()
    check(backend, call | {name: shifted(call[name])})


@pytest.mark.parametrize("last_axis_too", [False, True])
def test_every_stride_doubled(backend, last_axis_too):
    call = every_argument()
    for name, tensor in tensors(call).items():
        strides = [2 * stride for stride in tensor.stride()]
        if tensor.dim() == 4 or (tensor.dim() == 3 and not last_axis_too):
            strides[-1] = 1
        call[name] = restrided(tensor, strides)
    check(backend, call | {"final_states": call["initial_states"]})


@pytest.mark.parametrize("extra", [0, 2, 4])  # Rows aligned to 8, 4 and 16 bytes.
def test_slices_of_one_projection(backend, extra):
    z, x, B, C, dt, _ = torch.randn(135, 1028 + extra).to(BF16).split([256] * 4 + [4, extra], dim=1)
    views = {"x": x.view(135, 4, 64), "z": z.view(135, 4, 64), "dt": dt}
    check(backend, make_call() | views | {"B": B.view(135, 2, 128), "C": C.view(135, 2, 128)})


def test_heads_outermost_and_broadcast_groups(backend):
    call = make_call()
    call["x"] = call["x"].transpose(0, 1).contiguous().transpose(0, 1)
    check(backend, call)
    check(backend, call | {"B": call["B"][:, :1].expand(-1, 2, -1)})


def test_far_tokens_and_the_last_slot_of_a_huge_pool(backend):
    backend.skip_unless_available()
    call = make_call((130,), state=BF16)
    far = torch.empty_strided((130, 4, 64), (2**25 + 256, 64, 1), dtype=BF16, device=backend.device)
    pool = torch.empty(2**16 + 2, 4, 64, 128, dtype=BF16, device=backend.device)
    far.copy_(call["x"])
    pool[:2] = pool[-2:] = call["initial_states"]
    live = copied(call | {"state_batch_indices": ints([len(pool) - 1])}, backend.device)
    backend.run(op, live | {"x": far, "out": far, "initial_states": pool, "final_states": pool})
    (*_, y), (*_, state), _ = expected_writes(call)
    within_rounding(BF16)(far.contiguous(), y, "out")
    within_rounding(BF16)(pool[-1], state, "the last slot")
    assert (pool[[0, 1, -2]].cpu() == call["initial_states"]).all()


def test_more_sequences_than_a_grid_axis_holds(backend):
    backend.skip_unless_available()
    call = make_call((1,) * 65537, 2, 8, 8, 1, D=None, initial_states=None)
    live = copied(call, backend.device)
    backend.run(op, live)
    step = torch.nn.functional.softplus(call["dt"].double() + call["dt_bias"])
    state = (step[..., None] * call["x"].double())[..., None] * call["B"].double()[:, :, None]
    for rows in (slice(None), slice(-3, None)):
        within_rounding(BF16)(live["final_states"][rows], state[rows], "final_states")
    within_rounding(BF16)(live["out"], (state * call["C"].double()[:, :, None]).sum(-1), "out")


@settings(max_examples=15)
@given(data=st.data())
def test_any_traffic(backend, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    lengths = data.draw(st.lists(st.integers(0, 70) | st.integers(0, 500), min_size=1, max_size=5))
    count = len(lengths)
    slots = torch.randperm(4 * count).view(count, 4)
    slots[torch.rand(count, 4) < 0.15] = -1
    call = make_call(
        lengths, 2, 32, 64, 1, slots=4 * count, spare_rows=data.draw(st.integers(0, 70))
    )
    call |= {
        "has_initial_state": torch.rand(count) < 0.6,
        "state_batch_indices": slots[:, 0],
        "dst_state_batch_indices": slots[:, data.draw(st.integers(0, 1))],
        "checkpoint_offsets": (torch.rand(count, 2) * 1.2 * ints(lengths)[:, None]).int(),
        "checkpoint_indices": slots[:, 2:],
    }
    check(backend, call)


def test_a_call_from_a_new_thread_with_a_weight_that_requires_grad(device):
    call = make_call()
    live = copied(call, device)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(op, **live | {"D": torch.nn.Parameter(live["D"])}).result()
    assert_only_writes(call, live, expected_writes(call), within_rounding(BF16))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(5000,), (40, 3000, 1), (700,) * 40], ids=len)
def test_the_planners_own_cuts_and_pairs(lengths):
    check(Backend("cuda"), make_call(lengths, dstate=16, head_dim=8))


@pytest.mark.gpu
@on_each_gpu_algorithm
def test_a_graph_replays_with_new_offsets_and_slots(backend):
    backend.skip_unless_available()
    live = copied(make_call((300, 100), slots=3, state_batch_indices=ints([0, 1])), "cuda")
    graph = captured(lambda: backend.run(op, live))
    later = make_call((3, 390), spare_rows=7, slots=3, state_batch_indices=ints([2, 0]))
    for name, tensor in tensors(later).items():
        live[name].copy_(tensor)
    graph.replay()
    assert_only_writes(later, live, expected_writes(later), within_rounding(BF16))


@pytest.mark.gpu
def test_a_dirty_workspace_reused_at_another_size():
    workspace = torch.full((1 << 22,), 0xFF, dtype=torch.uint8, device="cuda")
    for lengths in [(900,), (100, 300)]:
        call = make_call(lengths)
        dirty, fresh = copied(call, "cuda"), copied(call, "cuda")
        with tuned(span=128):
            needed = plait.explain(op, **dirty).workspace_bytes
            with pytest.raises(
                ValueError, match=f"workspace has 16 bytes; expected at least {needed}"
            ):
                op(**dirty, workspace=workspace[:16])
            assert_same_bytes(call, dirty)
            op(**dirty, workspace=workspace)
            op(**fresh, workspace=torch.zeros_like(workspace[:needed]))
        assert_same_bytes(dirty, fresh)


@pytest.mark.gpu
@on_each_gpu_algorithm
def test_the_ring_gives_the_same_bits_every_time(backend):
    backend.skip_unless_available()
    live = copied(make_call((64, 450) * 8, 16), "cuda")
    first = backend.run(op, live).clone()
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        differences += (backend.run(op, live) != first).any()
    assert differences == 0
