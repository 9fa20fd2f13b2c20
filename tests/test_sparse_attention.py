import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from attention import GPU_BACKENDS
from harness import (
    BF16,
    CPU_BACKENDS,
    F16,
    FP8,
    INT8,
    assert_refused,
    ints,
    restrided,
    shifted,
)
from sparse import assert_attended
from sparse import attend_call as make_call
from sparse import check_attend as check

op = plait.sparse_attention
BACKENDS = [*CPU_BACKENDS, *GPU_BACKENDS]
MIXED = {"lengths": (150, 9, 65, 900, 700), "tokens": [3, 0, 65, 50, 1], "spare_rows": 2}
BATCHES = {"decode": {}, "drafts": {"tokens": 4}, "mixed": MIXED}
each_batch = pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)


@each_batch
@pytest.mark.parametrize("noise", [0, 0.3, 100], ids=["identical", "alike", "independent"])
def test_each_query_sees_its_own_runs(backend, batch, noise):
    check(backend, make_call(**batch, noise=noise))


@pytest.mark.parametrize("batch", [{"tokens": 4}, MIXED], ids=["drafts", "mixed"])
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 24, "head_dim": 256},
        {"heads": 24, "head_dim": 256, "cache": FP8, "query": FP8, "q_scale": 0.5},
        {"heads": 40, "kv_heads": 1, "head_dim": 128, "value_dim": 64, "cache": INT8},
        {"heads": 3, "kv_heads": 3, "head_dim": 40, "value_dim": 72, "cache": F16, "gated": False},
    ],
    ids=["qwen", "fp8", "int8", "odd"],
)
def test_shapes_and_dtypes(backend, batch, shape):
    check(backend, make_call(**batch, **shape))


@pytest.mark.parametrize(
    ("run_length", "page_size", "top_k"), [(1, 16, 300), (3, 1, 40), (7, 30, 20), (64, 48, 5)]
)
def test_runs_of_any_length_in_pages_of_any_size(backend, run_length, page_size, top_k):
    check(backend, make_call(**MIXED, run_length=run_length, page_size=page_size, top_k=top_k))


@pytest.mark.parametrize("tokens", [[1, 2], [30, 1]], ids=str)
def test_long_sequences_and_long_lists(backend, tokens):
    sizes = {"page_size": 1000, "run_length": 1, "top_k": 3000, "noise": 100}
    check(backend, make_call((70001, 6000), tokens, 6, 1, **sizes))


def test_with_every_run_it_is_dense_attention(backend):
    call = make_call((150, 37), [50, 1], gated=False)
    dense = plait.paged_attention(
        **{k: v for k, v in call.items() if k not in ("runs", "run_length", "gate", "out")}
    )
    torch.testing.assert_close(check(backend, call)["out"].cpu(), dense, rtol=0.02, atol=0.02)


@each_batch
def test_runs_that_are_negative_repeated_or_ahead_add_nothing(backend, batch):
    call = make_call(**batch)
    runs = call["runs"].long()
    wild = torch.tensor([-1, -(2**40), 2**32 + 1, 2**31 - 1, 9, 37, 224, 225, 226])
    runs = torch.cat([wild.expand(*runs.shape[:-1], -1), runs, runs[..., :7]], -1)
    check(backend, call | {"runs": runs})


@pytest.mark.parametrize("top_k", [0, 8])
def test_a_query_with_nothing_selected_gives_zeros(backend, top_k):
    call = make_call((12, 900), 4, top_k=top_k)
    call["runs"][:] = -1
    call["gate"][:, 3] = torch.nan
    out = check(backend, call)["out"]
    assert (out[:, 3] == 0).all()
    assert (out[:, :3] != 0).any(-1).all()  # They have an unfinished run.


