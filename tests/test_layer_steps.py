"""The fused layer steps, against the separate calls bit for bit, and against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from harness import (
    BF16,
    F16,
    F32,
    SHARED_BYTES,
    TARGETS,
    Backend,
    assert_only_writes,
    assert_refused,
    assert_same_bytes,
    captured,
    copied,
    far_apart,
    ints,
    listed_kernels,
    replayed,
    shifted,
)
from layers import WINDOWS, DeltaRule, Mamba2, expected_writes, make_scenario, run_separately
from logs import new_log
from plait.models.shapes import DELTA_RULE, MAMBA2
from steps import SCENARIOS, SNAPSHOTS

BACKENDS = [Backend("cpu"), Backend("cuda", "split"), Backend("cuda", "cluster")]
each_family = pytest.mark.parametrize("family", [Mamba2, DeltaRule])


def check(backend, family, call):
    backend.skip_unless_available()
    fused, separate = copied(call, backend.device), copied(call, backend.device)
    assert backend.run(family.op, fused) is fused["out"]
    run_separately(family, separate)
    assert fused["out"].isfinite().all()
    if call["norm_weight"] is None:
        torch.testing.assert_close(fused["out"], separate["out"], rtol=2**-7, atol=1e-30)
    else:
        assert torch.equal(fused["out"], separate["out"])
    separate["out"].copy_(fused["out"])  # A zero's sign may differ.
    assert_same_bytes(fused, separate)


@each_family
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_slots_and_drafts(backend, family, scenario):
    check(
        backend, family, make_scenario(family, scenario, state=BF16 if len(scenario) % 2 else F32)
    )


@each_family
@pytest.mark.parametrize("scenario", ["sentinel slots", "vllm verify", "sglang tree"])
def test_against_float64(backend, family, scenario):
    backend.skip_unless_available()
    call = make_scenario(family, scenario, inputs=F32)
    live = copied(call, backend.device)
    backend.run(family.op, live)
    assert_only_writes(call, live, expected_writes(family, call))


@each_family
@pytest.mark.parametrize(
    "options",
    [
        {"norm_weight": None},
        {"gated": False},
        {"norm_weight": None, "gated": False},
        {
            "gate_activation": "sigmoid",
            "norm_before_gate": True,
            "norm_eps": 0.1,
            "conv_bias": None,
        },
        {
            "norm_before_gate": False,
            "conv_activation": None,
            "conv_width": 7,
            "conv_history": 7,
            "inputs": F16,
        },
    ],
    ids=str,
)
def test_options(backend, family, options):
    check(backend, family, family.make_call((2, 3), **options))


@pytest.mark.parametrize("size", [8, 60, 80, 240])
def test_norm_groups_other_than_the_groups_of_heads(backend, size):
    call = Mamba2.make_call((2, 2), norm_group_size=size, D=torch.randn(6, 40), dt_limit=(0.0, 0.3))
    if backend.algorithm == "cluster" and 120 % size:
        live = copied(call, "cuda") | {"algorithm": "cluster"}
        return assert_refused(Mamba2.op, live, ValueError, "'cluster' cannot serve .* 'split' can")
    return check(backend, Mamba2, call)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("lead", [(3,), (2, 4)], ids=str)
def test_qwen3_nexts_interleaved_projection(backend, lead, gated):
    check(backend, DeltaRule, DeltaRule.make_call(lead, interleaved=True, gated=gated))


@pytest.mark.parametrize("transposed", [False, True])
def test_kda_with_a_gate_of_its_own(backend, transposed):
    call = DeltaRule.make_call((2, 2), gated=False, gates="kda bounded", transposed=transposed)
    check(
        backend,
        DeltaRule,
        call | {"z": torch.randn_like(call["out"]), "gate_activation": "sigmoid"},
    )


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("shape", "gates"),
    [((1, 1, 256, 512), "raw"), ((2, 4, 60, 100), "raw"), ((2, 2, 101, 61), "kda")],
    ids=str,
)
def test_the_delta_rules_longest_and_odd_heads(device, shape, gates, log):
    call = DeltaRule.make_call((2, 3), shape, gates=gates, inputs=F32)
    expected, live = expected_writes(DeltaRule, call), copied(call, device)
    if log:
        sizes, kind = (*call["state"].shape[1:], shape[0]), gates.replace("raw", "delta_rule")
        entries = new_log(2, sizes, F32, recurrence=kind).to(device)
        DeltaRule.op(**live, log=entries)
        plait.flush(live["state"], entries, ints([0, 1]).to(device))
    else:
        DeltaRule.op(**live)
    assert_only_writes(call, live, expected)


MODELS = [
    (Mamba2, MAMBA2[name])
    for name in ("nemotron-3-nano", "nemotron-h-8b", "nemotron-nano-v2", "granite-4-small")
]
MODELS += [(Mamba2, (12, 128, 256, 1))]  # Its projection's rows miss 16 bytes.
MODELS += [(DeltaRule, shape) for shape in DELTA_RULE.values()]


@pytest.mark.parametrize(("family", "shape"), MODELS, ids=str)
@pytest.mark.parametrize(("lead", "state"), [((1,), F32), ((2, 3), BF16), ((12,), BF16)], ids=str)
def test_real_models(device, family, shape, lead, state):
    check(Backend(device), family, family.make_call(lead, shape, state=state))


@each_family
@pytest.mark.parametrize(
    "name", ["state", "conv_state", "projection", "conv_weight", "norm_weight", "out", WINDOWS]
)
def test_each_tensor_one_element_into_its_buffer(backend, family, name):
    call = make_scenario(family, "sglang tree")
    check(backend, family, call | {name: shifted(call[name])})


@each_family
def test_both_states_in_one_page(backend, family):
    call = family.make_call(state=BF16, state_batch_indices=ints([2, 0, 1]), pad_slot_id=0)
    windows, states = call["conv_state"].mT, call["state"]
    pages = torch.cat([windows.flatten(1), states.flatten(1), torch.ones(3, 24).to(BF16)], 1)
    first, second, _ = pages.split([windows[0].numel(), states[0].numel(), 24], 1)
    check(
        backend,
        family,
        call | {"conv_state": first.view(windows.shape).mT, "state": second.view(states.shape)},
    )


@each_family
def test_far_tokens_and_far_slots(backend, family):
    backend.skip_unless_available()
    near = copied(family.make_call(state=BF16), backend.device)
    far = near | {
        name: far_apart(near[name], backend.device) for name in ("projection", "conv_state", "out")
    }
    far["state"] = near["state"].clone()
    backend.run(family.op, near)
    backend.run(family.op, far)
    assert all(torch.equal(near[name], far[name]) for name in ("state", "conv_state", "out"))


def test_more_sequences_than_a_grid_axis_holds(backend):
    check(backend, Mamba2, Mamba2.make_call((65537,), (1, 8, 8, 1)))


@pytest.mark.gpu
@each_family
@pytest.mark.parametrize("backend", BACKENDS[1:], ids=str)
@pytest.mark.parametrize("batch", [1, 9])
def test_a_graph_of_dependent_layers_matches_separate_calls_every_time(backend, family, batch):
    """Each layer writes part of the next one's projection, after it has released that layer."""
    backend.skip_unless_available()
    shape = MAMBA2["nemotron-3-nano"] if family is Mamba2 else DELTA_RULE["qwen3.5-35b"]
    call, layers = family.make_call((batch,), shape, slots=6 * batch, state=BF16), 6
    call["spare"] = call["projection"].clone()

    def run(live, layer_step):
        projections = [live["projection"], live["spare"]]
        for layer in range(layers):
            views = {name: live[name][layer::layers] for name in ("state", "conv_state")}
            views |= {
                "projection": projections[layer % 2],
                "out": projections[1 - layer % 2][:, 4096:8192],
            }
            layer_step({name: value for name, value in live.items() if name != "spare"} | views)

    fused, separate = copied(call, "cuda"), copied(call, "cuda")
    early = {"enable_pdl": True, "early_state_load": True}
    graphs = [
        captured(lambda: run(fused, lambda views: backend.run(family.op, views | early))),
        captured(lambda: run(separate, lambda views: run_separately(family, views))),
    ]
    for _ in range(200):
        for graph in graphs:
            graph.replay()
    assert fused["projection"].isfinite().all()
    assert_same_bytes(fused, separate)


