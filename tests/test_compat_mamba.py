"""Where FlashInfer's and mamba_ssm's Mamba functions differ from plait's own."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
import ssd
import ssu
from harness import (
    BF16,
    F16,
    F32,
    INT8,
    Backend,
    assert_only_writes,
    assert_refused,
    assert_rounds_to,
    assert_same_bytes,
    copied,
    ints,
    replayed,
    tensors,
)
from logs import SHAPE, new_log
from plait.bench.reference import mamba_scan, quantized
from plait.compat import flashinfer, mamba_ssm
from test_small_states import SEED, stored_as

step, scan = flashinfer.selective_state_update, mamba_ssm.mamba_chunk_scan_combined
BACKENDS = [Backend("cpu"), *ssu.GPU_BACKENDS]
SIZES = {"heads": 2, "head_dim": 16, "dstate": 16, "groups": 1}
_TABLE = ints([[1, 2], [3, 0], [0, 0]])
#: The leading axes, the options, and each sequence's tokens if it reads the pad slot.
PADDED = {
    "one token": ((3,), {"state_batch_indices": ints([2, -1, 0])}, [1]),
    "drafts": ((3, 4), {"state_batch_indices": ints([0, 2, 3]), "pad_slot_id": 0}, [0]),
    "vllm verify": (
        (5,),
        {
            "state_batch_indices": _TABLE,
            "dst_state_batch_indices": _TABLE,
            "num_accepted_tokens": ints([2, 2, 1]),
            "cu_seqlens": ints([0, 2, 4, 5]),
            "cache_steps": 2,
            "pad_slot_id": 0,
        },
        [2, 3, 4],
    ),
}


def padded_call(name, **choices):
    """The call, and what FlashInfer writes."""
    lead, options, rows = PADDED[name]
    call = ssu.make_call(lead, **SIZES, slots=4, gated=True, **options, **choices)
    (*place, out), *states = ssu.expected_writes(call)
    unindexed = dict.fromkeys(n for n in options if "indices" in n or "accepted" in n)
    from_zero = ssu.expected_writes(call | unindexed | {"state": 0 * call["state"]})[0][2]
    out[rows] = from_zero[rows]
    return call, [(*place, out), *states]


@pytest.mark.parametrize("name", PADDED)
def test_flashinfer_computes_a_padded_row_from_a_zero_state(device, name):
    call, writes = padded_call(name)
    live = copied(call, device)
    assert step(**live) is live["out"]
    assert_only_writes(call, live, writes)

    live = copied(call | {"out": call["x"]}, device)
    plait.explain(step, **live)
    assert_same_bytes(call | {"out": call["x"]}, live)
    assert_rounds_to(step(**live), writes[0][2])


@pytest.mark.parametrize("name", PADDED)
def test_each_algorithm_reads_a_pad_as_zero_and_writes_nothing_for_it(backend, name):
    backend.skip_unless_available()
    call, writes = padded_call(name, state=BF16)
    live = copied(call, backend.device)
    backend.run(ssu.op, live | {"pad_reads_zero": True})
    assert_only_writes(call, live, writes)


def test_a_pad_has_no_scales_snapshots_or_destination(device):
    call, ((*_, out), *_) = padded_call("drafts")
    call = stored_as(call, INT8)
    call["intermediate_states_buffer"] = torch.ones(4, 4, 2, 16, 16, dtype=INT8)
    call |= {"intermediate_state_scales": torch.ones(4, 4, 2, 16)} | SEED
    call |= dict.fromkeys(
        ["intermediate_state_indices", "dst_state_batch_indices"], ints([1, 2, 3])
    )
    plain, live = copied(call, device), copied(call, device)
    ssu.op(**plain)
    step(**live)
    assert_rounds_to(live["out"][0], out[0])
    live["out"][0] = 0
    assert_same_bytes(plain, live)


def test_a_pad_cannot_read_zero_with_a_log():
    call = ssu.make_call((3,), *SHAPE, log=new_log(3, SHAPE), pad_reads_zero=True)
    assert_refused(ssu.op, call, ValueError, "pad_reads_zero was given with log")


def test_flashinfers_padded_rows_in_numpy_and_compiled():
    call, writes = padded_call("vllm verify", inputs=F32)
    for function, converted in [(step, torch.Tensor.numpy), (compiled(step), lambda t: t)]:
        live = copied(call)
        function(**live | {name: converted(t) for name, t in tensors(live).items()})
        assert_only_writes(call, live, writes)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="eager")


@pytest.mark.gpu
def test_flashinfers_padded_rows_in_a_graph():
    later, writes = padded_call("one token")
    first = later | {"state_batch_indices": ints([0, 1, 2])}
    assert_only_writes(later, replayed(lambda call: step(**call), first, later), writes)


@pytest.mark.parametrize("shape", [(2,), (2, 1)], ids=str)
def test_flashinfer_writes_no_state_for_an_empty_sequence(device, shape):
    call = ssu.make_ragged([0, 3], **SIZES, slots=4, cache_steps=3)
    call["dst_state_batch_indices"] = ints([2, 3]).view(shape)
    live = copied(call, device)
    step(**live)
    writes = ssu.expected_writes(call | {"dst_state_batch_indices": ints([-1, 3])})
    assert_only_writes(call, live, writes)


def test_flashinfer_takes_long_tables_counts_beside_a_vector_and_any_cache_steps(device):
    call = ssu.make_call((2, 3), **SIZES, slots=4, state_batch_indices=ints([3, 1, 0]))
    call["num_accepted_tokens"] = ints([2, 3, 1, 1])
    live = copied(call, device)
    step(**live, cache_steps=32)
    assert_only_writes(call, live, ssu.expected_writes(call))


@pytest.mark.parametrize("algorithm", ["vertical", "horizontal"])
@pytest.mark.parametrize("storage", ["scales", "seed"])
def test_flashinfers_algorithms_take_scales_and_a_seed(device, algorithm, storage):
    call = ssu.make_call(**SIZES, state=F16, rand_seed=ints([5], torch.int64))
    if storage == "scales":
        state, scales = quantized(call["state"], torch.int16)
        call |= {"state": state, "state_scale": scales, "rand_seed": None}
    live, simple = copied(call, device), copied(call, device)
    step(**live, algorithm=algorithm)
    plait.selective_state_update(**simple, algorithm="simple")
    assert_same_bytes(simple, live)
    assert not torch.equal(live["state"].cpu(), call["state"])


@pytest.mark.parametrize(
    ("adapter", "dtypes"),
    [
        (mamba_ssm.selective_state_update, {"B": F32, "C": F32}),
        (mamba_ssm.selective_state_update, {"C": F16, "z": F32}),
        (mamba_ssm.selective_state_update, {"x": F32, "B": F32, "C": F32, "z": F32}),
        (step, {"x": F16, "B": F16, "C": F16, "z": F16}),
    ],
    ids=["fp32 B and C", "all differ", "narrow weights", "flashinfer's weights"],
)
def test_a_step_on_mixed_dtypes_rounds_no_input(device, adapter, dtypes):
    call = ssu.make_call(**SIZES, weights=BF16, gated=True, out=None)
    call |= {name: torch.randn(call[name].shape).to(dtype) for name, dtype in dtypes.items()}
    live = copied({name: value for name, value in call.items() if name != "out"}, device)
    assert not plait.explain(adapter, **live, target="sm_90").notes
    out = adapter(**live)
    (*_, y), *states = ssu.expected_writes(call)
    assert out.dtype == call["x"].dtype
    assert_rounds_to(out, y)
    assert_only_writes(call, live | {"out": None}, states)


def scan_call(batch, length, inputs=BF16, **options):
    call = ssd.make_call((length,) * batch, **SIZES, inputs=inputs, gated=True)
    rows = {name: call[name].unflatten(0, (batch, length)) for name in ("x", "dt", "B", "C", "z")}
    names = "A", "D", "dt_bias", "dt_softplus", "initial_states"
    return rows | {name: call[name] for name in names} | {"chunk_size": 64} | options


def token_by_token(call, row=0):
    """A row's outputs, and its state after each token."""
    ids, bounds = call.get("seq_idx"), call.get("cu_seqlens", ints([]))
    state, previous, ys, states = call["initial_states"][row], 0, [], []
    for t in range(call["x"].shape[1]):
        current = 0 if ids is None else ids[row, t]
        if current != previous or (t > 0 and t in bounds):
            state, previous = 0 * state, current
        token = {name: call[name][row, t : t + 1] for name in ("x", "dt", "B", "C", "z")}
        constants = {name: call[name] for name in ("A", "D", "dt_bias", "dt_softplus")}
        y, state = mamba_scan(state, **token, **constants)
        ys.append(y)
        states.append(state)
    return torch.cat(ys), torch.stack(states)


