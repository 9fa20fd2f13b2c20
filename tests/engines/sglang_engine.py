"""SGLang's layers, pools and back ends, with a stand-in for its scheduler. On a GPU, if any."""

import contextlib
import dataclasses
import itertools
from types import SimpleNamespace

import models
import torch
from sglang.srt.configs.kimi_linear import KimiLinearConfig
from sglang.srt.configs.mamba_utils import (
    KimiLinearCacheParams,
    KimiLinearStateShape,
    Mamba2CacheParams,
    Mamba2StateDType,
    Mamba2StateShape,
)
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.configs.nemotron_h import NemotronHConfig
from sglang.srt.configs.qwen3_next import Qwen3NextConfig
from sglang.srt.layers.attention.hybrid_linear_attn_backend import (
    HybridLinearAttnBackend,
    Mamba2AttnBackend,
)
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.linear.utils import LinearAttnBackends, LinearAttnKernelBackend
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models import kimi_linear, qwen3_5, qwen3_next
from sglang.srt.runtime_context import (
    get_context,
    get_model,
    get_parallel,
    get_server_args,
    get_spec,
)
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch.nn.functional import pad

from harness import F32, HAS_GPU, ints

DEVICE = "cuda" if HAS_GPU else "cpu"
CHUNK, REQUESTS, SLOTS = 64, 20, 24
TRITON = LinearAttnBackends(*[LinearAttnKernelBackend.TRITON] * 3)
LAYERS = [1, 4]  # Two, since the first prepares what both use.


def as_rank(rank, ranks, all_reduce=lambda tensor: tensor):
    group = SimpleNamespace(rank_in_group=rank, world_size=ranks, all_reduce=all_reduce)
    return get_parallel().override(
        tp_size=ranks,
        tp_rank=rank,
        tp_group=group,
        attn_tp_size=ranks,
        attn_tp_rank=rank,
        moe_tp_size=ranks,
        moe_tp_rank=rank,
    )


def server_args(drafts=0, tree=False, **fields):
    return get_context().override_server_args(
        speculative_num_draft_tokens=drafts or None,
        speculative_eagle_topk=1 + tree if drafts else None,
        speculative_num_steps=drafts - 1 if drafts else None,
        _mamba_cache_chunk_size=CHUNK,
        page_size=1,
        **{"max_mamba_cache_size": SLOTS, "max_running_requests": REQUESTS} | fields,
    )


def _config_and_backend(model):
    if isinstance(model, models.Kda):
        return KimiLinearConfig, KDAAttnBackend
    if isinstance(model, models.Mamba2):
        return NemotronHConfig, Mamba2AttnBackend
    return Qwen3NextConfig, GDNAttnBackend


def _cache_params(model, dtype, state_dtype):
    dtypes = Mamba2StateDType(conv=dtype, temporal=state_dtype)
    if isinstance(model, models.Kda):
        shape = KimiLinearStateShape.create(
            tp_world_size=get_parallel().tp_size, num_heads=model.heads, head_dim=model.head_dim
        )
        return KimiLinearCacheParams(shape=shape, layers=LAYERS, dtype=dtypes)
    if isinstance(model, models.Mamba2):
        sizes = model.groups, model.heads, model.head_dim, model.dstate
    else:
        sizes = model.key_heads, model.heads, model.value_dim, model.key_dim
    shape = Mamba2StateShape.create(
        tp_world_size=get_parallel().tp_size,
        intermediate_size=model.width,
        conv_kernel=4,
        **dict(zip(["n_groups", "num_heads", "head_dim", "state_size"], sizes, strict=True)),
    )
    return Mamba2CacheParams(shape=shape, layers=LAYERS, dtype=dtypes)


def _model_config(model, params, **fields):
    family, _ = _config_and_backend(model)
    config = type("Config", (family,), {"mamba2_cache_params": params})()
    vars(config).update(mamba_chunk_size=CHUNK, **fields)
    return SimpleNamespace(
        hf_config=config, hf_text_config=config, linear_attn_registry_result=None, context_len=8,
        attention_arch=AttentionArch.MHA, num_hidden_layers=1 + max(LAYERS), is_draft_model=False,
    )  # fmt: skip


