"""plait's paged attention as one of vLLM's back ends. It plans nothing on the host."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)

import plait
from plait.integrations._engine import has_pdl
from plait.integrations.vllm._layout import attention_cache
from plait.integrations.vllm._served import announcer


@dataclasses.dataclass
class Metadata:
    """The runner's own buffers, so a graph's replay sees each batch. vLLM reads these names."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor


class MetadataBuilder(AttentionMetadataBuilder[Metadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """vLLM declares its own abstract."""
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        m = common_attn_metadata
        if m.causal is not True:
            raise ValueError(
                "plait's attention is causal, and this model's is not. Choose another "
                "--attention-backend."
            )
        rows = len(m.query_start_loc) - 1
        return Metadata(
            m.num_actual_tokens, max(m.max_query_len, 1), m.query_start_loc, m.seq_lens[:rows],
            m.block_table_tensor[:rows],
        )  # fmt: skip

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Nothing is derived from the buffers."""


class Attention(AttentionImpl[Metadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self._window, self._soft_cap = sliding_window, logits_soft_cap or None
        self._pdl: bool | None = None
        if envs.VLLM_BATCH_INVARIANT:  # The model may have no recurrent layer to do this.
            plait.set_batch_invariant(True)

    def _cache(self, layer: Any, kv_cache: torch.Tensor) -> dict[str, Any]:
        if self._pdl is None:
            self._pdl = has_pdl(kv_cache.device)
        cache = attention_cache(kv_cache, layer._k_scale, layer._v_scale)
        return cache | {"enable_pdl": self._pdl}

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        tokens = min(len(key), len(slot_mapping))  # A graph may pad either.
        announcer.run(
            "cache writes", plait.append_kv, key[:tokens], value[:tokens],
            slot_mapping=slot_mapping[:tokens], **self._cache(layer, kv_cache),
        )  # fmt: skip

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """vLLM passes the output's scales only to a back end that asks for them."""
        m = attn_metadata
        if m is None:
            return output.zero_()
        announcer.run(
            "attention", plait.paged_attention, query[: m.num_actual_tokens],
            page_table=m.block_table, seq_lens=m.seq_lens, cu_seqlens=m.query_start_loc,
            max_query_len=m.max_query_len, softmax_scale=self.scale,
            q_scale=layer._q_scale if query.itemsize == 1 else 1.0, sinks=self.sinks,
            sliding_window=self._window, soft_cap=self._soft_cap,
            out=output[: m.num_actual_tokens], **self._cache(layer, kv_cache),
        )  # fmt: skip
        return output


class Backend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "PLAIT"

    @staticmethod
    def get_impl_cls() -> type:
        return Attention

    @staticmethod
    def get_builder_cls() -> type:
        return MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, 257, 8))

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and dtype != getattr(torch, kv_cache_dtype):
            return f"a {kv_cache_dtype} cache with {dtype} queries not supported"
        return None
