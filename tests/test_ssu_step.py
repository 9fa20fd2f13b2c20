"""One token: sizes, dtypes, options and numerics."""

import itertools

import pytest
import torch

from harness import BF16, CPU_BACKENDS, F16, F32, FLOATS, Backend, assert_rounds_to, copied, ints
from plait.bench.reference import mamba_step, relative_error
from plait.models.shapes import MAMBA2
from ssu import GPU_BACKENDS, check, expected_writes, make_call, op, tied, without_head_axis

BACKENDS = CPU_BACKENDS + GPU_BACKENDS

SIZES = [(dim, 128) for dim in (1, 7, 32, 48, 64, 72, 80, 96, 128, 640, 1023, 1024)]
SIZES += [(40, dstate) for dstate in (1, 2, 3, 8, 16, 24, 50, 64, 96, 100, 136, 255, 256)]


@pytest.mark.parametrize("state", [F32, BF16], ids=str)
@pytest.mark.parametrize(("head_dim", "dstate"), SIZES)
def test_sizes_on_and_off_the_tile_grid(backend, head_dim, dstate, state):
    check(backend, make_call((2,), 6, head_dim, dstate, state=state, gated=True))


@pytest.mark.parametrize("wide_weights", [True, False])
@pytest.mark.parametrize(("state", "inputs"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_dtypes(backend, state, inputs, wide_weights):
    call = make_call(
        state=state, inputs=inputs, weights=F32 if wide_weights else inputs, gated=True
    )
    if wide_weights:
        call["dt"] = tied(call["dt"][..., 0].float(), 64)
    check(backend, call)


@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("model", MAMBA2)
def test_real_models(device, model, batch):
    heads, *rest = MAMBA2[model]
    check(Backend(device), make_call((batch,), min(heads, 64), *rest, state=BF16))


@pytest.mark.parametrize("absent", ["D", "z", "dt_bias", "D z dt_bias"])
def test_absent_terms_are_left_out(backend, absent):
    check(backend, make_call(gated=True) | dict.fromkeys(absent.split()))


@pytest.mark.parametrize(("heads", "groups"), [(4, 2), (1, 1), (7, 1), (6, 6), (15, 3)])
def test_heads_read_their_group(backend, heads, groups):
    check(backend, make_call(heads=heads, groups=groups, head_dim=24))


def test_a_case_worked_by_hand(backend):
    call = make_call((1,), 4, 1, 4, 2, inputs=F32, dt_softplus=False, dt_bias=None)
    call["state"].fill_(8)
    call["x"].fill_(3)
    call["B"] = torch.tensor([[[1.0, 0, 0, 0], [0, 2, 0, 0]]])
    call["C"] = torch.tensor([[[1.0, 1, 0, 0]] * 2])
    call["dt"] = torch.full((1, 4, 1), 2.0)
    call["A"] = tied(torch.full((4,), 0.5).log() / 2, 1, 4)
    call["D"] = torch.full((4, 1), 10.0)
    if live := check(backend, call):  # s = 8 / 2 + 6 * B; heads read groups 0, 0, 1, 1
        assert live["out"].flatten().tolist() == pytest.approx([44, 44, 50, 50])
        assert live["state"][0, 2, 0].tolist() == pytest.approx([4, 16, 4, 4])


@pytest.mark.parametrize("softplus", [True, False])
@pytest.mark.parametrize("limit", [None, (0.0, 0.1), (0.3, float("inf")), (0.2, 0.2)], ids=str)
def test_dt_limit_follows_bias_and_softplus(backend, limit, softplus):
    check(backend, make_call(dt_limit=limit, dt_softplus=softplus))


def test_softplus_keeps_its_digits_at_every_size(backend):
    dt = torch.cat([torch.linspace(-20, 22, 1020), torch.tensor([-1.7, -1.67, 0, 20])])
    call = make_call((1,), 1, 1024, 4, 1, inputs=F32, D=None, dt_bias=None, dt=dt[None, None])
    call["state"].zero_()
    call["x"].fill_(1)
    call["B"].fill_(1)
    if live := check(backend, call):
        exact = torch.logaddexp(dt.double(), torch.zeros(1))
        torch.testing.assert_close(
            live["state"][0, 0, :, 0].cpu().double(), exact, rtol=2e-6, atol=0
        )


def test_gates_of_100_stay_finite(backend):
    call = make_call((1,), gated=True, inputs=F32)
    call["dt"] = tied(torch.tensor([[100.0, -100, 100, -100]]), 64)
    call["z"] = tied(torch.tensor([[100.0, 100, -100, -100]]), 64)
    check(backend, call)


def test_a_huge_decay_does_not_swallow_the_next_ones(backend):
    call = make_call((1, 16), inputs=F32, dt_softplus=False, dt_bias=None)
    call["A"] = tied(torch.full((4,), -1.0), 64, 128)
    call["dt"] = tied(torch.tensor([[3e5] + [0.1] * 15]), 4, 64)
    call["x"][:, 0] *= 1e-5
    check(backend, call)


@pytest.mark.parametrize("name", ["dt", "A", "D", "dt_bias"])
def test_one_weight_per_channel_among_tied_ones(backend, name):
    call, loose = make_call(head_dim=40), make_call(head_dim=40, mamba1=True)
    call[name] = tied(loose["A"][..., 0], 128) if name == "A" else loose[name]
    check(backend, call)


@pytest.mark.parametrize("lead", [(3,), (2, 3)], ids=str)
@pytest.mark.parametrize(
    ("dim", "dstate", "state"), [(1536, 16, F32), (100, 5, F16), (9, 256, BF16)]
)
def test_mamba1_without_a_head_axis(backend, lead, dim, dstate, state):
    call = make_call(lead, 1, dim, dstate, 1, state=state, mamba1=True, gated=True)
    check(backend, without_head_axis(call))


@pytest.mark.parametrize(("heads", "head_dim"), [(4, 48), (1, 2048)])
def test_mamba1_with_a_head_axis(backend, heads, head_dim):
    check(backend, make_call((2,), heads, head_dim, 16, 1, mamba1=True, weights=BF16))


def test_without_state_update(backend):
    check(backend, make_call(disable_state_update=True))


def test_out_may_be_x(backend):
    call = make_call(gated=True)
    check(backend, call | {"out": call["x"]})


def test_out_is_allocated_if_absent(device):
    call = make_call()
    call["x"] = call["x"][:1].expand(3, -1, -1)
    out = op(**copied(call, device) | {"out": None})
    assert (out.dtype, out.device.type, out.is_contiguous()) == (BF16, device, True)
    assert_rounds_to(out, expected_writes(call)[0][2])


def test_weights_that_require_grad(device):
    call = make_call()
    live = copied(call, device)
    live["D"] = torch.nn.Parameter(live["D"])
    with torch.no_grad():
        assert_rounds_to(op(**live), expected_writes(call)[0][2])


@pytest.mark.parametrize("state", [BF16, F16], ids=str)
def test_states_round_to_nearest_even(backend, state):
    """Every finite value of the dtype, and the midpoints and their neighbours between them."""
    values = torch.arange(2**15, dtype=torch.int16).view(state).float()
    values = values[values.isfinite() & ((values >= 2**-100) | (values == 0))]
    middles = (values[:-1].double() + values[1:]).div(2).float()
    exact = torch.cat(
        [values, middles, middles.nextafter(values[1:]), middles.nextafter(values[:-1])]
    )
    exact = torch.cat([exact, -exact, torch.tensor([65519.9, 65520, 3.4e38])])
    exact = torch.nn.functional.pad(exact, (0, -len(exact) % 256)).view(-1, 1, 256)

    call = make_call((len(exact),), 1, 1, 256, 1, state=state, inputs=F32, B=exact, dt_bias=None)
    call |= {"dt": torch.ones(len(exact), 1, 1), "dt_softplus": False}
    call["x"].fill_(1)
    call["state"].zero_()
    live = copied(call, backend.device)
    backend.skip_unless_available()
    backend.run(op, live)
    assert torch.equal(live["state"].cpu()[:, 0], exact.to(state))


@pytest.mark.parametrize("name", ["x", "dt", "B", "A"])
def test_nan_is_passed_on_not_rounded_away(backend, name):
    call = make_call((1,), 1, 8, 16, 1, state=BF16, inputs=F32, dt_limit=(0.0, 1.0))
    full_payload = ints([0x7FFFFFFF]).view(F32)
    call[name] = full_payload.expand(call[name].shape)
    live = copied(call, backend.device)
    backend.skip_unless_available()
    assert backend.run(op, live).isnan().all()
    assert live["state"].isnan().all()


@pytest.mark.parametrize(("state", "bound"), [(F32, 1e-4), (F16, 1e-2), (BF16, 1e-1)], ids=str)
def test_drift_of_a_slow_head_is_within_the_documented_bound(device, state, bound):
    steps = 4096
    call = make_call((1, steps), 1, 8, 16, 1, state=state, dt_softplus=False, dt_bias=None, D=None)
    call["dt"] = tied(torch.ones(1, steps, 1), 8)
    call["A"] = tied(torch.tensor([0.999]).log(), 8, 16)
    live, exact = copied(call, device), call["state"]
    for t in range(steps):
        op(**live | {name: live[name][:, t] for name in ("x", "dt", "B", "C", "out")})
        x, dt, B, C = (call[name][:, t] for name in ("x", "dt", "B", "C"))
        _, exact = mamba_step(exact, x, dt, call["A"], B, C)
    assert relative_error(live["state"].cpu(), exact) < bound


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend",
    [
        *(Backend("cuda", "simple", {"rows": rows, "warps": 3}) for rows in (1, 3, 8)),
        Backend("cuda", "simple", {"lanes": 2, "rows": 2, "warps": 1, "registers": 255}),
        *(
            Backend("cuda", algorithm, {"tiles": 5, "stages": stages})
            for algorithm in ("vertical", "horizontal")
            for stages in (1, 2)
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("lead", [(2,), (2, 3)], ids=str)
def test_any_tiling_is_right(backend, lead):
    check(backend, make_call(lead, 14, 72, state=BF16))


@pytest.mark.gpu
@pytest.mark.parametrize("state", [F32, BF16], ids=str)
@pytest.mark.parametrize(("size", "head_dim"), [(300, 64), (40, 64), (8, 80), (32, 80)])
def test_a_sequence_has_the_same_bits_in_any_batch(state, size, head_dim):
    batch = copied(make_call((size,), 16, head_dim, state=state), "cuda")
    alone = copied(batch, "cuda")
    alone |= {name: alone[name][:1] for name in ("state", "x", "dt", "B", "C", "out")}
    assert torch.equal(op(**alone)[0], op(**batch)[0])
    assert torch.equal(alone["state"][0], batch["state"][0])
