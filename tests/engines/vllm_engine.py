"""One of vLLM's layers, its pages and its metadata builder, with a stand-in for the scheduler."""

import vllm_on_cpu  # noqa: F401

# isort: split
import contextlib
import itertools
from types import SimpleNamespace

import models
import torch
import vllm_kda
from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.utils.math_utils import round_up
from vllm.v1.attention.backend import CommonAttentionMetadata

from harness import F32, ints

NAME = "model.layers.0.mixer"
BLOCK, PAGES = 64, 96


def make_config(dtype, drafts=0, prefix_caching=False, graphs=False):
    config = VllmConfig()
    config.model_config = SimpleNamespace(
        dtype=dtype, hf_text_config=None, get_mamba_chunk_size=lambda: 32, is_moe=False
    )
    if drafts:
        config.speculative_config = SimpleNamespace(
            num_speculative_tokens=drafts,
            enable_adaptive_verification=False,
            max_num_new_slots_for_drafting=0,
            prefill_skip_draft_verification=False,
        )
    cache = config.cache_config
    cache.enable_prefix_caching, cache.mamba_ssm_cache_dtype = prefix_caching, "float32"
    cache.mamba_block_size = cache.hash_block_size = cache.cache_hit_alignment_tokens = BLOCK
    compilation = config.compilation_config
    compilation.custom_ops = ["none"]
    compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY if graphs else CUDAGraphMode.NONE
    compilation.max_cudagraph_capture_size = 32
    return config


def make_layer(model, config):
    with set_current_vllm_config(config), models.default_dtype(config.model_config.dtype):
        if isinstance(model, models.Mamba2):
            return MambaMixer2(
                models.HIDDEN, model.dstate, 4, model.width, True, False, model.groups, model.heads,
                model.head_dim, model.eps, use_rms_norm=model.normed,
                model_config=config.model_config, cache_config=config.cache_config, prefix=NAME,
            )  # fmt: skip
        if isinstance(model, models.Kda):
            return vllm_kda.make_layer(model, config, NAME)
        if model.beta_scale == 2:
            return OlmoHybridGatedDeltaNetAttention(SimpleNamespace(**model.config), config, NAME)
        return QwenGatedDeltaNetAttention(
            SimpleNamespace(**model.config), config, NAME, model.interleaved
        )


