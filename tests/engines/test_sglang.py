"""The plug-in in the installed SGLang. `Engine`'s steps check every output and every other slot."""

import inspect
import itertools
import logging
import os
import pkgutil
import random
import re
from types import SimpleNamespace
from unittest import mock

import models
import pytest
import torch
from models import (
    KDA,
    SHARDED,
    DeltaRule,
    Kda,
    KimiLinear,
    Mamba2,
    Nemotron3Nano,
    Qwen35,
    on_ranks,
    record_gpu_plans,
)
from sglang.kernels.ops.mamba import mamba_state_scatter_triton
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.disaggregation.decode import DecodeTransferQueue
from sglang.srt.layers.attention import attention_registry, hybrid_linear_attn_backend
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.mamba import mamba, mamba2_precompile
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.model_executor.cuda_graph_config import Backend, CudaGraphConfig, PhaseConfig
from sglang.srt.model_executor.runner_backend_utils import replay_hooks
from sglang.srt.models import qwen3_5
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang_engine import (
    TRITON,
    Engine,
    as_rank,
    configurator,
    links,
    on_device,
    path_to,
    server_args,
)
from torch._dynamo.testing import CompileCounterWithBackend

from harness import BF16, F16, F32, HAS_GPU, run_python
from plait.integrations.sglang._memory import reason_for_no_log
from plait.integrations.sglang._metadata import parents, paths

MODELS = {
    "nemotron": Mamba2,
    "falcon": lambda: Mamba2(groups=1, normed=False),
    "qwen3.5": DeltaRule,
    "qwen3-next": lambda: DeltaRule(interleaved=True),
    "kimi-linear": KDA["kimi-linear"],
    "bailing": KDA["bailing"],
}
both_families = pytest.mark.parametrize("model", ["nemotron", "qwen3.5"], indirect=True)
each_family = pytest.mark.parametrize("model", ["nemotron", "qwen3.5", "bailing"], indirect=True)
CHAIN, FAN, BUSH = [-1, 0, 1, 2, 3, 4], [-1, 0, 0, 0, 0, 0], [-1, 0, 0, 1, 2, 1]


@pytest.fixture(scope="module", autouse=True)
def _plug_in():
    with mock.patch.dict(os.environ, PLAIT_SGLANG="1"):
        load_plugins()


@pytest.fixture(autouse=True)
def _as_on_one_gpu(monkeypatch):
    execution = SimpleNamespace(linear_attn_backends=TRITON)
    monkeypatch.setattr(kv_cache_configurator, "model_execution_config", lambda role: execution)
    if not HAS_GPU:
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


@each_family
def test_padded_replays_of_captured_metadata(model):
    engine = Engine(model)
    engine.capture(5)
    serve_mixed_batches(engine)


@each_family
def test_pools_strided_in_one_buffer(model):
    with server_args(drafts=6, enable_page_major_kv_layout=True):
        engine = Engine(model)
        assert not engine.cache.temporal.is_contiguous()
        serve_drafts(engine, [CHAIN])


@each_family
@pytest.mark.parametrize("host_plan", [False, True])
def test_requests_resume_from_checkpoints(model, host_plan):
    engine = Engine(model)
    a, b, c, d = (engine.request() for _ in range(4))
    engine.extend({a: 64})
    forks = engine.extend({d: 7, a: 140, b: 64, c: 150}, {a: 192, b: 64, c: 64}, host_plan)
    engine.extend(dict.fromkeys(forks, 5))
    engine.decode(*engine.decode(a, b, c, d, tracked=[b, d]))


@each_family
@pytest.mark.parametrize("graph", [False, True])
def test_decode_checkpoints_at_every_place_in_the_log(model, graph):
    engine = Engine(model)
    if graph:
        engine.capture(3)
    a, b = engine.request(), engine.request()
    engine.extend({a: 3, b: 4})
    for step in range(18):
        (fork,) = engine.decode(b, a, tracked=[a])
        engine.extend({fork: 2}) if step % 2 else engine.decode(fork)


