"""plait as an SGLang plug-in. ``PLAIT_SGLANG=1`` switches it on; see docs/sglang.md."""

import importlib

from plait.integrations._switch import switched_on

__all__ = ["register"]

_RELEASE = "1.0.1"


def register() -> None:
    """The entry point that SGLang calls in each of its processes."""
    if not switched_on("SGLang", _RELEASE):
        return
    try:
        importlib.import_module("plait.integrations.sglang._hooks")
    except Exception as error:  # SGLang would log it, and serve with only some of the hooks.
        raise SystemExit(f"PLAIT_SGLANG is 1, but plait cannot hook SGLang: {error!r}") from error
