"""append_kv against PyTorch's own conversions, byte for byte."""

import itertools

import pytest
import torch

import attention
import plait
from harness import (
    BF16,
    F16,
    FP8,
    INT8,
    assert_refused,
    assert_same_bytes,
    captured,
    copied,
    ints,
    shifted,
    tensors,
)
from test_attention_memory import LAYOUTS, in_layout

op = plait.append_kv


def make_call(lead=(3,), cache=FP8, inputs=BF16, head_dim=72, **options):
    k, v = (3 * torch.randn(2, *lead, 2, head_dim)).to(inputs)
    k_cache, v_cache = torch.randn(2, 9, 16, 2, head_dim).to(cache)
    return {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache} | options


def by_table(lead=(3,), lengths=(17, 1, 48), **options):
    table = torch.randperm(9).int().view(3, 3)
    return make_call(lead, page_table=table, seq_lens=ints(lengths), **options)


def slots_of(call):
    if "slot_mapping" in call:
        slots = call["slot_mapping"].flatten().tolist()
        return [-1 if slot == call.get("pad_slot_id", -1) else slot for slot in slots]
    rows, table = call["k"].shape[:-2].numel(), call["page_table"].tolist()
    bounds = call.get("cu_seqlens", torch.linspace(0, rows, len(table) + 1)).int().clamp(0, rows)
    slots = [-1] * rows
    for sequence, (first, end) in enumerate(itertools.pairwise(bounds.tolist())):
        for row in range(first, end):
            position = int(call["seq_lens"][sequence]) - (end - row)
            if 0 <= position < 16 * len(table[0]):
                slots[row] = table[sequence][position // 16] * 16 + position % 16
    return slots


def expected(call):
    after = copied(call)
    for name in "kv":
        cache = after[f"{name}_cache"]
        cache = cache.transpose(1, 2) if call.get("kv_layout") == "HND" else cache
        scale = torch.as_tensor(call.get(f"{name}_scale", 1.0)).reshape(-1, 1)
        values = call[name].float().flatten(0, -3) / scale
        if cache.dtype == INT8:
            values = values.nan_to_num(0).round().clamp(-128, 127)
        values = (values.clamp(-448, 448) if cache.dtype == FP8 else values).to(cache.dtype)
        for slot, row in zip(slots_of(call), values, strict=True):
            if 0 <= slot < 16 * len(cache):
                cache[slot // 16, slot % 16] = row
    return after


def check(device, call):
    live = copied(call, device)
    assert op(**live) is None
    assert_same_bytes(expected(call), live)


@pytest.mark.parametrize("inputs", [BF16, F16], ids=str)
@pytest.mark.parametrize("cache", [BF16, F16, FP8, INT8], ids=str)
def test_dtypes_and_scales(device, inputs, cache):
    check(device, by_table(cache=cache, inputs=inputs))
    check(device, by_table(cache=cache, inputs=inputs, k_scale=0.013, v_scale=torch.rand(2) / 9))


@pytest.mark.parametrize("cache", [FP8, INT8], ids=str)
def test_every_fp16_number_rounds_to_nearest_even_and_saturates(device, cache):
    numbers = torch.arange(2**16).short().view(F16).view(128, 2, 256)
    numbers = numbers.where(~numbers.isnan(), 0)
    check(
        device,
        make_call((128,), cache, F16, 256, k=numbers, v=numbers, slot_mapping=torch.arange(128)),
    )


def test_nan_stays_nan_in_fp8_and_is_zero_in_int8(device):
    for cache in (FP8, INT8):
        live = copied(make_call((1,), cache, slot_mapping=ints([0])), device)
        live["k"].fill_(torch.nan)
        op(**live)
        written = live["k_cache"][0, 0].float()
        assert written.isnan().all() if cache == FP8 else not written.any()


def test_drafts_that_cross_a_page_or_have_no_room(device):
    check(device, by_table((3, 5), (18, 2, 50)))


def test_packed_tokens_with_an_empty_sequence_and_unowned_rows(device):
    check(device, by_table((40,), (33, 7, 40), cu_seqlens=ints([2, 35, 35, 38])))
    check(device, by_table((9,), cu_seqlens=ints([-4, 3, 4, 99])))


def test_pages_outside_the_pool_are_skipped(device):
    check(
        device,
        by_table() | {"page_table": ints([[0, -1, 0], [2**32, 0, 0], [0, 0, 9]], torch.int64)},
    )


@pytest.mark.parametrize("pad", [-1, 0])
def test_slot_mapping(device, pad):
    slots = ints([0, 143, -1, 144, 2**32 + 5, 17], torch.int64)
    check(device, make_call((6,), slot_mapping=slots, pad_slot_id=pad))
    check(device, make_call((2, 3), slot_mapping=slots.view(2, 3), pad_slot_id=pad))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    check(device, in_layout(by_table(), layout))


@pytest.mark.parametrize("name", tensors(by_table(k_scale=torch.ones(2))))
def test_each_tensor_one_element_into_its_buffer(device, name):
    call = by_table(k_scale=torch.rand(2))
    check(device, call | {name: shifted(call[name])})


def test_empty_calls(device):
    check(device, by_table((3, 0)))
    check(device, make_call((0,), slot_mapping=ints([])))
    nobody = {"page_table": ints([]).view(0, 3), "seq_lens": ints([]), "cu_seqlens": ints([0])}
    check(device, make_call(**nobody))


def test_many_tokens_into_a_pool_past_2_to_the_32_elements(device):
    k, v = torch.randn(2, 70000, 2, 64, device=device).to(BF16)
    pages = 70000 // 16
    pool = torch.empty_strided(
        (2, pages, 16, 2, 64), (2048, 2**20, 128, 64, 1), dtype=FP8, device=device
    )
    op(k, v, *pool, slot_mapping=torch.arange(70000, device=device))
    assert torch.equal(pool.flatten(1, 2).float(), torch.stack([k, v]).to(FP8).float())


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    call = by_table()
    live = copied(call, "cuda")
    graph = captured(lambda: op(**live))
    call["seq_lens"] = ints([3, 40, 0])
    live["seq_lens"].copy_(call["seq_lens"])
    graph.replay()
    assert_same_bytes(expected(call), live)


def test_appending_token_by_token_agrees_with_one_prefill(device):
    call = attention.make_call((40,), [40], cache=FP8, k_scale=0.1, v_scale=0.2)
    k, v = torch.randn(2, 40, 2, 64, device=device).to(BF16)
    scales = {name: call[name] for name in ("k_scale", "v_scale")}
    whole, stepped = copied(call, device), copied(call, device)
    names = ("k_cache", "v_cache", "page_table")
    op(
        k,
        v,
        *(whole[name] for name in names),
        whole["seq_lens"],
        cu_seqlens=whole["cu_seqlens"],
        **scales,
    )
    attention.op(**whole)
    for t in range(40):
        cache = [*(stepped[name] for name in names), ints([t + 1]).to(device)]
        op(k[t : t + 1], v[t : t + 1], *cache, **scales)
        row = attention.op(stepped["q"][t : t + 1], *cache, **scales)
        torch.testing.assert_close(row[0], whole["out"][t], atol=2e-3, rtol=2**-7)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"slot_mapping": ints([0] * 3)}, ValueError, "both slot_mapping and page_table"),
        ({"page_table": None, "seq_lens": None}, ValueError, "neither slot_mapping nor page_table"),
        ({"seq_lens": None}, ValueError, "page_table was given without seq_lens"),
        ({"k": torch.zeros(3, 2, 72)}, TypeError, "k has dtype float32"),
        ({"v": torch.zeros(3, 2, 64, dtype=BF16)}, ValueError, r"v has shape \[3, 2, 64\]"),
        (dict.fromkeys("kv", torch.zeros(3, 4, 72, dtype=BF16)), ValueError, "k has 4 kv_heads"),
        ({"k_scale": torch.ones(3, 2)}, ValueError, r"k_scale .* expected \[\] or \[kv_heads\]"),
        ({"v_scale": 0}, ValueError, "v_scale is 0; expected a positive number"),
    ],
)
def test_refused(device, change, error, message):
    assert_refused(op, copied(by_table() | change, device), error, message)


def test_one_cache_may_not_be_both():
    call = by_table()
    assert_refused(op, call | {"v_cache": call["k_cache"]}, ValueError, "v_cache overlaps k_cache")
