"""The adapters with FLA's and FlashInfer's signatures for the delta rule."""

import inspect
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from delta_rule import make_operands, make_states, operands_at
from harness import (
    BF16,
    F16,
    F32,
    assert_refused,
    assert_rounds_to,
    assert_same_bytes,
    copied,
    ints,
    replayed,
)
from plait.bench.reference import delta_rule_scan, relative_error
from plait.compat import fla, flashinfer
from plait.compat.flashinfer import _checkpoints
from steps import offsets_of

SHAPE = (2, 4, 32, 16)  # K and V differ, so that a state in the wrong order cannot pass.
FLA = [getattr(fla, name) for name in fla.__all__]


def scanned(operands, at, state):
    return delta_rule_scan(state, **operands_at(operands, at))


def assert_near(result, reference):
    assert result.shape == reference.shape
    assert relative_error(result.cpu(), reference) < 0.75 * torch.finfo(BF16).eps


def test_the_signatures_are_the_peers():
    names = lambda function: " ".join(inspect.signature(function).parameters)  # noqa: E731
    state, beta = "initial_state output_final_state", "use_beta_sigmoid_in_kernel allow_neg_eigval"
    norm, gate = "use_qk_l2norm_in_kernel", "use_gate_in_kernel"
    assert names(fla.fused_recurrent_gated_delta_rule) == (
        f"q k v g gk gv beta scale {state} {norm} {gate} A_log dt_bias {beta} state_v_first "
        "cu_seqlens kwargs"
    )
    assert names(fla.fused_recurrent_kda) == (
        f"q k v g beta A_log dt_bias scale {state} {norm} {gate} {beta} lower_bound state_v_first "
        "cu_seqlens kwargs"
    )
    assert names(fla.chunk_gated_delta_rule) == (
        f"q k v g beta scale {state} {norm} {beta} state_v_first cu_seqlens cu_seqlens_cpu "
        "chunk_indices cp_context return_intermediate_states disable_recompute use_graph "
        "max_num_seqs kwargs"
    )
    assert names(fla.chunk_kda) == (
        f"q k v g beta scale {state} {norm} {gate} {beta} safe_gate lower_bound disable_recompute "
        "return_intermediate_states state_v_first cu_seqlens cu_seqlens_cpu cp_context use_graph "
        "max_num_seqs kwargs"
    )
    decode = "q k v state A_log a dt_bias b scale output use_qk_l2norm"
    assert names(flashinfer.gated_delta_rule_decode) == f"{decode} backend"
    assert names(flashinfer.gated_delta_rule_decode_pretranspose) == (
        f"{decode} initial_state initial_state_indices output_state_indices "
        "intermediate_states_buffer disable_state_update backend"
    )
    assert names(flashinfer.gated_delta_rule_mtp).startswith(
        "q k v initial_state initial_state_indices A_log a dt_bias b scale output "
        "intermediate_states_buffer ssm_state_indices disable_state_update use_qk_l2norm "
        "output_state_indices cache_replayssm"
    )
    assert names(flashinfer.chunk_gated_delta_rule).startswith(
        f"q k v g beta scale {state} cu_seqlens {norm} output output_state state_checkpoints "
        "checkpoint_cu_starts checkpoint_every_n_tokens use_cp state_indices _cp_chunk_len backend "
        "max_seqlen gate_domain"
    )


def fla_call(function, lead, raw=False):
    """plait's operands, and the same as FLA takes them."""
    forms = ("kda ready", "kda bounded") if "kda" in function.__name__ else ("ready", "raw")
    operands = make_operands(lead, *SHAPE, forms[raw]) | {"scale": 0.3}
    call = {name: operands[name] for name in ("q", "k", "v", "scale")}
    call |= {"use_qk_l2norm_in_kernel": True, "output_final_state": True}
    if not raw:
        return operands, call | {"g": operands["log_alpha"], "beta": operands["beta"]}
    call |= {"g": operands["a"], "beta": operands["b"], "A_log": operands["A_log"]}
    call |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    if "lower_bound" in operands:
        call |= {"lower_bound": operands["lower_bound"], "allow_neg_eigval": True}
    return operands, call | {"dt_bias": operands["dt_bias"].flatten()}


