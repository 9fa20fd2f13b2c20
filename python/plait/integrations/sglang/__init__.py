"""plait as an SGLang plug-in. ``PLAIT_SGLANG=1`` switches it on; see docs/engines.md."""

import importlib

from plait.integrations._switch import switched_on

__all__ = ["register"]

_RELEASE = "1.0.1"


def register() -> None:
    """The entry point that SGLang calls in each of its processes."""
    if switched_on("SGLang", _RELEASE):
        importlib.import_module("plait.integrations.sglang._hooks")