def configurator(runner, **fields):
    """It sizes the pools, and builds them."""
    required = [
        field.name
        for field in dataclasses.fields(KVCacheConfigurator)
        if field.init and field.default is dataclasses.MISSING
    ]
    layer_info = SimpleNamespace(
        start_layer=0, end_layer=1 + max(LAYERS), draft_owns_its_depth=False
    )
    given = {name: vars(runner).get(name) for name in required}
    given |= {
        "model_dtype": runner.dtype,
        "layer_info": layer_info,
        "pp_size": 1,
        "attn_dp_size": 1,
    }
    return KVCacheConfigurator(**given | fields)


def _runner(layers, model_config, dtype):
    runner = ModelRunner.__new__(ModelRunner)
    runner.device, runner.server_args, runner.is_draft_worker = DEVICE, get_server_args(), False
    drafts = get_spec().speculative_num_draft_tokens
    runner.spec_algorithm = SpeculativeAlgorithm.NGRAM if drafts else SpeculativeAlgorithm.NONE
    runner.model, runner.model_config = torch.nn.ModuleList(layers), model_config
    runner.dtype, runner.page_size, runner.pp_group = dtype, 1, SimpleNamespace(world_size=1)
    runner.req_to_token_pool = configurator(runner)._build_req_to_token_pool(max_num_reqs=REQUESTS)
    keys = runner.token_to_kv_pool = MHATokenToKVPool(
        size=8, page_size=1, dtype=F32, head_num=1, head_dim=8, layer_num=1, device=DEVICE,
        enable_memory_saver=False, enable_alt_stream=False,
    )  # fmt: skip
    runner.req_to_token_pool.state.bind_routes(keys.layer_router)
    runner.token_to_kv_pool_allocator = SimpleNamespace(
        page_size=1, get_kvcache=lambda: keys, hands_out_virtual_ids=False, state_id_spaces=dict,
        request_id_spaces=dict,
    )  # fmt: skip
    runner.init_runner_ids()
    return runner


def _layer(model, params, layer_id):
    if isinstance(model, models.Mamba2):
        return MambaMixer2(
            params, models.HIDDEN, True, False, model.groups, model.eps, use_rms_norm=model.normed
        )
    if isinstance(model, models.Kda):
        sizes = {"head_dim": model.head_dim, "num_heads": model.heads, "short_conv_kernel_size": 4}
        return kimi_linear.KimiDeltaAttention(
            layer_id, models.HIDDEN,
            SimpleNamespace(linear_attn_config=sizes, dtype=params.dtype.conv),
            no_kda_lora=not model.low_rank, safe_gate=True, lower_bound=model.lower_bound,
            reduce_results=False,
        )  # fmt: skip
    config = SimpleNamespace(**model.config, model_type="qwen", torch_dtype=params.dtype.conv)
    layer = qwen3_next.Qwen3GatedDeltaNet if model.interleaved else qwen3_5.Qwen3_5GatedDeltaNet
    return layer(config, layer_id)


def weights_of(model):
    """SGLang merges KDA's."""
    if not isinstance(model, models.Kda):
        return model.weights
    w = model.weights
    merged = {
        "A_log": w["A_log"].view(1, 1, -1, 1), "dt_bias": w["dt_bias"],
        "o_norm.weight": w["o_norm"], "o_proj.weight": w["o_proj"],
        "qkv_conv1d.weight": [w[f"{part}_conv1d"] for part in "qkv"],
    }  # fmt: skip
    if not model.low_rank:
        return merged | {"fused_qkvbfg_proj.weight": [w[f"{part}_proj"] for part in "qkvbfg"]}
    return merged | {
        "fused_qkvbfg_a_proj.weight": [w[f"{part}_proj"] for part in (*"qkvb", "f_a", "g_a")],
        "fused_fg_b_proj.weight": [w["f_b_proj"], w["g_b_proj"]],
    }


