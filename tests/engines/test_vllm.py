"""The plug-in in vLLM's layers. `Engine.step` checks every output and every other page."""

import inspect
import os
import weakref
from types import SimpleNamespace
from unittest import mock

import models
import pytest
import torch
import vllm_fixtures
from models import (
    KDA,
    SHARDED,
    DeltaRule,
    Kda,
    KimiLinear,
    Mamba2,
    Nemotron3Nano,
    Qwen35,
    new_tokens,
    on_ranks,
    record_gpu_plans,
)
from vllm_engine import Engine, be_rank, make_config, make_engine, make_layer
from vllm_on_cpu import Platform

import plait
from harness import BF16, F32, run_python

_plug_in, logged = vllm_fixtures._plug_in, vllm_fixtures.logged

MODELS = {
    "nemotron": Mamba2,
    "falcon": lambda: Mamba2(groups=1, normed=False),
    "qwen3.5": DeltaRule,
    "qwen3-next": lambda: DeltaRule(interleaved=True),
    "qwen4": lambda: DeltaRule(gate="sigmoid"),
    "olmo": lambda: DeltaRule(beta_scale=2),
} | KDA
both_families = pytest.mark.parametrize("model", ["nemotron", "qwen3.5"], indirect=True)
each_family = pytest.mark.parametrize("model", ["nemotron", "qwen3.5", "kimi-k3"], indirect=True)
each_kda = pytest.mark.parametrize("model", KDA, indirect=True)
# In bf16, a Gated DeltaNet's forward is vLLM's own.
both_dtypes = pytest.mark.parametrize("dtype", [F32, BF16], ids=str)


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


def serve_mixed_batches(engine):
    a, b, c, d = (engine.request() for _ in range(4))
    engine.step((a, 70), (b, 2))
    engine.step((a, 1), (b, 1))
    engine.step((b, 1), (a, 1), (c, 1), (d, 40))  # c's one token is a prompt, in a stale slot.
    engine.step((c, 1), (d, 67), (a, 5))
    engine.step((d, 1), (c, 1), (b, 1), (a, 1))
    for _ in range(14):  # Past a fold.
        engine.step((b, 1))


def serve_drafts(engine):
    a, b, c, d = (engine.request() for _ in range(4))
    engine.step((a, 9), (b, 20), (c, 6))
    engine.step((a, 4, 4), (b, 4, 1), (c, 4, 2))
    engine.step((c, 2, 2), (a, 1, 1), (b, 4, 3))
    engine.step((a, 1), (b, 3, 2), (c, 4, 4), (d, 30))
    engine.step((b, 4, 1), (c, 1, 1), (d, 11))
    engine.step((d, 4, 3), (c, 4, 1), (b, 2, 1), (a, 3, 3))
    for accepted in (4, 3, 4, 4):  # Past a fold.
        engine.step((a, 4, accepted))


@both_dtypes
def test_mixed_batches(model, dtype):
    serve_mixed_batches(make_engine(model, dtype))


@both_dtypes
def test_drafts(model, dtype):
    serve_drafts(make_engine(model, dtype, drafts=3))


@each_family
def test_the_longest_drafts(model):
    engine = make_engine(model, drafts=15)
    a = engine.request()
    for work in [(a, 20), (a, 16, 16), (a, 16, 9), (a, 3, 1)]:
        engine.step(work)


@each_family
@pytest.mark.parametrize("drafts", [0, 3])
def test_requests_resume_from_checkpoints(model, drafts):
    engine = make_engine(model, drafts=drafts, prefix_caching=True)
    a, b, c, d = (engine.request() for _ in range(4))
    engine.step((a, 5), (b, 64))
    engine.step((a, 4, 2) if drafts else (a, 1), (b, 140), (c, 30), (d, 100))
    engine.step((engine.request(b, 192), 7), (engine.request(d, 64), 9))
    engine.step((b, 1), (c, 1), (d, 1))


