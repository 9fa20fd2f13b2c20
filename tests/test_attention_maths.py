"""Every feature of paged_attention, alone and together, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention import (
    GPU_BACKENDS,
    SPLIT,
    WHOLE,
    assert_right,
    check,
    every_argument,
    expected_results,
    make_call,
    mask_words,
    run,
)
from harness import BF16, CPU_BACKENDS, F16, F32, FP8, INT8
from plait.bench.reference import relative_error

BACKENDS = CPU_BACKENDS + GPU_BACKENDS
CACHES = [BF16, F16, FP8, INT8]
DRAFTS = {
    "none": {},
    "chain": {"tokens": 4},
    "tree": {"tokens": 7, "tree": True},
    "ragged": {"tokens": [5, 2, 0, 32]},
    "ragged-tree": {"tokens": [5, 2, 0, 32], "tree": True},
}


@pytest.mark.parametrize("cache", CACHES, ids=str)
@pytest.mark.parametrize("drafts", DRAFTS)
def test_cache_by_drafts_by_sinks_by_window_by_split(backend, cache, drafts):
    for window in (None, 6, 100):
        call = make_call(cache=cache, sunk=True, sliding_window=window, **DRAFTS[drafts])
        for sinks in (None, call["sinks"]):
            for split in (WHOLE, {}, SPLIT, SPLIT | {"blocks": 5}):
                check(backend, call | {"sinks": sinks}, **split)


def test_every_argument_at_once(backend):
    check(backend, every_argument(), **SPLIT)


@pytest.mark.parametrize("cache", [BF16, FP8], ids=str)
@pytest.mark.parametrize("head_dim", [8, 32, 48, 72, 80, 96, 128, 160, 248, 256])
def test_head_dims(backend, cache, head_dim):
    check(backend, make_call(head_dim=head_dim, cache=cache), **SPLIT)


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(1, 1), (6, 6), (8, 8), (15, 3), (24, 4), (32, 2), (24, 1), (128, 2)]
)
def test_query_heads_read_their_own_kv_head(backend, heads, kv_heads):
    check(backend, make_call(heads=heads, kv_heads=kv_heads, cache=FP8, sunk=True), **SPLIT)


@pytest.mark.parametrize(("head_dim", "cache"), [(128, FP8), (128, BF16), (256, FP8), (256, BF16)])
@pytest.mark.parametrize("tokens", [None, 4, [1, 0, 3, 300]], ids=str)
def test_real_models_tiles(backend, head_dim, cache, tokens):
    if backend.device == "cpu" and isinstance(tokens, list):
        tokens = [min(count, 40) for count in tokens]  # That is already many of its tiles.
    call = make_call(tokens=tokens, heads=32, head_dim=head_dim, page_size=64, cache=cache)
    check(backend, call)
    check(backend, call, blocks=3)


@pytest.mark.parametrize(("head_dim", "cache"), [(192, BF16), (256, BF16), (256, F16)])
@pytest.mark.parametrize("page_size", [1, 16])
def test_long_queries_of_long_heads(backend, head_dim, cache, page_size):
    """On Hopper, their keys and values go through the ring apart."""
    shape = {"heads": 16, "head_dim": head_dim, "page_size": page_size, "cache": cache}
    for window in (None, 70):
        call = make_call((900, 200, 40, 0), [1, 150, 9, 2], **shape, sliding_window=window)
        check(backend, call)
        check(backend, call, **SPLIT, blocks=5)


def test_every_argument_with_long_heads(backend):
    check(backend, every_argument(BF16, head_dim=256), **SPLIT)


@pytest.mark.parametrize("blocks", [2, 3, 5, 6, 10, 11, 36, 37, 72, 73, 144, 145, 300])
def test_a_tile_in_any_number_of_parts(backend, blocks):
    call = make_call((10000,), 3, heads=16, kv_heads=1, head_dim=128, cache=FP8, sunk=True)
    check(backend, call, **SPLIT, blocks=blocks, gap_kib=0)


@pytest.mark.parametrize(("head_dim", "cache"), [(64, FP8), (128, BF16), (256, FP8)])
@pytest.mark.parametrize("batch", [20, 130])
@pytest.mark.parametrize("even", [False, True])
def test_larger_batches_take_more_heads_at_once(backend, head_dim, cache, batch, even):
    lengths = [100] * batch if even else torch.randint(200, (batch,)).tolist()
    check(backend, make_call(lengths, heads=16, kv_heads=4, head_dim=head_dim, cache=cache))


@pytest.mark.parametrize("page_size", [1, 16, 48, 1056])
def test_page_sizes(backend, page_size):
    check(backend, make_call((1, 15, 16, 17, 2200), page_size=page_size, sliding_window=1111))


@pytest.mark.parametrize("window", [None, 70])
def test_a_prefill_chunk_beside_decodes_and_drafts(backend, window):
    lengths, tokens = (900, 333, 40, 130, 1), [1, 333, 4, 65, 1]
    call = make_call(lengths, tokens, sliding_window=window, tree=True)
    check(backend, call)
    check(backend, call, blocks=7)


@pytest.mark.parametrize("hint", [1, 3, 2**40])
def test_a_wrong_max_query_len_costs_only_time(backend, hint):
    check(backend, make_call(tokens=[1, 0, 9, 70], max_query_len=hint))


@pytest.mark.parametrize(
    ("query", "cache", "output"),
    [(FP8, FP8, BF16), (FP8, BF16, F16), (F16, FP8, F16), (F16, INT8, FP8), (BF16, FP8, FP8)],
    ids=str,
)
def test_dtypes_of_queries_and_outputs(backend, query, cache, output):
    scales = {"q_scale": 0.6, "out_scale": 0.002 if output == FP8 else 1.0}  # Some saturate.
    check(backend, make_call(query=query, cache=cache, output=output, **scales), **SPLIT)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (4, 1), (4, 2)], ids=str)
def test_scales_as_tensors(backend, shape):
    names = ("q_scale", "k_scale", "v_scale", "out_scale")
    check(backend, make_call(cache=FP8, **{name: torch.rand(shape) + 0.5 for name in names}))


def test_a_scale_on_the_device_may_be_negative_or_zero(backend):
    check(backend, make_call(cache=FP8, k_scale=torch.tensor([-0.7, 0.0])))


@pytest.mark.parametrize("cap", [1e-30, 0.5, 50.0, 51.0, 300.0, 1e6, 3e38])
def test_soft_cap(backend, cap):
    check(backend, make_call(tokens=3, soft_cap=cap, softmax_scale=3.0, sunk=True), **SPLIT)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_extreme_sinks(backend, dtype):
    sinks = torch.tensor([-torch.inf, -100, -1e30, 0, 5, 30, 60, 70]).to(dtype)
    call = make_call((150, 37), cache=FP8, sinks=sinks)
    check(backend, call, **SPLIT)


@pytest.mark.parametrize("split", [SPLIT, WHOLE], ids=["split", "whole"])
def test_an_infinite_sink_takes_all_the_weight(backend, split):
    sinks = torch.tensor([torch.inf, 0, 1e38, -torch.inf]).repeat(2)
    call = make_call(sinks=sinks)
    out, lse = expected_results(call)
    assert not out[:, ::2].any() and lse[:, ::4].isposinf().all()
    check(backend, call, **split)


@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_bf16_queries_outside_the_range_of_fp16(backend, size):
    call = make_call(cache=FP8, k_scale=1 / size)
    check(backend, call | {"q": call["q"] * size})


@pytest.mark.parametrize("cache", [BF16, FP8], ids=str)
@pytest.mark.parametrize("slope", [-1.0, -0.02, 0.02, 1.0])
def test_logits_that_keep_rising_or_falling(backend, cache, slope):
    call = make_call((448,), page_size=448, cache=cache, softmax_scale=1.0)
    keys = call["k_cache"].float()
    keys[:, :, :, 0] = torch.arange(448.0)[:, None]
    call["q"] *= 0.05
    call["q"][..., 0] = slope
    check(backend, call | {"k_cache": keys.to(cache)}, **WHOLE)


@pytest.mark.parametrize("cache", [FP8, INT8], ids=str)
def test_every_8_bit_number_is_read_exactly(backend, cache):
    call = make_call((1,) * 2, heads=2, cache=cache, output=F16, v_scale=1.0)
    numbers = torch.arange(256, dtype=torch.uint8).view(cache).float().nan_to_num(0).view(2, 2, 64)
    values = call["v_cache"].float()
    values[call["page_table"][:, 0].long(), 0] = numbers
    live = run(backend, call | {"v_cache": values.to(cache)})
    assert torch.equal(live["out"].float().cpu(), numbers)


def test_an_fp8_cache_is_within_0_6_percent(backend):
    call = make_call((8192,), heads=32, head_dim=128, page_size=64, cache=FP8)
    assert relative_error(run(backend, call)["out"].cpu(), expected_results(call)[0]) < 0.006


@pytest.mark.parametrize("split", [{}, WHOLE], ids=["split", "whole"])
@pytest.mark.parametrize("high", [12.0, 18.0])
def test_one_high_logit_among_128k_keys(backend, split, high):
    """The other keys together weigh about as much as it, or 0.2%, and each far less than fp16's
    smallest normal number."""
    call = make_call((2**17,), heads=2, page_size=2**17, cache=FP8, output=F16, softmax_scale=1.0)
    keys = torch.zeros(call["k_cache"].shape[1:])
    keys[0, :, 0] = high
    call["k_cache"] = keys.to(FP8).expand(call["k_cache"].shape)
    call["v_cache"] = torch.ones_like(keys).to(FP8).expand(call["k_cache"].shape)
    call["q"][..., 0] = 1
    assert (run(backend, call, **split)["out"] - 1).abs().max() <= 2**-10


@pytest.mark.parametrize(
    ("masks", "visible"),
    [
        ([15] * 4, [range(11, 20), range(12, 20), range(13, 20), range(14, 20)]),
        # The tree 0 -> 1, 0 -> 2 -> 3: siblings have one position.
        (
            [1, 3, 5, 13],
            [range(11, 17), range(12, 18), [*range(12, 17), 18], [13, 14, 15, 16, 18, 19]],
        ),
    ],
)
def test_each_draft_is_the_mean_over_its_own_keys(backend, masks, visible):
    call = make_call((20,), 4, sliding_window=6, draft_mask=mask_words([masks]))
    call["q"].zero_()
    call["v_cache"][call["page_table"][0, 0], :20] = torch.eye(64)[:20, None]
    out = run(backend, call)["out"][0, :, 0].float().cpu()
    for row, keys in zip(out, visible, strict=True):
        assert row.nonzero()[:, 0].tolist() == list(keys)
        torch.testing.assert_close(
            row[list(keys)] * len(keys), torch.ones(len(keys)), atol=0.01, rtol=0
        )


@pytest.mark.parametrize("window", [None, 1, 3])
def test_any_bits_are_a_mask(backend, window):
    call = make_call((150, 2, 7, 64), 7, tree=True, sliding_window=window)
    call["draft_mask"] = torch.randint(-(2**31), 2**31, (4, 7), dtype=torch.int32)
    check(backend, call)


def test_rows_that_see_nothing_are_zero(backend):
    live = check(backend, make_call((0, 2, -5), 4))
    assert not live["out"][0].any() and not live["out"][1, :2].any() and live["out"][1, 2].any()
    assert (live["lse"][2] == -torch.inf).all()


def test_nan_in_one_sequence_stays_there(backend):
    clean = make_call()
    dirty = clean | {"q": clean["q"].clone()}
    dirty["q"][0] = torch.nan
    live = run(backend, dirty, **SPLIT)
    assert live["out"][0].isnan().all()
    assert torch.equal(live["out"][1:], check(backend, clean, **SPLIT)["out"][1:])


@settings(max_examples=25)
@given(data=st.data())
def test_random_batches(backend, data):
    draw = data.draw
    tokens = draw(st.lists(st.sampled_from([0, 1, 1, 2, 5, 32, 33, 90]), min_size=1, max_size=6))
    call = make_call(
        [draw(st.integers(0, 400)) for _ in tokens],
        tokens,
        page_size=draw(st.sampled_from([16, 48, 64])),
        cache=FP8,
        tree=True,
        sunk=True,
        spare_rows=draw(st.integers(0, 2)),
        sliding_window=draw(st.none() | st.integers(1, 200)),
        max_query_len=draw(st.sampled_from([1, 8, 90])),
    )
    split = {name: draw(st.integers(1, 40)) for name in ("blocks", "least_share", "whole_cost")}
    assert_right(call, run(backend, call, **split))
