"""What the host does for the calls of layers and pools on a GPU, seen by a stub of the driver."""

import pytest
import torch

import plait
from harness import ints
from plait._native import tuned
from pools import Model, Spec
from stub_driver import Launch, on_stub

SLOTS = "pool_prefill_slots_simple"
#: Each call's kernels on an H100.
EXPECTED = {
    "step": ["pool_step_logged"],
    "split step": ["pool_step_logged", "pool_step_finish"],
    "step without a log": ["delta_layer_fused"],
    "prefill": [
        "pool_prefill_gather_simple", SLOTS, "conv_prefill_tiled", "delta_prefill_wgmma", SLOTS,
        "norm_simple", "pool_prefill_pads_simple",
    ],
    "accept": ["pool_accept_simple"] * 2,
    "copy": ["pool_copy_simple"] * 2,
    "settle": ["pool_settle_simple"] * 2,
    "export": ["pool_settle_simple"] * 3,
    "no requests": [],
}  # fmt: skip


def launches_of_each_call(stub):
    """Each try may compile one more kernel, so each of a plan's is in turn the missing one."""
    model = Model(Spec("delta_rule", 2, 64, 64, 1, interleaved=True))
    layer, layers = model.layer, [model.layer, *(model.new_layer() for _ in range(99))]
    pool, plain = plait.Pool(layers, 2, state_format="int16"), plait.Pool(layers, 2, log_length=0)
    slots = ints([1, 0])
    inputs = model.inputs(model.tokens(2)) | {"state_batch_indices": slots}
    calls = {
        "step": lambda **more: layer.step(pool, **inputs, **more),
        "split step": lambda **more: layer.step(pool, **inputs, algorithm="split", **more),
        "step without a log": lambda **more: layer.step(plain, **inputs, **more),
        "prefill": lambda **more: layer.prefill(
            pool, **inputs, query_start_loc=ints([0, 1, 2]), **more
        ),
        "accept": lambda **more: pool.accept(slots, slots, **more),
        "copy": lambda **more: pool.copy(slots, slots, **more),
        "settle": lambda **more: pool.settle(slots, **more),
        "export": lambda **more: pool.settle(slots, into=plain, **more),
        "no requests": lambda **more: pool.clear(slots[:0], **more),
    }
    found = {}
    for name, call in calls.items():
        before_failures = []
        for allowed in [0] + [1] * len(EXPECTED[name]):
            stub.set(compiles_left=allowed)
            try:
                call()
                break
            except RuntimeError as error:
                assert "the kernel cache has no usable" in str(error)
                before_failures += stub.launches()
        ordinary = stub.launches()
        call(enable_pdl=True)
        found[name] = before_failures, ordinary, stub.launches()
    return found


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return on_stub(launches_of_each_call, tmp_path_factory.mktemp("stub"))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_call_launches_all_its_kernels_or_none(launched, name):
    before_failures, ordinary, dependent = ([Launch(*x) for x in xs] for xs in launched[name])
    assert not before_failures
    assert [launch.kernel for launch in ordinary] == EXPECTED[name]
    assert not any(launch.dependent for launch in ordinary[:1])
    assert dependent == [launch._replace(dependent=True) for launch in ordinary]


def test_a_verb_has_blocks_for_every_layer(launched):
    layers = {"accept": [96, 4], "settle": [96, 4], "export": [48, 48, 4]}
    for name, blocks in (("accept", 2), ("settle", 4), ("export", 4)):
        assert [Launch(*x).blocks for x in launched[name][1]] == [blocks * n for n in layers[name]]


def test_a_steps_plan_does_not_depend_on_the_step_before():
    """A thread keeps its last plan, which a tuning knob bypasses."""
    models = [Model(Spec("mamba2", heads, 64, 128, heads // 8)) for heads in (32, 64)]
    pools = [plait.Pool([model.layer], 0, max_tokens=4) for model in models]
    call = {"model": 0, "batch": 2, "tokens": 1, "target": "sm_90"}
    changes = [
        {"model": 1}, {"batch": 64}, {"tokens": 3}, {"tokens": 2}, {"algorithm": "split"},
        {"enable_pdl": True}, {"target": "sm_80"}, {"retrieve_parent_token": ints([[-1] * 4] * 64)},
    ]  # fmt: skip

    def plan(model, batch, tokens, **options):
        inputs = models[model].inputs(models[model].tokens(1, 1))
        projection, slots = inputs["projection"].expand(batch, tokens, -1), torch.zeros(batch).int()
        return plait.explain(models[model].layer.step, pools[model], projection, slots, **options)

    for change in changes:
        plan(**call)
        call |= change
        with tuned(bulk=1):
            fresh = plan(**call)
        assert plan(**call) == fresh
