"""What holds for every operation's launches: `algorithm`, `enable_pdl`, and loading kernels."""

import pytest
import torch

import attention
import delta_rule
import layers
import logs
import plait
import sparse
import ssd
import ssu
import test_append_kv as append
import test_conv_prefill as conv_prefill
import test_conv_update as conv_update
import test_delta_rule_prefill as delta_prefill
import test_gated_rms_norm as norm
import test_reset_states as reset
from harness import (
    assert_refused,
    assert_same_bytes,
    captured,
    copied,
    ints,
    tensors,
    whole_storage,
)
from stub_driver import Launch, on_stub


def in_place(call):
    return call | {"out": call["x"]}


def flush_call():
    call = ssu.make_call((2, 3), *logs.SHAPE, log=logs.new_log(2, logs.SHAPE))
    ssu.op(**call)
    return {"state": call["state"], "log": call["log"], "state_batch_indices": ints([1, 0])}


def copy_one_pool(pool, **options):
    return plait.copy_states([pool], **options)


def copy_call():
    return {"pool": torch.randn(4, 512), "src_indices": ints([1]), "dst_indices": ints([3])}


SEQUENTIAL, SPLIT = {"algorithm": "sequential"}, {"algorithm": "split"}
#: The operation, what makes a call of it, and how many launches that has on an H100.
CALLS = {
    "mamba step": (ssu.op, ssu.make_call, 1),
    "mamba layer": (layers.Mamba2.op, layers.Mamba2.make_call, 1),
    "mamba layer, split": (layers.Mamba2.op, lambda: layers.Mamba2.make_call(**SPLIT), 2),
    "mamba prefill": (ssd.op, ssd.make_call, 1),
    "mamba prefill, cut": (ssd.op, lambda: ssd.make_call([700]), 2),
    "mamba prefill, sequential": (ssd.op, lambda: ssd.make_call(**SEQUENTIAL), 1),
    "delta step": (plait.gated_delta_rule_update, delta_rule.make_call, 1),
    "delta layer, split": (layers.DeltaRule.op, lambda: layers.DeltaRule.make_call(**SPLIT), 2),
    "delta prefill": (delta_prefill.op, delta_prefill.make_call, 1),
    "delta prefill, cut": (delta_prefill.op, lambda: delta_prefill.make_call([4096]), 4),
    "delta prefill, kda": (delta_prefill.op, lambda: delta_prefill.make_call(gates="kda"), 1),
    "conv step": (conv_update.op, conv_update.make_call, 1),
    "conv prefill": (conv_prefill.op, lambda: conv_prefill.make_scenario("checkpoints"), 1),
    "conv prefill, in place": (conv_prefill.op, lambda: in_place(conv_prefill.make_call()), 2),
    "norm": (norm.op, norm.make_call, 1),
    "attention": (attention.op, attention.make_call, 2),
    "select": (plait.select_runs, sparse.select_call, 2),
    "sparse attention": (plait.sparse_attention, sparse.attend_call, 2),
    "append": (append.op, append.by_table, 1),
    "reset": (reset.op, reset.make_call, 1),
    "copy": (copy_one_pool, copy_call, 1),
    "flush": (plait.flush, flush_call, 1),
}
each_call = pytest.mark.parametrize("name", CALLS)


def plan_of(op, call, target):
    if op is copy_one_pool:
        options = {name: value for name, value in call.items() if name != "pool"}
        return plait.explain(plait.copy_states, [call["pool"]], **options, target=target)
    return plait.explain(op, **call, target=target)


@each_call
def test_an_unknown_algorithm_is_refused(name):
    op, make_call, _ = CALLS[name]
    call = make_call() | {"algorithm": "fastest"}
    message = "algorithm is 'fastest'; expected 'auto'"
    assert_refused(op, call, ValueError, message)
    with pytest.raises(ValueError, match=message):
        plan_of(op, call, "sm_90")


