"""Bad calls, plans for every architecture, and the mamba_ssm adapter."""

import pytest
import torch

import plait
from harness import BF16, F32, TARGETS, assert_refused, copied, ints, shifted
from plait._native import instead_of_running, library
from plait.models.shapes import MAMBA2
from ssd import expected_writes, make_call, op, within_rounding

zeros = torch.zeros
adapter = plait.compat.mamba_ssm.mamba_chunk_scan_combined
CHECKPOINTS = {"checkpoint_offsets": ints([1, 1]), "checkpoint_indices": ints([0, 1])}
POOL = {"checkpoint_states": zeros(3, 4, 8, 16)}


# Changes to a call of 2 sequences, 5 tokens, 4 heads, head_dim 8, dstate 16 and 2 groups.
@pytest.mark.parametrize(
    ("error", "change", "message"),
    [
        (ValueError, {"x": zeros(1, 5, 4, 8)}, r"x has shape \[1, 5, 4, 8\]; expected \[tokens,"),
        (ValueError, {"x": zeros(5, 4, 1025)}, "x has head_dim 1025; expected 1 to 1024"),
        (ValueError, {"B": zeros(5, 2, 257)}, "B has dstate 257; expected 1 to 256"),
        (ValueError, {"B": zeros(5, 3, 16)}, "B has 3 groups; expected a divisor of the 4 heads"),
        (ValueError, {"dt": zeros(5, 4, 8)}, r"dt has shape .*; expected \[tokens=5, heads=4\]"),
        (ValueError, {"A": zeros(4, 1)}, "A has shape"),
        (ValueError, {"D": zeros(4, 9)}, "D has shape .* head_dim=8"),
        (ValueError, {"out": zeros(4, 8, dtype=BF16).expand(5, 4, 8)}, "out .* may not broadcast"),
        (ValueError, {"dt_limit": (2, 1)}, r"dt_limit is \(2, 1\)"),
        (ValueError, {"query_start_loc": ints([])}, "query_start_loc has length 0"),
        (ValueError, {"initial_states": zeros(3, 4, 8, 16)}, r"initial_states .*\[sequences=2"),
        (ValueError, {"final_states": zeros(2, 4, 16, 8).mT}, "final_states has strides"),
        (ValueError, {"has_initial_state": ints([1])}, "has_initial_state has shape"),
        (
            ValueError,
            {"has_initial_state": ints([1, 1]), "initial_states": None},
            "without initial",
        ),
        (
            ValueError,
            {"dst_state_batch_indices": ints([1, 0]), "final_states": None},
            "without final",
        ),
        (ValueError, {"checkpoint_offsets": ints([1, 1])}, "without checkpoint_indices"),
        (ValueError, POOL, "checkpoint_states was given without checkpoint_offsets"),
        (ValueError, CHECKPOINTS, "checkpoint_offsets was given without checkpoint_states"),
        (
            ValueError,
            CHECKPOINTS | POOL | {"checkpoint_offsets": zeros(2, 257).int()},
            "checkpoints 257",
        ),
        (
            ValueError,
            CHECKPOINTS | POOL | {"checkpoint_indices": ints([[0], [1]])},
            "indices has shape",
        ),
        (ValueError, {"workspace": zeros(99, dtype=torch.uint8)[1:]}, "workspace has address"),
        (
            ValueError,
            {"algorithm": "simple"},
            "algorithm is 'simple'; expected 'auto', 'sequential'",
        ),
        (TypeError, {"C": zeros(5, 2, 16)}, "C has dtype float32; expected bfloat16"),
        (TypeError, {"query_start_loc": zeros(3)}, "query_start_loc has dtype float32"),
        (
            TypeError,
            {"final_states": zeros(2, 4, 8, 16).double()},
            "final_states has dtype float64",
        ),
        (
            TypeError,
            CHECKPOINTS | {"checkpoint_states": zeros(3, 4, 8, 16).half()},
            "expected float32",
        ),
        (TypeError, {"workspace": zeros(9)}, "workspace has dtype float32; expected uint8"),
    ],
)
def test_bad_argument(device, error, change, message):
    assert_refused(op, copied(make_call((2, 3), 4, 8, 16) | change, device), error, message)


def test_final_states_that_overlap_the_initial_ones_in_part(device):
    pool = zeros(3, 4, 64, 128)
    call = copied(make_call(initial_states=pool[:2], final_states=pool[1:]), device)
    assert_refused(op, call, ValueError, "final_states overlaps initial_states")


def sized(call, tokens, sequences=1):
    """For planning only: any size, without the memory for it."""
    grown = {
        name: call[name].new_empty(tokens, *call[name].shape[1:]) for name in ("x", "dt", "B", "C")
    }
    indices = {
        "query_start_loc": ints([0] * (sequences + 1)),
        "state_batch_indices": ints([0] * sequences),
    }
    return call | grown | indices | {"out": None}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("model", MAMBA2)