@both_families
@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("tree", [CHAIN, BUSH], ids=["chains", "trees"])
def test_checkpoints_among_the_drafts(model, tree, graph):
    with server_args(drafts=6, tree=tree is BUSH):
        engine = Engine(model)
        if graph:
            engine.capture(4)
        a, b, c = (engine.request() for _ in range(3))
        engine.extend({a: 9, b: 20, c: 2})
        for tracked in [{a: 0, c: 4}, {b: 1}, {c: 2}]:
            forks = engine.verify({a: (tree, 3), b: (tree, 5), c: (tree, 4)}, tracked)
            engine.extend(dict.fromkeys(forks, 3))


@each_family
def test_a_tree_is_accepted_after_other_batches_as_in_a_pipeline(model):
    with server_args(drafts=6, tree=True):
        engine = Engine(model)
        a, b = engine.request(), engine.request()
        engine.extend({a: 9, b: 20})
        commits = engine.draft({a: (BUSH, 4)}), engine.draft({b: (CHAIN, 4)})
        for commit in commits:
            commit()
        engine.decode(a, b)


def copied(engine, request, fork):
    engine.state_pool.copy_from(engine.slot(request), engine.slot(fork))


def retracted(engine, request, fork):
    saved = engine.state_pool.get_cpu_copy(engine.slot(request))
    engine.state_pool.clear_slots(engine.slot(request))
    engine.state_pool.load_cpu_copy(saved, engine.slot(fork))


def through_the_hosts_cache(engine, request, fork):
    """Its kernels need a GPU. They move the buffers that the pool declares."""
    (info,) = engine.state_pool.get_device_pool_infos()
    buffers = info.buffer_info
    buffers.validate()
    layered = (tensor.transpose(0, 1) for tensor in (buffers.temporal, *buffers.conv))
    for tensor in (*layered, *buffers.extra_checkpoint_buffers):
        tensor[engine.slot(fork)] = tensor[engine.slot(request)]


@both_families
@pytest.mark.parametrize("state_format", ["", "int16"])
@pytest.mark.parametrize("move", [copied, retracted, through_the_hosts_cache])
def test_a_slot_moves_with_what_it_has_pending(model, move, state_format, monkeypatch):
    monkeypatch.setenv("PLAIT_STATE_FORMAT", state_format)
    with server_args(drafts=6):
        engine = Engine(model, BF16)
        request = engine.request()
        engine.extend({request: 9})
        engine.verify({request: (CHAIN, 3)})
        move(engine, request, fork := engine.fork(request))
        engine.decode(fork)
        engine.extend({fork: 3})


@both_families
def test_a_step_that_paged_experts_run_again_counts_once(model, monkeypatch):
    monkeypatch.setattr(replay_hooks, "_HOOKS", [lambda: False])
    engine = Engine(model)
    a = engine.request()
    engine.extend({a: 9})
    engine.decode(a)
    table, history = engine.runner.req_to_token_pool, a.history
    restore = replay_hooks.save_recurrent_state(table, on_device([a.place]))
    engine.decode(a)
    restore()
    a.history = history
    engine.decode(a)


@each_family
def test_a_decode_server_takes_states_from_a_peer_without_logs(model):
    with server_args(drafts=6, disaggregation_mode="prefill"):
        peer = Engine(model)
        peer.extend({(sent := peer.request()): 30})
        theirs = [*peer.state_pool._iter_transfer_state_entries()]
    with server_args(drafts=6, disaggregation_mode="decode", disaggregation_decode_extra_slots=2):
        engine = Engine(model)
        request, ours = engine.fork(sent), engine.state_pool._iter_transfer_state_entries()
        for (_, source, *_), (_, destination, *_) in zip(theirs, ours, strict=True):
            destination[engine.slot(request)] = source[peer.slot(sent)]
        queue = mock.MagicMock(**{"metadata_buffers.get_buf.side_effect": StopIteration})
        queue.scheduler.req_to_token_pool = engine.runner.req_to_token_pool
        queue.scheduler.kv_checksum_computer = None
        received = mock.Mock(**{"req.kv.mamba_pool_idx": engine.slot(request)[0]})
        with pytest.raises(StopIteration):  # The rest reads what the peer sent beside the state.
            DecodeTransferQueue._commit_transfer_to_req(queue, received)
        engine.verify({request: (CHAIN, 2)})
        engine.decode(request)
    assert engine.backend.plait.has_log and not peer.backend.plait.has_log