@pytest.mark.parametrize("function", FLA, ids=fla.__all__)
@pytest.mark.parametrize(
    ("length", "raw", "v_first", "initial"),
    [(1, True, False, F32), (1, False, True, BF16), (3, False, False, None), (70, True, True, F32)],
    ids=str,
)
def test_fla_on_a_batch(device, function, length, raw, v_first, initial):
    operands, call = fla_call(function, (2, length), raw)
    states = make_states(2, *SHAPE[1:], initial or F32) * bool(initial)
    stored = states if v_first else states.mT.contiguous()
    live = copied(call | {"initial_state": initial and stored}, device)
    out, final = function(**live, state_v_first=v_first)

    assert (final.dtype, final.is_contiguous()) == (F32, True)
    assert not initial or torch.equal(live["initial_state"].cpu(), stored)
    for row in range(2):
        y, state = scanned(operands, row, states[row])
        assert_near(out[row], y)
        assert_near(final[row], state if v_first else state.mT)
    assert function(**live | {"output_final_state": False}, state_v_first=v_first)[1] is None


@pytest.mark.parametrize("function", FLA, ids=fla.__all__)
def test_fla_on_packed_sequences(device, function):
    operands, call = fla_call(function, (1, 75))
    states = make_states(3, *SHAPE[1:])
    call |= {"cu_seqlens": torch.tensor([0, 5, 5, 75]), "initial_state": states}
    out, final = function(**copied(call, device), transpose_state_layout=True)
    for i, rows in ((0, slice(0, 5)), (2, slice(5, 75))):
        y, state = scanned(operands, (0, rows), states[i])
        assert_near(out[0, rows], y)
        assert_near(final[i], state)
    assert torch.equal(final[1].cpu(), states[1])


@pytest.mark.parametrize("function", FLA, ids=fla.__all__)
@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize(("keys", "values"), [(F32, BF16), (BF16, F32), (F16, BF16)], ids=str)
def test_fla_on_mixed_dtypes(device, function, length, keys, values):
    """Chunks give the dtype of q. A recurrence gives that of v, and rounds no input."""
    operands, call = fla_call(function, (1, length))
    dtypes = {"q": keys, "k": keys, "v": values}
    mixed = {name: torch.randn(call[name].shape).to(dtype) for name, dtype in dtypes.items()}
    out, final = function(**copied(call | mixed, device), state_v_first=True)
    y, state = scanned(operands | mixed, 0, torch.zeros(4, 16, 32))
    chunked = "chunk" in function.__name__
    assert out.dtype == (keys if chunked else values)
    compare = assert_near if chunked else assert_rounds_to
    compare(out[0], y)
    compare(final[0], state)


@pytest.mark.parametrize(
    "function", [fla.chunk_gated_delta_rule, fla.chunk_kda, fla.fused_recurrent_kda]
)
def test_fla_ignores_other_keywords(function):
    call = fla_call(function, (2, 3))[1]
    extra = {"use_cache": True, "position_ids": None, "chunk_size": 32}
    assert torch.equal(function(**call, **extra)[0], function(**call)[0])


@pytest.mark.parametrize("length", [2, 20])
def test_fla_takes_the_sigmoid_of_its_default_beta(device, length):
    operands, call = fla_call(fla.fused_recurrent_gated_delta_rule, (1, length), raw=True)
    call |= {"beta": None, "allow_neg_eigval": True}
    out, _ = fla.fused_recurrent_gated_delta_rule(**copied(call, device))
    operands |= {"b": torch.ones(1, length, 4), "beta_scale": 2.0}
    assert_near(out[0], scanned(operands, 0, torch.zeros(4, 16, 32))[0])


