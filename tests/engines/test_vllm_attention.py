"""The attention back end in vLLM's own layer, against float64 on each request's history."""

import vllm_on_cpu  # noqa: F401

# isort: split
import itertools
import pickle
from unittest import mock

import models
import pytest
import torch
import vllm_fixtures
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm_engine import NAME, make_config

import plait
from harness import BF16, F16, F32, ints, run_python
from listing import watch
from plait._caller_layers import vllm_attention_calls
from plait._precompile import _kernels
from plait.bench import reference
from plait.integrations._engine import Announcer
from plait.models.shapes import AttentionShape

HEADS, KV_HEADS, HEAD_DIM, PAGES = 8, 2, 64, 24
FP8 = torch.float8_e4m3fn

_plug_in, logged = vllm_fixtures._plug_in, vllm_fixtures.logged


def make_layer(dtype=BF16, cache="auto", kind=Attention, backend="PLAIT", config=None, **options):
    config = config or make_config(dtype)
    config.model_config.rswa_window, config.model_config.is_mm_prefix_lm = None, False
    config.attention_config.backend = backend and AttentionBackendEnum[backend]
    config.cache_config.cache_dtype = cache
    sizes = {"num_heads": HEADS, "head_size": HEAD_DIM, "num_kv_heads": KV_HEADS}
    with set_current_vllm_config(config), models.default_dtype(dtype):
        layer = kind(scale=0.2, cache_config=config.cache_config, prefix=NAME, **sizes | options)
    return layer, config


