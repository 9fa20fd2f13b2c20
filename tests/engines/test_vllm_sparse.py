"""Qwen4's attention layer in vLLM, against transformers' in float64 on each request's history."""

import vllm_on_cpu  # noqa: F401

# isort: split
import inspect
import itertools
from unittest import mock

import models
import pytest
import test_vllm_models
import torch
import transformers
import vllm_fixtures
from transformers.models.qwen4_exp import modeling_qwen4_exp as stock
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm_engine import make_config

from harness import BF16, ints
from listing import watch
from plait._caller_layers import sparse_calls
from plait._precompile import _kernels
from plait.integrations._engine import Announcer
from plait.integrations.vllm.measure import check
from plait.models.shapes import SparseShape

_plug_in, logged = vllm_fixtures._plug_in, vllm_fixtures.logged

#: With many index heads, no two runs tie at a score of 0.
SHAPE = SparseShape(4, 2, 128, index_heads=16, index_dim=128, run_length=4, top_k=3)
PAGE, PAGES, MOST_TOKENS = 16, 25, 128
#: Of a token, by the cache's dtype. One wrong run of three is off by over 0.5.
TOLERANCE = {"auto": 0.03, "fp8": 0.15}


def text_config(**changes):
    sizes = {
        "num_attention_heads": SHAPE.heads, "num_key_value_heads": SHAPE.kv_heads,
        "head_dim": SHAPE.head_dim, "indexer_n_heads": SHAPE.index_heads, "indexer_kv_heads": 1,
        "indexer_head_dim": SHAPE.index_dim, "indexer_compress_ratio": SHAPE.run_length,
        "indexer_budget": SHAPE.top_k * SHAPE.run_length,
    }  # fmt: skip
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    return transformers.Qwen4ExpTextConfig(
        hidden_size=models.HIDDEN, rope_parameters=rope, max_position_embeddings=256,
        attn_implementation="sdpa", **sizes | changes,
    )  # fmt: skip