@each_family
@pytest.mark.parametrize(("drafts", "dtype"), [(0, F32), (3, F32), (3, BF16)], ids=str)
def test_padded_replays_of_captured_metadata(model, drafts, dtype):
    engine = make_engine(model, dtype, drafts=drafts, graphs=True)
    a, b, c = (engine.request() for _ in range(3))
    engine.step((a, 9), (b, 20), (c, 6))
    engine.capture(4)
    for batch in [{a: 4, b: 1, c: 2}, {c: 3}, {b: 1, a: 2, c: 1}]:
        engine.step(*((r, 4, accepted) if drafts else (r, 1) for r, accepted in batch.items()))


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("make", (SHARDED | KDA).values(), ids=SHARDED | KDA)
def test_tensor_parallel_ranks(make, ranks):
    def run(rank, all_reduce):
        be_rank(rank, ranks, all_reduce)
        serve_drafts(make_engine(make(), drafts=3))

    on_ranks(ranks, run)


@each_family
def test_a_request_with_drafts_holds_one_page(model):
    engine = make_engine(model, drafts=3)
    layer_config = engine.layer.get_kv_cache_config(engine.config)
    assert layer_config.manager_config.params.num_speculative_blocks == 0


def test_drafts_behind_a_short_prompt():
    engine = make_engine(DeltaRule(), drafts=3)
    a, b, c = (engine.request() for _ in range(3))
    engine.step((a, 9), (b, 20))
    engine.step((a, 4, 2), (c, 4), (b, 1, 1))
    engine.step((a, 4, 4), (c, 4, 1), (b, 2, 2))


@each_family
def test_drafts_that_nothing_would_accept_are_refused(model):
    engine = make_engine(model, drafts=3)
    engine.layer.plait_accepts = False
    engine.step((a := engine.request(), 9))
    with pytest.raises(ValueError, match="cannot serve drafts in this model"):
        engine.step((a, 4, 2))


def test_the_norm_is_plaits(model):
    engine = make_engine(model)
    getattr(engine.layer, "o_norm" if isinstance(model, Kda) else "norm").forward = None
    serve_mixed_batches(engine)


def test_gates_that_every_rank_projects():
    engine = make_engine(DeltaRule(), drafts=3)
    engine.layer.disable_tp_for_ba_proj = True
    serve_drafts(engine)


def test_a_projection_without_z():
    from vllm.model_executor.layers.mamba import mamba_mixer2

    if not hasattr(mamba_mixer2, "_in_proj_groups"):
        pytest.skip("this release has one input projection")
    model, groups = Mamba2(), [("z",), ("x", "B", "C", "dt")]
    z, rest = model.weights["in_proj.weight"].tensor_split([model.width])
    split = {"z_proj.weight": z, "x_B_C_dt_proj.weight": rest}

    def load(layer, weights, load=models.load):
        load(layer, {name: w for name, w in weights.items() if name != "in_proj.weight"} | split)

    with (
        mock.patch.object(mamba_mixer2, "_in_proj_groups", return_value=groups),
        mock.patch.object(models, "load", load),
    ):
        serve_drafts(make_engine(model, drafts=3))


@each_family
def test_weights_that_move_are_followed(model):
    engine = make_engine(model)
    engine.step((a := engine.request(), 9))
    old = engine.layer.dt_bias.data
    engine.layer.dt_bias.data = old.clone()
    old.fill_(torch.nan)
    engine.step((a, 1))


@each_family
@pytest.mark.parametrize("state_format", ["int16", "float16", "byte_planes"])
def test_state_formats(model, state_format, monkeypatch):
    whole = make_engine(model, BF16, drafts=3).pages.shape[-1]
    monkeypatch.setenv("PLAIT_STATE_FORMAT", state_format)
    engine = make_engine(model, BF16, drafts=3)
    serve_drafts(engine)
    dtype = "int8" if state_format == "byte_planes" else state_format
    assert engine.layer.bound().pool.states[0].dtype == getattr(torch, dtype)
    assert engine.pages.shape[-1] != whole


