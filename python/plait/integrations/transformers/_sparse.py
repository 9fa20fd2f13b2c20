"""The forward of Qwen4's attention, in which an indexer picks each query's runs of tokens."""

import sys
import warnings
from typing import Any

import torch

import plait
from plait.integrations._engine import name_of
from plait.integrations.transformers._layer import bypass_obstacle
from plait.integrations.transformers._sparse_calls import Texts, blank_calls, pages_of_one_token
from plait.models.shapes import SparseShape


class SparseLayer:
    """Stands in for a module's forward. Projections, norms and the cache stay transformers'."""

    def __init__(self, module: torch.nn.Module, hub_kernels: bool = False) -> None:
        self.module: Any = module
        self.hub_kernels = hub_kernels

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        attention_mask: Any = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> Any:
        """`attention_mask` has the number of real tokens before each place."""
        m, cache = self.module, kwargs.pop("past_key_values", cache)
        if reason := self.obstacle() or self._obstacle_in_call(hidden_states, kwargs):
            if not torch.compiler.is_compiling():
                warnings.warn(f"plait leaves a layer to transformers while {reason}", stacklevel=2)
            stock = type(m).forward
            return stock(m, hidden_states, position_embeddings, attention_mask, cache, **kwargs)

        rotate = sys.modules[type(m).__module__].apply_rotary_pos_emb
        q, gate = m.q_proj(hidden_states).unflatten(-1, (-1, 2, m.head_dim)).unbind(-2)
        k, v = (p(hidden_states).unflatten(-1, (-1, m.head_dim)) for p in (m.k_proj, m.v_proj))
        q, k = rotate(m.q_norm(q), m.k_norm(k), *position_embeddings, unsqueeze_dim=2)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.update(k, v, m.layer_idx, kwargs=kwargs)
        index_q, pooled = self._index(hidden_states, position_embeddings, attention_mask, cache)

        run_length, top_k = self._runs()
        texts = Texts(attention_mask, kwargs.get("cu_seq_lens_q"), k, q.shape[1], run_length)
        runs = plait.select_runs(
            texts.queries(index_q), *texts.pooled_pages(pooled), top_k=top_k, **texts.batch
        )
        out = plait.sparse_attention(
            texts.queries(q), pages_of_one_token(k), pages_of_one_token(v), texts.token_table,
            runs=runs, gate=texts.queries(gate), softmax_scale=m.scaling, **texts.batch,
        )  # fmt: skip
        return m.o_proj(out.view(*q.shape[:2], -1)), None

    def _index(
        self, hidden_states: torch.Tensor, angles: Any, counts: torch.Tensor, cache: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The indexer's queries, and the pooled key of every run so far."""
        indexer, layer_idx = self.module.indexer, self.module.layer_idx
        family, run_length = sys.modules[type(indexer).__module__], indexer.compress_ratio
        heads = indexer.index_qk_proj(hidden_states).unflatten(-1, (-1, indexer.index_head_dim))
        q = indexer.q_layernorm(heads[:, :, :-1])
        q = family.apply_rotary_pos_emb(q, None, *angles, unsqueeze_dim=2)

        # A run is turned by its first token's angles, so the cache keeps those with each key.
        parts = heads[:, :, -1], *(each.expand(len(heads), -1, -1) for each in angles)
        unfinished = None if cache is None else cache.get_compression_tail(layer_idx)
        runs, unfinished = family.prepare_compression_groups(
            torch.cat(parts, -1), counts, run_length, unfinished
        )
        keys, cos, sin = runs.split([part.shape[-1] for part in parts], -1)
        pooled = indexer.k_layernorm(keys.float().mean(2).to(heads.dtype))
        pooled = family.apply_rotary_pos_emb(pooled[:, None], None, cos[:, :, 0], sin[:, :, 0])[
            :, 0
        ]
        if cache is not None:
            pooled = cache.update_compressed_states(
                pooled, layer_idx, counts, heads.shape[1], run_length, tail=unfinished, groups=runs
            )
        return q, pooled

    def _runs(self) -> tuple[int, int]:
        indexer = self.module.indexer
        return indexer.compress_ratio, indexer.token_budget // indexer.compress_ratio

    def obstacle(self) -> str | None:
        m = self.module
        if (dtype := m.q_norm.weight.dtype) not in (torch.bfloat16, torch.float16):
            return f"its weights are {name_of(dtype)}; sparse attention takes bfloat16 or float16"
        if (attention := m.config._attn_implementation) not in ("sdpa", "eager"):
            return f"its attention is {attention}, which plait would not call"
        if type(m.indexer).__module__ != type(m).__module__:
            return f"its indexer is a {type(m.indexer).__name__}; expected the family's own"
        return bypass_obstacle(m, ("indexer",), self.hub_kernels)

    def _obstacle_in_call(self, hidden_states: torch.Tensor, kwargs: dict[str, Any]) -> str | None:
        m, device = self.module, hidden_states.device.type
        if kwargs.get("output_attentions", m.config.output_attentions):
            return "output_attentions is set"
        if m.training and m.attention_dropout:
            return "it drops out attention weights"
        if torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (hidden_states, *m.parameters())
        ):
            return "gradients are on"
        dtypes = {hidden_states.dtype, m.q_norm.weight.dtype}
        if torch.is_autocast_enabled(device):
            dtypes.add(torch.get_autocast_dtype(device))
        return "its input, its weights and autocast differ in dtype" if len(dtypes) > 1 else None

    def check(self, target: str | None = None) -> tuple[str, ...]:
        """Raises what plait would say to this layer's calls, or returns their plans' notes."""
        if reason := self.obstacle():
            raise ValueError(reason)
        m, weight = self.module, self.module.q_norm.weight
        if weight.device.type not in ("cpu", "cuda"):
            raise ValueError(f"its weights are on {weight.device}; expected the CPU or a CUDA GPU")
        shape = SparseShape(
            m.config.num_attention_heads, m.config.num_key_value_heads, m.head_dim,
            m.indexer.index_n_heads, m.indexer.index_head_dim, *self._runs(),
        )  # fmt: skip
        plans = [
            plait.explain(call.func, *call.args, target=target, **call.keywords)
            for call in blank_calls(shape, weight.dtype, weight.device)
        ]
        return tuple(f"in sparse attention, {note}" for plan in plans for note in plan.notes)
