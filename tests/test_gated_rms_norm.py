"""gated_rms_norm against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from harness import (
    BF16,
    CPU_BACKENDS,
    F16,
    F32,
    FLOATS,
    TARGETS,
    Backend,
    assert_only_writes,
    assert_refused,
    assert_rounds_to,
    captured,
    copied,
    listed_kernels,
    shifted,
    tensors,
)
from plait._native import tuned
from plait.bench.reference import gated_rms_norm

op = plait.gated_rms_norm
BACKENDS = [*CPU_BACKENDS, Backend("cuda")]


def make_call(shape=(5, 256), inputs=BF16, weights=BF16, **options):
    x, z = (2 * torch.randn(2, *shape)).to(inputs)
    weight = torch.randn(shape[-1]).to(weights)
    return {"x": x, "weight": weight, "z": z, "out": torch.full_like(x, torch.nan)} | options


def expected(call):
    return gated_rms_norm(**{k: v for k, v in call.items() if k not in ("out", "enable_pdl")})


def check(backend, call):
    live = copied(call, backend.device)
    with tuned(**backend.tuning):
        assert op(**live) is live["out"]
    assert_only_writes(call, live, [("out", ..., expected(call))])
    return live


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_each_gate_in_each_order_and_at_extremes(backend, activation, norm_before_gate):
    call = make_call(activation=activation, norm_before_gate=norm_before_gate, group_size=64)
    check(backend, call)
    call["z"][0, ::7], call["z"][0, 1::7], call["z"][1] = 100, -100, -100
    check(backend, call)


@pytest.mark.parametrize("size", [1, 5, 8, 72, 128, 520, 1280, 4099, 16384])
@pytest.mark.parametrize(("inputs", "weights"), [(BF16, F32), (F16, F16), (F32, F32)], ids=str)
def test_sizes_and_dtypes(backend, size, inputs, weights):
    check(backend, make_call((3, 3 * size), inputs, weights, group_size=size))


@pytest.mark.parametrize("absent", ["weight", "z"])
def test_an_absent_term_is_left_out(backend, absent):
    check(backend, make_call() | {absent: None})


def test_groups_of_scale_1_and_100_and_0_are_normed_apart(backend):
    x = torch.randn(1, 3, 64) * torch.tensor([1.0, 100.0, 0.0])[:, None]
    call = make_call((1, 192), F32, x=x.flatten(1), z=None, weight=None, group_size=64)
    squares = check(backend, call)["out"].view(3, 64).square().mean(-1).cpu()
    torch.testing.assert_close(squares, torch.tensor([1.0, 1.0, 0.0]))


def test_eps(backend):
    call = make_call(eps=1e-5)
    check(backend, call | {"x": call["x"] * 1e-3})


@pytest.mark.parametrize("name", tensors(make_call()))
def test_each_tensor_one_element_into_its_buffer_gives_the_same_bits(backend, name):
    call = make_call()
    moved = check(backend, call | {name: shifted(call[name])})
    assert torch.equal(moved["out"], check(backend, call)["out"])


@pytest.mark.parametrize("target", ["x", "z"])
def test_heads_sliced_from_a_projection_with_row_stride_514_in_place(backend, target):
    x, z = torch.randn(3, 514).to(BF16)[:, 2:].unflatten(1, (2, 256)).chunk(2, dim=-1)
    call = make_call((3, 2, 128), x=x, z=z, norm_before_gate=True)
    check(backend, call | {"out": call[target]})


def test_nan_stays_in_its_group(backend):
    call = make_call(group_size=8)
    call["x"][2, 9] = torch.nan
    out = op(**copied(call, backend.device)).cpu()
    assert torch.equal(out.isnan(), expected(call).isnan()) and out.isnan().sum() == 8


@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 64), (65537, 8), (2050, 32, 8)], ids=str)
def test_no_rows_and_very_many(backend, shape):
    check(backend, make_call(shape))


def test_tokens_more_than_2_to_the_32_elements_apart(device):
    call = make_call((3, 256))
    far = torch.empty_strided((3, 256), (2**31 + 256, 1), dtype=BF16, device=device).copy_(
        call["x"]
    )
    op(**copied(call, device) | {"x": far, "out": far})
    assert_rounds_to(far.contiguous(), expected(call))


@settings(max_examples=15)
@given(
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(1, 700),
    st.sampled_from(FLOATS),
    st.booleans(),
)
def test_random_shapes(backend, tokens, groups, size, inputs, first):
    check(
        backend,
        make_call((tokens, groups * size), inputs, F32, group_size=size, norm_before_gate=first),
    )


@pytest.mark.gpu
def test_a_graph_of_dependent_launches_matches_plain_ones():
    call, results = make_call((900, 1024)), []
    for dependent in (False, True):
        live = copied(call, "cuda") | {"enable_pdl": dependent}

        def layers(live=live):
            x, out = live["x"], live["out"]
            for _ in range(12):
                op(**live | {"x": x, "out": out})
                x, out = out, x

        captured(layers).replay()
        results.append(live["x"])
    assert results[0].isfinite().all() and torch.equal(*results)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(256)}, ValueError, r"x has shape \[256\]; expected \[tokens, width\]"),
        ({"x": torch.zeros(1, 16385)}, ValueError, "x has width 16385; expected 1 to 16384"),
        ({"group_size": 512}, ValueError, "group_size is 512; .* cannot be split between calls"),
        ({"group_size": 0}, ValueError, "group_size is 0; expected a divisor of the width, 256"),
        ({"z": torch.zeros(5, 256)}, TypeError, "z has dtype float32; expected bfloat16"),
        (
            {"weight": torch.zeros(64)},
            ValueError,
            r"weight has shape \[64\]; expected \[width=256\]",
        ),
        ({"weight": torch.zeros(512)[::2]}, ValueError, "weight has strides"),
        ({"eps": 0.0}, ValueError, "eps is 0; expected a positive number"),
        (
            {"activation": "swish"},
            ValueError,
            "activation is 'swish'; expected 'silu' or 'sigmoid'",
        ),
    ],
)
def test_refused(device, change, error, message):
    assert_refused(op, copied(make_call() | change, device), error, message)


@pytest.mark.parametrize("target", TARGETS)
def test_two_kernels_serve_all_traffic(target):
    call = make_call((1, 4096), weights=F32, group_size=2048)
    listed = listed_kernels(op, call, target)
    others = [
        make_call((700, 4096), weights=F32, group_size=2048),
        call | {"z": shifted(call["z"])},
    ]
    plans = [plait.explain(op, **other, target=target) for other in others]
    assert sorted(plan.kernel for plan in plans) == sorted(listed)
    assert [bool(plan.notes) for plan in plans] == [False, True]
