"""Scaled integer states, and rounding at random."""

import math

import pytest
import torch

import layers
import plait
import ssu
from harness import (
    BF16,
    CPU_BACKENDS,
    F16,
    F32,
    INT8,
    Backend,
    assert_refused,
    assert_rounds_to,
    captured,
    copied,
    ints,
    other_order,
)
from logs import FAMILIES, SHAPE, DeltaNet, Mamba2, Pool
from plait.bench.reference import quantized
from plait.compat import flashinfer
from steps import SNAPSHOTS

BACKENDS = [*CPU_BACKENDS, Backend("cuda")]
INT16 = torch.int16
SEED = {"rand_seed": torch.tensor([7])}
families = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)


def stored_as(call, dtype):
    if dtype.is_floating_point:
        return call | {"state": call["state"].to(dtype)}
    return call | dict(zip(("state", "state_scale"), quantized(call["state"], dtype), strict=True))


def values_of(states, scales=None):
    return states.cpu().double() * (1 if scales is None else scales.cpu()[..., None])


def spacing(values, dtype):
    """Between the neighbours of each value that `dtype` has."""
    if not dtype.is_floating_point:
        return values.abs().amax(-1, keepdim=True) / torch.iinfo(dtype).max
    info = torch.finfo(dtype)
    return info.eps * 2 ** values.abs().clamp(min=info.smallest_normal).log2().floor()


def assert_within(result, reference, dtype, spacings):
    slack = 2e-6 * reference.abs().max()
    assert ((result - reference).abs() <= spacings * spacing(reference, dtype) + slack).all()


@families
@pytest.mark.parametrize(
    ("dtype", "random"),
    [(INT16, False), (INT8, False), (INT8, True), (BF16, True), (F16, True)],
    ids=str,
)
def test_a_step_stores_a_neighbour_of_each_value(backend, family, dtype, random):
    call = stored_as(
        family.make_call((3,), SHAPE, slots=4, state_batch_indices=ints([2, -1, 0])), dtype
    )
    call |= SEED if random else {}
    before = values_of(call["state"], call.get("state_scale"))
    live = copied(call, backend.device)
    backend.run(family.op, live)
    after = values_of(live["state"], live.get("state_scale"))
    (*_, out), *writes = family.model(call | {"state": before})
    assert_rounds_to(live["out"], out)
    for _, slot, state in writes:
        assert_within(after[slot], state, dtype, 1 if random else 0.5)
    assert torch.equal(after[[1, 3]], before[[1, 3]])


@pytest.mark.parametrize("dtype", [INT16, INT8], ids=str)
def test_snapshots_destinations_and_an_empty_sequence_have_their_scales(backend, dtype):
    call = ssu.make_ragged(
        [3, 0], head_dim=5, dstate=23, slots=4, dst_state_batch_indices=ints([3, 2])
    )
    call = stored_as(call, dtype) | {SNAPSHOTS: torch.zeros(2, 3, 4, 5, 23, dtype=dtype)}
    call["intermediate_state_scales"] = torch.zeros(2, 3, 4, 5)
    live = copied(call, backend.device)
    backend.run(
        flashinfer.selective_state_update, live | {"state_scale": live["state_scale"][..., None]}
    )
    after = {"state": values_of(live["state"], live["state_scale"])}
    after[SNAPSHOTS] = values_of(live[SNAPSHOTS], live["intermediate_state_scales"])
    _, *writes = ssu.expected_writes(
        call | {"state": values_of(call["state"], call["state_scale"])}
    )
    assert len(writes) == 5
    for name, index, state in writes:
        assert_within(after[name][index], state, dtype, 0.5)


@pytest.mark.parametrize("family", [Mamba2, DeltaNet], ids=lambda family: family.__name__)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(INT16, 1e-4), (INT8, 3e-2), (F16, 2e-3)], ids=str
)
def test_with_a_log(backend, family, dtype, tolerance):
    pool = Pool(backend, family, length=4, tolerance=tolerance, inputs=F32)
    pool.live = copied(stored_as(copied(pool.live), dtype) | SEED, backend.device)
    pool.states = lambda: values_of(pool.live["state"], pool.live.get("state_scale"))
    pool.model = pool.states()
    for _ in range(5):
        pool.step([3, 0], 2)
    pool.flush([0, 3])


@pytest.mark.parametrize(
    "family", [layers.Mamba2, layers.DeltaRule], ids=lambda family: family.__name__
)
def test_a_fused_layer_stores_the_separate_calls_bits(backend, family):
    call = stored_as(family.make_call((3, 2)), INT8) | SEED
    fused, separate = copied(call, backend.device), copied(call, backend.device)
    backend.run(family.op, fused)
    backend.run(lambda **call: layers.run_separately(family, call), separate)
    assert not torch.equal(fused["state"].cpu(), call["state"])
    assert all(torch.equal(fused[name], separate[name]) for name in ("state", "state_scale"))