def test_the_scan_takes_fp32_b_and_c_on_tensor_cores(device):
    call = scan_call(1, 70, cu_seqlens=ints([0, 70]), return_varlen_states=True)
    call |= {name: torch.randn(call[name].shape) for name in "BC"} | {"D": call["D"].to(F16)}
    assert plait.explain(scan, **call, target="sm_90").algorithm == "wgmma"
    out, each = scan(**copied(call, device))
    y, states = token_by_token(call)
    assert (out.dtype, each.dtype) == (BF16, F32)
    ssd.within_rounding(BF16)(out[0], y, "out")
    ssd.within_rounding(BF16)(each[0], states[-1], "state")


BOTH = {"return_final_states": True, "return_varlen_states": True}


def assert_scanned(call, out, final, each):
    y, states = token_by_token(call)
    close = ssd.within_rounding(call["x"].dtype)
    close(out[0], y, "out")
    close(final[0], states[-1], "final state")
    for sequence, (first, end) in enumerate(itertools.pairwise(call["cu_seqlens"].tolist())):
        if end > first:
            close(each[sequence], states[end - 1], f"state {sequence}")


@pytest.mark.parametrize("as_in_a_graph", [False, True])
@given(st.lists(st.booleans(), min_size=1, max_size=12), st.data())
def test_the_scan_restarts_on_both_seq_idx_and_cu_seqlens(as_in_a_graph, changes, data):
    length = len(changes)
    cuts = sorted(data.draw(st.lists(st.integers(0, length), max_size=3)))
    ids, bounds = ints([changes]).cumsum(1), ints([0, *cuts, length])
    call = scan_call(1, length, F32, seq_idx=ids, cu_seqlens=bounds, **BOTH)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mamba_ssm, "_is_captured", lambda _: as_in_a_graph)
        assert_scanned(call, *scan(**call))


