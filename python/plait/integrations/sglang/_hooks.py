"""Importing this registers the hooks. A hook has the signature of what it replaces."""

import logging
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from sglang.srt.layers.attention.linear.utils import select_verify_intermediate_state_indices
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, max_speculative_num_draft_tokens
from sglang.srt.utils import is_cpu, is_hip, is_npu, is_xpu

from plait.integrations._serving import DeltaRule, Mamba2, Norm, random_rounding, refuse_options
from plait.integrations.sglang._metadata import checkpoints, parents

_logger = logging.getLogger("sglang.plait")

_MIXER = "layers.attention.mamba.mamba.MambaMixer2"
_MAMBA2 = "layers.attention.hybrid_linear_attn_backend.Mamba2AttnBackend"
_DELTA_RULE = "layers.attention.linear.gdn_backend.GDNAttnBackend"
_Hook = TypeVar("_Hook", bound=Callable[..., Any])


def _hook(target: str, kind: Any = HookType.REPLACE) -> Callable[[_Hook], _Hook]:
    def register(function: _Hook) -> _Hook:
        pkgutil.resolve_name(f"sglang.srt.{target}")  # SGLang would skip a target that it lacks.
        HookRegistry.register(f"sglang.srt.{target}", function, kind)
        return function

    return register


# plait writes each draft's window and state whole, so the pool must have room for those. It does
# not write overlapping windows, or the tuples from which SGLang can rebuild a state.
@_hook("mem_cache.memory_pool.conv_window_dedup_enabled")
@_hook("mem_cache.kv_cache_configurator.KVCacheConfigurator._linear_lossless_verify_enabled")
# That capture goes around forward_extend's metadata.
@_hook(f"{_DELTA_RULE}.supports_prefill_graph_extend")
def _no(*args: Any, **kwargs: Any) -> bool:
    return False


@_hook(f"{_MAMBA2}.__init__", HookType.BEFORE)
@_hook(f"{_DELTA_RULE}.__init__", HookType.BEFORE)
def _check(self: Any, model_runner: Any) -> None:
    config, drafts = get_exec(), max_speculative_num_draft_tokens() or 0
    options = {
        "--enable-linear-replayssm": config.mamba.enable_linear_replayssm,
        "--enable-linear-replayssm-spec": config.mamba.enable_linear_replayssm_spec,
        "--enable-deterministic-inference": config.deterministic.enable_deterministic_inference,
        "--enable-mis": config.features.enable_mis,
        "--enable-nvidia-megakernel": config.kernel.enable_nvidia_megakernel,
        "full CUDA graphs for prefill": check_cuda_graph_backend(Phase.PREFILL, Backend.FULL),
        "a model with gdn_round_beta_to_input_dtype": getattr(
            model_runner.model_config.hf_config, "gdn_round_beta_to_input_dtype", False
        ),
        "a platform other than NVIDIA's": is_cpu() or is_hip() or is_npu() or is_xpu(),
    }
    refuse_options("PLAIT_SGLANG", drafts, options)
    if drafts:
        _logger.info("With plait, the pool keeps a whole state and window for each draft token.")


def _prefill_options(m: Any, resumed: Callable[[], torch.Tensor]) -> dict[str, Any]:
    """Kept on the metadata, which lasts for one prefill, so that only its first layer pays."""
    if not hasattr(m, "plait_options"):
        sequences = len(m.query_start_loc) - 1
        m.plait_options = checkpoints(m) | {
            "query_start_loc": m.query_start_loc,
            "state_batch_indices": m.mamba_cache_indices[:sequences],
            "has_initial_state": resumed()[:sequences],
        }
    return m.plait_options  # type: ignore[no-any-return]


def _verify_options(
    layer: Any, m: Any, cache: Any, slots: torch.Tensor, rows: torch.Tensor, tokens: int
) -> dict[str, Any]:
    tree = m.retrieve_parent_token
    # The first layer links the tree for all, on each run: a graph's capture reuses the metadata of
    # its warm-up, and the tree may not exist yet when that is made.
    if tree is not None and vars(m).setdefault("plait_first_layer", layer) is layer:
        tree.copy_(parents(m.retrieve_next_token, m.retrieve_next_sibling))
    return {
        "state_batch_indices": slots,
        "disable_state_update": True,
        "intermediate_states_buffer": cache.intermediate_ssm,
        "intermediate_conv_windows": cache.intermediate_conv_window[0],
        "intermediate_state_indices": rows[: len(slots)],
        "cache_steps": tokens,
        "retrieve_parent_token": None if tree is None else tree[: len(slots)],
    }


