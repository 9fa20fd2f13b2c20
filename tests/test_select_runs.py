import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from harness import CPU_BACKENDS, F16, FP8, Backend, assert_refused, ints, restrided, shifted
from sparse import check_select as check
from sparse import expected_runs, run, scores_of
from sparse import select_call as make_call

op = plait.select_runs
BACKENDS = [*CPU_BACKENDS, Backend("cuda")]
MIXED = {"lengths": (900, 9, 65, 2500, 700), "tokens": [3, 0, 65, 150, 1], "spare_rows": 2}


@pytest.mark.parametrize("batch", [{}, {"tokens": 4}, MIXED], ids=["decode", "drafts", "mixed"])
def test_the_best_runs_in_order_with_ties_to_the_earlier(backend, batch):
    check(backend, make_call(**batch))


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 16, "head_dim": 256},
        {"dtype": FP8},
        {"heads": 3, "head_dim": 40, "dtype": F16, "page_size": 1, "run_length": 3},
    ],
    ids=str,
)
def test_indexers(backend, shape):
    check(backend, make_call(**MIXED, **shape))


def test_scores_that_fp32_rounds(backend):
    call = make_call((9000, 3000), 4, top_k=512, exact=False)
    out = run(op, backend, call)["out"].cpu().flatten(0, 1).long()
    for row, scores in scores_of(call):
        assert (out[row].diff() > 0).all()
        assert out[row, 0] >= 0
        assert scores[out[row]].min() >= scores.topk(512).values[-1] * (1 - 1e-5)


def test_equal_scores_give_the_first_runs(backend):
    call = make_call((5000,))
    call["q"].zero_()
    assert check(backend, call)["out"].tolist() == [list(range(48))]


def test_a_long_sequence(backend):
    check(backend, make_call((70001, 33000), run_length=1, top_k=2048, page_size=1000))


def test_positions(backend):
    call = make_call((900, 2500), 4)
    check(backend, call | {"positions": torch.tensor([[2, -1, 899, 2**40], [-(2**40), 400, 3, 9]])})


def test_a_key_of_nan_scores_zero_and_reaches_no_other_score(backend):
    call = make_call((2500,), 4)
    call["k_cache"][call["page_table"][0, 3]] = torch.nan
    check(backend, call)


def test_values_out_of_range_are_made_safe(backend):
    call = make_call((900, 900, 900), [2, 3, 1], spare_rows=3)
    call["k_cache"].nan_to_num_(1)
    call["page_table"][1, 2:5] = ints([-1, len(call["k_cache"]), 2**31 - 1])
    call |= {"seq_lens": torch.tensor([-5, 900, 2**40]), "cu_seqlens": ints([1, 3, 6, 2**30])}
    check(backend, call)


def test_views(backend):
    call = make_call(tokens=4)
    call["q"], call["k_cache"] = shifted(call["q"]), shifted(call["k_cache"])
    call["out"] = restrided(call["out"], (500, 1, 7), 1)
    call["page_table"] = call["page_table"].long().mT.contiguous().mT
    check(backend, call)


@pytest.mark.parametrize("batch", [((), None), ((9, 9), 0), ((), []), ((0, 3), None)], ids=str)
def test_empty_batches(backend, batch):
    check(backend, make_call(*batch, spare_rows=2))


@settings(max_examples=12)
@given(data=st.data())
def test_any_batch(backend, data):
    pairs = data.draw(st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 70)), max_size=4))
    sizes = {
        name: data.draw(st.integers(1, most))
        for name, most in {"run_length": 9, "top_k": 200, "page_size": 70}.items()
    }
    lengths, tokens = ([pair[i] for pair in pairs] for i in (0, 1))
    check(backend, make_call(lengths, tokens, **sizes))


def test_python_allocates_the_output():
    call = make_call(tokens=4, dtype=F16)
    expected = expected_runs(call)
    del call["out"]
    assert torch.equal(op(**call), expected)
    arrays = {k: v.numpy() if isinstance(v, torch.Tensor) else v for k, v in call.items()}
    np.testing.assert_array_equal(op(**arrays), expected.numpy(), strict=True)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("run_length", lambda _: 0, ValueError, "run_length is 0; expected 1 to 64"),
        ("run_length", lambda _: 65, ValueError, "run_length is 65; expected 1 to 64"),
        ("top_k", lambda _: 0, ValueError, "top_k is 0; expected 1 to 4096"),
        ("top_k", lambda _: 47, ValueError, "out has shape"),
        ("q", lambda q: q.float(), TypeError, "q has dtype float32"),
        ("q", lambda q: q.repeat(1, 17, 1), ValueError, "q has heads 68; expected 1 to 64"),
        ("k_cache", lambda k: k.half(), TypeError, "k_cache has dtype float16; expected bfloat16"),
        ("k_cache", lambda k: k[:, :, None], ValueError, r"\[pages, page_size, head_dim\]"),
        ("k_cache", lambda k: k[..., :64], ValueError, "k_cache has shape"),
        ("page_table", lambda t: t[:, :1].expand(4, 2**20), ValueError, "has columns 1048576"),
        ("out", lambda out: out.long(), TypeError, "out has dtype int64; expected int32"),
        ("positions", lambda _: ints([1, 2]), ValueError, "positions has shape"),
        ("max_query_len", lambda _: 4, ValueError, "max_query_len .* cu_seqlens"),
        ("algorithm", lambda _: "hopper", ValueError, "algorithm is 'hopper'"),
    ],
)
def test_refusals(name, change, error, message):
    call = make_call((90, 0, 37, 250))
    assert_refused(op, call | {name: change(call.get(name))}, error, message)


@pytest.mark.parametrize(
    ("top_k", "error"), [(-1, ValueError), (2**40, ValueError), ("", TypeError)]
)
def test_a_bad_top_k_is_named_before_an_output_is_allocated(top_k, error):
    assert_refused(op, make_call((90,)) | {"top_k": top_k, "out": None}, error, "^top_k is ")
