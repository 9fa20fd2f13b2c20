"""Streams, graphs, threads and dependent launch."""

import concurrent.futures

import pytest
import torch

from harness import (
    BF16,
    CPU_BACKENDS,
    F32,
    Backend,
    assert_only_writes,
    assert_same_bytes,
    captured,
    copied,
    ints,
    replayed,
)
from ssu import GPU_BACKENDS, check, expected_writes, make_call, make_ragged, op, with_snapshots

BACKENDS = CPU_BACKENDS + GPU_BACKENDS

on_each_gpu_algorithm = pytest.mark.parametrize("backend", GPU_BACKENDS, ids=str)


def test_calls_from_new_threads(device):
    calls = [make_call(head_dim=dim) for dim in (56, 56, 88, 88)]
    lives = [copied(call, device) for call in calls]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda live: op(**live), lives))
    for call, live in zip(calls, lives, strict=True):
        assert_only_writes(call, live, expected_writes(call))


@pytest.mark.parametrize("early", [False, True])
def test_dependent_launch_gives_the_same_result(backend, early):
    options = {"enable_pdl": True, "early_state_load": early}
    check(backend, make_call(state_batch_indices=ints([2, -1, 0]), **options))
    check(backend, make_call((2, 7), **options))
    check(backend, make_ragged([2, 0, 3], spare_rows=1, **options))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    check(Backend("cuda:1"), make_call())
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_runs_on_the_current_stream():
    call = make_call()
    live, x = copied(call, "cuda"), call["x"].cuda()
    op(**copied(call, "cuda"))
    live["x"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        live["x"].copy_(x)
        op(**live)
    torch.cuda.synchronize()
    assert_only_writes(call, live, expected_writes(call))


@pytest.mark.gpu
def test_allocates_no_device_memory():
    live = copied(make_call(), "cuda")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    op(**live)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.gpu
@on_each_gpu_algorithm
def test_a_graph_replays_with_new_indices_and_lengths(backend):
    backend.skip_unless_available()

    def traffic(lengths, table, accepted):
        call = make_ragged(lengths, 6 - sum(lengths), slots=7, state_batch_indices=ints(table))
        return call | {
            "dst_state_batch_indices": ints(table),
            "num_accepted_tokens": ints(accepted),
        }

    first = traffic([3, 3], [[0, 1, 2], [3, 4, 5]], [1, 1])
    later = traffic([1, 2], [[6, 5, 4], [2, 0, -1]], [3, 2])
    live = replayed(lambda call: backend.run(op, call), first, later)
    assert_only_writes(later, live, expected_writes(later))


@pytest.mark.gpu
def test_first_call_of_a_kernel_inside_a_capture():
    op(**copied(make_call((1,), 8, 104), "cuda"))
    call = make_call((256,), 8, 104)
    live, eager = copied(call, "cuda"), copied(call, "cuda")
    captured(lambda: op(**live)).replay()
    op(**eager)
    assert_same_bytes(live, eager)


@pytest.mark.gpu
@on_each_gpu_algorithm
@pytest.mark.parametrize("early", [False, True])
def test_a_chain_of_dependent_launches_matches_plain_ones(backend, early):
    """Each kernel releases the next before it writes that one's input, and without early loads
    its state too."""
    backend.skip_unless_available()
    call = make_call((1,), 16, slots=24 if early else 1, gated=True)
    call["C"] *= 0.05
    results = []
    for options in ({}, {"enable_pdl": True, "early_state_load": early}):
        live = copied(call, "cuda") | options

        def layers(live=live):
            x, out = live["x"], live["out"]
            for layer in range(24):
                state = live["state"][layer if early else 0][None]
                backend.run(op, live | {"state": state, "x": x, "out": out})
                x, out = out, x

        captured(layers).replay()
        results.append(live)
    assert results[0]["x"].isfinite().all()
    assert_same_bytes(*results)


@pytest.mark.gpu
@on_each_gpu_algorithm
def test_slots_written_by_the_kernel_before_are_read_after_it(backend):
    backend.skip_unless_available()
    first = make_call((512,), 16, inputs=F32, state_batch_indices=torch.arange(512))
    first["state_batch_indices"][-1] = -1  # So its last blocks write zeros, which mean slot 0.
    first = copied(first, "cuda") | {"enable_pdl": True}
    slot = first["out"][-1, -1, -1:].view(torch.int32)
    slot.fill_(1)
    call = make_call((1,), slots=2, state_batch_indices=ints([0]))
    live = copied(call, "cuda")
    second = live | {"state_batch_indices": slot, "enable_pdl": True}
    captured(lambda: (backend.run(op, first), backend.run(op, second))).replay()
    assert_only_writes(call, live, expected_writes(call))


@pytest.mark.gpu
@on_each_gpu_algorithm
def test_reused_shared_memory_gives_the_same_bits_every_time(backend):
    backend.skip_unless_available()
    if backend.pipelined:
        backend = Backend("cuda", backend.algorithm, {"tiles": 4, "stages": 2})
    call = make_call((4, 16), 16, state=BF16, disable_state_update=True)
    live = copied(with_snapshots(call, 4, 16), "cuda")
    backend.run(op, live)
    first = {name: live[name].clone() for name in ("out", "intermediate_states_buffer")}
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        backend.run(op, live)
        for name, value in first.items():
            differences += (live[name] != value).any()
    assert differences == 0
