"""`plait precompile --caller`, against the calls that the installed engine's layers make."""

import importlib.util

import pytest
from models import Mamba2, Request

from harness import BF16
from listing import watch
from plait._model_calls import calls_of
from plait._precompile import _kernels
from plait.integrations import _serving
from plait.models import Model
from plait.models.shapes import DeltaRuleShape, Mamba2Shape

ENGINE = "vllm" if importlib.util.find_spec("vllm") else "sglang"
tests = importlib.import_module(f"test_{ENGINE}")
_plug_in, _as_on_one_gpu = tests._plug_in, getattr(tests, "_as_on_one_gpu", None)


def described(name, layer):
    if mamba2 := isinstance(layer, Mamba2):
        shape = Mamba2Shape(layer.heads, layer.head_dim, layer.dstate, layer.groups)
    else:
        shape = DeltaRuleShape(layer.key_heads, layer.heads, layer.key_dim, layer.value_dim)
    return Model(
        family="olmo_hybrid" if name == "olmo" else name, hidden_size=1, vocab_size=1, blocks=(),
        recurrence=shape, attention=None, conv_width=4, conv_bias=mamba2,
        normed=getattr(layer, "normed", True), norm_before_gate=not mamba2, dtype="bf16",
        state="fp32", gate_activation=getattr(layer, "gate", "silu"),
    )  # fmt: skip


def serve_on_vllm(layer, drafts):
    serve = tests.serve_drafts if drafts else tests.serve_mixed_batches
    serve(tests.make_engine(layer, BF16, drafts=drafts))
    engine = tests.make_engine(layer, BF16, drafts=drafts, prefix_caching=True)
    engine.step((request := engine.request(), 140))
    engine.step((request, 1))


def serve_on_sglang(layer, drafts):
    tests.serve_mixed_batches(tests.Engine(layer, BF16))
    engine = tests.Engine(layer, BF16)
    engine.extend({(request := engine.request()): 140}, {request: 64})
    for trees in ([tests.CHAIN], [tests.BUSH, tests.CHAIN]) if drafts else ():
        with tests.server_args(drafts=1 + drafts, tree=len(trees) > 1):
            tests.serve_drafts(tests.Engine(layer, BF16), trees)


@pytest.mark.parametrize("drafts", [0, 5])
@pytest.mark.parametrize("name", tests.MODELS)
def test_the_list_has_all_that_the_engine_can_need(name, drafts, monkeypatch):
    layer = tests.MODELS[name]()
    calls = calls_of(ENGINE, described(name, layer), drafts)
    kernels = {kernel for call in calls for kernel in _kernels(call, "list", "sm_90")}
    # Its first call of each kind is explained for the log, which the watch would make a real one.
    monkeypatch.setattr(
        _serving._Layer, "_run", lambda _, op, *args, **options: op(*args, **options)
    )
    monkeypatch.setattr(Request, "check", lambda *_: None)  # The engines' own tests check values.
    seen = watch(monkeypatch, run=True)
    (serve_on_vllm if ENGINE == "vllm" else serve_on_sglang)(layer, drafts)
    assert seen.planned and seen.listed <= kernels
    # With drafts, vLLM's list also has steps without any, and with and without the norm.
    assert seen.listed == kernels or (ENGINE == "vllm" and drafts)