@pytest.mark.gpu
@each_family
def test_a_graph_replays_with_new_indices_and_allocates_nothing(family):
    later = make_scenario(family, "vllm verify", inputs=F32)
    first = copied(later) | {
        "cu_seqlens": ints([0, 1, 2, 3, 4, 5]),
        "num_accepted_tokens": ints([1] * 5),
    }
    live = replayed(lambda call: family.op(**call), first, later)
    assert_only_writes(later, live, expected_writes(family, later))
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    family.op(**live)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@settings(max_examples=10)
@given(
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 90),
    st.integers(1, 140),
    st.integers(2, 8),
)
def test_random_shapes(backend, tokens, groups, ratio, rows, columns, width):
    shape = (groups * ratio, rows, columns, groups)
    calls = {Mamba2: Mamba2.make_call((2, tokens), shape, conv_width=width)}
    shape = (groups, groups * ratio, columns + 7, rows + 7)
    calls[DeltaRule] = DeltaRule.make_call((2, tokens), shape, conv_width=width, interleaved=True)
    for family, call in calls.items():
        try:
            check(backend, family, call)
        except ValueError as error:
            # A forced cluster refuses a group that it cannot hold, which the default then serves.
            assert backend.algorithm == "cluster" and "one cluster" in str(error)
            check(Backend(backend.device), family, call)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        (
            Mamba2,
            {"projection": torch.zeros(3, 700), "out": None},
            "projection has width 700; expected 742 for z, x, B, C and dt, or 502 without z",
        ),
        (
            Mamba2,
            {"conv_state": torch.zeros(3, 400, 3)},
            r"conv_state has 400 channels; expected 240 \+ 128 \* groups",
        ),
        (Mamba2, {"conv_state": torch.zeros(2, 496, 3)}, r"conv_state has shape .* \[slots=3"),
        (
            Mamba2,
            {"norm_group_size": 480},
            "norm_group_size is 480; .* cannot be split between calls",
        ),
        (
            Mamba2,
            {"norm_group_size": 8, "norm_weight": None},
            "norm_group_size was given without norm_weight",
        ),
        (Mamba2, {"conv_activation": "relu"}, "conv_activation is 'relu'"),
        (
            Mamba2,
            {SNAPSHOTS: torch.zeros(3, 1, 6, 40, 64)},
            f"{SNAPSHOTS} was given without {WINDOWS}",
        ),
        (
            Mamba2,
            {"algorithm": "fast"},
            "algorithm is 'fast'; expected 'auto', 'split' or 'cluster'",
        ),
        (
            DeltaRule,
            {"projection": torch.zeros(3, 700)},
            "projection has width 700; expected 736 for q, k, v and z",
        ),
        (DeltaRule, {"z": torch.zeros(3, 240)}, "z was given with a projection that holds z"),
        (DeltaRule, {"a": torch.zeros(3, 6)}, "ba was given with a; pass one or the other"),
        (
            DeltaRule,
            {"norm_weight": torch.zeros(240)},
            r"norm_weight has shape \[240\]; expected \[value_dim=40\]",
        ),
    ],
)
def test_refused(device, family, change, message):
    assert_refused(family.op, copied(family.make_call() | change, device), ValueError, message)