def storing(values, dtype, batch=1):
    """A call that sets each row of its state to `values`, which are 128."""
    call = ssu.make_call((batch,), 8, 256, groups=1, inputs=F32, dt_softplus=False, dt_bias=None)
    call |= {
        "x": torch.ones_like(call["x"]),
        "dt": torch.ones(()).expand_as(call["dt"]),
        "state": 0 * call["state"],
    }
    return stored_as(call | {"B": values.expand(batch, 1, 128)}, dtype) | SEED


@pytest.mark.parametrize("dtype", [BF16, F16, INT16, INT8], ids=str)
def test_rounding_at_random_has_no_bias(backend, dtype):
    values = torch.randn(128) * (torch.logspace(-9, 1, 128) if dtype.is_floating_point else 1)
    live = copied(storing(values, dtype), backend.device)
    backend.run(ssu.op, live)
    mean = values_of(live["state"], live.get("state_scale")).mean((0, 1, 2))
    # Five standard deviations of a mean of 2,048; to nearest, errors are up to 0.5.
    assert ((mean - values).abs() < 0.056 * spacing(values.double(), dtype)).all()


def test_draws_follow_the_seed_and_the_rounds_but_not_the_slot(device):
    values = torch.randn(128)

    def stored(**options):
        live = copied(storing(values, BF16, 2) | options, device)
        ssu.op(**live)
        return live["state"]

    first = stored()
    assert torch.equal(first, stored())
    assert torch.equal(first[0], first[1])
    for options in ({"rand_seed": torch.tensor(7 + 2**32)}, {"philox_rounds": 5}):
        assert 0.2 < (stored(**options) != first).float().mean() < 0.5


@pytest.mark.gpu
def test_a_replayed_graph_draws_afresh():
    """To nearest, a bf16 state never decays by 0.999."""
    call = storing(torch.zeros(128), BF16) | {"A": ssu.tied(torch.full((8,), -1e-3), 256, 128)}
    live = copied(call | {"state": torch.ones_like(call["state"])}, "cuda")
    graph = captured(lambda: (ssu.op(**live), live["rand_seed"].add_(1)))
    for _ in range(1000):
        graph.replay()
    # Each element walks about 0.02 from the truth, so a mean of 2**18 is within 0.0002.
    assert live["state"].double().mean().item() == pytest.approx(math.exp(-1), abs=1e-3)


@pytest.mark.parametrize("dtype", [BF16, F16, INT8], ids=str)
def test_nan_stays_nan_and_zero_zero(backend, dtype):
    call = storing(torch.ones(128), dtype)
    call["x"][0, 0, 0], call["x"][0, 0, 1] = torch.nan, 0
    live = copied(call, backend.device)
    backend.run(ssu.op, live)
    rows = values_of(live["state"], live.get("state_scale"))[0, 0]
    assert rows[0].isnan().all()
    assert not rows[1].any()
    assert rows[2:].isfinite().all()


def test_a_reset_clears_the_scales(device):
    call = {
        "ssm_states": torch.ones(2, 3, 4, 8, dtype=INT8),
        "state_scale": torch.full((2, 3, 4), torch.inf),
    }
    live = copied(call | {"state_indices": ints([1]), "has_initial_states": ints([0])}, device)
    plait.reset_states(conv_states=None, **live)
    assert not values_of(live["ssm_states"], live["state_scale"])[1].any()
    assert live["state_scale"][0].isinf().all()


@pytest.mark.parametrize(
    ("dtype", "change", "error", "message"),
    [
        (INT8, {"state_scale": None}, TypeError, "state has dtype int8, without state_scale"),
        (BF16, {"state_scale": torch.ones(3, 4, 40)}, TypeError, "bfloat16, with state_scale"),
        (INT8, {"state_scale": torch.ones(3, 4)}, ValueError, "state_scale has shape"),
        (
            INT8,
            {"state": other_order(torch.zeros(3, 4, 40, 128, dtype=INT8))},
            ValueError,
            "stored as .K, V.",
        ),
        (
            INT8,
            {SNAPSHOTS: torch.zeros(3, 1, 4, 40, 128, dtype=INT8)},
            ValueError,
            "without intermediate_state_scales",
        ),
        (F32, SEED, TypeError, "float32, which is not rounded"),
        (F16, {"rand_seed": ints([1])}, TypeError, "rand_seed has dtype int32"),
        (F16, {"rand_seed": torch.tensor([1, 2])}, ValueError, "rand_seed has shape"),
        (F16, SEED | {"philox_rounds": 0}, ValueError, "philox_rounds is 0; expected 1 to 16"),
    ],
)
def test_refused(device, dtype, change, error, message):
    call = stored_as(DeltaNet.make_call((3,), SHAPE), dtype) | change
    assert_refused(DeltaNet.op, copied(call, device), error, message)
