"""What every family's layer adds to vLLM's: a page with a log, and plait's layer and pool."""

import dataclasses
import functools
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

import plait
from plait.integrations._engine import Announcer, has_pdl
from plait.integrations.vllm._comparison import compare_with_vllm
from plait.integrations.vllm._layout import PAD_SLOT, Layout
from plait.integrations.vllm._options import choose_layout, is_tested_release, logger

#: The tokens in a chunk of plait's scans.
_CHUNK = 64

#: A layer's inputs and `out`, by their names in plait, with a row for each token.
Tensors = dict[str, torch.Tensor]

announcer = Announcer(logger)
_compared: set[type] = set()


def rows_of(tensors: Tensors, start: int, stop: int) -> Tensors:
    if start == 0 and stop == len(tensors["out"]):
        return tensors
    return {name: tensor[start:stop] for name, tensor in tensors.items()}


def _longest_prompt(metadata: Any) -> int | None:
    """Rounded up. The host has the lengths only as counts of the blocks of vLLM's convolution."""
    if not is_tested_release() or not metadata.nums_dict:
        return None
    block, blocks = next(iter(metadata.nums_dict.items()))
    return int(block * blocks["nums"].numpy().max()) or None


@functools.cache
def _batch_invariant(backend: type) -> type:
    """vLLM refuses the mode for the sake of the back end's kernels, which do not run."""
    supported = {"supports_batch_invariance": classmethod(lambda _: True)}
    return type(f"Plait{backend.__name__}", (backend,), supported)


class BoundCache(tuple[torch.Tensor, ...]):
    """A layer's `kv_cache`. vLLM frees the memory by dropping that, so the pools hang on it."""

    layer: plait.Layer
    pool: plait.Pool
    #: Of the weights that `layer` views.
    addresses: list[int] | None = None
    #: In a KV cache group's first layer, the pool of all its layers.
    group_pool: plait.Pool | None = None


