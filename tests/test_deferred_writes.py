"""Steps with a log, and flush, against the float64 recurrence."""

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
    SHARED_BYTES,
    TARGETS,
    Backend,
    assert_refused,
    assert_rounds_to,
    assert_same_bytes,
    captured,
    copied,
    far_apart,
    ints,
    listed_kernels,
    shifted,
)
from logs import FAMILIES, SHAPE, DeltaNet, Kda, Mamba2, Pool, acceptance, new_log

BACKENDS = [
    *CPU_BACKENDS,
    Backend("cuda"),
    Backend("cuda", tuning={"rows": 2, "tiles": 3, "l2_prefetch": 1}),
]
families = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
TREES = ints([[-1, 0, 0, 1, 2, 2], [-1, -1, 1, 0, 2, 3]])


@families
@pytest.mark.parametrize("state", [F32, BF16], ids=str)
def test_the_state_is_written_once_for_each_full_log_and_rounded_once(backend, family, state):
    pool = Pool(backend, family, length=4, state=state)
    first = pool.states()
    for slots in ([2], [0, 2], [2, -1, 0], [0, 2, 4]):
        pool.step(slots)
        assert torch.equal(pool.states(), first)
    full = pool.model[2].clone()
    pool.step([2, 0])
    assert_rounds_to(pool.live["state"][2], full)
    assert torch.equal(pool.states()[[0, 1, 3]], first[[0, 1, 3]])
    for _ in range(6):
        pool.step([0, 2])
    pool.flush([2, -1, 0, 3])
    assert not pool.live["log"][:, :, 0].view(torch.int16).any()
    assert torch.equal(pool.states()[[1, 3]], first[[1, 3]])


@families
def test_chains_of_drafts(backend, family):
    pool = Pool(backend, family, length=16)
    accepted = {}
    for turn in range(9):
        pool.step([3, 1], 4, **accepted)
        accepted = pool.accept([3, 1], [turn % 4, 3 - turn % 2], by_path=False)
    pool.flush([3, 1], **accepted)


@families
def test_trees_of_drafts(backend, family):
    pool = Pool(backend, family, length=16)
    accepted = {}
    for last in ([5, 4], [3, 0], [0, 5], [4, 1], [2, 2]):
        pool.step([0, 1], 6, retrieve_parent_token=TREES, **accepted)
        accepted = pool.accept([0, 1], last)
    pool.step([0, 1], 6, retrieve_parent_token=TREES, **accepted)
    pool.flush([1, 0])  # With no word on acceptance, the last token's path is kept.


@families
def test_packed_sequences_from_empty_to_a_whole_log_with_early_loads(backend, family):
    pool = Pool(backend, family, length=16)
    for lengths in ([16, 0, 1], [1, 0, 15], [16, 7, 1], [0, 9, 2]):
        pool.step([1, 3, 0], lengths, enable_pdl=True, early_state_load=True)
    pool.flush([0, 1, 3])