def test_fla_decays_by_g_and_gk_together():
    operands, call = fla_call(fla.fused_recurrent_gated_delta_rule, (1, 2))
    gk = -torch.rand(1, 2, 4, 32)
    out, _ = fla.fused_recurrent_gated_delta_rule(**call, gk=gk)
    operands["log_alpha"] = operands["log_alpha"][..., None] + gk
    assert_rounds_to(out[0], scanned(operands, 0, torch.zeros(4, 16, 32))[0])


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        (fla.fused_recurrent_gated_delta_rule, {"gv": torch.zeros(1)}, ValueError, "gv was given"),
        (fla.fused_recurrent_kda, {"allow_neg_eigval": True}, ValueError, "allow_neg_eigval was"),
        (fla.fused_recurrent_kda, {"cu_seqlens": ints([0, 3])}, ValueError, "v has batch 2"),
        (fla.chunk_kda, {"cp_context": object()}, ValueError, "cp_context was given"),
        (fla.chunk_kda, {"return_intermediate_states": True}, ValueError, "return_intermediate"),
        (fla.chunk_kda, {"g": torch.zeros(3, 2, 4, 32)}, ValueError, r"has shape \[3, 2, 4, 32\]"),
        (fla.fused_recurrent_gated_delta_rule, {"use_cache": True}, TypeError, "use_cache"),
        (fla.chunk_gated_delta_rule, {"head_first": True}, TypeError, "head_first"),
        (
            fla.chunk_gated_delta_rule,
            {"initial_state": torch.zeros(2, 4, 16, 32)},
            ValueError,
            r"expected \[2, 4, 32, 16\]",
        ),
        (
            fla.chunk_gated_delta_rule,
            {"beta": torch.ones(2, 3, 4, requires_grad=True)},
            ValueError,
            "beta requires grad",
        ),
    ],
)
def test_fla_refuses_what_it_cannot_honour(function, changes, error, message):
    assert_refused(function, fla_call(function, (2, 3))[1] | changes, error, message)


def decode_call(length):
    operands = make_operands((2, length), *SHAPE)
    return operands, {
        name: operands[name] for name in ("q", "k", "v", "A_log", "a", "dt_bias", "b")
    }


@pytest.mark.parametrize("v_first", [False, True])
def test_flashinfers_decode_in_both_orders(device, v_first):
    operands, call = decode_call(1)
    states = make_states(2, *SHAPE[1:])
    function = (
        flashinfer.gated_delta_rule_decode_pretranspose
        if v_first
        else flashinfer.gated_delta_rule_decode
    )
    live = copied(call | {"state": states if v_first else states.mT.contiguous()}, device)
    out, returned = function(**live)
    assert returned is live["state"]
    for row in range(2):
        y, state = scanned(operands, row, states[row])
        assert_rounds_to(out[row], y)
        assert_rounds_to(returned[row], state if v_first else state.mT)


def test_flashinfers_decode_from_one_slot_to_another(device):
    operands, call = decode_call(2)
    pool = make_states(4, *SHAPE[1:])
    call |= {"initial_state_indices": ints([3, -1]), "output_state_indices": ints([1, 2])}
    live = copied(call | {"initial_state": pool}, device)
    out, after = flashinfer.gated_delta_rule_decode_pretranspose(state=None, **live)
    y, state = scanned(operands, 0, pool[3])
    assert_rounds_to(out, torch.stack([y, 0 * y]))
    assert_rounds_to(after, torch.stack([pool[0], state, pool[2], pool[3]]))


def test_flashinfers_drafts_keep_snapshots_by_batch_row_or_in_the_pool(device):
    operands, call = decode_call(3)
    pool = make_states(8, *SHAPE[1:])
    live = copied(call | {"initial_state": pool, "initial_state_indices": ints([7, 6])}, device)
    expected = torch.stack(
        [
            scanned(operands, (row, slice(t + 1)), pool[7 - row])[1]
            for row in range(2)
            for t in range(3)
        ]
    )

    snapshots = torch.zeros(2, 3, *pool.shape[1:], device=device)
    _, after = flashinfer.gated_delta_rule_mtp(**live, intermediate_states_buffer=snapshots)
    assert_rounds_to(snapshots.flatten(0, 1), expected)
    assert torch.equal(after.cpu(), pool)

    table = torch.arange(6, device=device).view(2, 3)
    flashinfer.gated_delta_rule_mtp(**live, ssm_state_indices=table, disable_state_update=False)
    assert_rounds_to(after, torch.cat([expected, pool[6:]]))


@pytest.mark.parametrize(
    ("mtp", "length", "left_alone"),
    [(True, 1, True), (True, 3, True), (False, 3, True), (False, 1, False)],
)
def test_flashinfers_drafts_leave_padded_output_rows_alone(device, mtp, length, left_alone):
    operands, call = decode_call(length)
    pool = make_states(2, *SHAPE[1:])
    call |= {"initial_state": pool, "initial_state_indices": ints([-1, 1])}
    call |= {"output": torch.full_like(call["v"], 7)} | ({} if mtp else {"state": None})
    function = (
        flashinfer.gated_delta_rule_mtp if mtp else flashinfer.gated_delta_rule_decode_pretranspose
    )
    live = copied(call, device)
    plait.explain(function, **live)
    assert_same_bytes(call, live)
    out, _ = function(**live)
    assert out is live["output"] and (out[0] == 7 * left_alone).all()
    assert_rounds_to(out[1], scanned(operands, 1, pool[1])[0])
    assert not function(**live | {"output": None})[0][0].any()


