"""The plug-in in the installed SGLang. `Engine`'s steps check every output and every other slot."""

import inspect
import itertools
import logging
import os
import pkgutil
from unittest import mock

import pytest
import torch
from models import SHARDED, DeltaRule, Mamba2, Nemotron3Nano, Qwen35, on_ranks, record_gpu_plans
from sglang.kernels.ops.mamba import mamba_state_scatter_triton
from sglang.srt.mem_cache import memory_pool
from sglang.srt.model_executor.cuda_graph_config import Backend, CudaGraphConfig, PhaseConfig
from sglang.srt.models import qwen3_5
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang_engine import Engine, as_rank, links, server_args
from torch._dynamo.testing import CompileCounterWithBackend

from harness import BF16, F16, F32, run_python
from plait.integrations.sglang._metadata import parents

MODELS = {
    "nemotron": Mamba2,
    "falcon": lambda: Mamba2(groups=1, normed=False),
    "qwen3.5": DeltaRule,
    "qwen3-next": lambda: DeltaRule(interleaved=True),
}
both_families = pytest.mark.parametrize("model", ["nemotron", "qwen3.5"], indirect=True)
CHAIN, FAN, BUSH = [-1, 0, 1, 2, 3, 4], [-1, 0, 0, 0, 0, 0], [-1, 0, 0, 1, 2, 1]


@pytest.fixture(scope="module", autouse=True)
def _plug_in():
    with mock.patch.dict(os.environ, PLAIT_SGLANG="1"):
        load_plugins()


@pytest.fixture(autouse=True)
def _as_on_one_gpu(monkeypatch):
    monkeypatch.setattr(mamba_state_scatter_triton, "_num_sms", lambda device: 1)
    monkeypatch.setattr(qwen3_5, "_gdn_decode_fused_proj_conv", True)
    with server_args(), as_rank(0, 1):
        yield


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


def serve_mixed_batches(engine):
    a, b, c, d = (engine.request() for _ in range(4))
    engine.extend({a: 70, b: 2})
    engine.decode(b, a)
    engine.extend({c: 1, d: 40, a: 1, b: 1})
    engine.extend({d: 67, c: 5}, padding=3)
    engine.decode(d, c, b, a)


def serve_drafts(engine, trees):
    a, b, c = (engine.request() for _ in range(3))
    engine.extend({a: 9, b: 20, c: 2})
    trees = itertools.cycle(trees)
    for batch in [{a: 5, b: 0, c: 3}, {c: 4}, {b: 2, c: 0, a: 1}]:
        engine.verify({request: (next(trees), last) for request, last in batch.items()})
    engine.decode(a, b, c)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_mixed_batches(model, dtype):
    serve_mixed_batches(Engine(model, dtype))


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("trees", [[CHAIN], [BUSH, CHAIN, FAN]], ids=["chains", "trees"])
def test_drafts(model, trees, graph):
    with server_args(drafts=6, tree=len(trees) > 1):
        engine = Engine(model)
        if graph:
            engine.capture(4)
        serve_drafts(engine, trees)


@both_families
def test_padded_replays_of_captured_metadata(model):
    engine = Engine(model)
    engine.capture(5)
    serve_mixed_batches(engine)


@both_families
def test_pools_strided_in_one_buffer(model):
    with server_args(drafts=6):
        engine = Engine(model, page_major=True)
        assert not engine.cache.temporal.is_contiguous()
        serve_drafts(engine, [CHAIN])


@both_families
@pytest.mark.parametrize("host_plan", [False, True])
def test_requests_resume_from_checkpoints(model, host_plan):
    engine = Engine(model)
    a, b, c, d = (engine.request() for _ in range(4))
    engine.extend({a: 64})
    forks = engine.extend({d: 7, a: 140, b: 64, c: 150}, {a: 192, b: 64, c: 64}, host_plan)
    engine.extend(dict.fromkeys(forks, 5))
    engine.decode(*engine.decode(a, b, c, d, tracked=[b, d]))


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("make", SHARDED.values(), ids=SHARDED)
def test_tensor_parallel_ranks(make, ranks):
    def run(rank, all_reduce):
        with server_args(drafts=6, tree=True), as_rank(rank, ranks, all_reduce):
            serve_drafts(Engine(make()), [BUSH])

    on_ranks(ranks, run)


@both_families
def test_steps_under_torch_compile(model):
    with server_args(drafts=6, tree=True):
        engine = Engine(model)
        a, b = engine.request(), engine.request()
        engine.extend({a: 9, b: 20})
        torch.compiler.reset()
        backend = CompileCounterWithBackend("aot_eager")
        for layer in engine.layers.values():
            layer.forward = torch.compile(layer.forward, backend=backend, dynamic=False)
        engine.verify({a: (BUSH, 5), b: (FAN, 2)})
        engine.decode(a, b)
    assert any("layer_step" in graph.code for graph in backend.graphs)