def test_real_models_run_on_tensor_cores_and_fit(target, model):
    call = make_call((1,), *MAMBA2[model], gated=True)
    plan = plait.explain(op, **call, target=target)
    assert (plan.algorithm, plan.notes) == ("wgmma" if target == "sm_90" else "mma", ())
    assert plan.shared_bytes <= {"sm_80": 163, "sm_89": 99, "sm_120": 99}.get(target, 227) * 1024


def test_one_long_sequence_with_few_heads_fills_the_gpu_from_a_bounded_workspace():
    call = make_call((1,), 16, groups=1)
    plans = [plait.explain(op, **sized(call, n), target="sm_90") for n in (8192, 1 << 17)]
    assert all(plan.grid[0] * plan.grid[1] >= 128 for plan in plans)
    assert 0 < plans[0].workspace_bytes == plans[1].workspace_bytes < 5 << 20


def test_slower_paths_are_named_and_a_forced_algorithm_says_why_not():
    call = make_call()
    assert (
        "aligned to 2 bytes"
        in plait.explain(op, **call | {"B": shifted(call["B"])}, target="sm_90").notes[0]
    )
    plan = plait.explain(op, **make_call(inputs=F32), target="sm_90")
    assert plan.algorithm == "sequential" and "need 16-bit inputs" in plan.notes[0]
    with pytest.raises(
        ValueError, match="on sm_100: it needs sm_90; 'auto', 'mma' and 'sequential' can"
    ):
        plait.explain(op, **call, algorithm="wgmma", target="sm_100")
    assert_refused(
        op, call | {"algorithm": "mma"}, ValueError, "on cpu: it needs a GPU; 'auto' can"
    )


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_traffic_picks_from_the_listed_kernels(target):
    call = make_call((1,), 16, 8, 8, 1, slots=1)
    with instead_of_running("list", target):
        op(**sized(call, 1))
    listed = library.last_kernels()
    for tokens, sequences in [(1, 1), (9000, 1), (9000, 8), (9000, 9), (500, 500)]:
        for shift in (0, 1, 2, 4):
            grown = sized(call, tokens, sequences)
            grown |= {name: shifted(grown[name], shift) for name in ("C", "final_states")}
            assert plait.explain(op, **grown, target=target).kernel in listed


def as_batch(call, batch):
    names = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "dt_softplus")
    packed = {name: call[name].unflatten(0, (batch, -1)) for name in ("x", "dt", "B", "C", "z")}
    return {name: call[name] for name in names} | packed | {"chunk_size": 256}


def outputs_and_states(call):
    *writes, _ = expected_writes(call)
    return torch.cat([w[2] for w in writes[::2]]), torch.stack([w[2] for w in writes[1::2]])


def test_adapter_on_a_batch(device):
    call = make_call((70, 70), gated=True)
    y, states = outputs_and_states(call)
    given = copied(as_batch(call, 2) | {"initial_states": call["initial_states"]}, device)
    out, final = adapter(**given, return_final_states=True)
    assert (out.shape, final.dtype) == (given["x"].shape, F32) and torch.equal(
        adapter(**given), out
    )
    within_rounding(BF16)(out.flatten(0, 1), y, "out")
    within_rounding(BF16)(final, states, "final states")


def test_adapter_restarts_where_seq_idx_changes(device):
    call = make_call((30, 40, 5, 60, 5), gated=True, has_initial_state=ints([1, 0, 1, 0, 0]))
    y, states = outputs_and_states(call)
    seq_idx = ints([[0] * 30 + [1] * 40, [0] * 5 + [1] * 60 + [2] * 5])
    given = as_batch(call, 2) | {
        "seq_idx": seq_idx,
        "initial_states": call["initial_states"][[0, 2]],
    }
    out, final = adapter(**copied(given, device), return_final_states=True)
    within_rounding(BF16)(out.flatten(0, 1), y, "out")
    within_rounding(BF16)(final, states[[1, 4]], "final states")


def test_adapter_returns_a_state_for_each_of_cu_seqlens(device):
    call = make_call((30, 1, 80), gated=True, initial_states=None)
    y, states = outputs_and_states(call)
    given = as_batch(call, 1) | {"cu_seqlens": call["query_start_loc"]}
    given["seq_idx"] = ints([[0] * 30 + [1] + [2] * 80])
    out, final, each = adapter(
        **copied(given, device), return_final_states=True, return_varlen_states=True
    )
    assert each.dtype == BF16
    for name, result, exact in [
        ("out", out[0], y),
        ("final", final, states[2:]),
        ("each", each, states),
    ]:
        within_rounding(BF16)(result, exact, name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"D": torch.ones(4, requires_grad=True)}, "D requires grad"),
        ({"dt": zeros(4, 2, 4)}, r"dt has shape \[4, 2, 4\]; expected \[2, 4, ...\]"),
        ({"return_varlen_states": True}, "without cu_seqlens"),
        ({"cu_seqlens": ints([0, 8])}, "x has batch 2; expected 1 with cu_seqlens"),
    ],
)
def test_adapter_refuses_what_it_cannot_honour(change, message):
    with pytest.raises(ValueError, match=message):
        adapter(**as_batch(make_call((4, 4), gated=True), 2) | change)