@each_family
@pytest.mark.parametrize("seed", range(3))
def test_random_orders_of_all_kinds_of_work(model, seed):
    luck = random.Random(seed)
    with server_args(drafts=6, tree=True, max_mamba_cache_size=24):
        engine = Engine(model)
        requests = [engine.request() for _ in range(3)]
        engine.extend(dict.fromkeys(requests, 2))
        for _ in range(16):
            some, kind = luck.sample(requests, luck.randint(1, 3)), luck.randrange(5)
            if kind == 0:
                engine.extend({request: luck.randint(1, 5) for request in some})
            elif kind == 1:
                engine.decode(*some)
            elif kind == 2:
                requests[requests.index(some[0])] = fork = engine.fork(some[0])
                luck.choice([copied, retracted])(engine, some[0], fork)
            else:
                tree = [-1, *map(luck.randrange, range(1, 6))]
                engine.verify({request: (tree, luck.randrange(6)) for request in some})


@both_families
@pytest.mark.parametrize("page_major", [False, True])
@pytest.mark.parametrize(
    ("state_format", "dtype", "bits"),
    [
        ("float16", F16, 11),
        ("int16", torch.int16, 15),
        ("byte_planes", torch.int16, 7),  # A step reads the high bytes.
        ("int8", torch.int8, 7),
    ],
)
def test_state_formats(model, state_format, dtype, bits, page_major, monkeypatch):
    monkeypatch.setenv("PLAIT_STATE_FORMAT", state_format)
    # In an fp32 layer, the error is a few of the format's roundings.
    monkeypatch.setitem(models.TOLERANCE, F32, 4 * 2**-bits)
    with server_args(drafts=6, tree=True, enable_page_major_kv_layout=page_major):
        engine = Engine(model)
        assert engine.cache.temporal.dtype == dtype
        attention_registry._check_runner_linear_attn_facts(engine.runner)
        serve_drafts(engine, [BUSH, CHAIN])
        (fork,) = engine.extend({(a := engine.request()): 70}, {a: 64})
        engine.decode(*engine.decode(fork, tracked=[fork]))


@each_family
@pytest.mark.parametrize(("drafts", "state_format"), [(0, ""), (6, ""), (0, "byte_planes")])
def test_the_budget_counts_what_is_allocated(model, drafts, state_format, monkeypatch):
    monkeypatch.setenv("PLAIT_STATE_FORMAT", state_format)
    with server_args(drafts):
        engine = Engine(model, BF16)
        left = configurator(engine.runner)._handle_max_mamba_cache(1.0)
    assert (1 - left) * 2**30 == pytest.approx(sum(pool.nbytes for pool in engine.pools))
    assert getattr(engine.cache, "intermediate_ssm", None) is None


NO_LOG = {
    "--enable-int8-mamba-checkpoint": {"enable_int8_mamba_checkpoint": True},
    "--hicache-storage-backend": {"hicache_storage_backend": "file"},
    "--enable-unified-cache-external-linker": {"enable_unified_cache_external_linker": True},
    "--enable-lmcache": {"enable_lmcache": True},
    "--enable-flexkv": {"enable_flexkv": True},
    "--radix-cache-backend": {"radix_cache_backend": "own"},
    "--enable-pd-role-switch": {"enable_pd_role_switch": True},
    "--disaggregation-mode prefill": {"disaggregation_mode": "prefill"},
    "--enable-unified-memory": {"enable_unified_memory": True},
}


