"""Registers the attention back end, and leaves to vLLM's own choice each layer it cannot serve."""

import contextvars
import functools
import inspect
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from plait.integrations.vllm._options import is_other_platform, logger

_MOST_HEADS_IN_A_GROUP = 64
#: Of Hopper's prefill kernel, the only one whose bits do not depend on where a prompt is cut.
_INVARIANT_HEAD_SIZES = (64, 128, 192, 256)

#: What the selector is not told of the layer that asks it. A plain `Attention` sets them.
_layers_reasons = contextvars.ContextVar[tuple[str, ...]](
    "reasons", default=("layers of this class not supported",)
)


def _is_hopper() -> bool:
    return bool(current_platform.is_device_capability(90))


def _reasons(arguments: dict[str, Any]) -> tuple[str, ...]:
    group = arguments["num_heads"] // (arguments["num_kv_heads"] or arguments["num_heads"])
    head_size_v = arguments["head_size_v"]
    invariant = _is_hopper() and arguments["head_size"] in _INVARIANT_HEAD_SIZES
    unsupported = {
        "batch invariance at this head size or on this card": envs.VLLM_BATCH_INVARIANT
        and not invariant,
        "ALiBi": arguments["alibi_slopes"] is not None or arguments["use_alibi_sqrt"],
        "values of another size than keys": head_size_v not in (None, arguments["head_size"]),
        f"over {_MOST_HEADS_IN_A_GROUP} query heads to a KV head": group > _MOST_HEADS_IN_A_GROUP,
    } | {name: name != "sinks" for name in arguments["extra_impl_args"]}
    return tuple(f"{name} not supported" for name, given in unsupported.items() if given)


def _reasons_unasked(selector_config: Any) -> list[str]:
    """Where it could serve, but does only if `--attention-backend` names it."""
    reasons = {
        "the model is not a hybrid": not get_current_vllm_config().model_config.is_hybrid,
        "plait's is tuned for Hopper only": not _is_hopper(),
        "a KV connector's other side may have vLLM's": selector_config.use_kv_connector,
    }
    return [reason for reason, holds in reasons.items() if holds]


def _unpickled() -> Any:
    """A process that vLLM spawns reads its config before it loads its plug-ins."""
    load_general_plugins()
    return AttentionBackendEnum["PLAIT"]


def register_attention() -> None:
    register_backend("PLAIT", "plait.integrations.vllm._attention.Backend")
    AttentionBackendEnum["PLAIT"].__reduce_ex__ = lambda _: (_unpickled, ())
    vllms_init, vllms_choice = Attention.__init__, selector._cached_get_attn_backend

    @functools.wraps(vllms_init)
    def init(layer: Any, *args: Any, **kwargs: Any) -> None:
        if type(layer) is not Attention:
            return vllms_init(layer, *args, **kwargs)  # type: ignore[no-any-return]
        bound = inspect.signature(vllms_init).bind(layer, *args, **kwargs)
        bound.apply_defaults()
        token = _layers_reasons.set(_reasons(bound.arguments))
        try:
            return vllms_init(layer, *args, **kwargs)  # type: ignore[no-any-return]
        finally:
            _layers_reasons.reset(token)

    @functools.wraps(vllms_choice)
    def choose(backend: Any, attn_selector_config: Any, **others: Any) -> Any:
        if backend in (None, AttentionBackendEnum.PLAIT):
            ours = AttentionBackendEnum.PLAIT.get_class()
            reasons = ours.validate_configuration(
                device_capability=current_platform.get_device_capability(),
                **attn_selector_config._asdict(),
            )
            reasons += _layers_reasons.get()
            if is_other_platform():
                reasons.append("the platform is not NVIDIA's")
            if backend is None:
                reasons = reasons or _reasons_unasked(attn_selector_config)
            if not reasons:
                # What torch.compile traces depends on it. vLLM hashes these into its cache's key.
                envs.environment_variables["PLAIT_VLLM_ATTENTION"] = lambda: True
                return ours
            logger.warning_once("An attention layer stays vLLM's: %s.", "; ".join(reasons))
            backend = None
        return vllms_choice(backend=backend, attn_selector_config=attn_selector_config, **others)

    choose.cache_clear = vllms_choice.cache_clear  # type: ignore[attr-defined]
    Attention.__init__, selector._cached_get_attn_backend = init, choose
