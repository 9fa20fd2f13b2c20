"""Graphs, threads, dependent launch and plans."""

import concurrent.futures
import itertools

import pytest
import torch

import plait
from attention import GPU_BACKENDS, SPLIT, assert_right, every_argument, make_call, op, run
from harness import BF16, FP8, TARGETS, captured, copied, ints, shifted, tensors
from plait._native import instead_of_running, library
from plait.models.shapes import ATTENTION

BACKENDS = GPU_BACKENDS


def test_a_graph_replays_with_any_lengths(backend):
    """Its kernel is first called inside the capture."""
    backend.skip_unless_available()
    call = make_call((4000, 4000, 4000), [2, 2, 2], heads=10, sunk=True)
    live = copied(call, "cuda")
    graph = captured(lambda: backend.run(op, live))
    for lengths, offsets in [([4000, 1, 0], [0, 1, 2, 3]), ([7, 300, 3999], [0, 0, 5, 6])]:
        call |= {"seq_lens": ints(lengths), "cu_seqlens": ints(offsets)}
        for name, tensor in tensors(call).items():
            live[name].copy_(tensor)
        graph.replay()
        assert_right(call, live)


@pytest.mark.gpu
def test_allocates_no_device_memory_when_given_a_workspace():
    live = copied(make_call(), "cuda")
    size = plait.explain(op, **live).workspace_bytes
    workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    op(**live, workspace=workspace)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_calls_from_new_threads_with_sinks_that_require_grad(device):
    calls = [make_call(sunk=True) for _ in range(3)]
    lives = [copied(call, device) for call in calls]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(
            pool.map(lambda live: op(**live | {"sinks": torch.nn.Parameter(live["sinks"])}), lives)
        )
    for call, live in zip(calls, lives, strict=True):
        assert_right(call, live)


def test_the_cpus_threads_do_not_change_the_result():
    call, threads = every_argument(), torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(op(**copied(call)))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_a_chain_of_dependent_launches_matches_plain_ones(backend):
    """Each kernel is released before the one ahead has written its queries, keys or workspace."""
    backend.skip_unless_available()
    call = make_call((900, 40, 333), heads=2)
    results = []
    for dependent in (False, True):
        live = copied(call, "cuda") | {"enable_pdl": dependent}
        live["workspace"] = torch.empty(1 << 26, dtype=torch.uint8, device="cuda")

        def layers(live=live):
            q, out = live["q"], live["out"]
            cache = [live[name] for name in ("k_cache", "v_cache", "page_table", "seq_lens")]
            for _ in range(12):
                plait.append_kv(q, q, *cache, k_scale=0.25, enable_pdl=live["enable_pdl"])
                backend.run(op, live | {"q": q, "out": out})
                q, out = out, q

        captured(layers).replay()
        results.append(live["q"])
    assert results[0].isfinite().all() and torch.equal(*results)


def test_lengths_and_scales_written_by_the_kernel_before_are_read_after_it(backend):
    backend.skip_unless_available()
    call = make_call((700,), k_scale=torch.tensor(0.5))
    live = copied(call, "cuda") | {"enable_pdl": True}
    # The last bytes that a long append_kv writes are the length and the scale.
    pool = torch.zeros(2, 1 << 16, 16, 1, 8, dtype=BF16, device="cuda")
    rows = torch.zeros(1 << 20, 1, 8, dtype=BF16, device="cuda")
    rows[-1, 0, :4] = torch.cat([call["seq_lens"].view(BF16), call["k_scale"][None].view(BF16)])
    slots = torch.arange(len(rows), device="cuda")
    words = pool[1, -1, -1, 0].view(torch.int32)
    late = live | {"seq_lens": words[:1], "k_scale": words[1:2].view(torch.float32)}
    late["workspace"] = torch.empty(1 << 26, dtype=torch.uint8, device="cuda")

    def both():
        plait.append_kv(rows, rows, *pool, slot_mapping=slots, enable_pdl=True)
        backend.run(op, late)

    captured(both).replay()
    assert_right(call, live)


@pytest.mark.parametrize("heads", [{"cache": FP8}, {"head_dim": 256}], ids=str)
def test_a_reused_ring_gives_the_same_bits_every_time(backend, heads):
    call = make_call((900, 64, 33, 1500), [1, 40, 4, 2], **heads, tree=True)
    backend = type(backend)("cuda", backend.algorithm, backend.tuning | SPLIT | {"blocks": 3})
    live = run(backend, call)
    first = live["out"].clone()
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        differences += (backend.run(op, live) != first).any()
    assert differences == 0


def shaped(batch, tokens, heads, kv_heads, head_dim, cache, shift=0):
    """A call whose tensors take no memory."""
    pool = shifted(torch.zeros(2, 16, kv_heads, head_dim).to(cache), shift)
    return {
        "q": torch.zeros(head_dim, dtype=BF16).expand(batch, tokens, heads, -1),
        "k_cache": pool,
        "v_cache": pool,
        "page_table": ints([0]).expand(batch, 8192),
        "seq_lens": ints([0]).expand(batch),
    }


@pytest.mark.parametrize("target", TARGETS)
def test_every_plan_fits_its_device_and_real_models_are_on_the_fast_path(target):
    limit = {"sm_80": 163, "sm_89": 99, "sm_120": 99}.get(target, 227) * 1024
    odd = itertools.product((8, 128), (8,), range(8, 257, 8))
    for shape in [*ATTENTION.values(), *odd, (64, 1, 256)]:
        for cache in (BF16, FP8):
            for batch, tokens in itertools.product((1, 64, 500), (1, 2, 4, 9, 32, 300)):
                plan = plait.explain(op, **shaped(batch, tokens, *shape, cache), target=target)
                assert plan.algorithm == ("hopper" if target == "sm_90" else "portable")
                assert plan.shared_bytes <= limit
                assert shape[2] not in (64, 128, 256) or not plan.notes


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90"])
@pytest.mark.parametrize("model", ATTENTION)
def test_one_workspace_serves_every_batch_and_query_length(target, model):
    calls = [
        shaped(n, tokens, *ATTENTION[model], FP8) for n in (1, 20, 500) for tokens in (1, 4, 9, 300)
    ]
    (size,) = {plait.explain(op, **call, target=target).workspace_bytes for call in calls}
    assert size < 34 << 20


def test_slower_paths_are_named():
    def note(call):
        return plait.explain(op, **call, target="sm_90").notes[0]

    assert "pieces of 2" in note(shaped(1, 1, 8, 2, 64, BF16, shift=1))
    assert "not a multiple of 64 bytes" in note(make_call(head_dim=80))
    assert "pages hold one token" in note(make_call(page_size=1))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_traffic_picks_from_the_listed_kernels(target):
    with instead_of_running("list", target):
        op(**shaped(1, 1, 12, 4, 64, FP8))
    listed = library.last_kernels()
    for batch in (1, 7, 16, 500):
        for tokens in (1, 2, 3, 5, 11, 32, 90, 300):
            for shift in (0, 1, 4, 8):
                call = shaped(batch, tokens, 12, 4, 64, FP8, shift)
                assert plait.explain(op, **call, target=target).kernel in listed
