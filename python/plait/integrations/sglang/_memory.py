"""Adds plait's logs and scales to SGLang's slots, where SGLang then moves them with the states."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.runtime_context import (
    get_disagg,
    get_exec,
    get_memory,
    max_speculative_num_draft_tokens,
)
from sglang.srt.utils import is_cpu, is_hip, is_npu, is_xpu

import plait
from plait.compat._shared import STEP_TOKENS
from plait.integrations._engine import name_of
from plait.integrations._switch import chosen_state_format
from plait.integrations.sglang._layers import is_kda, layer_of, recurrent_modules


def unserved_options(model_config: Any) -> dict[str, object]:
    """Whether each of those is set."""
    config = get_exec()
    return {
        "--enable-linear-replayssm": config.mamba.enable_linear_replayssm,
        "--enable-linear-replayssm-spec": config.mamba.enable_linear_replayssm_spec,
        "--enable-deterministic-inference": config.deterministic.enable_deterministic_inference,
        "--enable-mis": config.features.enable_mis,
        "--enable-nvidia-megakernel": config.kernel.enable_nvidia_megakernel,
        "full CUDA graphs for prefill": check_cuda_graph_backend(Phase.PREFILL, Backend.FULL),
        "a model with gdn_round_beta_to_input_dtype": getattr(
            model_config.hf_config, "gdn_round_beta_to_input_dtype", False
        ),
        "a platform other than NVIDIA's": is_cpu() or is_hip() or is_npu() or is_xpu(),
    }


def offloads_weights() -> bool:
    offload = get_exec().offload
    return bool(offload.cpu_offload_gb > 0 or offload.offload_group_size > 0)


def reason_for_no_layers(model_config: Any, modules: int, layers_with_state: int) -> str | None:
    """Why layers of a kind that plait knows must stay SGLang's, if they must."""
    if is_kda(model_config):  # These must still start, as with releases that took no KDA layer.
        options = unserved_options(model_config)
        tokens = max_speculative_num_draft_tokens() or 0
        options[f"KDA and over {STEP_TOKENS} tokens in a step"] = tokens > STEP_TOKENS
        if reason := next((name for name, given in options.items() if given), None):
            return reason
    if offloads_weights():
        return "offloaded weights"  # A layer keeps their addresses, which change at each pass.
    return None if modules == layers_with_state else "states of several kinds"


def reason_for_no_log(model_config: Any, layer_ids: list[int], stages: int) -> str | None:
    """Most of these read or write a slot's state and window, and pass over its side states.

    Every rank finds the same, as it must for all to size their pools alike.
    """
    config, memory, disagg = get_exec(), get_memory(), get_disagg()
    decodes_only = disagg.disaggregation_mode == "decode"
    spans = (get_pp_indices(model_config.num_hidden_layers, i, stages) for i in range(stages))
    reasons = {
        "--enable-unified-memory": memory.enable_unified_memory,
        "--enable-int8-mamba-checkpoint": config.mamba.enable_int8_mamba_checkpoint,
        "--hicache-storage-backend": memory.hicache_storage_backend,
        "--enable-unified-cache-external-linker": memory.enable_unified_cache_external_linker,
        "--enable-lmcache": memory.enable_lmcache,
        "--enable-flexkv": memory.enable_flexkv,
        "--radix-cache-backend": memory.radix_cache_backend,
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        "--disaggregation-mode prefill": disagg.disaggregation_mode == "prefill",
        "--enable-hierarchical-cache on a decode server": (
            decodes_only and memory.enable_hierarchical_cache
        ),
        "--enable-paged-experts on a decode server": (
            decodes_only and config.moe.enable_paged_experts
        ),
        "drafts in a model without attention": (  # Its back end is never told what was accepted.
            model_config.attention_arch == AttentionArch.SSM and max_speculative_num_draft_tokens()
        ),
        "a pipeline stage that has no recurrent layer": not all(
            any(start <= layer_id < end for layer_id in layer_ids) for start, end in spans
        ),
    }
    return next((name for name, given in reasons.items() if given), None)