def prefill_call(lengths, gates="linear"):
    operands = make_operands((sum(lengths),), *SHAPE, gates)
    call = {name: operands[name] for name in ("q", "k", "v")}
    call |= {"cu_seqlens": offsets_of(lengths), "use_qk_l2norm_in_kernel": True}
    if gates == "raw":
        call |= {"use_gate_in_kernel": True, "beta_is_logit": True, "beta": operands["b"]}
        return operands, call | {
            "g": operands["a"],
            **{n: operands[n] for n in ("A_log", "dt_bias")},
        }
    decay = (
        {"g": operands["alpha"]}
        if gates == "linear"
        else {"g": operands["log_alpha"], "gate_domain": "log"}
    )
    return operands, call | decay | {"beta": operands["beta"]}


@pytest.mark.parametrize("gates", ["linear", "ready", "raw"])
def test_flashinfers_prefill(device, gates):
    operands, call = prefill_call((5, 70), gates)
    states = make_states(2, *SHAPE[1:])
    live = copied(call | {"initial_state": states}, device)
    out, final = flashinfer.chunk_gated_delta_rule(**live, output_final_state=True)
    for i, rows in enumerate((slice(0, 5), slice(5, 75))):
        y, state = scanned(operands, rows, states[i])
        assert_near(out[rows], y)
        assert_near(final[i], state)
    assert torch.equal(flashinfer.chunk_gated_delta_rule(**live), out)


def test_flashinfers_prefill_takes_a_scale_of_zero_as_the_default(device):
    operands, call = prefill_call((9,))
    out = flashinfer.chunk_gated_delta_rule(**copied(call, device), scale=0.0)
    assert_near(out, scanned(operands, slice(9), torch.zeros(4, 16, 32))[0])


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    "slots",
    [{}, {"state_indices": [1, 0]}, {"state_indices": [0, 1], "output_state_indices": [1, 0]}],
    ids=len,
)
def test_flashinfers_empty_sequence_leaves_its_output_state_alone(device, resumed, slots):
    operands, call = prefill_call((0, 9))
    initial = make_states(2, *SHAPE[1:])
    call |= {"initial_state": initial if resumed else None, "output_final_state": True}
    call |= {"output_state": torch.full_like(initial, 7)}
    call |= {name: ints(values) for name, values in slots.items()}
    _, final = flashinfer.chunk_gated_delta_rule(**copied(call, device))
    source, destination = slots.get("state_indices", [0, 1])[1], 0 if slots else 1
    assert (final[1 - destination] == 7).all()
    assert_near(final[destination], scanned(operands, slice(9), initial[source] * resumed)[1])


def test_flashinfers_prefill_fills_the_state_that_it_allocates_and_needs_no_pool_for_indices():
    call = prefill_call((0, 9))[1]
    initial = make_states(2, *SHAPE[1:])
    _, final = flashinfer.chunk_gated_delta_rule(
        **call, initial_state=initial, output_final_state=True
    )
    assert torch.equal(final[0], initial[0])
    indexed = flashinfer.chunk_gated_delta_rule(**call, state_indices=ints([5, 9]))
    assert torch.equal(indexed, flashinfer.chunk_gated_delta_rule(**call))


@pytest.fixture
def invariant():
    plait.set_batch_invariant(True)
    yield
    plait.set_batch_invariant(False)


def test_flashinfers_batch_invariant_prefill_updates_the_pool_in_place(invariant):
    operands, call = prefill_call((64,))
    pool = make_states(2, *SHAPE[1:])
    live = copied(call | {"initial_state": pool, "state_indices": ints([1])})
    flashinfer.chunk_gated_delta_rule(**live, batch_invariant=True)
    expected = torch.stack([pool[0], scanned(operands, slice(64), pool[1])[1]])
    assert_rounds_to(live["initial_state"], expected)