@each_family
@pytest.mark.parametrize("reason", NO_LOG)
def test_without_a_log_a_state_and_its_window_are_the_whole_slot(model, reason, caplog):
    with server_args(**NO_LOG[reason]):
        engine = Engine(model)
        assert f"plait has no log with {reason}, so each step writes its state." in caplog.messages
        assert len(engine.pools) == 2
        engine.extend({(a := engine.request()): 9})
        (tracked,) = engine.decode(a, tracked=[a])
        fork = engine.fork(a)
        for pool in engine.pools:
            pool[:, engine.slot(fork)] = pool[:, engine.slot(a)]
        engine.decode(fork, tracked)


@pytest.mark.parametrize(
    ("fields", "attention", "stages", "reason"),
    [
        ({"enable_hierarchical_cache": True, "enable_paged_experts": True}, "MHA", 2, None),
        ({"disaggregation_mode": "decode", "enable_hierarchical_cache": True}, "MHA", 1, "cache"),
        ({"disaggregation_mode": "decode", "enable_paged_experts": True}, "MHA", 1, "experts"),
        ({}, "SSM", 1, None),
        ({"drafts": 6}, "SSM", 1, "drafts in a model without attention"),
        ({}, "MHA", 3, "a pipeline stage that has no recurrent layer"),
    ],
)
def test_options_that_leave_no_log_only_together(fields, attention, stages, reason):
    config = SimpleNamespace(num_hidden_layers=6, attention_arch=AttentionArch[attention])
    with server_args(**fields):
        found = reason_for_no_log(config, [1, 4], stages)
    assert found is None if reason is None else reason in found


@both_families
def test_without_a_log_drafts_stay_the_engines(model, caplog, monkeypatch):
    """Its kernels need a GPU, so each stops the call that reaches it."""
    kernel = mock.Mock(side_effect=StopIteration)
    monkeypatch.setattr(mamba, "causal_conv1d_update_triton", kernel, raising=False)
    monkeypatch.setattr(gdn_backend, "causal_conv1d_update", kernel)
    monkeypatch.setattr(hybrid_linear_attn_backend, "scatter_mamba_states_after_mtp_verify", kernel)
    with server_args(drafts=6, tree=True, enable_lmcache=True):
        engine = Engine(model)
        assert "and SGLang's kernels verify the drafts" in caplog.text
        assert engine.cache.intermediate_ssm is not None
        engine.extend({(a := engine.request()): 9})
        with pytest.raises(StopIteration):
            engine.verify({a: (BUSH, 4)})
        with pytest.raises(StopIteration):
            engine.hybrid.update_mamba_state_after_mtp_verify(on_device([4]), None, None, None)
        engine.decode(a)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"enable_unified_memory": True}, "--enable-unified-memory"),
        ({"disaggregation_mode": "decode"}, "--disaggregation-mode decode"),
        ({"cpu_offload_gb": 1}, "offloaded weights"),
    ],
)
def test_a_format_that_cannot_be_served_is_refused(fields, reason, monkeypatch):
    monkeypatch.setenv("PLAIT_STATE_FORMAT", "int16")
    message = f"PLAIT_STATE_FORMAT is int16, but with {reason} the states must stay .* float32"
    with server_args(**fields), pytest.raises(ValueError, match=message):
        Engine(Mamba2())


@each_family
def test_offloaded_weights_leave_the_layers_to_the_engine(model, caplog):
    with server_args(cpu_offload_gb=1):
        engine = Engine(model)
    assert engine.backend.plait is None and len(engine.pools) == 2
    assert "plait takes no layer of a model with offloaded weights" in caplog.text


@both_families
def test_weights_that_are_loaded_again_are_seen(model):
    engine = Engine(model)
    engine.model = type(model)()
    for layer in engine.layers.values():
        models.load(layer, engine.model.weights)
    serve_mixed_batches(engine)


