"""What vLLM's options and release leave to plait: everything, no log, or nothing."""

from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform

import plait
from plait.integrations._engine import name_of, refuse_options
from plait.integrations._switch import chosen_state_format, installed_release
from plait.integrations.vllm import _RELEASES
from plait.integrations.vllm._layout import Layout

# vLLM's handlers serve only loggers under its own name.
logger = init_logger("vllm.plait")
release = installed_release("vllm")


def is_tested_release() -> bool:
    return release in _RELEASES


def is_other_platform() -> bool:
    platform = current_platform
    return bool(platform.is_rocm() or platform.is_xpu() or platform.is_cpu())


def why_untested() -> str:
    return f"plait was tested with vLLM {' and '.join(_RELEASES)}, not {release}"


def leave_kda_to_vllm(reason: str) -> None:
    """What stops other models leaves these running, as with releases that took no KDA layer."""
    if state_format := chosen_state_format():
        raise ValueError(
            f"PLAIT_STATE_FORMAT is {state_format!r}, but the KDA layers must stay vLLM's. {reason}"
        )
    logger.warning_once("The KDA layers stay vLLM's. %s", reason)


def _why_no_log(config: Any) -> str | None:
    if not is_tested_release():
        # Comparing a layer cannot show how a model runner copies pages and accepts drafts.
        return why_untested()
    connector = getattr(config.kv_transfer_config, "kv_connector", None)
    if connector == "OffloadingConnector":
        tiers = config.kv_transfer_config.kv_connector_extra_config.get("spec_name")
        if tiers in (None, "CPUOffloadingSpec"):
            return None
    # Those two copy whole pages, to this server's own memory.
    if connector in (None, "SimpleCPUOffloadConnector"):
        return None
    return f"{connector} passes on states in vLLM's own format"


def _honour_batch_invariance(config: Any, state_format: str, max_tokens: int) -> None:
    # Where the batch decides on a prompt's cuts, they must fall between the scan's chunks, and
    # the state must not be rounded there.
    cut = (
        config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching
    )
    aligned = hasattr(MambaBase, "get_prefill_chunk_alignment")
    cuts = "VLLM_BATCH_INVARIANT with chunked prefill or prefix caching"
    refused = {
        "VLLM_BATCH_INVARIANT with drafts": max_tokens > 1,
        f"{cuts} on vLLM {release}": cut and not aligned,
        f"{cuts}, and states in {state_format} instead of float32": cut
        and state_format != "float32",
    }
    refuse_options("PLAIT_VLLM", max_tokens, refused)
    plait.set_batch_invariant(True)


def choose_layout(config: Any, state_dtype: torch.dtype, rounds_at_random: bool) -> Layout | None:
    """None if the layer must stay vLLM's. Raises for what cannot be served at all."""
    max_tokens = 1 + config.num_speculative_tokens
    engines_format = name_of(state_dtype)
    refused = {
        "--use-replayssm": config.cache_config.use_replayssm,
        f"--mamba-ssm-cache-dtype {engines_format}": state_dtype.itemsize == 1,
        "a platform other than NVIDIA's": is_other_platform(),
    }
    refuse_options("PLAIT_VLLM", max_tokens, refused)
    state_format = chosen_state_format() or engines_format

    if reason := _why_no_log(config):
        if state_format != engines_format:
            raise ValueError(
                f"PLAIT_STATE_FORMAT is {state_format!r}, but the states must stay vLLM's, in "
                f"{engines_format}: {reason}. Unset it."
            )
        if max_tokens > 1:
            logger.warning_once(
                "plait leaves every layer to vLLM, because drafts need its log, and %s.", reason
            )
            return None
        logger.warning_once("plait runs without its log, and so gains less, because %s.", reason)
    if envs.VLLM_BATCH_INVARIANT:
        _honour_batch_invariance(config, state_format, max_tokens)
    rounds = 0
    if rounds_at_random and state_format not in ("float32", "byte_planes"):
        rounds = config.mamba_config.stochastic_rounding_philox_rounds or 10
    return Layout(state_format, max_tokens, reason is None, rounds)