def test_flashinfers_prefill_with_more_query_heads():
    operands, call = prefill_call((9,))
    q, v = torch.randn(9, 4, 32).to(BF16), call["v"][:, :2]
    out = flashinfer.chunk_gated_delta_rule(**call | {"q": q, "v": v})
    operands |= {"q": q, "k": call["k"][:, [0, 0, 1, 1]], "v": v[:, [0, 0, 1, 1]]}
    assert_near(out, scanned(operands, slice(9), torch.zeros(4, 16, 32))[0])


def test_flashinfers_packed_checkpoints(device):
    operands, call = prefill_call((130, 10, 64))
    call |= {
        "state_checkpoints": torch.zeros(3, 4, 16, 32),
        "checkpoint_cu_starts": ints([0, 2, 2, 3]),
    }
    live = copied(call, device)
    flashinfer.chunk_gated_delta_rule(**live, checkpoint_every_n_tokens=64)
    for kept, rows in zip(
        live["state_checkpoints"], (slice(64), slice(128), slice(140, 204)), strict=True
    ):
        assert_near(kept, scanned(operands, rows, torch.zeros(4, 16, 32))[1])


def test_flashinfers_paged_prefill(device):
    """A new sequence, an empty one, and one that resumes 60 tokens into a page."""
    operands, call = prefill_call((65, 0, 70))
    pool = make_states(8, *SHAPE[1:])
    call |= {"state_indices": ints([-1, 0, 1]), "output_state_indices": ints([2, 3, 4])}
    call |= {"checkpoint_cu_starts": ints([0, 1, 1]), "checkpoint_state_indices": ints([5, -1, 6])}
    call |= {"prefix_lens": ints([0, 0, 124]), "checkpoint_every_n_tokens": 64}
    live = copied(
        call | dict.fromkeys(("initial_state", "output_state", "state_checkpoints"), pool), device
    )
    _, after = flashinfer.chunk_gated_delta_rule(**live, output_final_state=True)
    written = {2: (slice(65), 0 * pool[0]), 5: (slice(64), 0 * pool[0])}
    written |= {4: (slice(65, 135), pool[1]), 6: (slice(65, 133), pool[1])}
    for slot in range(8):
        if slot in written:
            assert_near(after[slot], scanned(operands, *written[slot])[1])
        else:
            assert torch.equal(after[slot].cpu(), pool[slot])


