"""Plans and compiles for every architecture. None of this needs a GPU."""

import pytest

import plait
from harness import BF16, F16, F32, SHARED_BYTES, TARGETS, assert_same_bytes, copied, ints, shifted
from plait._native import instead_of_running, library
from plait.models.shapes import MAMBA2
from ssu import make_call, op

PLANNED = [(target, "simple") for target in TARGETS]
PLANNED += [(target, name) for target in TARGETS[2:] for name in ("vertical", "horizontal")]


def explain(call, target, **options):
    return plait.explain(op, **call, **options, target=target)


def at_size(call, batch, tokens):
    """For planning only: any batch, without the memory for it."""
    grown = {
        name: call[name][0, 0].expand(batch, tokens, *call[name].shape[2:])
        for name in ("x", "dt", "B", "C")
    }
    return call | grown | {"out": None, "state_batch_indices": ints([0]).expand(batch)}


def test_explain_runs_nothing(device):
    live = copied(make_call(), device)
    before = copied(live)
    plan = plait.explain("selective_state_update", **live)
    assert_same_bytes(before, live)
    assert (plan.algorithm, plan.workspace_bytes, plan.notes) == ("simple", 0, ())
    assert plan.target.startswith("sm_" if device == "cuda" else "cpu")
    assert str(plan).startswith(f"simple on {plan.target}\n  kernel: {plan.kernel}")
    assert not op(**live).isnan().any()  # And the next call is a real one.


def test_explain_checks_its_arguments():
    with pytest.raises(ValueError, match="target is 'h100'; expected cpu, sm_80"):
        explain(make_call(), "h100")
    with pytest.raises(ValueError, match="op is 'print'"):
        plait.explain("print")
    with pytest.raises(TypeError, match="A is None"):
        explain(make_call(A=None), "sm_90")
    with pytest.raises(ValueError, match="target is cpu, which has no kernels"):
        plait.precompile(op, **make_call())


@pytest.mark.parametrize("target", TARGETS)
def test_the_plan_follows_the_described_device(target):
    plan = explain(make_call(), target, enable_pdl=True, early_state_load=True)
    has_pdl = target not in ("sm_80", "sm_89")
    assert (plan.target, plan.dependent_launch) == (target, has_pdl)
    assert (".early = true" in plan.kernel) == has_pdl
    assert any("enable_pdl needs sm_90" in note for note in plan.notes) != has_pdl


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_89"])
@pytest.mark.parametrize("algorithm", ["vertical", "horizontal"])
def test_pipelines_need_bulk_copies(target, algorithm):
    with pytest.raises(
        ValueError, match=f"'{algorithm}' cannot serve this call on {target}.*sm_90"
    ):
        explain(make_call(), target, algorithm=algorithm)


@pytest.mark.parametrize(("target", "algorithm"), PLANNED)
def test_every_plan_fits_its_device(target, algorithm):
    for dstate in (8, 16, 64, 96, 128, 200, 256):
        for state in (F32, BF16):
            call = make_call((1, 1), 4, 1024, dstate, 1, state=state)
            for batch, tokens in [(1, 1), (1, 16), (300, 1), (300, 4), (300, 16)]:
                plan = explain(at_size(call, batch, tokens), target, algorithm=algorithm)
                assert plan.shared_bytes <= SHARED_BYTES[target]
                assert plan.threads <= 1024 and plan.grid[1] * plan.grid[2] >= batch


def test_a_small_batch_splits_its_heads_to_fill_the_gpu():
    plan = explain(make_call((1,), 64, groups=8), "sm_90")
    assert plan.grid[0] >= 128


@pytest.mark.parametrize("model", MAMBA2)
def test_real_models_are_on_the_fast_path(model):
    plan = explain(make_call((1,), *MAMBA2[model], state=BF16), "sm_90")
    assert plan.notes == () and ".alignment = 16" in plan.kernel


def test_auto_chooses_by_architecture_state_dtype_and_batch():
    def chosen(target="sm_90", state=BF16, batch=1, shift=0):
        call = make_call((1, 1), 128, 80, groups=8, state=state)
        call["state"] = shifted(call["state"], shift)
        return explain(at_size(call, batch, 1), target).algorithm

    assert chosen() == "vertical"
    assert {chosen("sm_80"), chosen(state=F32), chosen(batch=64), chosen(shift=1)} == {"simple"}


def test_slower_paths_are_named():
    call = make_call(mamba1=True)
    notes = explain(call | {"state": shifted(call["state"])}, "sm_90").notes
    assert "A varies along dstate" in notes[0] and "aligned to 4 bytes" in notes[1]


def test_calls_that_differ_in_one_compile_time_parameter_get_two_kernels():
    changes = [{}, {"head_dim": 32}, {"dstate": 64}, {"groups": 1}, {"state": F16}, {"D": None}]
    changes += [{"inputs": F16}, {"weights": BF16}, {"gated": True}, {"mamba1": True}]
    kernels = {explain(make_call(**change), "sm_90").kernel for change in changes}
    assert len(kernels) == len(changes)


@pytest.mark.parametrize("target", TARGETS)
def test_traffic_picks_from_the_listed_kernels(target):
    call = make_call((1, 1), 24, 8, 128, 1, state=BF16)
    with instead_of_running("list", target):
        op(**at_size(call, 1, 1))
    listed = set(library.last_kernels())
    used = set()
    for shift in (0, 1, 2, 4):
        call["state"] = shifted(call["state"], shift)
        for batch in [*range(1, 40), 100, 257, 1000, 5000]:
            for tokens in (1, 2, 3, 5, 11, 16):
                used.add(explain(at_size(call, batch, tokens), target).kernel)
    assert used == listed
