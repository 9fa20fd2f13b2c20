"""Sizes, dtypes, options and numerics."""

import itertools

import pytest
import torch

import plait
from harness import BF16, CPU_BACKENDS, F16, F32, FLOATS, Backend, copied
from plait.models.shapes import MAMBA2
from ssd import GPU_BACKENDS, check, expected_writes, make_call, op, within_rounding
from ssu import tied

BACKENDS = CPU_BACKENDS + GPU_BACKENDS
SIZES = [(32, 128), (48, 64), (72, 96), (80, 128), (128, 256), (8, 8), (200, 136), (1, 1), (33, 50)]


@pytest.mark.parametrize(("head_dim", "dstate"), [(64, 128), *SIZES])
def test_sizes_on_and_off_the_tile_grid(backend, head_dim, dstate):
    check(backend, make_call((70, 200), 4, head_dim, dstate, gated=head_dim % 16 != 0))


@pytest.mark.parametrize(("inputs", "state"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_dtypes(backend, inputs, state):
    check(backend, make_call(inputs=inputs, state=state, weights=F32 if state == F32 else inputs))


def test_initial_and_final_states_of_different_dtypes(backend):
    call = make_call(state=F16)
    check(backend, call | {"final_states": call["final_states"].float(), "dt": call["dt"].float()})


@pytest.mark.parametrize("model", MAMBA2)
def test_real_models(device, model):
    heads, head_dim, dstate, groups = MAMBA2[model]
    call = make_call((100,), min(heads, 16), head_dim, dstate, groups)
    check(Backend(device), call)
    assert plait.explain(op, **call, target="sm_90").algorithm == "wgmma"


def test_largest_head(device):
    check(Backend(device), make_call((70,), 1, 1024, 256, 1))


@pytest.mark.parametrize("absent", ["D dt_bias", "initial_states", "initial_states final_states"])
def test_absent_arguments(backend, absent):
    check(backend, make_call() | dict.fromkeys(absent.split()))


def test_D_per_channel_a_gate_and_a_limit_with_out_in_place(backend):
    call = make_call(gated=True, D=torch.randn(4, 64) * 4, dt_limit=(0.05, 0.1))
    check(backend, call | {"out": call["x"]})


@pytest.mark.parametrize(("heads", "groups"), [(3, 1), (6, 6)])
def test_heads_read_their_group(backend, heads, groups):
    check(backend, make_call(heads=heads, groups=groups))


def test_gates_of_100_stay_finite(backend):
    call = make_call(gated=True)
    call["dt"][::7], call["dt"][3::7] = 100, -100
    call["z"][::2], call["z"][1::4] = 100, -100
    check(backend, call)


@pytest.mark.parametrize("inputs", [F32, BF16], ids=str)
@pytest.mark.parametrize("case", ["strong decay", "no decay", "one huge step"])
def test_hard_decays(backend, inputs, case):
    call = make_call((300,), inputs=inputs, dt_softplus=False, dt_bias=None)
    call["dt"].fill_(0.1)
    call["A"].fill_({"strong decay": -500, "no decay": 0, "one huge step": -1}[case])
    if case == "one huge step":
        call["dt"][[3, 150]] = 3e5
        call["x"][[3, 150]] *= 1e-6  # So that this token's own input does not hide the later ones.
    check(backend, call)


@pytest.mark.parametrize("inputs", [F32, BF16], ids=str)
def test_128k_tokens_with_almost_no_decay(device, inputs):
    call = make_call((1 << 17,), 2, 8, 8, 1, inputs=inputs, dt_softplus=False, dt_bias=None)
    call["dt"].fill_(0.01)
    call["A"] = torch.tensor([-3e-6, -1e-3])
    check(Backend(device), call)


def test_pieces_and_decode_agree_with_one_prefill(backend):
    backend.skip_unless_available()
    call = make_call((203,), slots=1, gated=True, dt_limit=(0.0, 0.1), query_start_loc=None)
    live = copied(call, backend.device)

    def tokens(span):
        return {name: live[name][span] for name in ("x", "dt", "B", "C", "z", "out")}

    for span in (slice(0, 50), slice(50, 51), slice(51, 200)):
        backend.run(op, live | tokens(span))
    weights = {name: tied(live[name], 64) for name in ("D", "dt_bias")}
    weights |= {"A": tied(live["A"], 64, 128), "dt_softplus": True, "dt_limit": (0.0, 0.1)}
    for t in range(200, 203):
        step = tokens(slice(t, t + 1))
        step["dt"] = tied(step["dt"], 64)
        plait.selective_state_update(live["final_states"], **step, **weights)

    (*_, y), (*_, state), _ = expected_writes(call)
    compare = within_rounding(BF16)
    compare(live["out"], y, "out")
    compare(live["out"][200:], y[200:], "the decoded tokens")
    compare(live["final_states"][0], state, "the state")