@pytest.mark.skipif(HAS_GPU, reason="the ranks are forked, which CUDA does not allow")
@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("make", [*SHARDED.values(), Kda], ids=[*SHARDED, "kda"])
def test_tensor_parallel_ranks(make, ranks):
    def run(rank, all_reduce):
        with server_args(drafts=6, tree=True), as_rank(rank, ranks, all_reduce):
            serve_drafts(Engine(make()), [BUSH])

    on_ranks(ranks, run)


@each_family
def test_steps_under_torch_compile(model):
    with server_args(drafts=6, tree=True):
        engine = Engine(model)
        a, b = engine.request(), engine.request()
        engine.extend({a: 9, b: 20})
        torch.compiler.reset()
        backend = CompileCounterWithBackend("aot_eager")
        owners = [engine.backend] if isinstance(model, Mamba2) else engine.layers.values()
        if isinstance(model, Kda):  # Triton's interpreter cannot run a traced norm.
            owners = [layer.attn for layer in owners]
        for owner in owners:
            owner.forward = torch.compile(owner.forward, backend=backend, dynamic=False)
        engine.verify({a: (BUSH, 5), b: (FAN, 2)})
        engine.decode(a, b)
    assert any("layer_step" in graph.code for graph in backend.graphs)


def test_parents_and_paths_of_every_tree_of_seven_tokens_and_the_widest():
    for trees in [itertools.product(*map(range, range(1, 7))), [[0] * 15, range(15)]]:
        trees = [[0, *tree] for tree in trees]
        children, siblings = torch.tensor([links(tree) for tree in trees]).unbind(1)
        assert parents(children, siblings).tolist() == trees
        for last in range(len(trees[0])):
            counts, tokens = paths(torch.tensor(trees), torch.full([len(trees)], last))
            found = [row[:count] for row, count in zip(tokens.tolist(), counts, strict=True)]
            assert found == [path_to(tree, last) for tree in trees]


@pytest.mark.parametrize("drafts", [0, 6])
def test_stochastic_rounding(drafts):
    def state_after_a_fold(stochastic, seed):
        torch.manual_seed(0)
        with server_args(drafts, enable_mamba_cache_stochastic_rounding=stochastic):
            with mock.patch("torch.randint", return_value=on_device([seed])):
                engine = Engine(Mamba2(), BF16, F16)
            a = engine.request()
            engine.extend({a: 9})
            for _ in range(4 if drafts else 17):  # Until the log is folded.
                engine.verify({a: (CHAIN, 3)}) if drafts else engine.decode(a)
        return engine.cache.temporal[:, engine.slot_of[a.place]]

    assert torch.equal(state_after_a_fold(False, 1), state_after_a_fold(False, 2))
    assert not torch.equal(state_after_a_fold(True, 1), state_after_a_fold(True, 2))


@pytest.mark.parametrize("make", [lambda: Nemotron3Nano(8), Qwen35])
def test_real_sizes_get_the_fastest_gpu_plans(make, monkeypatch):
    if not HAS_GPU:  # Only a GPU imports that kernel.
        monkeypatch.setattr(qwen3_5, "_GDN_FUSED_QKVZBA_RATIOS", ())
    plans = record_gpu_plans(monkeypatch)
    with server_args(drafts=6, tree=True):
        engine = Engine(make(), BF16)
        a = engine.request()
        engine.extend({a: 9})
        engine.verify({a: (BUSH, 5)})
        engine.decode(a)
    assert {"wgmma", "cluster"} <= {plan.algorithm for plan in plans}
    assert not [note for plan in plans for note in plan.notes]


@pytest.mark.gpu
@pytest.mark.parametrize("state_format", ["", "byte_planes"])
@pytest.mark.parametrize("make", [lambda: Nemotron3Nano(8), Qwen35, KimiLinear])
def test_real_sizes_in_graphs(make, state_format, monkeypatch):
    monkeypatch.setenv("PLAIT_STATE_FORMAT", state_format)
    with server_args(drafts=6, tree=True):
        engine = Engine(make(), BF16)
        engine.capture(4)
        serve_drafts(engine, [BUSH, CHAIN])