class Engine:
    def __init__(self, model, config, spare=20):
        """Pages have `spare` bytes of padding, and only the alignment that the layer asks for."""
        self.model, self.config, self.dtype = model, config, config.model_config.dtype
        self.layer, weights = make_layer(model, config), dict(model.weights)
        if isinstance(self.layer, OlmoHybridGatedDeltaNetAttention):
            for name, half in zip("ba", weights.pop("in_proj_ba.weight").chunk(2), strict=True):
                weights[f"in_proj_ba.{name}_proj.weight"] = half
        if isinstance(model, models.Kda):
            weights = vllm_kda.weights_of(model)
        models.load(self.layer, weights)
        if isinstance(model, models.DeltaRule):
            self.layer._checkpoint_alignment = 64  # As the layer's constructor decides on a GPU.
        self.layer.plait_accepts = True
        spec = self.layer.get_kv_cache_config(config).spec
        size = round_up(spec.page_size_bytes + spare, spec.block_stride_alignment or 1)
        self.pages = torch.full((PAGES, 1, 1, size), -1, dtype=torch.int8)
        self.layer.bind_kv_cache(self.pages)  # Those bytes are NaN in every dtype.
        with set_current_vllm_config(config):
            builder = self.layer.get_attn_backend().get_builder_cls()
            self.builder = builder(spec, [NAME], config, torch.device("cpu"))
        self.drafts = config.num_speculative_tokens
        self.free = (1 + torch.randperm(PAGES - 1)).tolist()
        self.decoding, self.mode = set(), models.Capturable()
        self.offsets, self.graph = torch.zeros(33, dtype=torch.int32), None

    def request(self, cached=None, tokens=0):
        """A new request, or one that found that many tokens of another in the prefix cache."""
        request = models.Request([self.free.pop() for _ in range(4)])
        if cached:
            request.place[: tokens // BLOCK] = cached.place[: tokens // BLOCK]
            request.keep(cached.history[:tokens])
        return request

    def _column(self, tokens):
        return (tokens - 1) // BLOCK if self.config.cache_config.enable_prefix_caching else 0

    def _common(self, requests, lengths, padding):
        totals = [len(r) + n for r, n in zip(requests, lengths, strict=True)] + [0] * padding
        offsets = ints([0, *itertools.accumulate(lengths + [0] * padding)])
        table = [r.place for r in requests] + [[0] * len(requests[0].place)] * padding
        tokens = len(totals) * (1 + self.drafts) if padding else sum(lengths)
        return CommonAttentionMetadata(
            query_start_loc=self.offsets[: len(offsets)].copy_(offsets),
            query_start_loc_cpu=offsets,
            seq_lens=ints(totals),
            seq_lens_cpu_upper_bound=ints(totals),
            num_reqs=len(totals),
            num_actual_tokens=tokens,
            max_query_len=max(lengths),
            max_seq_len=max(totals),
            block_table_tensor=ints(table),
            slot_mapping=None,
            is_prefilling=torch.tensor(
                [r not in self.decoding for r in requests] + [False] * padding
            ),
        )

    @staticmethod
    def _checkpoints(work):
        """As the scheduler plans them. In vLLM 0.35 the builder does."""
        planned = {}
        for row, (request, length, *kept) in enumerate(work):
            end = (len(request) + length - 1) // BLOCK * BLOCK
            if not kept and len(request) % BLOCK == 0 and end > len(request):
                planned[row] = end - len(request), request.place[end // BLOCK - 1]
        return planned

    def forward(self, metadata, hidden, mode=None):
        context = set_forward_context(metadata and {NAME: metadata}, self.config)
        with torch.inference_mode(), context, mode or contextlib.nullcontext():
            if isinstance(self.model, models.Kda):
                return vllm_kda.forward(self.layer, self.model, hidden.to(self.dtype))
            return self.layer(hidden.to(self.dtype))

    def capture(self, batch):
        """Later steps are padded to `batch`, and see this metadata, as a graph's replays do."""
        dummies = [models.Request([0] * 4) for _ in range(batch)]
        self.decoding.update(dummies)
        common = self._common(dummies, [1 + self.drafts] * batch, 0)
        self.graph = batch, self.builder.build_for_cudagraph_capture(common)
        self.forward(self.graph[1], models.new_tokens(common.num_actual_tokens))

    def step(self, *work):
        """Each of `work` is (request, tokens), or for drafts (request, tokens, accepted)."""
        requests, lengths = [item[0] for item in work], [item[1] for item in work]
        padding = self.graph[0] - len(work) if self.graph else 0
        self.decoding.update(
            request for request, n, *kept in work if kept or n == 1 <= len(request)
        )
        for request, length in zip(requests, lengths, strict=True):
            before, after = self._column(len(request)), self._column(len(request) + length)
            if len(request) and before != after:  # The runner moves a state to its next block.
                self.pages[request.place[after]] = self.pages[request.place[before]]
        common, options = self._common(requests, lengths, padding), {}
        if self.drafts:
            drafted = [n - 1 if kept else -1 for _, n, *kept in work] + [-1] * padding
            options = {
                "num_accepted_tokens": ints([1] * len(drafted)),
                "num_decode_draft_tokens_cpu": ints(drafted),
            }
        if hasattr(common, "mamba_prefill_checkpoints"):
            common.mamba_prefill_checkpoints = self._checkpoints(work)
        metadata = self.builder.build(0, common, **options)
        # A piecewise graph adds rows that the metadata does not count.
        hidden = models.new_tokens(common.num_actual_tokens + (0 if self.graph else 3))
        hidden[sum(lengths) :] = torch.nan
        before = self.pages.clone()
        outputs = self.forward(self.graph[1] if self.graph else metadata, hidden, self.mode)

        others = sorted(set(range(PAGES)) - {page for r in requests for page in r.place})
        assert torch.equal(self.pages[others], before[others])
        pieces = (tensor[: sum(lengths)].split(lengths) for tensor in (hidden, outputs))
        for (request, length, *kept), tokens, output in zip(work, *pieces, strict=True):
            request.check(self.model, tokens, output)
            if kept:
                slot = request.place[self._column(len(request) + length)]
                self.layer.bound().pool.accept(ints([slot]), ints(kept))
            request.keep(tokens[: kept[0] if kept else length])


def make_engine(model, dtype=F32, **options):
    return Engine(model, make_config(dtype, **options))


def be_rank(rank, ranks, all_reduce=None):
    parallel_state._TP = SimpleNamespace(
        rank_in_group=rank, world_size=ranks, all_reduce=all_reduce
    )
