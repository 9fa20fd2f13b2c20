"""plait as a vLLM plug-in. ``PLAIT_VLLM=1`` switches it on; see docs/engines.md."""

import importlib

from plait.integrations._switch import switched_on

__all__ = ["register"]

_RELEASE = "0.35.0"


def register() -> None:
    """The entry point that vLLM calls in each of its processes."""
    if switched_on("vLLM", _RELEASE):
        importlib.import_module("plait.integrations.vllm._layers")