class ServedLayer(MambaBase):
    """A base that comes before one of vLLM's layers."""

    kv_cache: BoundCache
    #: None while vLLM's own code runs the layer.
    plait_layout: Layout | None = None
    #: Whether the model runner tells the pool which drafts to keep.
    plait_accepts = False
    _plait_warm = False

    def plait_weights(self) -> dict[str, torch.Tensor | None]:
        raise NotImplementedError

    def plait_layer(self, weights: dict[str, torch.Tensor | None]) -> plait.Layer:
        raise NotImplementedError

    def use_layout(self, layout: Layout | None) -> None:
        self.plait_layout = layout

    @property
    def has_log(self) -> bool:
        return self.plait_layout is not None and self.plait_layout.logged

    def _take_over(self, rounds_at_random: bool = False) -> None:
        config = self._plait_config = get_current_vllm_config()
        layout = choose_layout(config, self.get_state_dtype()[1], rounds_at_random)
        # What torch.compile traces depends on this. vLLM hashes these into its cache's key.
        traced = f"{plait.__version__} {layout is not None}"
        envs.environment_variables["PLAIT_VLLM"] = lambda: traced
        if layout is None:
            return
        # The weights are not loaded yet, and may lie anywhere.
        blanks = {
            name: weight if weight is None else torch.empty_like(weight, device="cpu")
            for name, weight in self.plait_weights().items()
        }
        blank_layer = self.plait_layer(blanks)
        if layout.logged:
            # Not at the top: only a tested release is sure to have what it imports.
            from plait.integrations.vllm._runner import hook_runner

            hook_runner()
            self._page_bytes = layout.page_bytes(blank_layer)
            self.state_alignment = 16  # Read by vLLM 0.35.
        self.use_layout(layout)

    def get_state_shape(self) -> Any:
        return ((self._page_bytes,),) if self.has_log else super().get_state_shape()

    def get_state_dtype(self) -> Any:
        return (torch.uint8,) if self.has_log else super().get_state_dtype()

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        if not self.has_log:
            return super().get_kv_cache_spec(vllm_config)
        # Not the layer's own, which may describe two states.
        spec = MambaBase.get_kv_cache_spec(self, vllm_config)
        return dataclasses.replace(spec, block_stride_alignment=16)

    def get_attn_backend(self) -> Any:
        if self.plait_layout is None:
            return super().get_attn_backend()
        if envs.VLLM_BATCH_INVARIANT:
            return _batch_invariant(self.mamba_type.get_class())
        # Not Kimi K3's own, whose metadata does not tell the prefills from the decodes.
        return MambaBase.get_attn_backend(self)

    def get_prefill_chunk_alignment(self) -> int:
        if self.plait_layout and envs.VLLM_BATCH_INVARIANT:
            return _CHUNK
        return int(super().get_prefill_chunk_alignment())

    def get_cache_checkpoint_alignment(self) -> Any:
        if self.plait_layout and envs.VLLM_BATCH_INVARIANT:
            return _CHUNK
        return super().get_cache_checkpoint_alignment()

    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        if self.plait_layout and not is_tested_release() and type(self) not in _compared:
            _compared.add(type(self))
            compare_with_vllm(self, self._plait_config, kv_cache.device)
        super().bind_kv_cache(kv_cache)
        self.kv_cache = BoundCache(self.kv_cache)
        self._pdl = has_pdl(kv_cache.device)

    def bound(self) -> BoundCache:
        """`kv_cache`, with a layer that views the present weights. Offloading moves them."""
        cache, weights, layout = self.kv_cache, self.plait_weights(), self.plait_layout
        addresses = [weight.data_ptr() for weight in weights.values() if weight is not None]
        if addresses != cache.addresses:
            assert layout is not None
            cache.layer = self.plait_layer(weights)
            if layout.logged:
                cache.pool = layout.pool_over_pages([cache.layer], cache)
            else:
                conv_state = cache[0] if is_conv_state_dim_first() else cache[0].mT
                cache.pool = layout.pool_over_states(cache.layer, conv_state, cache[1])
            cache.addresses = addresses
        return cache

    def _metadata(self) -> Any:
        """None in a dummy run, such as the one that measures memory before the pages exist."""
        return (get_forward_context().attn_metadata or {}).get(self.prefix)

    def _step(self, tensors: Tensors, slots: torch.Tensor, offsets: torch.Tensor | None) -> None:
        if offsets is not None and not self.plait_accepts:
            raise ValueError(
                "plait's plug-in cannot serve drafts in this model, whose runner does not tell it "
                "which are accepted. Draft none, or unset PLAIT_VLLM."
            )
        cache = self.bound()
        # The kernel before is a projection, and the slots were last written a step ago.
        announcer.run(
            "decode" if offsets is None else "drafts", cache.layer.step, cache.pool,
            state_batch_indices=slots, cu_seqlens=offsets, enable_pdl=self._pdl,
            early_state_load=self._pdl, **tensors,
        )  # fmt: skip

    def _prefill(
        self,
        tensors: Tensors,
        slots: torch.Tensor,
        offsets: torch.Tensor,
        resumed: torch.Tensor,
        checkpoint: Any,
    ) -> None:
        cache, work, options = self.bound(), "prefill", {}
        if checkpoint is not None:  # Its rows may start with those of the decodes.
            work = "prefill with checkpoints"
            options["checkpoint_offsets"] = checkpoint.checkpoint_offsets[-len(slots) :]
            options["checkpoint_indices"] = checkpoint.state_indices[-len(slots) :]
        announcer.run(
            work, cache.layer.prefill, cache.pool, state_batch_indices=slots,
            query_start_loc=offsets, has_initial_state=resumed, enable_pdl=self._pdl,
            max_query_len=_longest_prompt(self._metadata()), **tensors, **options,
        )  # fmt: skip

    def _dummy_run(self, tensors: dict[str, Any]) -> None:
        """The first is the prefill with the largest workspace, so that vLLM leaves room for it."""
        out, layout, config = tensors["out"], self.plait_layout, self._plait_config
        if not self._plait_warm and layout is not None:
            self._plait_warm = True
            layer = self.plait_layer(self.plait_weights())
            sequences = min(len(out), config.scheduler_config.max_num_seqs)
            offsets = torch.arange(sequences + 1, dtype=torch.int32, device=out.device)
            offsets[-1:].fill_(len(out))
            pads = torch.full_like(offsets[1:], PAD_SLOT)
            options: dict[str, Any] = {}
            if config.cache_config.enable_prefix_caching:
                options = {"checkpoint_offsets": torch.zeros_like(pads), "checkpoint_indices": pads}
            layer.prefill(
                layout.new_pool(layer, 2, out.device), state_batch_indices=pads,
                query_start_loc=offsets, has_initial_state=pads.bool(), max_query_len=len(out),
                **tensors, **options,
            )  # fmt: skip
        out.zero_()
