"""Runs the selection and the attention of vLLM's Qwen4 layers. The caches' writes stay vLLM's.

vLLM has no extension point for these layers, so they are changed as they are built.
"""

import contextvars
import dataclasses
import functools
import importlib
from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

import plait
from plait.integrations._engine import has_pdl
from plait.integrations.vllm._layout import attention_cache
from plait.integrations.vllm._options import logger, release
from plait.integrations.vllm._served import announcer
from plait.integrations.vllm._sparse_calls import batch_of, blank_calls
from plait.models.shapes import SparseShape

#: Its layers pass runs from the indexer to the attention. Those of 0.35 pass tokens.
_RELEASE = "0.36.0"
_PACKAGE = "vllm.models.qwen4_exp.nvidia"
_LAYER = "Qwen4ExpQSAAttention"

#: The layer whose indexer is running, which calls a function of a module to select.
_selecting = contextvars.ContextVar["SparseLayer | None"]("selecting", default=None)


class SparseLayer:
    """Stands in for the forwards of a layer's indexer and of its `impl`."""

    def __init__(self, layer: Any) -> None:
        self.layer, indexer = layer, layer.indexer
        self._pdl: bool | None = None
        self._vllms_indexer, self._vllms_metadata = indexer.forward, indexer._metadata
        indexer.forward, indexer._metadata = self._index, self._metadata_as_prefills
        layer.impl.forward = self._attend

    def _metadata_as_prefills(self) -> Any:
        """With no decodes, the indexer selects for the whole batch in one call."""
        if (found := self._vllms_metadata()) is None:
            return None
        return found[0], dataclasses.replace(found[1], num_decodes=0, num_decode_tokens=0)

    def _index(self, *args: Any, **kwargs: Any) -> Any:
        token = _selecting.set(self)
        try:
            return self._vllms_indexer(*args, **kwargs)
        finally:
            _selecting.reset(token)

    def _options(self, table: torch.Tensor) -> dict[str, Any]:
        indexer = self.layer.indexer
        if self._pdl is None:
            self._pdl = has_pdl(table.device)
        batch = batch_of(self._vllms_metadata()[1], table)
        return batch | {"run_length": indexer.compress_ratio, "enable_pdl": self._pdl}

    def select(
        self, q: torch.Tensor, keys: torch.Tensor, table: torch.Tensor, out: torch.Tensor
    ) -> None:
        announcer.run(
            "selection", plait.select_runs, q, keys.squeeze(2), top_k=out.shape[1], out=out,
            **self._options(table),
        )  # fmt: skip

    def _attend(
        self,
        layer: Any,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        *,
        token_to_req: torch.Tensor,
        use_prefill_config: bool,
        output_gate: torch.Tensor,
        block_indices: torch.Tensor,
        positions: torch.Tensor,
    ) -> torch.Tensor:
        tokens = attn_metadata.num_actual_tokens
        # A draft model's later steps attend from where its first one selected.
        drafting = layer.topk_positions_buffer is not None
        announcer.run(
            "sparse attention", plait.sparse_attention, query[:tokens], runs=block_indices,
            gate=output_gate[:tokens].view_as(output[:tokens]), out=output[:tokens],
            positions=positions if drafting else None, softmax_scale=layer.impl.scale,
            **attention_cache(kv_cache, layer._k_scale, layer._v_scale),
            **self._options(attn_metadata.block_table),
        )  # fmt: skip
        return output


def _target() -> str | None:
    if not torch.cuda.is_available():
        return None
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def _obstacle(layer: Any) -> str | None:
    if type(layer).__module__ != f"{_PACKAGE}.qsa":
        return "the platform is not NVIDIA's"
    if release != _RELEASE:
        return f"plait serves those of vLLM {_RELEASE}, not {release}"
    if layer.impl.is_nvfp4:
        return "plait reads no NVFP4 cache"
    if layer.index_group is not None:
        return "HiSparse keeps their cache on the host"
    if (target := _target()) not in (None, "sm_90"):
        return f"plait's were timed against them on sm_90 only, and this GPU is {target}"
    indexer = layer.indexer
    shape = SparseShape(
        layer.num_heads, layer.num_kv_heads, layer.head_dim, indexer.index_n_heads,
        indexer.index_head_dim, indexer.compress_ratio, indexer.block_topk,
    )  # fmt: skip
    try:
        for call in blank_calls(shape, layer.q_dtype, indexer.indexer_dtype):
            plait.explain(call.func, *call.args, target=target, **call.keywords)
    except (TypeError, ValueError) as refusal:
        return str(refusal)
    return None


@functools.cache
def _hook_selection() -> None:
    module: Any = importlib.import_module(f"{_PACKAGE}.ops.qsa_indexer")
    vllms = module.qsa_select_paged_prefill

    @functools.wraps(vllms)
    def select(*args: Any, **kwargs: Any) -> None:
        if layer := _selecting.get():
            q, keys, table, *_, out, _longest, _backend = args
            layer.select(q, keys, table, out)
        else:
            vllms(*args, **kwargs)

    module.qsa_select_paged_prefill = select


def _hook_class(cls: Any) -> None:
    vllms = cls.__init__

    @functools.wraps(vllms)
    def init(layer: Any, *args: Any, **kwargs: Any) -> None:
        vllms(layer, *args, **kwargs)
        if reason := _obstacle(layer):
            logger.warning_once("The sparse attention layers stay vLLM's: %s.", reason)
        else:
            _hook_selection()
            layer.plait_sparse = SparseLayer(layer)

    cls.__init__ = init


def watch_for_sparse_layers() -> None:
    """To name their class, every server would have to import their whole model."""

    def on_subclass(cls: type, /, **options: Any) -> None:
        super(AttentionLayerBase, cls).__init_subclass__(**options)
        if cls.__name__ == _LAYER:
            _hook_class(cls)

    AttentionLayerBase.__init_subclass__ = classmethod(on_subclass)
    for cls in AttentionLayerBase.__subclasses__():
        if cls.__name__ == _LAYER:
            _hook_class(cls)
