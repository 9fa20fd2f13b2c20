"""The adapter with FlashInfer's XQA signature."""

import inspect

import pytest
import torch

from attention import assert_right, make_call
from harness import BF16, FP8, assert_refused, copied
from plait.compat.flashinfer import xqa
from test_attention_memory import in_layout


def as_xqa(call, **options):
    """Views of the same tensors."""
    packed, q = "cu_seqlens" in call, call["q"]
    given = {
        "q": q if packed else q[:, None],
        "k_cache": call["k_cache"],
        "v_cache": call["v_cache"],
        "page_table": call["page_table"],
        "seq_lens": call["seq_lens"][:, None].view(torch.uint32),
        "output": call["out"] if packed else call["out"][:, None],
        "workspace_buffer": torch.full(
            (1 << (26 if q.is_cuda else 22),), 0xFF, dtype=torch.uint8, device=q.device
        ),
        "semaphores": torch.zeros(8, dtype=torch.int32, device=q.device).view(torch.uint32),
        "num_kv_heads": 2,
        "page_size": 32,
        "sinks": None if call["sinks"] is None else call["sinks"].view(2, -1),
    }
    if "draft_mask" in call:
        given["mask"] = call["draft_mask"][..., None].view(torch.uint16)
    if packed:
        given["q_cu_seq_lens"] = call["cu_seqlens"].view(torch.uint32)
    return given | options


def check(device, call, **options):
    call = call | {"lse": None}
    live = copied(call, device)
    assert xqa(**as_xqa(live, **copied(options, device))) is None
    assert_right(call, live)


def test_it_keeps_its_peers_parameters_in_order():
    assert " ".join(inspect.signature(xqa).parameters) == (
        "q k_cache v_cache page_table seq_lens output workspace_buffer semaphores num_kv_heads "
        "page_size sinks q_scale kv_scale sliding_win_size kv_layout sm_count enable_pdl "
        "rcp_out_scale q_seq_len mask q_cu_seq_lens k_sf_cache v_sf_cache"
    )


def test_decode_with_sinks_and_a_window_in_hnd(device):
    call = in_layout(make_call(sunk=True, sliding_window=50), "HND")
    check(device, call, sliding_win_size=50, kv_layout="HND")


def test_scales_apply_as_they_do_there(device):
    scales = {"q_scale": 0.7, "kv_scale": torch.tensor([0.3]), "rcp_out_scale": 20.0}
    check(device, make_call(q_scale=0.7), **scales)
    quantised = make_call(
        cache=FP8, output=FP8, q_scale=0.7, k_scale=0.3, v_scale=0.3, out_scale=0.05
    )
    check(device, quantised, **scales)


@pytest.mark.parametrize("tokens", [20, [20, 0, 3, 1]], ids=str)
def test_drafts(device, tokens):
    check(device, make_call(tokens=tokens, cache=FP8, tree=True, sunk=True), q_seq_len=20)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_sf_cache": torch.zeros(1)}, "k_sf_cache was given"),
        ({"page_size": 64}, "expected num_kv_heads 2 and page_size 64"),
        ({"q_seq_len": 33}, "q_seq_len is 33; expected 1 to 32"),
        ({"q_seq_len": 3}, "q has 4 draft tokens; expected q_seq_len, 3"),
        ({"q_seq_len": 1}, "q has 4 draft tokens; expected q_seq_len, 1"),
        ({"mask": None}, "mask is None"),
        ({"mask": torch.zeros(4, 4, 4, dtype=torch.uint16)}, r"mask has shape \[4, 4, 4\]"),
        ({"q": torch.zeros(4, 2, 4, 8, 64, dtype=BF16)}, "the second a beam width of 1"),
    ],
)
def test_refused(change, message):
    given = as_xqa(make_call(tokens=4, tree=True), q_seq_len=4)
    assert_refused(xqa, given | change, ValueError, message)