def with_connector(name, drafts=0, **extra):
    config = make_config(F32, drafts)
    config.kv_transfer_config = SimpleNamespace(kv_connector=name, kv_connector_extra_config=extra)
    return config


@each_family
@pytest.mark.parametrize("order", ["SD", "DS"])
def test_a_connector_to_other_servers_gets_vllms_own_pages(model, order, monkeypatch, logged):
    from vllm.model_executor.layers.mamba import mamba_utils

    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: order)
    engine = Engine(model, with_connector("NixlConnector"))
    assert "without its log, and so gains less, because NixlConnector" in logged.text
    serve_mixed_batches(engine)
    # It sends the two states alone, after any step.
    a, b = engine.request(), engine.request()
    engine.step((a, 9))
    engine.step((a, 1))
    conv_state, state = engine.layer.kv_cache
    assert conv_state.shape[1 if order == "SD" else 2] == 3
    for pool in (conv_state, state):
        pool[b.place[0]] = pool[a.place[0]]
    b.keep(a.history)
    engine.step((b, 1))


@both_families
def test_which_connectors_keep_the_log(model, logged, monkeypatch):
    assert make_layer(model, with_connector("OffloadingConnector", 3)).has_log
    assert make_layer(model, with_connector("SimpleCPUOffloadConnector")).has_log
    tiers = with_connector("OffloadingConnector", spec_name="TieringOffloadingSpec")
    assert not make_layer(model, tiers).has_log
    assert make_layer(model, with_connector("NixlConnector", 3)).plait_layout is None
    assert "leaves every layer to vLLM, because drafts need its log" in logged.text
    monkeypatch.setenv("PLAIT_STATE_FORMAT", "int16")
    with pytest.raises(ValueError, match=r"is 'int16', but the states must stay vLLM's.*Nixl"):
        make_layer(model, with_connector("NixlConnector"))


@both_families
def test_the_key_of_compiled_graphs_follows_what_is_traced(model):
    from vllm import envs

    def key(config):
        make_layer(model, config)
        return envs.compile_factors()["PLAIT_VLLM"]

    assert key(make_config(F32, 3)) != key(with_connector("NixlConnector", 3))


@both_dtypes
def test_the_layer_compiles_whole(model, dtype):
    if getattr(model, "family", "bailing") != "bailing":
        pytest.skip("vLLM runs these models without torch.compile")
    engine = make_engine(model, dtype, drafts=3)
    torch.compiler.reset()
    engine.layer.forward = torch.compile(engine.layer.forward, backend="aot_eager", fullgraph=True)
    engine.mode = None
    serve_drafts(engine)


@pytest.fixture
def untested_release(monkeypatch):
    """vLLM's own kernels need a GPU, so the reference stands in for its layer."""
    from plait.integrations.vllm import _options, _served

    monkeypatch.setattr(_options, "release", "9.0.0")
    monkeypatch.setattr(_served, "_compared", set())

    def start(model, their_output):
        def forward(layer, hidden):
            if layer.plait_layout:
                return ours(layer, hidden)
            pieces = hidden.double().split(next(lengths))
            for request, tokens in zip(requests, pieces, strict=True):
                request.keep(tokens)
            outputs = [model(r.history)[-len(t) :] for r, t in zip(requests, pieces, strict=True)]
            return their_output(torch.cat(outputs))

        from plait.integrations.vllm._comparison import _BATCHES

        requests, lengths = [models.Request(None) for _ in range(2)], iter(_BATCHES)
        kind = type(make_layer(model, make_config(F32)))
        ours = kind.forward
        monkeypatch.setattr(kind, "forward", forward)
        return make_engine(model)

    return start


@both_families
def test_an_untested_release_that_agrees_goes_on(model, untested_release, logged):
    engine = untested_release(model, lambda output: output)
    assert "It goes on, because its output" in logged.text
    assert not engine.layer.has_log
    serve_mixed_batches(engine)


