"""`plait precompile --caller`, against the calls that the installed engine's layers make."""

import importlib.util

import pytest
from models import Kda, Mamba2, Request

from harness import BF16, F16
from listing import watch
from plait._caller_layers import CALLERS, Slots
from plait.integrations._engine import Announcer
from plait.models import Model
from plait.models.shapes import DeltaRuleShape, Mamba2Shape

FAMILIES = {"olmo": "olmo_hybrid", "qwen3-next": "qwen3_next"}
ENGINE = "vllm" if importlib.util.find_spec("vllm") else "sglang"
tests = importlib.import_module(f"test_{ENGINE}")
_plug_in, _as_on_one_gpu = tests._plug_in, getattr(tests, "_as_on_one_gpu", None)


def described(name, layer):
    if mamba2 := isinstance(layer, Mamba2):
        shape = Mamba2Shape(layer.heads, layer.head_dim, layer.dstate, layer.groups)
    elif isinstance(layer, Kda):
        shape = DeltaRuleShape(layer.heads, layer.heads, layer.head_dim, layer.head_dim)
    else:
        shape = DeltaRuleShape(layer.key_heads, layer.heads, layer.key_dim, layer.value_dim)
    return Model(
        family=FAMILIES.get(name, name), hidden_size=1, vocab_size=1, blocks=(),
        recurrence=shape, attention=None, conv_width=4, conv_bias=mamba2,
        normed=getattr(layer, "normed", True), norm_before_gate=not mamba2, dtype="bf16",
        state="fp32", gate_activation=getattr(layer, "gate", "silu"),
        per_channel=isinstance(layer, Kda), lower_bound=getattr(layer, "lower_bound", None),
    )  # fmt: skip


def serve_on_vllm(layer, slots, monkeypatch):
    from vllm.model_executor.layers.mamba import mamba_utils

    drafts = slots.max_tokens - 1

    def engine(connector=None, **options):
        config = tests.make_config(BF16, drafts, **options)
        config.mamba_config.enable_stochastic_rounding = slots.philox_rounds > 0
        if connector:
            config.kv_transfer_config = tests.with_connector(connector).kv_transfer_config
        if slots.state_format == "float16":
            config.cache_config.mamba_ssm_cache_dtype = "float16"
        return tests.Engine(layer, config)

    (tests.serve_drafts if drafts else tests.serve_mixed_batches)(engine())
    caching = engine(prefix_caching=True)
    caching.step((request := caching.request(), 140))
    caching.step((request, 1))
    for order in ("SD", "DS") if slots.may_lack_log and not drafts else ():
        monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda order=order: order)
        tests.serve_mixed_batches(engine("NixlConnector"))


def serve_on_sglang(layer, slots, monkeypatch):
    drafts = slots.max_tokens * (slots.max_tokens > 1)
    rounding = {"enable_mamba_cache_stochastic_rounding": slots.philox_rounds > 0}
    dtypes = (BF16, F16) if slots.state_format == "float16" else (BF16,)
    for no_log in (False, True) if slots.may_lack_log else (False,):
        with tests.server_args(drafts, enable_lmcache=no_log, **rounding):
            tests.serve_mixed_batches(engine := tests.Engine(layer, *dtypes))
            engine.extend({(request := engine.request()): 140}, {request: 64})
            engine.decode(request, tracked=[request])
    for trees in ([tests.CHAIN], [tests.BUSH, tests.CHAIN]) if drafts else ():
        with tests.server_args(
            drafts, len(trees) > 1, enable_page_major_kv_layout=True, **rounding
        ):
            tests.serve_drafts(tests.Engine(layer, *dtypes), trees)


@pytest.mark.parametrize(
    ("name", "slots"),
    [
        *((name, Slots("float32", tokens)) for name in tests.MODELS for tokens in (1, 6)),
        ("nemotron", Slots("byte_planes", 6)),
        ("nemotron", Slots("float16", 1, philox_rounds=10)),
        ("qwen3.5", Slots("int16", 1)),
    ],
    ids=str,
)
def test_the_list_has_all_that_the_engine_can_need(name, slots, monkeypatch):
    layer = tests.MODELS[name]()
    pairs = CALLERS[ENGINE](described(name, layer), slots)
    kernels = {kernel for ours, pool in pairs for kernel in ours.kernels(pool, "sm_90")}
    monkeypatch.setenv("PLAIT_STATE_FORMAT", slots.state_format)
    # Its first call of each kind is explained for the log, which the watch would make a real one.
    monkeypatch.setattr(Announcer, "run", lambda _, work, call, *args, **kw: call(*args, **kw))
    monkeypatch.setattr(Request, "check", lambda *_: None)  # The engines' own tests check values.
    seen = watch(monkeypatch, run=True)
    (serve_on_vllm if ENGINE == "vllm" else serve_on_sglang)(layer, slots, monkeypatch)
    assert seen.planned and seen.planned <= seen.listed <= kernels
    # vLLM's list also has Mamba-2 without its gate.
    assert seen.listed == kernels or (ENGINE == "vllm" and isinstance(layer, Mamba2))