@each_batch
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_poison_reaches_only_the_queries_that_selected_it(backend, batch, name, poison):
    call = make_call(**batch, noise=1)
    last = 3 * batch["tokens"] if batch.get("tokens") == 4 else 68 if batch else 3
    runs = call["runs"].flatten(0, -2)
    chosen = int(runs[last, 39])
    runs[last + 1 : last + 3].masked_fill_(runs[last + 1 : last + 3] == chosen, -1)
    for key in (4 * chosen + 1, 899):  # The second is in the last query's run alone.
        call[name][call["page_table"][3, key // 32], key % 32, 0] = poison
    call["gate"][..., 0] = -torch.inf  # So that an infinite output is NaN too.
    out = check(backend, call)["out"].flatten(0, -3)
    assert out[last, :6].isnan().any()
    assert not out[last + 1 : last + 3].isnan().any()


def test_positions(backend):
    call = make_call((150, 900), 4)
    check(backend, call | {"positions": torch.tensor([[2, -1, 149, 2**40], [-(2**40), 401, 3, 9]])})


def test_scales_and_extreme_gates(backend):
    scales = {name: torch.rand(4, 2) + 0.5 for name in ("q_scale", "k_scale", "v_scale")}
    scales["q_scale"][3] = torch.tensor([-1.0, 0.0])
    call = make_call(tokens=4, softmax_scale=0.3, **scales)
    call["gate"][..., :2] = torch.tensor([100.0, -100.0])
    check(backend, call)


def test_logits_that_keep_growing(backend):
    call = make_call((900,), [30], top_k=200)
    ramp = torch.arange(call["page_table"].shape[1] - 1)
    call["k_cache"][call["page_table"][0, :-1].long(), ..., 0] = 8.0 * ramp[:, None, None].to(BF16)
    check(backend, call)


def test_values_out_of_range_are_made_safe(backend):
    call = make_call((900, 900, 900), [2, 3, 1], spare_rows=3)
    call["k_cache"].nan_to_num_(1)
    call["v_cache"].nan_to_num_(1)
    call["page_table"][1, 2:5] = ints([-1, len(call["k_cache"]), 2**31 - 1])
    call |= {"seq_lens": torch.tensor([-5, 900, 2**40]), "cu_seqlens": ints([1, 3, 6, 2**30])}
    check(backend, call)


def test_unaligned_views(backend):
    call = make_call(**MIXED)
    for name in ("q", "k_cache", "v_cache", "gate", "out", "seq_lens"):
        call[name] = shifted(call[name])
    call["runs"] = restrided(call["runs"], (1, 200))
    check(backend, call)


def test_the_dense_cache_of_transformers(backend):
    """A page to a sequence, with the heads first; and q and the gate from one projection."""
    call = make_call((150, 150), 4, page_size=150, kv_layout="HND")
    for name in ("k_cache", "v_cache"):
        call[name] = call[name].transpose(1, 2).contiguous()
    call["q"], call["gate"] = torch.cat([call["q"], call["gate"]], -1).chunk(2, -1)
    check(backend, call)


@pytest.mark.parametrize("batch", [((), None), ((9, 9), 0), ((), []), ((0, 3), None)], ids=str)
def test_empty_batches(backend, batch):
    check(backend, make_call(*batch, spare_rows=2))


@settings(max_examples=12)
@given(data=st.data())
def test_any_batch(backend, data):
    pairs = data.draw(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 40)), max_size=4))
    sizes = {
        name: data.draw(st.integers(1, most))
        for name, most in {"run_length": 64, "top_k": 60, "page_size": 70}.items()
    }
    lengths, tokens = ([pair[i] for pair in pairs] for i in (0, 1))
    check(backend, make_call(lengths, tokens, **sizes, noise=data.draw(st.sampled_from([0.1, 9]))))


@pytest.mark.parametrize("shape", [{}, {"value_dim": 32, "cache": FP8, "query": FP8}], ids=str)
def test_python_allocates_the_output(shape):
    call = make_call(**shape)
    out = op(**call | {"out": None})
    assert out.dtype == BF16
    assert_attended(call, call | {"out": out})


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("run_length", lambda _: 0, ValueError, "run_length is 0; expected 1 to 64"),
        ("run_length", lambda _: 65, ValueError, "run_length is 65; expected 1 to 64"),
        ("runs", lambda runs: runs.float(), TypeError, "runs has dtype float32"),
        ("runs", lambda runs: runs[:3], ValueError, "runs has shape"),
        ("runs", lambda runs: runs[:, None], ValueError, r"runs has .*\[\.\.\., top_k\]"),
        ("runs", lambda runs: runs[:, :1].expand(4, 4097), ValueError, "runs has top_k 4097"),
        ("q", lambda q: q[:, :11], ValueError, "q has 11 heads; expected 1 to 64 for each"),
        ("q", lambda q: q.half(), TypeError, "k_cache has dtype bfloat16; expected float16"),
        ("v_cache", lambda v: v[..., :12], ValueError, "v_cache has value_dim 12; expected a mul"),
        ("v_cache", lambda v: v[..., :32], ValueError, "gate has shape"),
        ("v_cache", lambda v: v[0], ValueError, "v_cache has shape"),
        ("gate", lambda gate: gate.float(), TypeError, "gate has dtype float32"),
        ("gate", lambda gate: gate.mT.contiguous().mT, ValueError, "gate has stride"),
        ("out", lambda out: out.to(FP8), TypeError, "out has dtype float8_e4m3fn"),
        ("positions", lambda _: ints([1, 2]), ValueError, "positions has shape"),
        ("k_scale", lambda _: 0.0, ValueError, "k_scale is 0"),
        ("algorithm", lambda _: "hopper", ValueError, "it needs a GPU"),
    ],
)
def test_refusals(name, change, error, message):
    call = make_call((150, 0, 37, 90))
    assert_refused(op, call | {name: change(call.get(name))}, error, message)


def test_out_may_not_be_q():
    call = make_call((37,))
    assert_refused(op, call | {"out": call["q"]}, ValueError, "out .*overlaps q")