@both_families
def test_an_untested_release_that_differs_stops(model, untested_release):
    with pytest.raises(ValueError, match=r"is 9.1% from that of vLLM"):
        untested_release(model, lambda output: output * 1.1)


@both_families
def test_an_untested_release_that_cannot_be_compared_stops(model, untested_release):
    with pytest.raises(ValueError, match=r"could not compare .* AttributeError"):
        untested_release(model, lambda output: output.renamed)


@each_family
def test_batch_invariant_mode(model, monkeypatch, request):
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    request.addfinalizer(lambda: plait.set_batch_invariant(False))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    config = make_config(F32)
    config.scheduler_config.enable_chunked_prefill = False
    layer = make_layer(model, config)
    assert plait.is_batch_invariant() and layer.get_attn_backend().supports_batch_invariance()
    if isinstance(model, Kda):  # What it cannot serve of those stays vLLM's.
        return
    with pytest.raises(ValueError, match=r"VLLM_BATCH_INVARIANT.*(drafts|speculative)"):
        make_layer(model, make_config(F32, drafts=3))
    cuts_are_aligned = hasattr(MambaBase, "get_prefill_chunk_alignment")
    if cuts_are_aligned:
        assert make_layer(model, make_config(F32)).get_prefill_chunk_alignment() == 64
        monkeypatch.setenv("PLAIT_STATE_FORMAT", "int16")
    with pytest.raises(ValueError, match="in int16" if cuts_are_aligned else "on vLLM 0.35"):
        make_layer(model, make_config(F32))


def test_stochastic_rounding():
    def state_after_a_fold(stochastic, seed):
        torch.manual_seed(0)
        config = make_config(BF16)
        config.cache_config.mamba_ssm_cache_dtype = "float16"
        config.mamba_config.enable_stochastic_rounding = stochastic
        engine = Engine(Mamba2(), config)
        a = engine.request()
        with mock.patch("torch.randint", return_value=torch.tensor([seed])):
            for length in [9] + [1] * 17:
                engine.step((a, length))
        return engine.layer.bound().pool.states[0][a.place[0]]

    assert torch.equal(state_after_a_fold(False, 1), state_after_a_fold(False, 2))
    assert not torch.equal(state_after_a_fold(True, 1), state_after_a_fold(True, 2))


@each_family
def test_dummy_runs_prefill_once_and_leave_the_pages(model):
    engine = make_engine(model, prefix_caching=True)
    real = plait.Layer.prefill
    with mock.patch.object(plait.Layer, "prefill", autospec=True, side_effect=real) as prefill:
        for _ in range(2):
            assert engine.forward(None, new_tokens(20)).isfinite().all()
    assert prefill.call_count == 1
    assert (engine.pages == -1).all()


@each_family
def test_dropping_the_cache_frees_its_memory(model):
    from vllm.v1.worker.utils import clear_layer_kv_caches

    engine = make_engine(model)
    engine.step((engine.request(), 9))
    pool = weakref.ref(engine.layer.bound().pool)
    clear_layer_kv_caches([engine.layer])
    assert pool() is None


@pytest.mark.parametrize("make", [lambda: Nemotron3Nano(8), Qwen35, KimiLinear])
@pytest.mark.parametrize("drafts", [0, 3])
def test_real_sizes_get_the_fastest_gpu_plans(make, drafts, monkeypatch):
    engine, plans = Engine(make(), make_config(BF16, drafts), 0), record_gpu_plans(monkeypatch)
    a, b = engine.request(), engine.request()
    engine.step((a, 9))
    engine.step((a, 4, 2) if drafts else (a, 1), (b, 20))
    assert {"wgmma", "cluster"} <= {plan.algorithm for plan in plans}
    assert not [note for plan in plans for note in plan.notes]


@each_family
def test_each_kind_of_work_is_logged_once(model, logged):
    serve_drafts(make_engine(model, drafts=3))
    serve_mixed_batches(make_engine(model))
    taken = [
        line.split(" takes ")[1].split(":")[0] for line in logged.messages if " takes " in line
    ]
    assert taken == ["prefill", "drafts", "decode"]