def restarting_call(ids=(0, 5, 30), bounds=(0, 30, 50, 70)):
    seq_idx = torch.bucketize(torch.arange(70), ints(ids), right=True)[None] - 1
    return scan_call(1, 70, seq_idx=seq_idx, cu_seqlens=ints(bounds), **BOTH)


def test_the_scan_restarts_on_both_eagerly_and_compiled(device):
    call = restarting_call()
    for function in (scan, compiled(scan)):
        assert_scanned(call, *function(**copied(call, device)))


@pytest.mark.gpu
def test_the_scan_restarts_on_both_in_a_graph():
    later, results = restarting_call((0, 1, 2, 66), (0, 10, 10, 70)), []
    replayed(lambda call: results.extend(scan(**call)), restarting_call(), later)
    assert_scanned(later, *results)


def test_the_scans_initial_state_is_id_0s_and_padding_leaves_no_state(device):
    ids = ints([[0, 0, 0, 0], [1, 1, 1, 1], [0, 0, -1, -1]])
    call = scan_call(3, 4, F32, seq_idx=ids, return_final_states=True)
    out, final = scan(**copied(call, device))
    for row in range(2):
        y, states = token_by_token(call, row)
        ssd.within_rounding(F32)(out[row], y, "out")
        ssd.within_rounding(F32)(final[row], states[-1], "final state")
    assert not final[2].any()


def test_the_scans_final_state_where_cu_seqlens_ends_early(device):
    call = scan_call(1, 9, F32, cu_seqlens=ints([0, 2, 6, 6]), return_final_states=True)
    _, final = scan(**copied(call, device))
    ssd.within_rounding(F32)(final[0], token_by_token(call)[1][5], "final state")
