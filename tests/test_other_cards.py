"""GPUs, parts of GPUs and compilers other than a whole H100 with the newest NVRTC."""

import itertools
import os
from pathlib import Path

import pytest
import torch

import attention
import layers
import plait
import pools
import test_delta_rule_prefill as delta_prefill
from harness import BF16, copied, ints, run_python
from plait._cli import main
from plait.bench.reference import relative_error
from stub_driver import Launch, on_stub
from test_launches import CALLS, plan_of

#: Multiprocessors, the largest cluster, and the driver's version.
CONTEXTS = [
    (132, 8, 13000),
    (64, 8, 13000),
    (14, 4, 13000),
    (120, 2, 13000),
    (16, 2, 12080),
    (2, 1, 13000),
]


def layer_call():
    """Its group needs a cluster of four blocks or more."""
    return layers.Mamba2.make_call((1,), (8, 64, 128, 1))


@pytest.mark.parametrize(
    ("target", "kib"), [("sm_87", 163), ("sm_103", 227), ("sm_110", 227), ("sm_121", 99)]
)
def test_every_operation_has_a_plan_for_the_rarer_cards(target, kib, capsys):
    for op, make_call, _ in CALLS.values():
        plan = plan_of(op, make_call(), target)
        assert plan.target == target and plan.shared_bytes <= kib << 10
    assert main(["precompile", "--model", "granite-4-350m", "--arch", target, "--list"]) == 0
    assert "ssd::mma" in capsys.readouterr().out


def launches_in_each_context(stub):
    calls = {name: (op, make_call()) for name, (op, make_call, _) in CALLS.items()}
    calls["wide layer"] = layers.Mamba2.op, layer_call()
    model = pools.Model(pools.Spec("mamba2", heads=8, head_dim=64, dstate=128, groups=1))
    step = {"pool": plait.Pool([model.layer], 1), "state_batch_indices": ints([0])}
    calls["pool"] = model.layer.step, step | model.inputs(model.tokens(1))
    found = []
    for context, (sms, cluster, version) in enumerate([*CONTEXTS, (16, 8, 13000)], 1):
        stub.set(context=context, context_sms=sms, context_cluster=cluster, driver_version=version)
        if context > len(CONTEXTS):  # This one's driver cannot compile the kernel that asks.
            stub.set(loads=0)
            plan_of(*calls["norm"], None)
            stub.set(loads=1)
        found.append({})
        for name, (op, call) in calls.items():
            op(**call)
            found[-1][name] = stub.launches()
    return found


def test_plans_fit_the_context_of_the_stream(tmp_path):
    """The stub refuses a cluster that is too large, as the driver does."""
    found = [
        {name: [Launch(*each) for each in launches] for name, launches in by_name.items()}
        for by_name in on_stub(launches_in_each_context, tmp_path)
    ]
    for (sms, cluster, _), launches in zip([*CONTEXTS, (16, 0, 0)], found, strict=True):
        assert launches["attention"][0].blocks == sms
        assert max(each.cluster for each in itertools.chain(*launches.values())) == cluster
    assert [len(launches["wide layer"]) for launches in found] == [1, 1, 1, 2, 2, 2, 2]
    assert found[0]["pool"][0].cluster > 1 and found[-1]["pool"][0].cluster == 0


def workspaces_in_a_green_context(stub):
    call = delta_prefill.make_call([4096], (1, 8, 64, 64))
    sizes = []
    for context, sms in enumerate([132, 96], 1):
        stub.set(context=context, context_sms=sms)
        sizes.append(plait.explain(delta_prefill.op, **call).workspace_bytes)
    delta_prefill.op(**call, workspace=torch.empty(sizes[0], dtype=torch.uint8))
    return sizes, len(stub.launches())


def test_a_workspace_for_the_whole_gpu_serves_a_part_of_it(tmp_path):
    (whole, part), launches = on_stub(workspaces_in_a_green_context, tmp_path)
    assert whole < part and launches > 0


@pytest.mark.gpu
def test_a_green_context_has_its_own_plans_and_the_same_results():
    """In a process of its own, which takes the context with it."""
    pytest.importorskip("torch.cuda.green_contexts")
    run_python("import test_other_cards; test_other_cards.check_green_context()")


def check_green_context():
    whole = torch.cuda.get_device_properties(0).multi_processor_count
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    stream = context.Stream()
    for op, call in [(attention.op, attention.make_call()), (layers.Mamba2.op, layer_call())]:
        usual, green = copied(call, "cuda"), copied(call, "cuda")
        expected, on_whole = op(**usual), plait.explain(op, **usual)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            result, on_part = op(**green), plait.explain(op, **green)
        stream.synchronize()
        assert relative_error(result.cpu(), expected.cpu().double()) <= torch.finfo(BF16).eps
        assert on_part.algorithm == on_whole.algorithm
        assert op is not attention.op or (on_whole.grid[0], on_part.grid[0]) == (whole, 16)


def versions_in_the_cache():
    return sorted({path.stem for path in Path(os.environ["PLAIT_CACHE_DIR"]).rglob("*.kernel")})


def precompile_for_cuda_12(stub):
    """The stub's NVRTC tells its version when it is first taken."""
    command = ["precompile", "--model", "gpt-oss", "--arch", "sm_90"]
    found = []
    for nvrtc, flags in [(13, []), (13, ["--cuda", "12"]), (12, ["--cuda", "12"])]:
        stub.set(nvrtc_major=nvrtc)
        found.append([main(command + flags), versions_in_the_cache()])
    stub.set(compiles_left=0)
    return found, [main(command + flags) for flags in ([], ["--cuda", "12"], ["--cuda", "13"])]


def test_precompile_serves_the_hosts_cuda(tmp_path):
    found, reruns = on_stub(precompile_for_cuda_12, tmp_path)
    assert found == [[0, ["13.0"]], [1, ["13.0"]], [0, ["12.0", "13.0"]]]
    assert reruns == [0, 0, 0]


def reset_call():
    return torch.ones(2, 4), None, ints([0]), ints([0])


def built_with_13(_):
    plait.precompile("reset_states", *reset_call(), target="sm_90")


def run_on_cuda_12(stub):
    stub.set(driver_version=12080, loads=0)
    with pytest.raises(RuntimeError) as refusal:
        plait.reset_states(*reset_call())
    stub.set(nvrtc_major=12)
    plait.precompile("reset_states", *reset_call(), target="sm_90")
    return str(refusal.value), versions_in_the_cache()


def test_a_cache_for_a_later_cuda_is_named_and_an_older_nvrtc_adds_to_it(tmp_path):
    on_stub(built_with_13, tmp_path)
    message, versions = on_stub(run_on_cuda_12, tmp_path)
    assert "built by NVRTC 13.0" in message and "plait precompile --cuda 12" in message
    assert versions == ["12.0", "13.0"]
