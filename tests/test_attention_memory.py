"""Layouts, views, stale memory and far addresses."""

import numpy
import pytest
import torch

import plait
from attention import (
    GPU_BACKENDS,
    SPLIT,
    assert_right,
    check,
    every_argument,
    expected_results,
    make_call,
    op,
    run,
    within_rounding,
)
from harness import BF16, CPU_BACKENDS, F16, FP8, copied, ints, restrided, shifted, tensors

BACKENDS = CPU_BACKENDS[:1] + GPU_BACKENDS


def in_layout(call, layout):
    k, v = call["k_cache"], call["v_cache"]
    if layout != "NHD, side by side":
        k, v, call = k.transpose(1, 2), v.transpose(1, 2), call | {"kv_layout": "HND"}
    if layout == "HND":
        k, v = k.contiguous(), v.contiguous()
    elif layout == "HND, by page":
        k, v = torch.stack([k, v], dim=1).unbind(1)
    else:
        k, v = torch.cat([k, v], dim=-1).chunk(2, dim=-1)
    return call | {"k_cache": k, "v_cache": v}


LAYOUTS = ["HND", "HND, by page", "HND, side by side", "NHD, side by side"]


@pytest.mark.parametrize("cache", [BF16, FP8], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, cache, layout):
    call = in_layout(make_call(cache=cache), layout)
    assert not plait.explain(op, **call, target="sm_90").notes
    check(backend, call)


@pytest.mark.parametrize("name", tensors(every_argument()))
def test_each_tensor_one_element_into_its_buffer(backend, name):
    call = every_argument()
    check(backend, call | {name: shifted(call[name])}, **SPLIT)


@pytest.mark.parametrize("gap", [1, 4, 8])
def test_a_cache_with_gaps_between_its_rows(backend, gap):
    call = make_call()
    strides = (32 * 2 * (64 + gap) + gap, 2 * (64 + gap), 64 + gap, 1)
    check(backend, call | {name: restrided(call[name], strides) for name in ("k_cache", "v_cache")})


def test_long_queries_on_a_misaligned_cache_of_long_heads(backend):
    call = make_call((300, 70), [40, 3], head_dim=256)
    check(backend, call | {name: shifted(call[name]) for name in ("k_cache", "v_cache")})


def test_odd_strides(backend):
    call = every_argument()
    for name, tensor in tensors(call).items():
        strides = [2 * stride for stride in tensor.stride()]
        call[name] = restrided(tensor, [*strides[:-1], 1] if tensor.shape[-1] == 64 else strides)
    check(backend, call)


def test_strides_of_axes_of_size_one_mean_nothing(backend):
    call = make_call((20,), 1, 1, 1, sunk=True)
    for name, tensor in tensors(call).items():
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        call[name] = tensor.as_strided(tensor.shape, [s if n > 1 else 12345 for n, s in pairs])
    check(backend, call)


def test_q_as_a_slice_of_a_projection_with_row_stride_514_and_as_out(backend):
    q = torch.randn(4, 514).to(BF16)[:, 2:].unflatten(1, (8, 64))
    check(backend, make_call(q=q))
    check(backend, make_call(q=q, out=q), **SPLIT)


def test_sequences_may_share_pages_and_a_cache_may_broadcast(backend):
    call = make_call((64, 64, 40))
    check(backend, call | {"page_table": call["page_table"][:1].expand(3, -1)})
    one_head = {name: call[name][:, :, :1].expand(-1, -1, 2, -1) for name in ("k_cache", "v_cache")}
    check(backend, call | one_head)


@pytest.mark.parametrize("page", [-1, 9, 2**32])
def test_a_page_outside_the_pool_reads_as_zeros(backend, page):
    call = make_call((200,))
    table, lengths = call["page_table"].long(), call["seq_lens"].long()
    assert len(call["k_cache"]) == 9
    table[0, [0, 3, 6]] = page
    check(backend, call | {"page_table": table, "seq_lens": lengths})


def test_lengths_and_offsets_are_clamped(backend):
    call = make_call((64, 64, 64), [2, 3, 4])
    call["page_table"] = call["page_table"][:, :2]
    call |= {"seq_lens": ints([2**40, -7, 65], torch.int64), "cu_seqlens": ints([-4, 2, 5, 99])}
    check(backend, call)


def test_rows_that_no_sequence_owns_are_zero(backend):
    call = make_call((64, 30), [4, 7], spare_rows=5, cu_seqlens=ints([2, 4, 11]))
    call["q"][11:] = torch.nan
    live = check(backend, call)
    assert not live["out"][11:].any() and not live["out"][:2].any()