@pytest.mark.parametrize("offloaded", [0, 1])
def test_the_engine_compiles_its_prefill_only_for_layers_that_it_keeps(offloaded, monkeypatch):
    monkeypatch.setattr(mamba2_precompile, "prefill_layouts", mock.Mock(side_effect=KeyError))
    arguments = {"dims": mock.Mock(), "params": mock.Mock(), "max_tokens": None}
    for sweep, more in [
        (mamba2_precompile.sweep_mamba2_prefill, {"use_triton_causal_conv": True}),
        (mamba2_precompile.sweep_mamba2_prefill_conv, {"conv_states": None}),
    ]:
        with server_args(cpu_offload_gb=offloaded):
            if offloaded:
                with pytest.raises(KeyError):
                    sweep(**arguments, **more)
            else:
                assert sweep(**arguments, **more) == 0


@each_family
def test_each_kind_of_work_is_logged_once(model, caplog):
    with caplog.at_level(logging.INFO, "sglang.plait"), server_args(drafts=6, tree=True):
        serve_drafts(Engine(model), [BUSH])
    lines = [line for line in caplog.messages if re.search(r" on (cpu|sm_\w+)$", line)]
    taken = [line.split(" takes ")[1].split(":")[0] for line in lines]
    assert taken == ["prefill", "draft trees", "decode"]
    assert "plait defers its writes. A slot has float32 states" in caplog.text


def test_every_hook_is_applied_and_has_its_targets_signature():
    assert HookRegistry._hooks.keys() == HookRegistry._patched != set()
    for target, [(_, hook, _)] in HookRegistry._hooks.items():
        theirs = inspect.signature(pkgutil.resolve_name(target).__wrapped__).parameters
        _, *ours = inspect.signature(hook).parameters.values()
        if hook.__name__ == "_allocate":  # It passes the others on.
            ours, theirs = ours[:2], {name: theirs[name] for name in ("self", "cache_params")}
        if hook.__name__ == "_precompile":  # It passes them all on, by name.
            assert {p.kind for p in theirs.values()} == {inspect.Parameter.KEYWORD_ONLY}
            continue
        assert [(p.name, p.kind, p.default) for p in ours] == [
            (p.name, p.kind, p.default) for p in theirs.values()
        ]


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


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"drafts": 17}, "KDA and over 16 tokens in a step"),
        ({"enable_deterministic_inference": True}, "--enable-deterministic-inference"),
    ],
)
def test_kda_that_it_cannot_serve_stays_the_engines(fields, reason, caplog):
    with server_args(**fields):
        engine = Engine(Kda())
    assert engine.backend.plait is None and len(engine.pools) == 2
    assert f"plait takes no layer of a model with {reason}" in caplog.text


def test_ragged_drafts():
    with server_args(drafts=6):
        engine = Engine(Kda())
        a, b, c = (engine.request() for _ in range(3))
        engine.extend({a: 9, b: 20, c: 2})
        engine.verify_ragged({a: (6, 4), b: (1, 1), c: (3, 3)})
        engine.verify_ragged({c: (2, 1), a: (5, 5)})
        engine.decode(a, b, c)


@pytest.mark.parametrize("padding", [2, 8])
def test_drafts_with_rows_of_padding(padding):
    with server_args(drafts=6):
        engine = Engine(Kda())
        engine.extend({(a := engine.request()): 9})
        engine.draft({a: (CHAIN, 3)}, padding=padding)()
        engine.decode(a)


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
        from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
        from sglang.srt.plugins import load_plugins
        del KVCacheConfigurator._build_req_to_token_pool
        try:
            load_plugins()
        except SystemExit as error:
            print(error)
    """
    assert "plait cannot hook SGLang" in run_python(source, PLAIT_SGLANG=1)