def on_device(values):
    return torch.as_tensor(values, device=DEVICE)


def links(parents):
    """Each token's first child and next sibling."""
    first_child, next_sibling = [-1] * len(parents), [-1] * len(parents)
    for token in reversed(range(1, len(parents))):
        next_sibling[token], first_child[parents[token]] = first_child[parents[token]], token
    return first_child, next_sibling


def path_to(parents, token):
    return [*path_to(parents, parents[token]), token] if token else [0]


class Engine:
    def __init__(self, model, dtype=F32, state_dtype=F32, **hf_config):
        self.model, self.dtype, self.graph, self.replay = model, dtype, None, None
        self.all_reduce = get_parallel().tp_group.all_reduce  # Qwen leaves that to its caller.
        params = _cache_params(model, dtype, state_dtype)
        with models.default_dtype(dtype), torch.device(DEVICE):
            self.layers = {layer_id: _layer(model, params, layer_id) for layer_id in LAYERS}
        for layer in self.layers.values():
            models.load(layer, weights_of(model))
        config = _model_config(model, params, **hf_config)
        runner = self.runner = _runner(self.layers.values(), config, dtype)
        with get_model().override(linear_attn_backends=TRITON):
            self.backend = _config_and_backend(model)[1](runner)
        self.hybrid = HybridLinearAttnBackend(self.backend, self.backend, full_attn_layers=[])
        self.slot_of = runner.req_to_token_pool.req_index_to_mamba_index_mapping
        self.state_pool = self.backend.state_pool
        self.cache = self.state_pool.mamba_cache
        sides = [t for side in self.state_pool._slot_siblings for t in side.tensors.values()]
        #: Each is [layers, slots, ...].
        self.pools = self.cache.conv[0], self.cache.temporal, *(t.transpose(0, 1) for t in sides)
        for pool in self.pools:  # As an earlier request may leave them. Slot 0 is for padding.
            pool[:, 1:] = torch.nan if pool.is_floating_point() else 99
        self.rows, self.free = itertools.count(1), (1 + torch.randperm(SLOTS)).tolist()
        self.drafts = get_spec().speculative_num_draft_tokens

    def request(self):
        request = models.Request(next(self.rows))
        self.slot_of[request.place] = self.free.pop()
        return request

    def slot(self, request):
        return self.slot_of[[request.place]].long()

    def fork(self, request):
        """A request with the same history, whose slot the caller fills."""
        fork = self.request()
        fork.keep(request.history)
        return fork

    def _batch(self, mode, requests, lengths, padding=0, **fields):
        totals = [len(r) + n for r, n in zip(requests, lengths, strict=True)] + [1] * padding
        tokens = sum(lengths) + padding * (self.drafts if mode.is_target_verify() else 1)
        fields |= {
            "input_ids": torch.zeros(tokens),
            "out_cache_loc": torch.zeros(tokens),
            "req_pool_indices": torch.tensor([r.place for r in requests] + [0] * padding),
            "seq_lens": ints(totals),
        }
        fields |= {name: on_device(t) for name, t in fields.items() if torch.is_tensor(t)}
        return ForwardBatch(
            forward_mode=mode, batch_size=len(totals), seq_lens_cpu=ints(totals),
            seq_lens_sum=sum(totals), **fields,
        )  # fmt: skip

    def forward(self, batch, hidden):
        """Every layer's output for the same input."""
        outputs = []
        with torch.no_grad(), forward_context(ForwardContext(attn_backend=self.hybrid)):
            for layer_id, layer in self.layers.items():
                if isinstance(layer, MambaMixer2):
                    outputs.append(torch.empty_like(hidden))
                    self.backend.forward(layer, hidden, outputs[-1], layer_id, batch, None, True)
                elif isinstance(self.model, models.Kda):
                    outputs.append(self.all_reduce(layer(hidden, None, batch, None)))
                else:
                    outputs.append(self.all_reduce(layer(hidden, batch)))
        return torch.stack(outputs)

    def capture(self, batch_size):
        """Later steps are padded to that size, and replay a graph, or on the CPU its metadata."""
        mode, tokens = (
            (ForwardMode.TARGET_VERIFY, self.drafts) if self.drafts else (ForwardMode.DECODE, 1)
        )
        self.backend.init_cuda_graph_state(batch_size, batch_size * tokens)
        spec_info = self.drafts and SimpleNamespace(
            draft_token_num=tokens, ragged_verify_layout=None
        )
        track = torch.zeros(batch_size, dtype=torch.long)
        batch = self._batch(
            mode, [], [], batch_size, spec_info=spec_info, mamba_track_indices=track,
            mamba_track_mask=track > 0,
        )  # fmt: skip
        self.backend.init_forward_metadata_out_graph(batch, in_capture=True)
        hidden = models.new_tokens(batch_size * tokens).to(DEVICE, self.dtype)
        self.forward(batch, hidden)
        self.graph = batch, self.backend.forward_metadata
        self.replay = self._record(batch, hidden) if HAS_GPU else self._forward_as_in_a_graph

    def _record(self, captured, inputs):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = self.forward(captured, inputs)

        def replay(batch, hidden):
            inputs.copy_(hidden)
            mask = batch.mamba_track_mask
            captured.mamba_track_mask[:] = False if mask is None else mask
            graph.replay()
            return outputs.clone()

        return replay

    def _forward_as_in_a_graph(self, batch, hidden):
        with models.Capturable():
            return self.forward(batch, hidden)

    @contextlib.contextmanager
    def _writing_only(self, requests):
        slots = range(self.cache.temporal.shape[1])
        others = sorted({*slots} - {int(self.slot(request)) for request in requests})
        before = [pool[:, others] for pool in self.pools]
        yield
        for pool, old in zip(self.pools, before, strict=True):
            torch.testing.assert_close(pool[:, others], old, rtol=0, atol=0, equal_nan=True)

    def _run(self, mode, requests, lengths, written, padding=0, **fields):
        """Returns each request's tokens and outputs. Only the `written` requests' slots change."""
        replay = self.graph and mode == self.graph[0].forward_mode
        batch = self._batch(
            mode, requests, lengths, self.graph[0].batch_size - len(requests) if replay else 0,
            **fields,
        )  # fmt: skip
        for name in ("mamba_track_mask", "mamba_track_indices"):
            if (given := fields.get(name)) is not None:
                setattr(batch, name, pad(on_device(given), (0, batch.batch_size - len(requests))))
        hidden = models.new_tokens(len(batch.input_ids) + padding)
        hidden[sum(lengths) :] = torch.nan
        if replay:
            self.backend.init_forward_metadata_out_graph(batch)
            self.backend.forward_metadata = self.graph[1]
        else:
            self.backend.init_forward_metadata(batch)
        with self._writing_only(written):
            outputs = (self.replay if replay else self.forward)(
                batch, hidden.to(DEVICE, self.dtype)
            )
        real = sum(lengths)
        return zip(hidden[:real].split(lengths), outputs[:, :real].split(lengths, 1), strict=True)

    def _advance(self, mode, requests, lengths, tracked, **fields):
        """`tracked` maps a request to how many tokens to cache. Returns a request for each."""
        forks = {request: self.request() for request in tracked}
        if tracked:
            fields["mamba_track_mask"] = torch.tensor([r in tracked for r in requests])
            fields["mamba_track_indices"] = self.slot_of[[forks.get(r, r).place for r in requests]]
        results = self._run(mode, requests, lengths, [*requests, *forks.values()], **fields)
        for request, (tokens, outputs) in zip(requests, results, strict=True):
            request.check(self.model, tokens, outputs)
            request.keep(tokens)
        for request, fork in forks.items():
            fork.keep(request.history[: tracked[request]])
        return list(forks.values())

    def decode(self, *requests, tracked=()):
        tracked = {request: len(request) + 1 for request in tracked}
        return self._advance(ForwardMode.DECODE, requests, [1] * len(requests), tracked)

    def extend(self, work, tracked=None, host_plan=True, padding=0):
        """`work` maps a request to its number of new tokens."""
        tracked, lengths, prefixes = tracked or {}, list(work.values()), [len(r) for r in work]
        # The scheduler marks a depth short of the end by adding 1.
        depths = [
            tracked[r] + (tracked[r] < len(r) + work[r]) if r in tracked else -1 for r in work
        ]
        fields = {"mamba_track_seqlens": torch.tensor(depths)} if tracked else {}
        if tracked and host_plan:
            fields["mamba_track_seqlens_cpu"] = depths
            fields["mamba_prefill_track_mask_cpu"] = [r in tracked for r in work]
        return self._advance(
            ForwardMode.MIXED if 1 in lengths else ForwardMode.EXTEND, list(work), lengths, tracked,
            padding=padding, extend_num_tokens=sum(lengths),
            global_num_token_non_padded_cpu=sum(lengths), extend_seq_lens=ints(lengths),
            extend_seq_lens_cpu=lengths, extend_prefix_lens=ints(prefixes),
            extend_prefix_lens_cpu=prefixes,
            extend_start_loc=ints([0, *itertools.accumulate(lengths[:-1])]), **fields,
        )  # fmt: skip

    def draft(self, work, tracked=None, padding=0):
        """`work` maps a request to its drafts' parents, and the last token that is accepted.

        `tracked` maps a request to the last token that is cached. Returns a function that commits
        all that, and returns a request for each that is tracked.
        """
        children, siblings = on_device([links(tree) for tree, _ in work.values()]).unbind(1)
        spec_info = SimpleNamespace(
            draft_token_num=self.drafts, retrieve_next_token=children,
            retrieve_next_sibling=siblings, ragged_verify_layout=None,
        )  # fmt: skip
        # Each has a slot to be tracked in, which must stay as it is if no token is.
        forks = {request: self.fork(request) for request in work} if tracked else {}
        track = self.slot_of[[fork.place for fork in forks.values()]].long() if tracked else None
        results = self._run(
            ForwardMode.TARGET_VERIFY, list(work), [self.drafts] * len(work), list(work),
            padding, spec_info=spec_info, mamba_track_indices=track,
        )  # fmt: skip
        for (request, (tree, last)), (tokens, outputs) in zip(work.items(), results, strict=True):
            for leaf in set(range(self.drafts)) - set(tree):
                path = path_to(tree, leaf)
                request.check(self.model, tokens[path], outputs[:, path])
            request.keep(tokens[path_to(tree, last)])
            if tracked and request in tracked:
                forks[request].keep(tokens[path_to(tree, tracked[request])])
        slots = self.hybrid.forward_state_slots(len(work), track)
        lasts = on_device([last for _, last in work.values()])
        steps = on_device([tracked.get(request, -1) for request in work]) if tracked else None
        written = [*work, *(forks[request] for request in tracked or ())]

        def commit():
            with self._writing_only(written), models.Capturable():
                self.hybrid.update_mamba_state_after_mtp_verify(
                    lasts, track, steps, self.runner.model, state_slots=slots
                )
            return written[len(work) :]

        return commit

    def verify(self, work, tracked=None):
        return self.draft(work, tracked)()

    def verify_ragged(self, work):
        """`work` maps a request to the length of its chain, and how many tokens are accepted."""
        lengths = [length for length, _ in work.values()]
        offsets = on_device(ints([0, *itertools.accumulate(lengths)]))
        layout = SimpleNamespace(qo_indptr_device=offsets)
        spec_info = SimpleNamespace(draft_token_num=self.drafts, ragged_verify_layout=layout)
        results = self._run(
            ForwardMode.TARGET_VERIFY, list(work), lengths, list(work), 2, spec_info=spec_info,
            ragged_verify_layout=layout,
        )  # fmt: skip
        for (request, (_, kept)), (tokens, outputs) in zip(work.items(), results, strict=True):
            request.check(self.model, tokens, outputs)
            request.keep(tokens[:kept])
        lasts = on_device([kept - 1 for _, kept in work.values()])
        self.hybrid.update_mamba_state_after_mtp_verify(lasts, None, None, self.runner.model)
