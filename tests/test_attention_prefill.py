"""The kernel that Hopper takes for long queries, and its order of work."""

import pytest
import torch

import plait
from attention import GPU_BACKENDS, SPLIT, WHOLE, check, make_call, op, run
from harness import BF16, F16, FP8, INT8, listed_kernels, shifted

BACKENDS = GPU_BACKENDS[:1]
#: A decode, a chunk of a prompt, drafts, an empty row, a whole prompt, and one with too few keys.
MIXED = {"lengths": (900, 777, 40, 0, 130, 20), "tokens": [1, 150, 9, 0, 130, 50], "spare_rows": 2}


def plan_of(call):
    return plait.explain(op, **call, target="sm_90")


def long_call(**choices):
    call = make_call(**MIXED | {"heads": 12} | choices)
    assert plan_of(call).kernel.startswith("attention::prefill")
    return call


@pytest.mark.parametrize(
    ("head_dim", "cache"),
    [
        (64, BF16),
        (64, FP8),
        (128, BF16),
        (128, FP8),
        (192, F16),
        (192, INT8),
        (256, BF16),
        (256, FP8),
    ],
    ids=str,
)
def test_pages_by_window_by_split(backend, head_dim, cache):
    for page_size, window in [(16, None), (64, 70), (528, 300), (128, None)]:
        call = long_call(head_dim=head_dim, cache=cache, page_size=page_size, sliding_window=window)
        check(backend, call)
        check(backend, call, **SPLIT, blocks=5)


def test_very_long_queries_get_a_third_warpgroup(backend):
    call = long_call(head_dim=128, sliding_window=300)
    assert plan_of(call | {"max_query_len": 8192}).threads == plan_of(call).threads + 128
    check(backend, call | {"max_query_len": 8192})
    check(backend, call | {"max_query_len": 8192}, **SPLIT, blocks=5)


@pytest.mark.parametrize("blocks", [1, 2, 3, 7, 16, 40])
@pytest.mark.parametrize("split", [SPLIT, WHOLE], ids=["split", "whole"])
def test_every_tile_is_taken_once_however_the_rounds_fall(backend, blocks, split):
    call = long_call(lengths=(400, 9000, 3, 333), tokens=[400, 70, 3, 333])
    check(backend, call, **split, blocks=blocks)


@pytest.mark.parametrize("blocks", [16, 17, 26, 132])
def test_equal_tiles_are_cut_alike(backend, blocks):
    check(backend, long_call(lengths=(6000, 6000), tokens=[40, 40]), blocks=blocks)


def test_many_sequences_and_many_of_them_empty(backend):
    tokens = [0, 1, 0, 0, 2] * 90 + [200] + [0] * 50
    call = long_call(lengths=[7 * count for count in tokens], tokens=tokens, max_query_len=200)
    check(backend, call, blocks=9)


@pytest.mark.parametrize(("query", "cache", "output"), [(FP8, BF16, FP8), (F16, FP8, F16)], ids=str)
def test_every_option_at_once(backend, query, cache, output):
    scales = {name: torch.rand(6, 2) + 0.5 for name in ("q_scale", "v_scale", "out_scale")}
    options = {"sliding_window": 200, "soft_cap": 5.0 if query == FP8 else 300.0, "tree": True}
    dtypes = {"query": query, "cache": cache, "output": output}
    call = long_call(**dtypes, **scales, **options, sunk=True, k_scale=torch.tensor([-0.7, 1.0]))
    call["sinks"][:2] = torch.tensor([torch.inf, -torch.inf])
    check(backend, call)
    check(backend, call, **SPLIT, blocks=5)


@pytest.mark.parametrize("cache", [BF16, FP8], ids=str)
def test_scales_that_are_negative_or_zero_and_pages_outside_the_pool(backend, cache):
    call = long_call(cache=cache, k_scale=torch.tensor([-0.7, 0.0]))
    call["page_table"][1, [0, 5, 24]] = torch.tensor([-1, 2**30, -1], dtype=torch.int32)
    check(backend, call)


@pytest.mark.parametrize("cache", [BF16, FP8], ids=str)
@pytest.mark.parametrize("slope", [-1.0, 0.03, 1.0])
def test_logits_that_keep_rising_or_falling(backend, cache, slope):
    call = long_call(lengths=(448,), tokens=[300], page_size=448, cache=cache, softmax_scale=1.0)
    keys = call["k_cache"].float()
    keys[:, :, :, 0] = torch.arange(448.0)[:, None]
    call["q"] *= 0.05
    call["q"][:, ::2, 0] = slope
    check(backend, call | {"k_cache": keys.to(cache)}, **WHOLE)


def test_out_may_be_q(backend):
    call = long_call()
    check(backend, call | {"out": call["q"]}, **SPLIT, blocks=5)


@pytest.mark.parametrize("cache", [BF16, FP8], ids=str)
def test_a_token_has_the_same_bits_wherever_its_prompt_is_cut(backend, cache):
    """In the batch-invariant mode. The last cut makes it a decode."""
    call = long_call(lengths=(700,), tokens=[700], spare_rows=0, cache=cache, softmax_scale=1.0)
    plait.set_batch_invariant(True)
    try:
        whole = run(backend, call)
        for first, end in [(0, 37), (37, 450), (450, 699), (699, 700)]:
            chunk = {name: call[name][first:end] for name in ("q", "out", "lse")}
            chunk["seq_lens"] = torch.tensor([end])
            chunk["cu_seqlens"] = torch.tensor([0, end - first])
            live = run(backend, call | chunk)
            assert all(torch.equal(live[name], whole[name][first:end]) for name in ("out", "lse"))
    finally:
        plait.set_batch_invariant(False)


def test_its_kernels_are_among_those_listed_for_a_decode():
    decode = make_call((5, 9), [1, 1], heads=12, head_dim=128)
    listed = listed_kernels(op, decode, "sm_90")
    for longest in (30, 2000, 2**20):
        assert plan_of(long_call(head_dim=128, max_query_len=longest)).kernel in listed


def test_calls_that_it_cannot_serve_say_why():
    call = long_call()
    assert not plan_of(call).notes
    for slower, reason in [
        (call | {"q": shifted(call["q"])}, "not aligned to 8 elements"),
        (make_call(**MIXED, head_dim=96), "not a multiple of 64"),
        (make_call(**MIXED, page_size=1), "TMA cannot move the cache"),
    ]:
        plan = plan_of(slower)
        assert plan.kernel.startswith("attention::stream") and reason in plan.notes[-1]
