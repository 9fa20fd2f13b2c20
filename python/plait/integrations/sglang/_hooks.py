"""Importing this registers the hooks. After the original, a hook has its target's parameters."""

import contextvars
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from sglang.srt.layers.attention.linear.utils import verify_scratch_source_rows
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import max_speculative_num_draft_tokens

from plait.integrations._engine import refuse_options
from plait.integrations._switch import chosen_state_format
from plait.integrations.sglang._layers import takes_norm
from plait.integrations.sglang._memory import (
    SideStates,
    SlotLayout,
    offloads_weights,
    side_states_of,
    slot_layout,
    unserved_options,
)
from plait.integrations.sglang._stack import stack_of

_CONFIGURATOR = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
_HYBRID = "layers.attention.hybrid_linear_attn_backend.HybridLinearAttnBackend"
_MAMBA2 = "layers.attention.hybrid_linear_attn_backend.Mamba2AttnBackend"
_DELTA_RULE = "layers.attention.linear.gdn_backend.GDNAttnBackend"
_KDA = "layers.attention.linear.kda_backend.KDAAttnBackend"
_Original = Callable[..., Any]
_Hook = TypeVar("_Hook", bound=_Original)

#: Of the pool that the configurator is building. SGLang's own calls in between cannot pass it on.
_layout = contextvars.ContextVar[SlotLayout | None]("layout", default=None)


def _around(target: str) -> Callable[[_Hook], _Hook]:
    def register(function: _Hook) -> _Hook:
        pkgutil.resolve_name(f"sglang.srt.{target}")  # SGLang would skip a target that it lacks.
        HookRegistry.register(f"sglang.srt.{target}", function, HookType.AROUND)
        return function

    return register


# Memory


def _side_states(request_table: Any) -> SideStates | None:
    return side_states_of(getattr(request_table, "mamba_pool", None))


@_around(f"{_CONFIGURATOR}.__post_init__")
def _budget(original: _Original, self: Any) -> None:
    original(self)
    if layout := slot_layout(self):
        params = self.mambaish_config.mamba2_cache_params
        self.extra_mamba_cache_bytes_per_req += layout.extra_bytes(params)
        self.allocate_intermediate_ssm = False  # The log holds the drafts.


@_around(f"{_CONFIGURATOR}._build_req_to_token_pool")
def _build_pools(original: _Original, self: Any, *, max_num_reqs: int) -> Any:
    token = _layout.set(slot_layout(self))
    try:
        return original(self, max_num_reqs=max_num_reqs)
    finally:
        _layout.reset(token)


@_around("mem_cache.memory_pool.MambaPool.__init__")
def _allocate(original: _Original, self: Any, *, cache_params: Any, **options: Any) -> None:
    layout = _layout.get()
    original(
        self, cache_params=layout.cache_params(cache_params) if layout else cache_params, **options
    )
    if layout:
        layout.add_side_states(self)


@_around("layers.attention.attention_registry._check_runner_linear_attn_facts")
def _check_state_dtype(original: _Original, runner: Any) -> None:
    """SGLang wants the dtype for which it chose its own kernels, none of which sees these slots."""
    if not (chosen_state_format() and _side_states(runner.req_to_token_pool)):
        original(runner)


@_around("disaggregation.decode.DecodeTransferQueue._commit_transfer_to_req")
def _received(original: _Original, self: Any, decode_req: Any) -> Any:
    """A peer has written a settled state, beside the log of the slot's last request."""
    if sides := _side_states(self.scheduler.req_to_token_pool):
        sides.reset_slots(decode_req.req.kv.mamba_pool_idx.view(-1))
    return original(self, decode_req)


# Back ends


@_around(f"{_MAMBA2}.__init__")
@_around(f"{_DELTA_RULE}.__init__")
def _start(original: _Original, self: Any, model_runner: Any) -> None:
    options = unserved_options(model_runner.model_config)
    refuse_options("PLAIT_SGLANG", max_speculative_num_draft_tokens() or 0, options)
    original(self, model_runner)
    self.plait = stack_of(self, model_runner)


@_around(f"{_KDA}.__init__")
def _start_kda(original: _Original, self: Any, model_runner: Any) -> None:
    original(self, model_runner)
    self.plait = stack_of(self, model_runner)
    if self.plait is not None:
        # With it, SGLang's drafts start from copies that its prefill made.
        self.accept_count = None