@_hook(f"{_MIXER}.forward")
def _mamba2(
    self: Any,
    *,
    hidden_states: torch.Tensor,
    output: torch.Tensor | None = None,
    layer_cache: Any,
    metadata: Any,
    mup_vector: torch.Tensor | None = None,
    use_triton_causal_conv: bool = False,
    intermediate_state_indices: torch.Tensor | None = None,
) -> tuple[torch.Tensor, None, None]:
    m, norm = metadata, self.norm
    projection, _ = self.in_proj(hidden_states)
    if mup_vector is not None:
        projection = projection * mup_vector
    # A group that is split over ranks needs SGLang's all-reduce.
    fused = norm.use_rms_norm and norm.n_groups % norm.tp_size == 0
    layer = Mamba2(
        _logger, layer_cache.conv[0], layer_cache.temporal, self.conv1d.weight[:, 0],
        self.conv1d.bias, self.activation, self.A, self.D, self.dt_bias,
        Norm(norm.weight, norm.variance_epsilon, norm.group_size) if fused else None,
    )  # fmt: skip
    y = projection.new_empty(len(projection), self.intermediate_size // self.tp_size)
    tokens = m.draft_token_num if m.is_target_verify else 1
    prefills = slice(m.num_prefill_tokens)
    decodes = slice(prefills.stop, prefills.stop + m.num_decodes * tokens)
    slots = m.mamba_cache_indices[m.num_prefills : m.num_prefills + m.num_decodes]
    if m.num_prefills:
        options = _prefill_options(m, lambda: m.mixed_metadata.has_initial_states)
        layer.prefill(projection[prefills], y[prefills], **options)
    if m.num_decodes:
        tensors, options = [projection[decodes], y[decodes]], {"state_batch_indices": slots}
        if m.is_target_verify:
            rows = intermediate_state_indices
            if rows is None:
                rows = torch.arange(len(slots), dtype=slots.dtype, device=slots.device)
            tensors = [tensor.unflatten(0, (-1, tokens)) for tensor in tensors]
            options = _verify_options(self, m, layer_cache, slots, rows, tokens)
        if (config := get_exec().mamba).enable_mamba_cache_stochastic_rounding:
            options |= random_rounding(y, config.mamba_cache_philox_rounds)
        layer.step(*tensors, **options)
    if decodes.stop < len(y):
        y[decodes.stop :] = 0  # Padding goes on through the model, so it must be finite.
    result, _ = self.out_proj(y if fused else norm(y, projection[:, : y.shape[1]]))
    if output is not None:
        output[: len(result)] = result
    return result, None, None  # With no states returned, the back end writes no checkpoints.


def _delta_rule(layer: Any, cache: Any) -> DeltaRule:
    return DeltaRule(
        _logger, cache.conv[0], cache.temporal, layer.conv_weights, layer.bias, layer.activation,
        layer.A_log, layer.dt_bias,
    )  # fmt: skip


@_hook(f"{_DELTA_RULE}.forward_decode")
def _delta_rule_decode(
    self: Any,
    layer: Any,
    forward_batch: Any,
    mixed_qkv: Any,
    a: torch.Tensor,
    b: torch.Tensor,
    **kwargs: Any,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    cache, slots = self.state_layer_cache(layer.layer_id), self.forward_metadata.mamba_cache_indices
    z = None
    if isinstance(mixed_qkv, tuple):  # Qwen3.5 passes its two projections whole, and wants z back.
        qkvz, ba = mixed_qkv
        mixed_qkv, z = qkvz[:, : -layer.v_dim], qkvz[:, -layer.v_dim :]
        b, a = ba.chunk(2, -1)
    out = mixed_qkv.new_empty(1, len(mixed_qkv), layer.num_v_heads, layer.head_v_dim)
    _delta_rule(layer, cache).step(
        mixed_qkv, b, a, out[0].flatten(1), state_batch_indices=slots[: len(mixed_qkv)]
    )
    self._track_mamba_state_decode(
        forward_batch, cache.conv[0], cache.temporal, slots, layer.layer_id
    )
    return out if z is None else (out, z.contiguous().view(out.shape[1:]))


@_hook(f"{_DELTA_RULE}.forward_extend")
def _delta_rule_extend(
    self: Any,
    layer: Any,
    forward_batch: Any,
    mixed_qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    **kwargs: Any,
) -> torch.Tensor:
    m, cache = self.forward_metadata, self.state_layer_cache(layer.layer_id)
    out: torch.Tensor | None = kwargs.get("linear_attn_output")
    if out is None:
        out = mixed_qkv.new_empty(1, len(mixed_qkv), layer.num_v_heads, layer.head_v_dim)
    tensors = mixed_qkv, b, a, out[0].flatten(1)
    if not forward_batch.forward_mode.is_target_verify():
        options = _prefill_options(m, lambda: forward_batch.extend_prefix_lens > 0)
        _delta_rule(layer, cache).prefill(*tensors, **options)
        return out
    tokens = forward_batch.spec_info.draft_token_num
    slots = m.mamba_cache_indices[: len(mixed_qkv) // tokens]
    rows = select_verify_intermediate_state_indices(
        self.verify_intermediate_state_indices, forward_batch.req_pool_indices,
        lambda: slots >= 0, self.req_to_token_pool.size, m.verify_scratch_rows,
    )  # fmt: skip
    _delta_rule(layer, cache).step(
        *(tensor.unflatten(0, (-1, tokens)) for tensor in tensors),
        **_verify_options(layer, m, cache, slots, rows, tokens),
    )
    return out
