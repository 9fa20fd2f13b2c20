"""Makes vLLM's model runner size, copy and accept into pages that hold a log.

vLLM has no extension point for these, so they are wrapped. A model without such pages is served as
before.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.model_executor.layers.mamba import abstract
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.models import ModelRegistry
from vllm.platforms.interface import Platform
from vllm.v1.attention.backends import gdn_attn, mamba_attn
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.model_states import mamba_hybrid

from plait.integrations._engine import refuse_options
from plait.integrations.vllm._drafts import Acceptor


def _has_log(layer: Any) -> bool:
    return bool(getattr(layer, "has_log", False))


def _recurrent_layers(config: Any) -> list[Any]:
    layers = config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if isinstance(layer, abstract.MambaBase)]


def _any_log(config: Any) -> bool:
    return any(map(_has_log, _recurrent_layers(config)))


def _align_block_size(original: Callable[..., None], cls: type, config: Any, backend: Any) -> None:
    """vLLM asks the model's class for the size of a page, and that knows of no log."""
    if not _any_log(config):
        return original(cls, config, backend)
    specs = [
        MambaSpec(
            shapes=tuple(each.get_state_shape()), dtypes=each.get_state_dtype(), block_size=-1
        )
        for each in _recurrent_layers(config)
    ]
    model = config.model_config
    model_class, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
    with mock.patch.object(
        model_class, "get_mamba_specs_from_config", lambda _: specs, create=True
    ):
        return original(cls, config, backend)


def _speculative_blocks(original: Callable[[Any], int], config: Any) -> int:
    """Drafts lie in the log. vLLM has one count for all of a model's recurrent layers."""
    blocks = original(config)
    if not blocks or not _any_log(config):
        return blocks
    # A short convolution keeps its drafts in its own page too.
    others = {
        f"drafts in a model that also has {type(layer).__name__} layers": True
        for layer in _recurrent_layers(config)
        if not _has_log(layer) and layer.mamba_type != MambaAttentionBackendEnum.SHORT_CONV
    }
    refuse_options("PLAIT_VLLM", 1, dict(others))
    return 0


def _copy_functions(original: Callable[..., Any], spec: Any, layer: Any, by_type: Any) -> Any:
    return (get_temporal_copy_spec,) if _has_log(layer) else original(spec, layer, by_type)


def _validate_copy_functions(original: Callable[..., None], groups: Any, by_type: Any) -> None:
    original({spec: ids for spec, ids in groups.items() if spec.dtypes != (torch.uint8,)}, by_type)


def _initialize(original: Callable[..., None], state: Any, caches: Any, tables: Any) -> None:
    original(state, caches, tables)
    config = state.vllm_config
    state.plait_acceptor = None
    if not config.num_speculative_tokens or not _any_log(config):
        return
    layers = config.compilation_config.static_forward_context
    groups = {
        index: members
        for index, group in enumerate(caches.kv_cache_groups)
        if (members := [layers[name] for name in group.layer_names if _has_log(layers.get(name))])
    }
    state.plait_acceptor = Acceptor(groups, tables, state.device)
    if state.prefix_caching:
        # As for its own replay, vLLM then moves a page on to the next block as it is, and leaves
        # to us the block boundaries that fall among drafts.
        state._mamba_ctx.replayssm = SimpleNamespace(reset_new_slots=lambda **_: None)


def _postprocess(
    original: Callable[..., None],
    state: Any,
    idx_mapping: torch.Tensor,
    num_sampled: torch.Tensor | int,
    num_computed_tokens: torch.Tensor | None = None,
) -> None:
    original(state, idx_mapping, num_sampled, num_computed_tokens)
    acceptor = getattr(state, "plait_acceptor", None)
    # An integer comes from a pipeline stage that has yet to hear what was sampled.
    if acceptor is None or isinstance(num_sampled, int) or len(idx_mapping) == 0:
        return
    if state.prefix_caching:
        columns, block_size = state._mamba_state_idx_gpu, state._mamba_ctx.block_size
        acceptor.accept(idx_mapping, num_sampled, num_computed_tokens, columns, block_size)
    else:
        acceptor.accept(idx_mapping, num_sampled)


def _around(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped


@functools.cache
def hook_runner() -> None:
    align = Platform._align_hybrid_block_size.__func__
    Platform._align_hybrid_block_size = classmethod(_around(_align_block_size, align))
    for owner, name, wrapper in [
        (abstract, "get_mamba_num_speculative_blocks", _speculative_blocks),
        (gdn_attn, "get_mamba_num_speculative_blocks", _speculative_blocks),
        (mamba_attn, "get_mamba_num_speculative_blocks", _speculative_blocks),
        (mamba_utils, "_get_mamba_gpu_state_copy_funcs", _copy_functions),
        (mamba_hybrid, "validate_mamba_state_copy_funcs", _validate_copy_functions),
        (mamba_hybrid.MambaHybridModelState, "initialize_kv_cache", _initialize),
        (mamba_hybrid.MambaHybridModelState, "postprocess_state", _postprocess),
    ]:
        setattr(owner, name, _around(wrapper, getattr(owner, name)))  # type: ignore[arg-type]