@_around(f"{_DELTA_RULE}.supports_prefill_graph_extend")
@_around(f"{_KDA}.supports_prefill_graph_extend")
def _captures_prefill(original: _Original, self: Any) -> bool:
    """That capture goes around forward_extend's metadata."""
    return self.plait is None and original(self)


@_around(f"{_DELTA_RULE}.prewarm_flashinfer_extend")
def _prewarm(original: _Original, self: Any, model: Any) -> None:
    if self.plait is None:
        original(self, model)


@_around("layers.attention.mamba.mamba2_precompile.sweep_mamba2_prefill")
@_around("layers.attention.mamba.mamba2_precompile.sweep_mamba2_prefill_conv")
def _precompile(original: _Original, **options: Any) -> Any:
    """At start-up, SGLang would compile and tune prefill kernels that plait's replace."""
    return original(**options) if offloads_weights() else 0


@_around(f"{_HYBRID}.update_mamba_state_after_mtp_verify")
def _accept(
    original: _Original,
    self: Any,
    last_correct_step_indices: torch.Tensor,
    mamba_track_indices: torch.Tensor | None,
    mamba_steps_to_track: torch.Tensor | None,
    model: Any,
    req_pool_indices: torch.Tensor | None = None,
    state_slots: Any = None,
) -> None:
    last, steps = last_correct_step_indices, mamba_steps_to_track
    stack = getattr(self.linear_attn_backend, "plait", None)
    if stack is None or not stack.has_log:
        original(self, last, mamba_track_indices, steps, model, req_pool_indices, state_slots)
        return
    count = len(last)
    if state_slots is None:
        state_slots = self.forward_state_slots(count, mamba_track_indices)
    slots = state_slots.working[:count]
    track = None if mamba_track_indices is None else state_slots.track[:count]
    stack.accept(slots, last, None if track is None else (track, steps))
    # Some models keep other states in the same slots.
    rows = verify_scratch_source_rows(
        by_request_unit=False, state_slots=state_slots, request_rows=req_pool_indices,
        num_requests=count,
    )  # fmt: skip
    self._update_ple_state_after_mtp_verify(slots, last, track, steps, rows)


def _takes(backend: Any, forward_batch: Any) -> bool:
    """Without a log, no draft could be rejected."""
    stack = backend.plait
    return stack is not None and (
        stack.has_log or not forward_batch.forward_mode.is_target_verify()
    )


def _decode(
    backend: Any,
    layer_id: int,
    forward_batch: Any,
    rows: slice,
    projection: torch.Tensor,
    **tensors: torch.Tensor,
) -> None:
    m, stack, mask = backend.forward_metadata, backend.plait, forward_batch.mamba_track_mask
    stack.decode(layer_id, m.mamba_cache_indices[rows], projection, **tensors)
    if mask is not None and layer_id == stack.last:
        stack.track(m.mamba_cache_indices[rows], mask[rows], m.mamba_track_indices[rows])


