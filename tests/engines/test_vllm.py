"""The plug-in in the installed vLLM. `Engine.step` checks every output and every other page."""

import inspect
import logging
import os
from unittest import mock

import pytest
import torch
from models import (
    SHARDED,
    DeltaRule,
    Mamba2,
    Nemotron3Nano,
    Qwen35,
    new_tokens,
    on_ranks,
    record_gpu_plans,
)
from vllm_engine import Engine, Platform, be_rank, make_config, make_engine, make_layer

from harness import BF16, F32, run_python

MODELS = {
    "nemotron": Mamba2,
    "falcon": lambda: Mamba2(groups=1, normed=False),
    "qwen3.5": DeltaRule,
    "qwen3-next": lambda: DeltaRule(interleaved=True),
    "qwen4": lambda: DeltaRule(gate="sigmoid"),
    "olmo": lambda: DeltaRule(beta_scale=2),
}
both_families = pytest.mark.parametrize("model", ["nemotron", "qwen3.5"], indirect=True)
# In bf16, a speculating Qwen3.5 hands over its norm too.
both_dtypes = pytest.mark.parametrize("dtype", [F32, BF16], ids=str)


@pytest.fixture(scope="module", autouse=True)
def _plug_in():
    from vllm.plugins import load_general_plugins

    be_rank(0, 1)
    with mock.patch.dict(os.environ, PLAIT_VLLM="1"):
        load_general_plugins()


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


def serve_drafts(engine):
    a, b, c, d = (engine.request() for _ in range(4))
    engine.step((a, 9), (b, 20), (c, 6))
    engine.step((a, 4, 4), (b, 4, 1), (c, 4, 2))
    engine.step((c, 2, 2), (a, 1, 1), (b, 4, 3))
    engine.step((a, 1), (b, 3, 2), (c, 4, 4), (d, 30))
    engine.step((b, 4, 1), (c, 1, 1), (d, 11))
    engine.step((d, 4, 3), (c, 4, 1), (b, 2, 1), (a, 3, 3))


@both_dtypes
def test_mixed_batches(model, dtype):
    serve_mixed_batches(make_engine(model, dtype))


@both_dtypes
def test_drafts(model, dtype):
    serve_drafts(make_engine(model, dtype, drafts=3))


@both_families
def test_the_longest_drafts(model):
    engine = make_engine(model, drafts=15)
    a = engine.request()
    for work in [(a, 20), (a, 16, 16), (a, 16, 9), (a, 3, 1)]:
        engine.step(work)


@both_families
def test_conv_states_with_channels_first(model, monkeypatch):
    from vllm.model_executor.layers.mamba import mamba_utils

    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS")
    engine = make_engine(model, drafts=3)
    assert engine.layer.kv_cache[0].shape[-1] == 6
    serve_drafts(engine)


@both_families
@pytest.mark.parametrize("drafts", [0, 3])
def test_requests_resume_from_checkpoints(model, drafts):
    engine = make_engine(model, drafts=drafts, prefix_caching=True)
    a, b, c, d = (engine.request() for _ in range(4))
    engine.step((a, 5), (b, 64))
    engine.step((a, 4, 2) if drafts else (a, 1), (b, 140), (c, 30), (d, 100))
    engine.step((engine.request(b, 192), 7), (engine.request(d, 64), 9))
    engine.step((b, 1), (c, 1), (d, 1))


@both_families
@pytest.mark.parametrize(("drafts", "dtype"), [(0, F32), (3, F32), (3, BF16)], ids=str)
def test_padded_replays_of_captured_metadata(model, drafts, dtype):
    engine = make_engine(model, dtype, drafts=drafts, graphs=True)
    a, b, c = (engine.request() for _ in range(3))
    engine.step((a, 9), (b, 20), (c, 6))
    engine.capture(4)
    for batch in [{a: 4, b: 1, c: 2}, {c: 3}, {b: 1, a: 2, c: 1}]:
        engine.step(*((r, 4, accepted) if drafts else (r, 1) for r, accepted in batch.items()))


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("make", SHARDED.values(), ids=SHARDED)
def test_tensor_parallel_ranks(make, ranks):
    def run(rank, all_reduce):
        be_rank(rank, ranks, all_reduce)
        serve_drafts(make_engine(make(), drafts=3))

    on_ranks(ranks, run)


def test_stochastic_rounding():
    def state_after_a_step(stochastic, seed):
        torch.manual_seed(0)
        config = make_config(BF16)
        config.cache_config.mamba_ssm_cache_dtype = "float16"
        config.mamba_config.enable_stochastic_rounding = stochastic
        engine = Engine(Mamba2(), config)
        a = engine.request()
        engine.step((a, 9))
        with mock.patch("torch.randint", return_value=torch.tensor([seed])):
            engine.step((a, 1))
        return engine.layer.kv_cache[1][a.place[0]]

    assert torch.equal(state_after_a_step(False, 1), state_after_a_step(False, 2))
    assert not torch.equal(state_after_a_step(True, 1), state_after_a_step(True, 2))


@both_families
def test_dummy_runs_compile_once_and_leave_the_pages(model, monkeypatch):
    engine, plans = make_engine(model), record_gpu_plans(monkeypatch)
    for _ in range(2):
        assert engine.forward(None, new_tokens(20)).isfinite().all()
        assert len(plans) == 2
    assert (engine.pages == -1).all()


@pytest.mark.parametrize("make", [lambda: Nemotron3Nano(8), Qwen35])
@pytest.mark.parametrize("drafts", [0, 3])
def test_real_sizes_get_the_fastest_gpu_plans(make, drafts, monkeypatch):
    engine, plans = Engine(make(), make_config(BF16, drafts), 0), record_gpu_plans(monkeypatch)
    a, b = engine.request(), engine.request()
    engine.step((a, 9))
    engine.step((a, 4, 2) if drafts else (a, 1), (b, 20))
    assert {"wgmma", "cluster"} <= {plan.algorithm for plan in plans}
    assert not [note for plan in plans for note in plan.notes]


@both_families
def test_each_kind_of_work_is_logged_once(model, caplog, monkeypatch):
    from vllm.logger import configure_logging

    configure_logging(make_config(F32).logging_config)
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [caplog.handler])
    serve_drafts(make_engine(model, drafts=3))
    serve_mixed_batches(make_engine(model))
    taken = [
        line.split(" takes ")[1].split(":")[0] for line in caplog.messages if " takes " in line
    ]
    assert taken == ["prefill", "prefill", "drafts", "decode"]


def test_overrides_have_the_signatures_of_what_they_replace(model):
    ours = type(make_layer(model, make_config(F32)))
    assert ours.__module__.startswith("plait.")
    theirs = next(base for base in ours.__mro__ if base.__module__.startswith("vllm."))
    overridden = [
        name
        for name, method in inspect.getmembers(ours, inspect.isfunction)
        if method.__module__.startswith("plait.") and name not in ("__init__", "_run")
    ]
    assert overridden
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