def test_parents_of_every_tree_of_seven_tokens_and_the_widest():
    for trees in [itertools.product(*map(range, range(1, 7))), [[0] * 15, range(15)]]:
        trees = [[0, *tree] for tree in trees]
        children, siblings = torch.tensor([links(tree) for tree in trees]).unbind(1)
        assert parents(children, siblings).tolist() == trees


@pytest.mark.parametrize("drafts", [0, 6])
def test_stochastic_rounding(drafts):
    def state_after_a_step(stochastic, seed):
        torch.manual_seed(0)
        with server_args(drafts, enable_mamba_cache_stochastic_rounding=stochastic):
            engine = Engine(Mamba2(), BF16, F16)
            a = engine.request()
            engine.extend({a: 9})
            with mock.patch("torch.randint", return_value=torch.tensor([seed])):
                engine.verify({a: (CHAIN, 3)}) if drafts else engine.decode(a)
        return engine.cache.temporal[:, engine.slot_of[a.place]]

    assert torch.equal(state_after_a_step(False, 1), state_after_a_step(False, 2))
    assert not torch.equal(state_after_a_step(True, 1), state_after_a_step(True, 2))


@pytest.mark.parametrize("make", [lambda: Nemotron3Nano(8), Qwen35])
def test_real_sizes_get_the_fastest_gpu_plans(make, monkeypatch):
    monkeypatch.setattr(qwen3_5, "_GDN_FUSED_QKVZBA_RATIOS", ())  # Only a GPU imports that kernel.
    with server_args(drafts=6, tree=True):
        engine, plans = Engine(make(), BF16), record_gpu_plans(monkeypatch)
        a = engine.request()
        engine.extend({a: 9})
        engine.verify({a: (BUSH, 5)})
        engine.decode(a)
    assert {"wgmma", "cluster"} <= {plan.algorithm for plan in plans}
    assert not [note for plan in plans for note in plan.notes]


@both_families
def test_each_kind_of_work_is_logged_once(model, caplog):
    with caplog.at_level(logging.INFO, "sglang.plait"), server_args(drafts=6, tree=True):
        serve_drafts(Engine(model), [BUSH])
    lines = [line for line in caplog.messages if line.endswith(" on cpu")]
    taken = [line.split(" takes ")[1].split(":")[0] for line in lines]
    assert taken == ["prefill", "prefill", "draft trees", "decode"]


def test_every_hook_is_applied_and_has_its_targets_signature():
    assert HookRegistry._hooks.keys() == HookRegistry._patched != set()
    for target, [(_, hook, _)] in HookRegistry._hooks.items():
        if hook.__name__ != "_no":
            theirs = inspect.signature(pkgutil.resolve_name(target).__wrapped__).parameters
            ours = inspect.signature(hook).parameters
            assert [(p.name, p.kind, p.default) for p in ours.values()] == [
                (p.name, p.kind, p.default) for p in theirs.values()
            ]


def test_each_draft_has_a_window_of_its_own():
    chains_on_a_gpu = False, False, 1, False
    assert memory_pool.conv_window_dedup_enabled.__wrapped__(*chains_on_a_gpu)
    assert not memory_pool.conv_window_dedup_enabled(*chains_on_a_gpu)


@both_families
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"drafts": 17}, "17 tokens; plait takes at most 16"),
        ({"enable_linear_replayssm": True}, "--enable-linear-replayssm"),
        ({"enable_linear_replayssm_spec": True}, "--enable-linear-replayssm-spec"),
        ({"enable_deterministic_inference": True}, "--enable-deterministic-inference"),
        ({"enable_mis": True}, "--enable-mis"),
        ({"enable_nvidia_megakernel": True}, "--enable-nvidia-megakernel"),
        (
            {"cuda_graph_config": CudaGraphConfig(prefill=PhaseConfig(backend=Backend.FULL))},
            "full CUDA graphs for prefill",
        ),
    ],
)
def test_what_it_cannot_serve_is_refused_at_load(model, fields, message):
    with server_args(**fields), pytest.raises(ValueError, match=f"{message}.*unset PLAIT_SGLANG"):
        Engine(model)


def test_a_model_that_rounds_beta_is_refused():
    with pytest.raises(ValueError, match="gdn_round_beta_to_input_dtype"):
        Engine(DeltaRule(), gdn_round_beta_to_input_dtype=True)


def test_it_is_loaded_but_off_by_default():
    source = """
        import sys
        from sglang.srt.plugins import HookRegistry, load_plugins
        load_plugins()
        assert "plait.integrations.sglang" in sys.modules and not HookRegistry._hooks
    """
    run_python(source, PLAIT_SGLANG=None)


def test_a_missing_target_stops_the_server():
    source = """
        from sglang.srt.layers.attention.mamba import mamba
        from sglang.srt.plugins import load_plugins
        del mamba.MambaMixer2
        try:
            load_plugins()
        except SystemExit as error:
            print(error)
    """
    assert "plait cannot hook SGLang" in run_python(source, PLAIT_SGLANG=1)