@_around(f"{_MAMBA2}.forward")
def _mamba2(
    original: _Original,
    self: Any,
    mixer: Any,
    hidden_states: torch.Tensor,
    output: torch.Tensor | None,
    layer_id: int,
    forward_batch: Any,
    mup_vector: torch.Tensor | None = None,
    use_triton_causal_conv: bool = False,
) -> Any:
    if not _takes(self, forward_batch):
        return original(
            self, mixer, hidden_states, output, layer_id, forward_batch, mup_vector,
            use_triton_causal_conv,
        )  # fmt: skip
    self.state_layer(layer_id)  # Waits for slots that the host's cache is loading.
    m, stack = self.forward_metadata, self.plait
    projection, _ = mixer.in_proj(hidden_states)
    if mup_vector is not None:
        projection = projection * mup_vector
    y = projection.new_empty(len(projection), mixer.intermediate_size // mixer.tp_size)
    tokens = m.draft_token_num if m.is_target_verify else 1
    prefills = slice(m.num_prefill_tokens)
    steps = slice(prefills.stop, prefills.stop + m.num_decodes * tokens)
    rows = slice(m.num_prefills, m.num_prefills + m.num_decodes)
    if m.num_prefills:
        stack.prefill(
            layer_id, m, forward_batch.extend_seq_lens_cpu,
            lambda: m.mixed_metadata.has_initial_states, projection[prefills], out=y[prefills],
        )  # fmt: skip
    if m.num_decodes and m.is_target_verify:
        slots = m.mamba_cache_indices[rows]
        stack.verify(layer_id, m, slots, tokens, projection=projection[steps], out=y[steps])
    elif m.num_decodes:
        _decode(self, layer_id, forward_batch, rows, projection[steps], out=y[steps])
    if steps.stop < len(y):
        y[steps.stop :] = 0  # Padding goes on through the model, so it must be finite.
    if not takes_norm(mixer):
        y = mixer.norm(y, projection[:, : y.shape[1]])
    result, _ = mixer.out_proj(y)
    if output is not None:
        output[: len(result)] = result
    return result


def _gates(layer: Any, b: torch.Tensor, a: torch.Tensor) -> dict[str, torch.Tensor]:
    """KDA's models add axes for the heads, or for a batch of one."""
    return {"b": b.reshape(-1, layer.num_v_heads), "a": a.reshape(-1, layer.dt_bias.numel())}


@_around(f"{_DELTA_RULE}.forward_decode")
@_around(f"{_KDA}.forward_decode")
def _delta_rule_decode(
    original: _Original,
    self: Any,
    layer: Any,
    forward_batch: Any,
    mixed_qkv: Any,
    a: torch.Tensor,
    b: torch.Tensor,
    **kwargs: Any,
) -> Any:
    if not _takes(self, forward_batch):
        return original(self, layer, forward_batch, mixed_qkv, a, b, **kwargs)
    self.state_layer(layer.layer_id)
    if isinstance(mixed_qkv, tuple):  # Qwen3.5 passes its two projections whole, and wants z back.
        qkvz, ba = mixed_qkv
        mixed_qkv, z, gates = qkvz[:, : -layer.v_dim], qkvz[:, -layer.v_dim :], {"ba": ba}
    else:
        z, gates = None, _gates(layer, b, a)
    out = mixed_qkv.new_empty(1, len(mixed_qkv), layer.num_v_heads, layer.head_v_dim)
    rows = slice(len(mixed_qkv))
    _decode(self, layer.layer_id, forward_batch, rows, mixed_qkv, **gates, out=out[0].flatten(1))
    return out if z is None else (out, z.contiguous().view(out.shape[1:]))


@_around(f"{_DELTA_RULE}.forward_extend")
@_around(f"{_KDA}.forward_extend")
def _delta_rule_extend(
    original: _Original,
    self: Any,
    layer: Any,
    forward_batch: Any,
    mixed_qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    **kwargs: Any,
) -> Any:
    if not _takes(self, forward_batch):
        return original(self, layer, forward_batch, mixed_qkv, a, b, **kwargs)
    self.state_layer(layer.layer_id)
    m, out = self.forward_metadata, kwargs.get("linear_attn_output")
    if out is None:
        out = mixed_qkv.new_empty(1, len(mixed_qkv), layer.num_v_heads, layer.head_v_dim)
    tensors = {"projection": mixed_qkv, **_gates(layer, b, a), "out": out[0].flatten(1)}
    if not forward_batch.forward_mode.is_target_verify():
        self.plait.prefill(
            layer.layer_id, m, forward_batch.extend_seq_lens_cpu,
            lambda: forward_batch.extend_prefix_lens > 0, **tensors,
        )  # fmt: skip
    elif forward_batch.ragged_verify_layout is not None:
        self.plait.verify_ragged(layer.layer_id, m, **tensors)
    else:
        tokens = forward_batch.spec_info.draft_token_num
        sequences = min(len(mixed_qkv) // tokens, len(m.query_start_loc) - 1)
        if sequences * tokens < len(mixed_qkv):  # A mixture of experts may pad the rows.
            out[:, sequences * tokens :] = 0
            tensors = {name: tensor[: sequences * tokens] for name, tensor in tensors.items()}
        self.plait.verify(layer.layer_id, m, m.mamba_cache_indices[:sequences], tokens, **tensors)
    return out