def long_call(lengths):
    """More tokens than 256 checkpoints cover, with a memory long enough to show a lost state."""
    operands = make_operands((sum(lengths),), 1, 1, 8, 8, "ready")
    operands |= {"log_alpha": operands["log_alpha"] / 100, "beta": operands["beta"] / 16}
    counts = [length // 64 for length in lengths]
    return operands, {name: operands[name] for name in ("q", "k", "v", "beta")} | {
        "g": operands["log_alpha"],
        "gate_domain": "log",
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": offsets_of(lengths),
        "output": operands["out"],
        "output_state": torch.full((len(lengths), 1, 8, 8), torch.nan),
        "state_checkpoints": torch.full((sum(counts), 1, 8, 8), torch.nan),
        "checkpoint_cu_starts": offsets_of(counts),
        "checkpoint_every_n_tokens": 64,
    }


def assert_long_call_is_right(operands, live):
    bounds, kept = live["cu_seqlens"].tolist(), []
    for sequence, (first, end) in enumerate(itertools.pairwise(bounds)):
        state, ys = torch.zeros(1, 8, 8), []
        for begin in range(first, end, 64):
            y, state = scanned(operands, slice(begin, min(begin + 64, end)), state)
            ys.append(y)
            kept += [state] * (len(y) == 64)
        assert_near(live["output"][first:end], torch.cat(ys))
        assert_near(live["output_state"][sequence], state)
    assert_near(live["state_checkpoints"], torch.stack(kept))


def test_flashinfers_checkpoints_of_many_tokens_need_no_max_seqlen(device):
    operands, call = long_call((100, 16500, 70))
    live = copied(call, device)
    flashinfer.chunk_gated_delta_rule(**live)
    assert_long_call_is_right(operands, live)


@pytest.mark.gpu
def test_flashinfers_checkpoints_of_many_tokens_in_a_graph():
    first, (operands, later) = long_call((16500, 100, 70))[1], long_call((100, 16500, 70))
    live = replayed(lambda call: flashinfer.chunk_gated_delta_rule(**call), first, later)
    assert_long_call_is_right(operands, live)


def test_flashinfers_checkpoints_of_many_tokens_are_refused_before_the_first_window(request):
    call, prefill = long_call((16500,))[1], flashinfer.chunk_gated_delta_rule
    assert_refused(
        prefill, call | {"output_state": torch.zeros(1, 1, 8, 16)}, ValueError, "final_states"
    )
    assert_refused(prefill, call | {"beta": call["beta"][1:]}, ValueError, "beta has shape")
    request.getfixturevalue("invariant")
    assert_refused(prefill, call, ValueError, "in the batch-invariant mode, expected at most 256")


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)), min_size=1, max_size=4),
    st.sampled_from(["no states", "new", "separate", "in place", "no initial", "redirected"]),
    st.booleans(),
)
def test_windows_write_what_one_prefill_would(sequences, states, paged):
    lengths, prefixes = zip(*sequences, strict=True)
    operands = make_operands((sum(lengths) + 2,), 1, 2, 8, 8, "linear", F32)
    call = {name: operands[name] for name in ("q", "k", "v", "beta")} | {"g": operands["alpha"]}
    call |= {"cu_seqlens": offsets_of(lengths) + 1, "use_qk_l2norm_in_kernel": True}
    call |= {"output": operands["out"], "state_checkpoints": make_states(40, 2, 8, 8)}
    call |= {
        "checkpoint_every_n_tokens": 4,
        "checkpoint_cu_starts": 10 * torch.arange(len(lengths)),
    }
    if paged:
        call |= {"prefix_lens": ints(prefixes), "checkpoint_state_indices": torch.randperm(40) - 1}
    pool, other = make_states(18, 2, 8, 8).chunk(2)
    rows, slots = slice(len(lengths)), ints([3, -1, 0, 2])[: len(lengths)]
    in_place = {"initial_state": pool, "output_state": pool, "state_indices": slots}
    call |= {
        "no states": {},
        "new": {"initial_state": pool[rows], "output_final_state": True},
        "separate": {"initial_state": pool[rows], "output_state": other[rows]},
        "in place": in_place,
        "no initial": {"output_state": pool, "state_indices": slots},
        "redirected": in_place | {"output_state_indices": ints([-1, 5, 6, 7])[rows]},
    }[states]

    def written(most):
        live = copied(call)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_checkpoints, "_MOST_CHECKPOINTS", most)
            result = flashinfer.chunk_gated_delta_rule(**live)
        return result, live["state_checkpoints"], live.get("output_state")

    torch.testing.assert_close(written(2), written(256))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backend": "cudnn"}, "backend is 'cudnn'"),
        ({"gate_domain": "log2"}, "gate_domain is 'log2'"),
        ({"cu_seqlens": None}, "cu_seqlens is None"),
        ({"train_states": torch.zeros(1)}, "train_states was given"),
        ({"checkpoint_every_n_tokens": 64}, "one of state_checkpoints and"),
        ({"state_indices": ints([0]), "output_final_state": True}, "output_state is None"),
        ({"output_state_indices": ints([0])}, "without state_indices"),
        ({"output_state": torch.zeros(2, 4, 16, 32)}, r"output_state has shape .*sequences=1"),
        ({"state_indices": ints([0, 1])}, r"state_indices has shape \[2\]"),
    ],
)
def test_flashinfers_prefill_refuses_what_it_cannot_honour(changes, message):
    assert_refused(
        flashinfer.chunk_gated_delta_rule, prefill_call((3,))[1] | changes, ValueError, message
    )


def test_flashinfers_decode_refuses_what_it_cannot_honour():
    pool = make_states(2, *SHAPE[1:])
    call = decode_call(2)[1] | {"initial_state": pool, "initial_state_indices": ints([0, 1])}
    mtp, decode = flashinfer.gated_delta_rule_mtp, flashinfer.gated_delta_rule_decode_pretranspose
    assert_refused(mtp, call | {"cache_replayssm": True}, ValueError, "cache_replayssm was given")
    assert_refused(mtp, call | {"intermediate_states_buffer": pool[None]}, ValueError, "has 1 rows")
    assert_refused(decode, call | {"state": pool}, ValueError, "both were given")