def test_offsets_out_of_order_stay_in_bounds(backend):
    call = make_call((64, 30, 90), [4, 7, 5], cu_seqlens=ints([9, 2, 16, 0]))
    padded = torch.full((18, 8, 64), 7.0, dtype=BF16)
    live = run(backend, call | {"out": padded[1:-1], "lse": None}, **SPLIT)
    after = live["out"].as_strided(padded.shape, padded.stride(), 0)
    assert (after[0] == 7).all() and (after[-1] == 7).all()


@pytest.mark.parametrize(
    ("lengths", "tokens"), [((), None), ((), []), ((5, 9), 0), ((5, 9), [0, 0])]
)
def test_empty_calls(backend, lengths, tokens):
    check(backend, make_call(lengths, tokens, spare_rows=3))


def test_a_pool_and_a_table_with_nothing_in_them(backend):
    call = make_call((0, 0))
    call |= {
        "k_cache": call["k_cache"][:0],
        "v_cache": call["v_cache"][:0],
        "seq_lens": ints([0, 9]),
    }
    check(backend, call)
    check(backend, call | {"page_table": call["page_table"][:, :0]})


def test_a_dirty_workspace_reused_at_another_batch_size(backend):
    backend.skip_unless_available()
    calls = [make_call((3000,)), make_call((70, 0, 900, 33)), make_call((0,))]
    size = plait.explain(op, **copied(calls[0], backend.device)).workspace_bytes
    dirty = torch.full((size,), 0xFF, dtype=torch.uint8, device=backend.device)
    for call in calls:
        live, clean = (copied(call, backend.device) for _ in range(2))
        backend.run(op, live | {"workspace": dirty})
        backend.run(op, clean | {"workspace": torch.zeros_like(dirty)})
        assert torch.equal(live["out"], clean["out"])
        assert_right(call, live)


def test_a_nan_with_every_bit_set_is_not_taken_for_a_missing_part(backend):
    """That is what a part holds until it is written."""
    call = make_call((3000, 700))
    clean = check(backend, call)["out"]
    call["v_cache"][call["page_table"][0, 40]].view(torch.int16).fill_(-1)
    out = run(backend, call)["out"]
    assert out[0].isnan().all() and torch.equal(out[1], clean[1])


def test_a_workspace_of_plausible_numbers(backend):
    backend.skip_unless_available()
    call = make_call((3000, 700))
    size = plait.explain(op, **copied(call, backend.device)).workspace_bytes
    for _ in range(5):
        live = copied(call, backend.device)
        words = torch.randint(8, (size // 4,), dtype=torch.int32, device=backend.device)
        backend.run(op, live | {"workspace": words.view(torch.uint8)})
        assert_right(call, live)


def test_pages_and_tokens_more_than_2_to_the_32_elements_apart(backend):
    backend.skip_unless_available()
    call = make_call((20, 32), [1, 2], page_size=32, cache=FP8)
    live = copied(call, backend.device)

    def far(name, stride):
        tensor = live[name]
        strides = (stride, *tensor.stride()[1:])
        spread = torch.empty_strided(
            tensor.shape, strides, dtype=tensor.dtype, device=tensor.device
        )
        return spread.copy_(tensor)

    live["page_table"][:, 0] = ints([3, 2])
    for name in ("k_cache", "v_cache"):
        live[name][[3, 2]] = call[name][call["page_table"][:, 0].long()].to(backend.device)
    q = far("q", 2**31 + 256)
    backend.run(op, live | {"k_cache": far("k_cache", 3 * 2**29), "q": q, "out": q})
    within_rounding(FP8)(q.contiguous().cpu(), expected_results(call)[0], "out")


@pytest.mark.parametrize(("batch", "kv_heads"), [(65537, 1), (2050, 32), (300, 2), (33, 2)])
def test_very_many_sequences(backend, batch, kv_heads):
    few = make_call((3, 0, 17, 40, 9), heads=kv_heads, kv_heads=kv_heads, head_dim=8, page_size=16)
    which = torch.randint(5, (batch,))
    many = few | {name: few[name][which] for name in ("q", "page_table", "seq_lens", "out", "lse")}
    within_rounding(BF16)(run(backend, many)["out"].cpu(), expected_results(few)[0][which], "out")


def test_numpy_arrays():
    call = make_call(cache=F16, lse=None, k_scale=torch.rand(2))
    arrays = call | {name: tensor.numpy() for name, tensor in tensors(call).items()}
    out = op(**arrays | {"out": None, "v_scale": numpy.float32(1)})
    within_rounding(F16)(torch.from_numpy(out), expected_results(call)[0], "out")


def test_an_fp8_query_gives_bf16_by_default(device):
    assert op(**copied(make_call(query=FP8, cache=FP8, out=None), device)).dtype == BF16