@pytest.mark.parametrize(
    "name", ["delta step", "conv step", "conv prefill", "norm", "append", "reset", "copy", "flush"]
)
def test_a_lone_algorithm_can_be_named(name):
    op, make_call, _ = CALLS[name]
    call = make_call()
    named, automatic = copied(call), copied(call)
    op(**named, algorithm="simple")
    op(**automatic)
    assert_same_bytes(named, automatic)
    own, other = ("tiled", "simple") if name == "conv prefill" else ("simple", "tiled")
    assert plan_of(op, call | {"algorithm": own}, "sm_90").algorithm == own
    with pytest.raises(ValueError, match=f"algorithm is '{other}'; expected 'auto' or '{own}'"):
        plan_of(op, call | {"algorithm": other}, "sm_90")


@each_call
def test_plans_report_a_dependent_launch_or_why_there_is_none(name):
    op, make_call, _ = CALLS[name]
    call = make_call()
    for target in ("cpu", "sm_80", "sm_90", "sm_120"):
        call_here = call | {"algorithm": "auto"} if target == "cpu" else call
        plain, wanted = (
            plan_of(op, call_here | {"enable_pdl": on}, target) for on in (False, True)
        )
        has_it = target in ("sm_90", "sm_120")
        assert (plain.dependent_launch, wanted.dependent_launch) == (False, has_it)
        added = set(wanted.notes) - set(plain.notes)
        assert ["enable_pdl needs sm_90" in note for note in added] == ([] if has_it else [True])


def launches_of_each_call(stub):
    """Each try may compile one more kernel, so each of a plan's is in turn the missing one."""
    calls = {name: make_call() for name, (_, make_call, _) in CALLS.items()}
    found = {}
    for name, (op, _, launches) in CALLS.items():
        stub.launches()
        before_failures = []
        for allowed in [0] + [1] * launches:
            stub.set(compiles_left=allowed)
            try:
                op(**calls[name])
                break
            except RuntimeError as error:
                assert "the kernel cache has no usable" in str(error)
                before_failures.append(stub.launches())
        plain = stub.launches()
        stub.set(compiles_left=0)
        op(**calls[name], enable_pdl=True)
        found[name] = before_failures, plain, stub.launches()
    return found


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return on_stub(launches_of_each_call, tmp_path_factory.mktemp("stub"))


@each_call
def test_nothing_is_launched_while_a_kernel_is_missing(launched, name):
    before_failures, plain, _ = launched[name]
    assert len(plain) == CALLS[name][2]
    assert not any(before_failures)
    assert before_failures or len(plain) == 1


@each_call
def test_enable_pdl_makes_the_first_launch_dependent(launched, name):
    plain, dependent = ([Launch(*each) for each in found] for found in launched[name][1:])
    assert not plain[0].dependent
    assert dependent == [each._replace(dependent=True) for each in plain]


@pytest.mark.gpu
@each_call
def test_a_dependent_launch_sees_what_the_kernel_before_writes_last(name):
    """That kernel releases it at once. It copies a large pool, and only then the call's tensors."""
    op, make_call, _ = CALLS[name]
    call = make_call()
    expected, live = copied(call, "cuda"), copied(call, "cuda")
    op(**expected)
    op(**copied(call, "cuda"), enable_pdl=True)

    storages = {t.untyped_storage().data_ptr(): whole_storage(t) for t in tensors(live).values()}
    late = sorted(storages.values(), key=len)[:11]
    pools = [torch.empty(1, 1 << 24, dtype=torch.uint8, device="cuda"), *(s[None] for s in late)]
    sources = [pool.clone() for pool in pools]
    slots = ints([0] + [-1] * 299).cuda()  # So that the copy has few blocks, and is slow.

    def run():
        plait.copy_states(pools, slots, slots, sources=sources, enable_pdl=True)
        op(**live, enable_pdl=True)

    for storage in late:
        storage.zero_()
    captured(run).replay()
    assert_same_bytes(expected, live)
