"""A tuning knob changes the plan, or is refused."""

import pytest

import attention
import plait
import ssu
import test_delta_rule_prefill as delta_prefill
from harness import (
    FP8,
    KNOBS_OF_SOME_CALLS,
    Backend,
    assert_refused,
    copied,
    listed_kernels,
)
from logs import SHAPE, Mamba2, new_log
from plait._native import instead_of_running, tuned


def planned(op, call):
    return plait.explain(op, **call, target="sm_90")


def test_a_knob_that_is_not_read_is_refused_before_anything_is_written(device):
    with tuned(wraps=2):
        message = "tuning knob 'wraps' is not read by this call's plan, which reads .*(avx2|warps)"
        assert_refused(ssu.op, copied(ssu.make_call(), device), ValueError, message)


@pytest.mark.parametrize("action", ["explain", "list", "compile", "precompile"])
def test_another_algorithms_knob_is_refused_by_every_action(action):
    refused = pytest.raises(ValueError, match="'stages' is not read")
    with tuned(warps=2, stages=2), instead_of_running(action, "sm_90"), refused:
        ssu.op(**ssu.make_call(algorithm="simple"))


def test_each_call_must_read_it():
    with tuned(stages=1):
        assert ".stages = 1" in planned(ssu.op, ssu.make_call(algorithm="vertical")).kernel
        with pytest.raises(ValueError, match="'stages' is not read"):
            planned(ssu.op, ssu.make_call(algorithm="simple"))


def test_an_inner_block_stands_in_for_the_outer_one():
    call = ssu.make_call()
    usual = planned(ssu.op, call).threads
    with tuned(warps=3):
        with tuned():
            assert planned(ssu.op, call).threads == usual != 96
        assert planned(ssu.op, call).threads == 96
    assert planned(ssu.op, call).threads == usual


def test_a_backend_does_not_forgive_a_misspelt_knob():
    with pytest.raises(ValueError, match="'unit' is not read"):
        Backend("cpu", tuning={"units": 2, "unit": 2}).run(ssu.op, ssu.make_call())


@pytest.mark.parametrize("knob", sorted(KNOBS_OF_SOME_CALLS))
def test_some_call_reads_each_knob_that_a_backend_may_leave_out(knob):
    op, call = {
        "native_fp8": (attention.op, attention.make_call(cache=FP8)),
        "l2_prefetch": (ssu.op, Mamba2.make_call((3,), SHAPE) | {"log": new_log(3, SHAPE)}),
    }.get(knob, (delta_prefill.op, delta_prefill.make_call([2100])))
    with tuned(**{knob: 1}):
        assert listed_kernels(op, call, "sm_90")
