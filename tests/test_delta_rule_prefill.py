"""gated_delta_rule_prefill against the token-by-token recurrence in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from delta_rule import BY_TOKEN, GATES, make_operands, make_states, operands_at
from harness import (
    BF16,
    CPU_BACKENDS,
    F16,
    F32,
    SHARED_BYTES,
    TARGETS,
    Backend,
    assert_only_writes,
    assert_refused,
    copied,
    far_apart,
    ints,
    listed_kernels,
    other_order,
    replayed,
    shifted,
)
from plait.bench.reference import delta_rule_scan, relative_error
from plait.models.shapes import DELTA_RULE, KDA
from prefills import SCENARIOS, prefill_writes, with_states
from steps import offsets_of

op = plait.gated_delta_rule_prefill
GPU_BACKENDS = [
    Backend("cuda", "sequential"),
    Backend("cuda", "mma", {"span": 64}),
    Backend("cuda", "wgmma"),
    Backend("cuda", "wgmma", {"span": 128, "units": 2, "summary_units": 2}),
]
CUTTING = [
    *(backend for backend in GPU_BACKENDS if "span" in backend.tuning),
    Backend("cuda", "wgmma", {"span": 128, "first_weight": 1}),
    Backend("cuda", "wgmma", {"span": 128, "first_weight": 999, "clustered": 0}),
]
BACKENDS = CPU_BACKENDS + GPU_BACKENDS
SHAPE = (1, 2, 128, 128)


def make_call(
    lengths=(5, 200),
    shape=SHAPE,
    *,
    state=F32,
    transposed=False,
    gates="raw",
    inputs=BF16,
    **options,
):
    """`shape` is key heads, heads, K and V."""
    initial = make_states(len(lengths), *shape[1:], state, transposed)
    call = make_operands((sum(lengths),), *shape, gates, inputs) | {
        "query_start_loc": offsets_of(lengths)
    }
    if "A_log" in call:
        call["A_log"] = torch.linspace(-5, 0, shape[1])  # From a long memory to a short one.
    return (
        call
        | {"initial_states": initial, "final_states": torch.full_like(initial, torch.nan)}
        | options
    )


def make_scenario(name, shape=SHAPE, state=F32, transposed=False, gates="raw"):
    call = make_call(SCENARIOS[name][:1], shape, gates=gates)
    del call["query_start_loc"]
    return with_states(
        call,
        name,
        lambda slots: make_states(slots, *shape[1:], state, transposed),
        "q",
        "k",
        "v",
        "a",
        "b",
    )


def expected_writes(call):
    zeros = torch.zeros(*call["v"].shape[1:], call["k"].shape[-1])
    return prefill_writes(
        call,
        call["v"],
        zeros,
        lambda state, rows: delta_rule_scan(state, **operands_at(call, rows)),
    )


def within_rounding(inputs, amplified=1):
    """Tensor cores round the state, the residuals, T, the writes and M, and the result is rounded.
    Each is a fifth of eps in norm, so the six stay under this unless they are amplified."""

    def compare(result, reference, name):
        eps = max(torch.finfo(dtype).eps for dtype in (inputs, result.dtype))
        error = relative_error(result.cpu(), reference)
        assert error <= amplified * max(0.75 * eps, 2e-5), f"{name} is off by {error:.2g}"

    return compare


def tensor_cores_serve(call):
    dense = all(
        call[name].stride(-1) == 1 or not len(call[name]) for name in ("q", "k", "v", "out")
    )
    whole = all(call[name].shape[-1] % 8 == 0 for name in "kv")
    return call["v"].dtype != F32 and whole and dense


def check(backend, call, amplified=1):
    """Runs the call. It must write exactly what the model says, or be refused as documented."""
    live = copied(call, backend.device)
    serves = backend.available and tensor_cores_serve(call)
    if "mma" in backend.algorithm and not serves:
        message = f"algorithm '{backend.algorithm}' cannot serve .* and 'sequential' can"
        return assert_refused(op, live | {"algorithm": backend.algorithm}, ValueError, message)
    assert backend.run(op, live) is live["out"]
    compare = within_rounding(call["v"].dtype, amplified if "mma" in backend.algorithm else 1)
    return assert_only_writes(call, live, expected_writes(call), compare)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_sequences_and_states(backend, scenario):
    check(backend, make_scenario(scenario))


@pytest.mark.parametrize("state", [F32, BF16], ids=str)
def test_transposed_states_with_out_in_place(backend, state):
    call = make_scenario("checkpoints", state=state, transposed=True)
    check(backend, call | {"out": call["v"]})


@pytest.mark.gpu
@pytest.mark.parametrize("backend", CUTTING, ids=str)
@pytest.mark.parametrize(
    "lengths",
    [(130,), (300,), (1100,), (20, 700), (100, 28, 400, 0, 257), (*[3] * 20, 500, *[1] * 20, 260)],
    ids=[
        "two",
        "three",
        "nine",
        "short first",
        "few sequences",
        "more sequences than segment slots",
    ],
)
def test_segments_of_cut_sequences(backend, lengths):
    call = make_call(lengths)
    check(backend, call)
    check(backend, call | {"out": call["v"], "final_states": call["initial_states"]})


@pytest.mark.gpu
@pytest.mark.parametrize("backend", CUTTING, ids=str)
def test_checkpoints_in_the_first_a_middle_and_the_last_segment(backend):
    call = make_call((10, 700))
    call["checkpoint_offsets"] = ints([[0, 0, 4, 0], [3, 64, 350, 699]])
    call["checkpoint_indices"] = ints([[-1, -1, 4, -1], [0, 1, 2, 3]])
    check(backend, call | {"checkpoint_states": make_states(5, *SHAPE[1:], F32, False)})


@pytest.mark.parametrize("gates", GATES)
def test_each_form_of_the_gates(backend, gates):
    check(backend, make_call(shape=(2, 4, 64, 32), gates=gates))


@pytest.mark.parametrize(
    "dims",
    [
        (8, 8),
        (96, 192),
        (72, 120),
        (256, 256),
        (136, 48),
        (256, 512),
        (64, 328),
        (60, 100),
        (100, 64),
        (9, 511),
    ],
    ids=str,
)
def test_sizes_on_and_off_the_tile_grid(backend, dims):
    check(backend, make_call((70, 200), (1, 2, *dims)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("gates", ["raw", "kda"])
def test_odd_sizes_run_token_by_token_and_say_so(device, gates, transposed):
    call = make_call((70, 20), (1, 2, 61, 100), gates=gates, state=BF16, transposed=transposed)
    check(Backend(device), call)
    plan = plait.explain(op, **call, target="sm_90")
    assert plan.algorithm == "sequential" and "multiples of 8" in plan.notes[0]


@pytest.mark.parametrize(("inputs", "state"), [(F16, F16), (F32, F32), (F32, BF16)], ids=str)
def test_dtypes(backend, inputs, state):
    check(backend, make_call(inputs=inputs, state=state))


def test_without_the_norm_or_any_state(backend):
    call = make_call(use_qk_l2norm=False, scale=0.5, initial_states=None, final_states=None)
    check(backend, call | {"k": call["k"] / 12})


def test_gates_of_100(backend):
    call = make_call()
    call["a"][::7], call["a"][3::7], call["b"][::2], call["b"][1::4] = 100, -100, 100, -100
    check(backend, call)


@pytest.mark.parametrize("inputs", [BF16, F16], ids=str)
def test_decays_of_exactly_0_and_1_and_keys_that_are_zero_or_tiny(backend, inputs):
    call = make_call((300, 70, 70), gates="linear", inputs=inputs)
    call["alpha"].fill_(1)
    call["alpha"][[3, 150, 151]] = 0
    call["beta"] /= 2
    call["k"][20:30] = call["k"][300:370] = 0
    call["k"][370:] *= 1e-4
    check(backend, call)


def test_one_huge_step_does_not_swallow_the_later_ones(backend):
    call = make_call((100,), gates="ready")
    call["log_alpha"].fill_(-0.1)[3] = -3e5
    check(backend, call)


@pytest.mark.parametrize("inputs", [BF16, F16], ids=str)
@pytest.mark.parametrize("beta", [0.99, 1.98])
def test_repeated_identical_keys(backend, beta, inputs):
    """Each token undoes the last, so a chunk's result is what is left of 64 cancelling terms. On
    tensor cores, their roundings add up to the root of that many."""
    call = make_call((256,), gates="ready", inputs=inputs)
    call["k"][:], call["q"][::2] = call["k"][0].clone(), call["k"][0].clone()
    call["log_alpha"].fill_(-1e-3)
    check(backend, call | {"beta": torch.full((256, 2), beta)}, amplified=8)


@pytest.mark.parametrize("inputs", [F32, BF16], ids=str)
def test_128k_tokens_with_almost_no_decay_and_weak_writes(device, inputs):
    call = make_call((1 << 17,), (1, 1, 8, 8), gates="ready", inputs=inputs)
    call["log_alpha"].fill_(-3e-6)
    check(Backend(device), call | {"beta": call["beta"] * 1e-4})


@pytest.mark.parametrize("model", DELTA_RULE)
def test_real_models(device, model):
    _, _, *dims = DELTA_RULE[model]
    call = make_call((2100,), (1, 2, *dims), gates="kda" if model in KDA else "raw")
    check(Backend(device), call)
    plan = plait.explain(op, **call, target="sm_90")
    assert (plan.algorithm, plan.notes) == ("wgmma", ())


def test_pieces_and_decode_agree_with_one_prefill(backend):
    backend.skip_unless_available()
    call = make_call((203,), query_start_loc=None)
    live = copied(call, backend.device)
    state = live.pop("initial_states")
    for rows in (slice(0, 50), slice(50, 51), slice(51, 200)):
        piece = operands_at(live, rows) | {"out": live["out"][rows]}
        backend.run(op, piece | {"initial_states": state, "final_states": state})
    for t in range(200, 203):
        plait.gated_delta_rule_update(
            state, **operands_at(live, slice(t, t + 1)), out=live["out"][t : t + 1]
        )

    (*_, y), (*_, final), _ = expected_writes(call)
    compare = within_rounding(BF16)
    compare(live["out"], y, "out")
    compare(live["out"][200:], y[200:], "the decoded tokens")
    compare(state[0], final, "the state")


@pytest.mark.parametrize("name", ["q", "v", "out", "a", "final_states", "query_start_loc"])
def test_one_element_into_its_buffer(backend, name):
    call = make_call(shape=(1, 2, 64, 64))
    check(backend, call | {name: shifted(call[name])})


def test_slices_of_one_projection_with_row_stride_514_and_a_strided_v(backend):
    q, k, v, b, a, _ = torch.randn(205, 514).to(BF16).split([64, 64, 128, 2, 2, 254], 1)
    call = make_call(
        shape=(1, 2, 64, 64), q=q[:, None], k=k[:, None], v=v.unflatten(1, (2, 64)), a=a, b=b
    )
    check(backend, call)
    check(backend, call | {"v": other_order(call["v"])})


def test_far_tokens_and_far_slots(backend):
    backend.skip_unless_available()
    call = make_call((1, 0, 2), state=BF16)
    v, states = (far_apart(call[name], backend.device) for name in ("v", "initial_states"))
    backend.run(
        op,
        copied(call, backend.device)
        | {"v": v, "out": v, "initial_states": states, "final_states": states},
    )
    for name, index, value in expected_writes(call)[:-1]:
        within_rounding(BF16)((v if name == "out" else states)[index], value, name)


def test_more_sequences_than_a_grid_axis_holds(device):
    call = make_operands((65537,), 1, 1, 8, 8)
    live = copied(call, device)
    y = plait.gated_delta_rule_update(torch.zeros(65537, 1, 8, 8), **call).double()
    within_rounding(BF16)(op(**live, query_start_loc=torch.arange(65538, device=device)), y, "out")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS, ids=str)
def test_a_graph_replays_with_new_offsets_and_a_dirty_workspace_to_the_same_bits(backend):
    backend.skip_unless_available()
    later = make_call(
        (900, 0, 130), (35, 70, 128, 128), workspace=torch.full((1 << 28,), 255, dtype=torch.uint8)
    )
    live = replayed(
        lambda call: backend.run(op, call),
        copied(later) | {"query_start_loc": offsets_of([10, 1000, 20])},
        later,
    )
    eager = copied(later | {"workspace": None}, "cuda")
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000 if backend.algorithm == "wgmma" else 50):
        backend.run(op, eager)
        differences += sum((eager[name] != live[name]).any() for name in ("out", "final_states"))
    assert differences == 0


@settings(max_examples=8)
@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=4),
    st.integers(1, 20),
    st.integers(1, 20),
    st.booleans(),
)
def test_random_sequences(backend, lengths, k, v, transposed):
    check(backend, make_call(lengths, (1, 2, 8 * k, 8 * v), transposed=transposed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"v": torch.zeros(1, 205, 2, 128)},
            r"v has shape .* expected \[tokens, heads, value_dim\]",
        ),
        ({"k": torch.zeros(205, 1, 257)}, "k has key_dim 257; expected 8 to 256"),
        ({"a": torch.zeros(205, 3)}, r"a has shape \[205, 3\]; expected \[tokens=205, heads=2\]"),
        ({"final_states": torch.zeros(2, 2, 128, 256)[..., ::2]}, "final_states has strides"),
        (
            {"checkpoint_offsets": ints([1, 1])},
            "checkpoint_offsets was given without checkpoint_indices",
        ),
        (
            {"algorithm": "chunked"},
            "algorithm is 'chunked'; expected 'auto', 'sequential', 'mma' or 'wgmma'",
        ),
    ],
)
def test_refused(device, change, message):
    assert_refused(op, copied(make_call() | change, device), ValueError, message)


def at_size(call, tokens, sequences):
    """For planning only: any length, without the memory for it."""
    grown = {n: call[n][:1].expand(tokens, *call[n].shape[1:]) for n in BY_TOKEN if n in call}
    states = dict.fromkeys(["initial_states", "final_states", "out"])
    return call | grown | states | {"query_start_loc": ints([0]).expand(sequences + 1)}


@pytest.mark.parametrize("target", TARGETS)
def test_plans_follow_the_device_fit_it_and_are_listed(target):
    for shape in [(2, 8, 128, 128), (1, 3, 96, 192), (1, 1, 256, 256), (1, 2, 256, 512)]:
        call = make_call((1,), shape)
        sizes = [(1, 1), (1500, 1), (3000, 1), (8192, 3), (8192, 1), (8192, 8), (40000, 300)]
        plans = [plait.explain(op, **at_size(call, *size), target=target) for size in sizes]
        fits = shape[2] <= 192 or SHARED_BYTES[target] > 100 << 10
        fastest = "wgmma" if target == "sm_90" else "mma" if fits else "sequential"
        assert {(plan.algorithm, not plan.notes) for plan in plans} == {(fastest, fits)}
        assert {plan.kernel for plan in plans} <= listed_kernels(op, at_size(call, 1, 1), target)
        assert all(plan.shared_bytes <= SHARED_BYTES[target] for plan in plans)


def test_one_long_sequence_with_few_heads_fills_the_gpu_with_a_bounded_workspace():
    call = make_call((1,), (2, 8, 128, 128))
    plans = [plait.explain(op, **at_size(call, n, 1), target="sm_90") for n in (8192, 1 << 17)]
    assert all(
        plan.grid[0] * plan.grid[1] >= 128 and plan.workspace_bytes <= 16 << 20 for plan in plans
    )


def test_mma_takes_a_second_wave_of_summaries_to_fill_the_gpu():
    call = at_size(make_call((1,), (2, 8, 128, 128)), 8192, 1)
    plan = plait.explain(op, **call, algorithm="mma", target="sm_90")
    assert plan.grid[0] * (plan.grid[1] - 1) == 128  # One row is for the sequence as a whole.
