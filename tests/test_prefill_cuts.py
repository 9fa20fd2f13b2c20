"""How `max_query_len` decides whether a prefill cuts its sequences along time."""

import functools

import pytest
import torch

import plait
import ssd
import test_delta_rule_prefill as delta
from harness import Backend, assert_refused, listed_kernels
from stub_driver import on_stub

#: With few heads, so that one sequence leaves a GPU idle.
FAMILIES = {
    "mamba2": (ssd, functools.partial(ssd.make_call, heads=8, head_dim=8, dstate=16)),
    "gdn": (delta, functools.partial(delta.make_call, shape=(2, 8, 16, 16))),
    "kda": (delta, functools.partial(delta.make_call, shape=(8, 8, 16, 16), gates="kda")),
}
each_family = pytest.mark.parametrize("family", FAMILIES)
ONE_LONG, EVEN = (7000, *[20] * 7), (200,) * 41


def plan_of(family, lengths, **options):
    module, make_call = FAMILIES[family]
    return plait.explain(module.op, **make_call(lengths), **options, target="sm_90")


@each_family
def test_one_long_sequence_among_a_few_is_cut_once_its_length_is_known(family):
    assert plan_of(family, ONE_LONG).workspace_bytes == 0
    plan = plan_of(family, ONE_LONG, max_query_len=7000)
    assert plan.workspace_bytes > 0
    module, make_call = FAMILIES[family]
    listed = listed_kernels(module.op, make_call((1,)), "sm_90")
    assert plan.kernel in listed
    assert listed == listed_kernels(module.op, make_call((1,)) | {"max_query_len": 1}, "sm_90")


@each_family
def test_many_short_sequences_stay_whole_once_their_length_is_known(family):
    assert plan_of(family, EVEN).workspace_bytes > 0
    assert plan_of(family, EVEN, max_query_len=200).workspace_bytes == 0


@pytest.mark.parametrize("gates", ["raw", "kda"])
def test_a_long_sequence_among_more_than_run_at_once_is_cut_and_unpaired_if_known(gates):
    call = delta.at_size(delta.make_call((1,), (32, 32, 128, 128), gates=gates), 8192, 8)
    unknown, known, even = (
        plait.explain(delta.op, **call, max_query_len=longest, target="sm_90")
        for longest in (None, 7000, 1024)
    )
    assert unknown.workspace_bytes == known.workspace_bytes > even.workspace_bytes == 0
    assert ".units = 1" in known.kernel and ".units = 2" in even.kernel


def test_a_layer_passes_it_to_its_scan():
    layer = plait.Mamba2Layer(torch.ones(96, 4).bfloat16(), -torch.ones(8), head_dim=8, dstate=16)
    projection = torch.ones(sum(ONE_LONG), 64 + 96 + 8).bfloat16()
    offsets = torch.tensor([0, *ONE_LONG]).cumsum(0)
    whole, cut = (
        plait.explain(
            layer.prefill, None, projection, query_start_loc=offsets, max_query_len=longest,
            target="sm_90",
        ).workspace_bytes
        for longest in (None, 7000)
    )  # fmt: skip
    assert cut > whole


@each_family
@pytest.mark.parametrize("longest", [1, 3000, 1 << 40])
def test_any_value_gives_the_right_result(device, family, longest):
    module, make_call = FAMILIES[family]
    module.check(Backend(device), make_call((40, 3000, 1)) | {"max_query_len": longest})


@each_family
def test_it_reaches_the_binding_through_torch_compile(family):
    module, make_call = FAMILIES[family]
    compiled = torch.compile(lambda **call: module.op(**call), backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match="max_query_len is -7"):
        compiled(**make_call((5,)), max_query_len=-7)


@each_family
def test_bad_values_are_refused(family):
    module, make_call = FAMILIES[family]
    call = make_call((5,))
    assert_refused(module.op, call | {"max_query_len": 0}, ValueError, "max_query_len is 0; exp")
    alone = call | {"query_start_loc": None, "max_query_len": 5}
    assert_refused(module.op, alone, ValueError, "max_query_len was given without query_start_loc")


def launches_with_a_short_workspace(stub):
    found, short = [], torch.empty(16, dtype=torch.uint8)
    for family, lengths, options in [
        ("kda", (4096,), {}),
        ("kda", (4096,), {"workspace": short}),
        ("gdn", EVEN, {"workspace": short}),
        ("gdn", (4096,), {"workspace": short}),
        ("kda", (4096,), {"workspace": short, "max_query_len": 4096}),
    ]:
        stub.set(compiles_left=4)
        try:
            delta.op(**FAMILIES[family][1](lengths), **options)
            found.append(len(stub.launches()))
        except ValueError as error:
            found.append(str(error).partition(";")[0])
    return found


def test_calls_that_the_first_release_left_whole_still_need_no_workspace(tmp_path):
    refused = ["workspace has 16 bytes"] * 2
    assert on_stub(launches_with_a_short_workspace, tmp_path) == [4, 1, 1, *refused]
    plan = plan_of("kda", (4096,), workspace=torch.empty(16, dtype=torch.uint8))
    assert "no sequence is cut" in plan.notes[-1]