@pytest.mark.parametrize(
    ("family", "shape", "choices"),
    [
        (Mamba2, (3, 5, 7, 1), {"state": F16, "inputs": F16}),
        (Mamba2, (2, 130, 256, 2), {"inputs": F32}),
        (Mamba2, (24, 1, 4, 2), {}),
        (DeltaNet, (2, 24, 200, 1), {"state": BF16, "transposed": True}),
        (DeltaNet, (1, 136, 8, 1), {"inputs": F32, "use_qk_l2norm": False, "scale": 0.1}),
        (Kda, (6, 24, 72, 2), {"transposed": True}),
        (Kda, (2, 256, 256, 2), {"state": BF16}),
        (DeltaNet, (2, 512, 256, 1), {}),
        (DeltaNet, (4, 100, 60, 2), {"state": BF16}),
        (Kda, (2, 60, 100, 2), {"inputs": F32}),
        (Kda, (4, 11, 61, 2), {"transposed": True}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
def test_sizes_dtypes_and_orders(device, family, shape, choices):
    pool = Pool(Backend(device), family, shape, slots=2, length=5, **choices)
    for _ in range(3):
        pool.step([1, 0], 3)
    pool.flush([0, 1])


@settings(max_examples=6)
@given(
    st.sampled_from(FAMILIES),
    st.integers(1, 3),
    st.integers(1, 12),
    st.integers(1, 32),
    st.integers(2, 16),
)
def test_random_shapes(device, family, heads, rows, columns, length):
    pool = Pool(Backend(device), family, (2 * heads, 1 + 7 * rows, 1 + 7 * columns, 2), 2, length)
    for _ in range(length // 2 + 1):
        pool.step([1, 0], 2)
    pool.flush([1, 0])


@families
def test_a_log_of_garbage_stays_inside_its_slot(backend, family):
    pool = Pool(backend, family, length=5)
    words = pool.live["log"].view(torch.int32)
    words[1] = torch.randint(-(2**31), 2**31, words[1].shape)
    before = copied(pool.live)
    call = (
        family.make_call((1, 4), SHAPE)
        | {"state_batch_indices": ints([1])}
        | acceptance([[99, -5]])
    )
    backend.run(family.op, copied(call, backend.device) | pool.live)
    plait.flush(**pool.live, state_batch_indices=ints([1]).to(backend.device))
    after = copied(pool.live)
    for name in after:
        after[name][1] = before[name][1]
    assert_same_bytes(before, after)


def repeated(call, batch):
    """A call of one sequence, with its inputs and output expanded to a batch."""
    names = call.keys() & {"x", "dt", "B", "C", "z", "q", "k", "v", "a", "b", "out"}
    call = call | {name: call[name].expand(batch, *call[name].shape[1:]) for name in names}
    return call | {"out": call["out"].contiguous()}


@families
def test_a_sequence_has_the_same_bits_in_any_batch(device, family):
    results = []
    for batch in (1, 300):
        torch.manual_seed(1)
        call = repeated(family.make_call((1,), SHAPE), batch)
        call["state"] = call["state"].repeat(batch, 1, 1, 1)
        live = copied(
            call | {"log": new_log(batch, SHAPE, length=2, recurrence=family.recurrence)}, device
        )
        results.append([family.op(**live)[0].clone() for _ in range(4)] + [live["state"][0]])
    assert all(map(torch.equal, *results))


@pytest.mark.gpu
@families
def test_one_graph_serves_sequences_that_fold_at_different_steps(family):
    call = family.make_call((3, 2), SHAPE, slots=4, state_batch_indices=ints([0, 1, 2]))
    call |= {"log": new_log(4, SHAPE, length=5, recurrence=family.recurrence)} | acceptance(
        [[0]] * 3, False
    )
    eager, live = copied(call, "cuda"), copied(call, "cuda")
    graph = captured(lambda: family.op(**live))
    for _ in range(200):
        slots, counts = torch.randperm(5)[:3], torch.randint(1, 3, (3,))
        for each in (eager, live):
            each["state_batch_indices"].copy_(slots)
            each["num_accepted_tokens"].copy_(counts)
        family.op(**eager)
        graph.replay()
    assert_same_bytes(eager, live)
    assert not torch.equal(live["state"].cpu(), call["state"])


def test_far_slots(device):
    pool = Pool(Backend(device), Mamba2, slots=3, length=2)
    pool.live = {name: far_apart(tensor, device) for name, tensor in pool.live.items()}
    for _ in range(3):
        pool.step([2])
    pool.flush([2])


def test_four_drafts_take_under_half_a_state_more():
    for recurrence, shape in [("mamba2", (64, 64, 128, 8)), ("delta_rule", (32, 128, 128, 16))]:
        state = torch.empty(shape[:3], dtype=BF16)
        assert new_log(1, shape, BF16, 16, recurrence).nbytes < state.nbytes / 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"log": new_log(3, SHAPE, F16)}, TypeError, "log has dtype float16; expected bfloat16"),
        ({"log": new_log(2, SHAPE)}, ValueError, "log has shape .* expected .slots=3"),
        ({"log": new_log(3, SHAPE, recurrence="kda")}, ValueError, "log_shape's width"),
        ({"log": new_log(3, SHAPE, recurrence="delta_rule")}, ValueError, "log_shape's width"),
        ({"log": new_log(3, SHAPE)[0]}, ValueError, "expected .slots, groups, 1 . length, width"),
        (
            {"log": new_log(3, SHAPE, length=3)},
            ValueError,
            "log has 3 entries; expected at least 4",
        ),
        ({"log": new_log(3, SHAPE, length=16)[:, :, ::2]}, ValueError, "to follow each other"),
        ({"log": shifted(new_log(3, SHAPE))}, ValueError, "aligned to 16"),
        ({"disable_state_update": True}, ValueError, "log was given with disable_state_update"),
        ({"dst_state_batch_indices": ints([0, 1, 2])}, ValueError, "log was given with dst_state"),
        ({"state_batch_indices": ints([[0, 1]] * 3)}, ValueError, "columns, with a log, 2"),
        ({"accepted_token_indices": ints([[0]] * 3)}, ValueError, "without num_accepted_tokens"),
        ({"A": -torch.rand(4, 40, 128)}, ValueError, "A varies within a head"),
        ({"dt_bias": torch.rand(4, 40)}, ValueError, "dt_bias varies within a head"),
        ({"algorithm": "vertical"}, ValueError, "'vertical' cannot serve .* 'simple' can"),
    ],
)
def test_a_step_refuses(device, change, error, message):
    call = Mamba2.make_call((3, 4), SHAPE, log=new_log(3, SHAPE)) | change
    assert_refused(Mamba2.op, copied(call, device), error, message)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"log": new_log(3, (4, 48, 128, 2))}, ValueError, "log_shape's width"),
        ({"log": new_log(3, (3, 40, 128, 3))}, ValueError, "log has 3 groups"),
        ({"log": new_log(3, SHAPE).view(torch.int16)}, TypeError, "log has dtype int16"),
        ({"state_batch_indices": ints([[0]])}, ValueError, "state_batch_indices has shape"),
        ({"state_batch_indices": torch.zeros(1)}, TypeError, "state_batch_indices has dtype"),
    ],
)
def test_flush_refuses(device, change, error, message):
    call = {
        "state": torch.randn(3, *SHAPE[:3]),
        "log": new_log(3, SHAPE),
        "state_batch_indices": ints([0]),
    }
    assert_refused(plait.flush, copied(call | change, device), error, message)