def test_overrides_have_the_signatures_of_what_they_replace(model):
    ours = type(make_layer(model, make_config(F32)))
    assert ours.__module__.startswith("plait.")
    theirs = next(base for base in ours.__mro__ if base.__module__.startswith("vllm."))
    overridden = [
        name
        for name, method in inspect.getmembers(ours, inspect.isfunction)
        if method.__module__.startswith("plait.") and name != "__init__" and hasattr(theirs, name)
    ]
    assert len(overridden) >= 7
    for name in overridden:
        parameters = [inspect.signature(getattr(c, name)).parameters for c in (ours, theirs)]
        assert list(parameters[0]) == list(parameters[1])


@both_families
def test_what_it_cannot_serve_is_refused_at_load(model):
    def assert_refused(config, message):
        with pytest.raises(ValueError, match=f"{message}.*unset PLAIT_VLLM"):
            make_layer(model, config)

    assert_refused(make_config(F32, drafts=16), "17 tokens; plait takes at most 16")
    config = make_config(F32)
    config.cache_config.use_replayssm = True
    assert_refused(config, "--use-replayssm")


@each_kda
def test_kda_that_it_cannot_serve_stays_vllms(model, logged, monkeypatch):
    from plait.integrations.vllm import _options

    def assert_stays(config, reason):
        layer = make_layer(model, config)
        assert not getattr(layer, "plait_layout", None) and len(layer.get_state_shape()) == 2
        assert f"The KDA layers stay vLLM's. {reason}" in logged.text
        with (
            mock.patch.dict(os.environ, PLAIT_STATE_FORMAT="int16"),
            pytest.raises(ValueError, match=f"is 'int16', but the KDA layers must stay.*{reason}"),
        ):
            make_layer(model, make_config(F32, config.num_speculative_tokens))

    assert_stays(make_config(F32, drafts=16), "a speculative step has 17 tokens")
    with mock.patch.object(Platform, "is_xpu", return_value=True):
        assert_stays(make_config(F32), "The platform is not NVIDIA's")
    monkeypatch.setattr(_options, "release", "9.0.0")
    assert_stays(make_config(F32), "plait was tested with vLLM 0.36.0 and 0.35.0, not 9.0.0")


@pytest.mark.parametrize(
    ("model", "module"),
    [("kimi-k3", "kimi_k3.nvidia.model"), ("glm5", "glm5next.common.model")],
    indirect=["model"],
)
def test_a_specialized_decode_keeps_vllms_pages(model, module, logged):
    with mock.patch(f"vllm.models.{module}.specialized_decode_config"):
        assert make_layer(model, make_config(F32)).plait_layout is None
    assert "cannot serve vLLM's specialized decode" in logged.text
    assert make_layer(model, make_config(F32)).has_log


def test_bailings_three_convolutions_are_followed():
    engine = make_engine(model := Kda("bailing"))
    engine.step((a := engine.request(), 9))
    old = engine.layer.k_conv1d.weight.data
    engine.layer.k_conv1d.weight.data = old.clone()
    old.fill_(torch.nan)
    engine.step((a, 1))
    model.weights["v_conv1d"].neg_()
    engine.layer.v_conv1d.weight.data.neg_()
    engine.step((engine.request(), 9))


def test_other_platforms_are_refused(monkeypatch):
    monkeypatch.setattr(Platform, "is_rocm", lambda self: True)
    with pytest.raises(ValueError, match="a platform other than NVIDIA's"):
        make_layer(Mamba2(), make_config(F32))


def test_it_is_loaded_but_off_by_default():
    source = """
        import sys
        from vllm.plugins import load_general_plugins
        load_general_plugins()
        assert "plait.integrations.vllm" in sys.modules
        from vllm.model_executor.custom_op import op_registry_oot
        assert not op_registry_oot
    """
    run_python(source, PLAIT_VLLM=None)