def make_layer(cache="auto", **changes):
    from vllm.models.qwen4_exp.nvidia.model import Qwen4ExpQSAAttention

    config, text = make_config(BF16, drafts=3), text_config(**changes)
    vars(config.model_config).update(
        hf_text_config=text, hf_config=text, uses_mrope=False, multimodal_config=None,
        architecture="Qwen4MoeForConditionalGeneration", max_model_len=MOST_TOKENS,
        get_num_attention_heads=lambda _: SHAPE.heads,
    )  # fmt: skip
    vars(config.speculative_config).update(parallel_drafting=False, target_model_config=None)
    config.cache_config.cache_dtype, config.cache_config.block_size = cache, PAGE
    runs = torch.empty(MOST_TOKENS, text.indexer_budget // SHAPE.run_length, dtype=torch.int32)
    with set_current_vllm_config(config), models.default_dtype(BF16):
        layer = Qwen4ExpQSAAttention(
            vllm_config=config, config=text, layer_id=0, topk_indices_buffer=runs,
            prefix="model.layers.0.self_attn",
        )  # fmt: skip
    return layer, config


def as_on_a_gpu(layer):
    """Triton's interpreter runs the kernel that writes the caches, but cannot multiply in bf16."""
    layer.use_fused_qsa_prepare = True
    layer.rotary_emb.cos_sin_cache = layer.rotary_emb.cos_sin_cache.float()


class Engine:
    """Pages are shuffled, and hold NaN until they are written."""

    def __init__(self, cache="auto"):
        self.layer, self.config = layer, config = make_layer(cache)
        as_on_a_gpu(layer)
        self.stock = stock.Qwen4ExpTextAttention(layer.config, 0).eval()
        for name, weight in self.stock.named_parameters():
            weight.data = (torch.randn_like(weight) * (0.3 if "norm" in name else 0.1)).to(BF16)
        self.stock.q_norm.weight.data -= 0.6  # Large logits would multiply fp8's roundings.
        parts = {f"{part}_proj.weight": part for part in "qkv"}
        weights = []
        for name, weight in self.stock.state_dict().items():
            if name in parts:
                name, weight.shard_id = "qkv_proj.weight", parts[name]
            weights.append((name, weight))
        layer.load_weights(weights)
        layer._k_scale.fill_(0.5 if cache == "fp8" else 1)
        layer._v_scale.fill_(0.25 if cache == "fp8" else 1)
        layer.process_weights_after_loading()
        self.stock.double()

        self.owners = config.compilation_config.static_forward_context
        self.builders, self.tables = {}, {}
        for name, owner in self.owners.items():
            spec = owner.get_kv_cache_config(config).spec
            width = spec.head_size * (1 + (owner is layer))
            pages = torch.empty(PAGES, spec.num_states, spec.num_kv_heads, width, dtype=spec.dtype)
            pages.view(torch.uint8).fill_(255)
            owner.bind_kv_cache(pages.transpose(1, 2))
            with set_current_vllm_config(config):
                builder = owner.get_attn_backend().get_builder_cls()
                self.builders[name] = builder(spec, [name], config, torch.device("cpu"))
            self.tables[name] = 1 + torch.randperm(PAGES - 1, dtype=torch.int32).view(3, -1)
        self.history = [models.new_tokens(0)] * 3

    def _metadata(self, work, places):
        """A request and a row of padding follow."""
        lengths = [*work.values(), 0]
        offsets, found = ints([0, *itertools.accumulate(lengths)]), {}
        for name, table in self.tables.items():
            pages = [
                table[r][p // PAGE] * PAGE + p % PAGE for r, p in zip(work, places, strict=True)
            ]
            common = CommonAttentionMetadata(
                query_start_loc=offsets, query_start_loc_cpu=offsets,
                seq_lens=ints([len(self.history[request]) for request in work] + [0]),
                num_reqs=len(lengths), num_actual_tokens=sum(lengths) + 1,
                max_query_len=max(lengths), max_seq_len=MOST_TOKENS,
                block_table_tensor=torch.cat([table[[*work]], 0 * table[:1]]),
                slot_mapping=torch.cat([*pages, torch.tensor([-1])]),
            )  # fmt: skip
            found[name] = self.builders[name].build(0, common)
        return found

    def _expected(self, history, served):
        """Roundings decide among runs that score within 3%, so there it follows `served`."""
        select = stock.select_compression_indices

        def following(scores, *args, **kwargs):
            bonus = torch.ones(len(served), scores.shape[-1] + 1).scatter(
                1, served.long() + 1, 1.03
            )
            reused = self.layer.indexer.skip_topk
            scores[0, -len(served) - reused :] *= bonus[:, 1:]
            return select(scores, *args, **kwargs).roll(int(reused), 1)

        positions = torch.arange(len(history) + 1)[None]
        rotary = stock.Qwen4ExpTextRotaryEmbedding(self.layer.config)
        with mock.patch.object(stock, "select_compression_indices", following), torch.no_grad():
            angles = rotary(history, positions[None, :, :-1].expand(3, -1, -1))
            return self.stock(history[None], angles, positions)[0][0, -len(served) :]

    def step(self, work, rejected=0):
        """`work` maps a request to its new tokens."""
        lengths, places = [*work.values()], []
        hidden = models.new_tokens(sum(lengths) + 1)
        for request, new in zip(work, hidden[:-1].split(lengths), strict=True):
            places.append(len(self.history[request]) + torch.arange(len(new)))
            self.history[request] = torch.cat([self.history[request], new])
        with torch.inference_mode(), set_forward_context(self._metadata(work, places), self.config):
            out = self.layer(torch.cat([*places, torch.tensor([0])]), hidden.to(BF16))
        assert not out[-1].any()
        runs = self.layer.topk_indices_buffer[: sum(lengths)].split(lengths)
        for request, ours, served in zip(work, out[:-1].split(lengths), runs, strict=True):
            expected = self._expected(self.history[request], served)
            errors = (ours - expected).norm(dim=-1) / expected.norm(dim=-1)
            assert errors.max() < TOLERANCE[self.layer.kv_cache_dtype], errors
            self.history[request] = self.history[request][: -rejected or None]


@pytest.mark.parametrize("cache", TOLERANCE)
def test_prompts_decodes_and_drafts_past_the_budget(cache, logged):
    engine = Engine(cache)
    engine.step({1: 1, 0: 29})
    engine.step({0: 1, 1: 1, 2: 22})
    engine.step({2: 4, 0: 4, 1: 4}, rejected=2)
    engine.step({0: 1, 1: 1, 2: 1})
    assert "takes selection" in logged.text and "takes sparse attention" in logged.text


def test_a_draft_models_later_steps_attend_to_what_its_first_did():
    engine = Engine()
    engine.layer.topk_positions_buffer = torch.empty(MOST_TOKENS, dtype=torch.long)
    engine.step({0: 21})
    engine.step({0: 1})
    engine.layer.indexer.skip_topk = True
    engine.step({0: 1})


class NoExperts(torch.nn.Module):
    """vLLM's need a GPU."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, hidden):
        return torch.zeros_like(hidden)

    def load_weights(self, weights):
        return [name for name, _ in weights]


def test_a_whole_model(tmp_path, monkeypatch):
    from vllm.models.qwen4_exp.nvidia import model as vllms

    monkeypatch.setattr(vllms, "Qwen4ExpSparseMoeBlock", NoExperts)
    monkeypatch.setattr(vllms, "get_fused_shared_expert_layers", lambda *_, **__: {})
    monkeypatch.setattr(vllms.Qwen4ExpForCausalLM, "set_moe_parameters", lambda *_: None)
    config = text_config(
        architectures=["Qwen4ExpForCausalLM"], vocab_size=64, num_hidden_layers=2, hc_count=2,
        full_attention_interval=2, linear_num_key_heads=2, linear_num_value_heads=4,
        linear_key_head_dim=16, linear_value_head_dim=16, output_gate_type="sigmoid", hc_lowrank=16,
        num_experts=1, num_experts_per_tok=1, initializer_range=0.2,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
    for name, weight in model.named_parameters():
        weight.data *= ".mlp." not in name
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(parallel_state, "_TP", None)  # The engine makes its own.
    options = {"dtype": "bfloat16", "max_num_batched_tokens": 32}
    with test_vllm_models.started(str(tmp_path), **options) as llm:
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
        as_on_a_gpu(layers["model.layers.1.self_attn.attn"])
        answers = check._answers(llm, [torch.randint(64, [n]).tolist() for n in (37, 21)], 6)
    reference, medians = check._reference(str(tmp_path), {}), []
    for budget in (config.indexer_budget, MOST_TOKENS):
        reference.model.layers[1].self_attn.indexer.token_budget = budget
        gaps = [gap for answer in answers for gap in check._gaps(reference, answer)]
        medians.append(torch.tensor(gaps).median())  # A rounding can change a token's selection.
    assert medians[0] < 0.1 * medians[1], "it is no nearer to sparse attention than to dense"


@pytest.mark.parametrize(
    ("options", "patched", "reason"),
    [
        ({"indexer_n_heads": 65}, {}, "heads 65"),
        ({}, {"_target": lambda: "sm_100"}, "on sm_90 only, and this GPU is sm_100"),
        ({}, {"release": "0.37.0"}, "plait serves those of vLLM 0.36.0, not 0.37.0"),
    ],
)
def test_a_layer_that_plait_cannot_serve_stays_vllms(options, patched, reason, logged, monkeypatch):
    from plait.integrations.vllm import _sparse

    for name, value in patched.items():
        monkeypatch.setattr(_sparse, name, value)
    layer, _ = make_layer(**options)
    assert "forward" not in vars(layer.impl) | vars(layer.indexer)
    assert "The sparse attention layers stay vLLM's: " in logged.text and reason in logged.text


def test_the_stand_in_has_vllms_parameters():
    impl = make_layer()[0].impl
    _, *theirs = inspect.signature(type(impl).forward).parameters
    assert [*inspect.signature(impl.forward).parameters] == theirs


@pytest.mark.parametrize("cache", TOLERANCE)
def test_precompile_lists_what_the_layer_can_need(cache, monkeypatch):
    calls = sparse_calls("vllm", SHAPE, "bf16", "fp8" if cache == "fp8" else "bf16")
    kernels = {kernel for call in calls for kernel in _kernels(call, "list", "sm_90")}
    engine = Engine(cache)
    monkeypatch.setattr(Announcer, "run", lambda _, work, call, *args, **kw: call(*args, **kw))
    seen = watch(monkeypatch, run=True)
    engine.step({0: 5})
    engine.layer.topk_positions_buffer = torch.empty(MOST_TOKENS, dtype=torch.long)
    engine.step({0: 1})
    assert seen.planned and seen.planned <= seen.listed <= kernels