def test_the_cpu_says_when_a_log_does_not_pay():
    for tokens, target, count in [(1, "cpu", 1), (4, "cpu", 0), (1, "sm_90", 0)]:
        call = Mamba2.make_call((3, tokens), SHAPE, log=new_log(3, SHAPE))
        assert len(plait.explain(Mamba2.op, **call, target=target).notes) == count


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 40), st.sampled_from([BF16, F32]))
def test_each_recurrence_has_its_own_width(heads, head_dim, dstate, dtype):
    sizes = heads, head_dim, dstate, 1, dtype
    assert len({plait.log_shape(family.recurrence, *sizes) for family in FAMILIES}) == 3


def test_the_size_query_refuses():
    with pytest.raises(ValueError, match=r"recurrence is 'mamba'; expected .*'kda'"):
        plait.log_shape("mamba", *SHAPE, BF16)
    with pytest.raises(ValueError, match="length is 17; expected 1 to 16"):
        plait.log_shape("mamba2", *SHAPE, BF16, length=17)
    with pytest.raises(ValueError, match="groups is 3; expected a divisor"):
        plait.log_shape("mamba2", 4, 8, 8, 3, BF16)
    with pytest.raises(TypeError, match="dtype is 'bf16'"):
        plait.log_shape("mamba2", *SHAPE, "bf16")


@given(
    st.sampled_from(FAMILIES),
    st.sampled_from(TARGETS),
    st.tuples(st.integers(1, 9), st.integers(8, 256), st.integers(8, 256)),
    st.integers(1, 16),
    st.sampled_from([1, 30, 300, 3000]),
)
def test_the_blocks_of_any_batch_fit(family, target, sizes, tokens, batch):
    shape = (*sizes, 1)
    call = repeated(family.make_call((1, tokens), shape, state=BF16), batch) | {
        "log": new_log(1, shape, BF16, 16, family.recurrence),
        "state_batch_indices": ints([0] * batch),
    }
    assert plait.explain(family.op, **call, target=target).shared_bytes <= SHARED_BYTES[target]


@pytest.mark.parametrize("target", TARGETS)
def test_plans_fit_and_are_listed(target):
    for family, shape in [(Mamba2, (2, 64, 256, 1)), (Kda, (2, 256, 256, 1))]:
        calls = [family.make_call((1, tokens), shape, inputs=F32) for tokens in (1, 16)]
        log = {"log": new_log(1, shape, F32, 16, family.recurrence)}
        plans = [plait.explain(family.op, **call | log, target=target) for call in calls]
        assert all(plan.shared_bytes <= SHARED_BYTES[target] for plan in plans)
        assert {plan.kernel for plan in plans} <= listed_kernels(family.op, calls[0] | log, target)
