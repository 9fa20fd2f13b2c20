"""Bad arguments are named, and no buffer is touched."""

import pytest
import torch

import plait
from attention import make_call, op
from harness import BF16, F16, F32, assert_refused, copied, ints, restrided, shifted


def caches(*shape, dtype=BF16):
    return {name: torch.zeros(shape, dtype=dtype) for name in ("k_cache", "v_cache")}


def zeros(*shape):
    return torch.zeros(shape, dtype=BF16)


CASES = [
    (
        {"q": zeros(4, 64)},
        ValueError,
        r"q has shape \[4, 64\]; expected \[batch, heads, head_dim\]",
    ),
    ({"q": torch.zeros(4, 8, 64)}, TypeError, "q has dtype float32; expected bfloat16, float16 or"),
    ({"q": zeros(4, 8, 60)}, ValueError, "q has head_dim 60; expected a multiple of 8 up to 256"),
    ({"q": zeros(4, 8, 264)}, ValueError, "q has head_dim 264"),
    ({"q": zeros(4, 7, 64)}, ValueError, "q has 7 heads; expected 1 to 64 for each of the 2 kv_"),
    ({"q": zeros(4, 130, 64)}, ValueError, "q has 130 heads"),
    ({"q": zeros(4, 8, 128)[..., ::2]}, ValueError, "q has strides .* stride 1 on its last axis"),
    (caches(3, 24, 2, 64), ValueError, "k_cache has page_size 24 in kv_layout 'NHD'; expected 1,"),
    (
        caches(3, 32, 2, 32),
        ValueError,
        r"k_cache has shape \[3, 32, 2, 32\]; expected .*head_dim=64",
    ),
    (
        caches(3, 32, 2, 64, dtype=F16),
        TypeError,
        "k_cache has dtype float16; expected bfloat16 like",
    ),
    (caches(3, 32, 2, 64, dtype=F32), TypeError, "k_cache has dtype float32"),
    (caches(3, 32, 2, 64, dtype=torch.float8_e5m2), TypeError, "k_cache has dtype float8_e5m2"),
    ({"v_cache": zeros(3, 32, 2, 64)}, ValueError, r"v_cache has shape \[3, 32, 2, 64\]"),
    ({"kv_layout": "HND"}, ValueError, "k_cache has page_size 2 in kv_layout 'HND'"),
    ({"kv_layout": "nhd"}, ValueError, "kv_layout is 'nhd'; expected 'NHD' or 'HND'"),
    ({"page_table": ints([0] * 4)}, ValueError, r"page_table has shape \[4\]"),
    ({"page_table": torch.zeros(4, 2)}, TypeError, "page_table has dtype float32"),
    ({"page_table": ints([0]).expand(4, 2**25 + 1)}, ValueError, "page_table has columns 33554433"),
    ({"seq_lens": ints([1, 2])}, ValueError, r"seq_lens has shape \[2\]; expected \[batch=4\]"),
    ({"seq_lens": [1, 2, 3, 4]}, TypeError, "seq_lens is list; expected a tensor"),
    ({"cu_seqlens": ints([0, 4])}, ValueError, r"seq_lens has shape \[4\]; expected \[batch=1\]"),
    ({"max_query_len": 4}, ValueError, "max_query_len was given without cu_seqlens"),
    ({"draft_mask": torch.zeros(4, dtype=torch.bool)}, TypeError, "draft_mask has dtype bool"),
    (
        {"q": zeros(4, 33, 8, 64), "draft_mask": ints([0]).expand(4, 33)},
        ValueError,
        "q has 33 tokens per sequence; expected at most 32 with draft_mask",
    ),
    ({"sinks": torch.zeros(2, 4)}, ValueError, r"sinks has shape \[2, 4\]; expected \[heads=8\]"),
    ({"sliding_window": 0}, ValueError, "sliding_window is 0; expected at least 1, or none"),
    ({"sliding_window": 1.5}, TypeError, "sliding_window is float; expected an int"),
    ({"soft_cap": 0.0}, ValueError, "soft_cap is 0; expected a positive number"),
    ({"softmax_scale": float("nan")}, ValueError, "softmax_scale is nan"),
    ({"softmax_scale": torch.tensor(1.0)}, TypeError, "softmax_scale is Tensor; expected a number"),
    ({"k_scale": -1}, ValueError, "k_scale is -1; expected a positive number"),
    ({"v_scale": 1e60}, ValueError, r"v_scale is 1e\+60"),
    ({"q_scale": None}, TypeError, "q_scale is None; expected a number"),
    ({"out_scale": "1"}, TypeError, "out_scale is str; expected a number"),
    ({"k_scale": torch.ones(3)}, ValueError, r"k_scale has shape \[3\]; expected \[kv_heads=2\]"),
    ({"k_scale": torch.ones(1, dtype=F16)}, TypeError, "k_scale has dtype float16"),
    ({"out": zeros(4, 8, 32)}, ValueError, r"out has shape \[4, 8, 32\]"),
    ({"out": zeros(1, 8, 64).expand(4, -1, -1)}, ValueError, "out .* may not broadcast"),
    ({"out": restrided(zeros(4, 8, 64), (1, 4, 32))}, ValueError, "out has strides"),
    ({"lse": zeros(4, 8)}, TypeError, "lse has dtype bfloat16; expected float32"),
    ({"workspace": torch.zeros(64, dtype=torch.uint8)}, ValueError, "workspace has 64 bytes; exp"),
    (
        {"workspace": shifted(torch.zeros(64, dtype=torch.uint8))},
        ValueError,
        "workspace has address",
    ),
    (
        {"algorithm": "xqa"},
        ValueError,
        "algorithm is 'xqa'; expected 'auto', 'portable' or 'hopper'",
    ),
]


@pytest.mark.parametrize(("change", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_refused(device, change, error, message):
    assert_refused(op, copied(make_call((5, 0, 9, 40)) | change, device), error, message)


def test_out_may_not_overlap_the_cache():
    call = make_call()
    out = call["k_cache"].flatten()[: call["q"].numel()].view_as(call["q"])
    assert_refused(op, call | {"out": out}, ValueError, "out overlaps k_cache")


def test_a_forced_algorithm_says_why_not():
    call = make_call()
    assert_refused(op, call | {"algorithm": "portable"}, ValueError, "it needs a GPU; 'auto' can")
    with pytest.raises(ValueError, match="on sm_100: it needs sm_90; 'auto' and 'portable' can"):
        plait.explain(op, **call, algorithm="hopper", target="sm_100")


@pytest.mark.gpu
def test_a_scale_on_another_device():
    call = copied(make_call(), "cuda") | {"k_scale": torch.ones(1)}
    assert_refused(op, call, ValueError, "k_scale is on cpu; expected cuda:0")