@each_family
def test_out_may_not_be_part_of_the_projection(device, family):
    live = copied(family.make_call(), device)
    assert_refused(
        family.op,
        live | {"out": live["projection"][:, :240]},
        ValueError,
        "out overlaps projection",
    )


@pytest.mark.parametrize("target", ["cpu", *TARGETS])
def test_clusters_serve_small_groups_from_sm_90(target):
    def plan(model, **options):
        return plait.explain(
            Mamba2.op, **Mamba2.make_call((1,), MAMBA2[model]), **options, target=target
        )

    has_clusters = target not in ("cpu", "sm_80", "sm_89")
    assert plan("nemotron-3-nano").algorithm == ("cluster" if has_clusters else "split")
    assert (
        plan("granite-4-small").algorithm == "split"
        and plan("granite-4-small").workspace_bytes == 0
    )
    with pytest.raises(
        ValueError, match=f"'cluster' cannot serve this call on {target}: .* 'auto' and 'split' can"
    ):
        plan("granite-4-small", algorithm="cluster")


@each_family
@pytest.mark.parametrize("target", ["sm_90", "sm_120"])
def test_traffic_picks_from_the_listed_kernels_and_fits(family, target):
    shape = MAMBA2["nemotron-h-8b"] if family is Mamba2 else DELTA_RULE["qwen3.5-27b"]
    call, plans = family.make_call((1, 1), shape), []
    for batch in (1, 2, 5, 33, 300):
        for tokens in (1, 3, 16):
            grown = {
                n: call[n].expand(batch, tokens, -1) for n in ("projection", "ba") if n in call
            }
            grown |= {"out": None, "state_batch_indices": ints([0]).expand(batch)}
            plans.append(plait.explain(family.op, **call | grown, target=target))
    assert {plan.kernel for plan in plans} <= listed_kernels(family.op, call | grown, target)
    assert all(plan.shared_bytes <= SHARED_BYTES[target] for plan in plans)