class Engine:
    """Pages are shuffled, and hold NaN until they are written."""

    def __init__(self, dtype=BF16, cache="auto", page=16, heads_first=True, **options):
        self.layer, self.config = make_layer(dtype, cache, **options)
        self.dtype, self.page, self.options = dtype, page, options
        order = (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)
        shape = [(PAGES, KV_HEADS, page, 2 * HEAD_DIM)[axis] for axis in order]
        pages = torch.empty(shape, dtype=self.layer.kv_cache_torch_dtype)
        pages.view(torch.uint8).fill_(255)
        self.layer.kv_cache = pages.permute(order)
        self.layer._k_scale.fill_(0.5)
        self.layer._v_scale.fill_(0.25)
        builder = self.layer.get_attn_backend().get_builder_cls()
        self.builder = builder(None, [NAME], self.config, torch.device("cpu"))
        self.tables = torch.randperm(PAGES, dtype=torch.int32).view(3, -1)
        self.history = [torch.empty(0, 2, KV_HEADS, HEAD_DIM, dtype=torch.float64)] * 3

    def _stored(self, kv):
        if self.layer.kv_cache.itemsize == 2:
            return kv.double()
        scales = torch.stack([self.layer._k_scale, self.layer._v_scale]).view(2, -1, 1)
        return (kv / scales).to(FP8).double() * scales

    def _expected(self, q, history):
        k, v = history.unbind(1)
        age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        visible = (age >= 0) & (age < self.options.get("per_layer_sliding_window", len(k)))
        sinks, soft_cap = self.options.get("sinks"), self.options.get("logits_soft_cap")
        return reference.attention(q, k, v, visible, 0.2, sinks, soft_cap)[0]

    def step(self, work, rejected=0):
        """`work` maps a request to its new tokens. A request and three rows of padding follow."""
        lengths, real = [*work.values(), 0], sum(work.values())
        q = torch.randn(real + 3, HEADS, HEAD_DIM).to(self.dtype)
        kv = torch.randn(real + 3, 2, KV_HEADS, HEAD_DIM).to(self.dtype)
        q[real:], kv[real:], slots = torch.nan, torch.nan, []
        for request, new in zip(work, kv[:real].split(lengths[:-1]), strict=True):
            places = len(self.history[request]) + torch.arange(len(new))
            slots.append(self.tables[request][places // self.page] * self.page + places % self.page)
            self.history[request] = torch.cat([self.history[request], self._stored(new)])
        offsets = ints([0, *itertools.accumulate(lengths)])
        common = CommonAttentionMetadata(
            query_start_loc=offsets, query_start_loc_cpu=offsets,
            seq_lens=ints([len(self.history[request]) for request in work] + [0]),
            num_reqs=len(lengths), num_actual_tokens=real + 1, max_query_len=max(lengths),
            max_seq_len=999, block_table_tensor=self.tables[[*work, 0]],
            slot_mapping=torch.cat([*slots, torch.tensor([-1])]),
        )  # fmt: skip
        context = set_forward_context(
            {NAME: self.builder.build(0, common)}, self.config,
            slot_mapping={NAME: common.slot_mapping},
        )  # fmt: skip
        with torch.inference_mode(), context, models.Capturable():
            out = self.layer(q.flatten(1), kv[:, 0].flatten(1), kv[:, 1].flatten(1)).view_as(q)
        for request, start, stop in zip(work, offsets, offsets[1:], strict=False):
            expected = self._expected(q[start:stop], self.history[request])
            errors = (out[start:stop] - expected).norm(dim=-1) / expected.norm(dim=-1)
            assert errors.max() < torch.finfo(self.dtype).eps  # Twice the output's rounding.
            self.history[request] = self.history[request][: -rejected or None]


def serve(engine):
    engine.step({0: 70, 1: 1})
    engine.step({1: 1, 0: 1, 2: 33})
    engine.step({2: 4, 0: 4, 1: 4}, rejected=2)
    engine.step({0: 1, 1: 1, 2: 1})


@pytest.mark.parametrize("heads_first", [True, False])
@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize(("dtype", "page"), [(BF16, 16), (F16, 528)], ids=str)
def test_prompts_decodes_and_drafts(dtype, page, cache, heads_first):
    serve(Engine(dtype, cache, page, heads_first))


def test_windows_sinks_and_soft_caps():
    serve(Engine(per_layer_sliding_window=20, sinks=torch.randn(HEADS), logits_soft_cap=2.0))


def test_a_scale_for_each_head():
    engine = Engine(cache="fp8")
    engine.layer._k_scale, engine.layer._v_scale = torch.tensor([[0.5, 2], [4, 0.25]])
    serve(engine)


def test_a_dummy_run_gives_zeros():
    layer, config = make_layer()
    q, k = (torch.randn(5, heads * HEAD_DIM).bfloat16() for heads in (HEADS, KV_HEADS))
    with set_forward_context(None, config):
        assert not layer(q, k, k).any()


def test_a_batch_that_is_not_causal_is_refused():
    with pytest.raises(ValueError, match="plait's attention is causal"):
        Engine().builder.build(0, mock.Mock(causal=False))


class Subclass(Attention):
    pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": F32}, "dtype not supported"),
        ({"cache": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({"cache": "float16"}, "a float16 cache with torch.bfloat16 queries not supported"),
        ({"head_size": 512}, "head_size not supported"),
        ({"head_size_v": 32}, "values of another size than keys not supported"),
        ({"num_heads": 256}, "over 64 query heads to a KV head not supported"),
        ({"alibi_slopes": [1.0] * HEADS}, "ALiBi not supported"),
        ({"chunk_lookback": 1}, "chunk_lookback not supported"),
        ({"attn_type": "encoder"}, "attention type encoder not supported"),
        ({"kind": Subclass}, "layers of this class not supported"),
    ],
    ids=str,
)
def test_a_layer_that_it_cannot_serve_stays_vllms(options, reason, logged):
    assert make_layer(**options)[0].backend.name == "TRITON_ATTN"
    assert f"An attention layer stays vLLM's: {reason}." in logged.text


@pytest.mark.parametrize(
    ("hybrid", "arch", "connector", "reason"),
    [
        (True, 90, False, None),
        (False, 90, False, "the model is not a hybrid"),
        (True, 100, False, "plait's is tuned for Hopper only"),
        (True, 90, True, "a KV connector's other side may have vLLM's"),
    ],
)
def test_it_is_the_default_for_hybrids_on_hopper(
    hybrid, arch, connector, reason, logged, monkeypatch
):
    monkeypatch.setattr(current_platform, "is_device_capability", lambda wanted: wanted == arch)
    config = make_config(BF16)
    config.model_config.is_hybrid = hybrid
    config.kv_transfer_config = mock.Mock(is_kv_transfer_instance=True) if connector else None
    chosen = {}
    for asked in (None, "PLAIT", "TRITON_ATTN"):
        config.compilation_config.static_forward_context.clear()
        chosen[asked] = make_layer(backend=asked, config=config)[0].backend.name
    unasked = "TRITON_ATTN" if reason else "PLAIT"
    assert chosen == {None: unasked, "PLAIT": "PLAIT", "TRITON_ATTN": "TRITON_ATTN"}
    assert not reason or f"An attention layer stays vLLM's: {reason}." in logged.text
    assert "PLAIT_VLLM_ATTENTION" in envs.compile_factors()


@pytest.mark.parametrize(
    ("arch", "head_size", "served"), [(90, 64, True), (90, 80, False), (80, 64, False)]
)
def test_batch_invariant_mode_needs_the_prefill_kernel(
    arch, head_size, served, monkeypatch, request
):
    monkeypatch.setattr(current_platform, "is_device_capability", lambda wanted: wanted == arch)
    request.addfinalizer(lambda: plait.set_batch_invariant(False))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert (make_layer(head_size=head_size)[0].backend.name == "PLAIT") == served
    assert plait.is_batch_invariant() == served


def test_a_spawned_process_can_read_the_choice():
    choice = pickle.dumps(AttentionBackendEnum["PLAIT"])
    run_python(f"import pickle; assert pickle.loads({choice}).name == 'PLAIT'", PLAIT_VLLM="1")


@pytest.mark.parametrize("heads_first", [True, False])
@pytest.mark.parametrize("page", [16, 528])
@pytest.mark.parametrize("cache", ["bf16", "fp8"])
def test_precompile_lists_its_kernels(cache, page, heads_first, monkeypatch):
    calls = vllm_attention_calls(AttentionShape(HEADS, KV_HEADS, HEAD_DIM), "bf16", cache)
    kernels = {kernel for call in calls for kernel in _kernels(call, "list", "sm_90")}
    monkeypatch.setattr(Announcer, "run", lambda _, work, call, *args, **kw: call(*args, **kw))
    seen = watch(monkeypatch, run=True)
    serve(Engine(BF16, cache.replace("bf16", "auto"), page, heads_first))
    assert seen.planned and seen.planned <= seen.listed <= kernels