@dataclasses.dataclass
class SideStates:
    """SGLang's `SlotIndexedState`. Each tensor is ``[slots, layers, ...]``."""

    state_format: str
    max_tokens: int
    #: By the name of a pool's list.
    tensors: dict[str, torch.Tensor]

    def reset_slots(self, indices: torch.Tensor) -> None:
        for tensor in self.tensors.values():
            tensor.index_fill_(0, indices.long(), 0)

    def copy_slots(self, src_index: torch.Tensor, dst_index: torch.Tensor) -> None:
        for tensor in self.tensors.values():
            tensor[dst_index] = tensor[src_index]

    def get_cpu_slots(self, indices: torch.Tensor) -> list[torch.Tensor]:
        return [tensor[indices].to("cpu", non_blocking=True) for tensor in self.tensors.values()]

    def load_cpu_slots(self, data: list[torch.Tensor], indices: torch.Tensor) -> None:
        for tensor, saved in zip(self.tensors.values(), data, strict=True):
            tensor[indices] = saved.to(tensor.device, non_blocking=True)

    def iter_transfer_state_entries(self) -> Iterator[tuple[str, torch.Tensor, None, int]]:
        """For the host's cache, and for a graph's step that is run again.

        A decode server would also ask its peers for these. They send settled states alone, so
        that they may have other ranks, or no plait.
        """
        if get_disagg().disaggregation_mode != "decode":
            for name, tensor in self.tensors.items():
                yield f"plait_{name}", tensor, None, 0


@dataclasses.dataclass
class SlotLayout:
    """What a slot with a log holds, before SGLang decides how many fit."""

    state_format: str
    max_tokens: int
    #: Of one layer and no slots, for its shapes and dtypes.
    sample: plait.Pool

    @property
    def state_dtype(self) -> torch.dtype:
        """SGLang keeps its shape of a state, so it holds two byte planes as int16."""
        return torch.int16 if self.state_format == "byte_planes" else self.sample.states[0].dtype

    def extra_bytes(self, params: Any) -> int:
        """What a slot needs beyond SGLang's own count. A smaller format makes it negative."""
        lists = self.sample.states + self.sample.logs + self.sample.state_scales
        ours = sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in lists)
        theirs = torch.Size(params.shape.temporal).numel() * params.dtype.temporal.itemsize
        return int((ours - theirs) * len(params.layers))

    def cache_params(self, params: Any) -> Any:
        dtypes = dataclasses.replace(params.dtype, temporal=self.state_dtype)
        return dataclasses.replace(params, dtype=dtypes)

    def add_side_states(self, state_pool: Any) -> None:
        layers, slots = state_pool.mamba_cache.temporal.shape[:2]
        with state_pool.memory_saver_adapter.region(GPU_MEMORY_TYPE_KV_CACHE):
            tensors = {
                name: sample.new_zeros(slots, layers, *sample.shape[1:])
                for name in ("logs", "state_scales")
                for sample in getattr(self.sample, name)
            }
        state_pool.plait_sides = SideStates(self.state_format, self.max_tokens, tensors)
        state_pool.register_slot_state(state_pool.plait_sides)
        state_pool.mem_usage += sum(tensor.nbytes for tensor in tensors.values()) / 2**30


def side_states_of(state_pool: Any) -> SideStates | None:
    return getattr(state_pool, "plait_sides", None)


def slot_layout(configurator: Any) -> SlotLayout | None:
    """None if the slots stay as SGLang has them."""
    model_config = configurator.model_config
    if configurator.is_draft_worker or configurator.mambaish_config is None:
        return None
    if not (modules := recurrent_modules(configurator.model, model_config)):
        return None
    params = configurator.mambaish_config.mamba2_cache_params
    own_layers = len(configurator._get_mamba_layer_ids_for_req_pool())
    reason = reason_for_no_layers(model_config, len(modules), own_layers) or reason_for_no_log(
        model_config, params.layers, configurator.pp_size
    )
    engines = name_of(params.dtype.temporal)
    state_format = chosen_state_format() or engines
    if state_format != engines and (reason or get_disagg().disaggregation_mode == "decode"):
        raise ValueError(
            f"PLAIT_STATE_FORMAT is {state_format}, but with "
            f"{reason or '--disaggregation-mode decode'} the states must stay SGLang's {engines}. "
            "Unset it; --mamba-ssm-dtype chooses among the float formats."
        )
    if reason:
        return None
    # More drafts than a step takes are refused, by name, when the back end starts.
    max_tokens = min(max_speculative_num_draft_tokens() or 1, STEP_TOKENS)
    layer = layer_of(modules[0], model_config, configurator.model_dtype)
    sample = plait.Pool([layer], 0, state_format=state_format, max_tokens=max_tokens)
    return SlotLayout(state_format, max_tokens, sample)
