"""plait as a vLLM plug-in. ``PLAIT_VLLM=1`` switches it on; see docs/vllm.md."""

import importlib

from plait.integrations._switch import installed_release, switched_on

__all__ = ["register"]

#: Those that the tests run in.
_RELEASES = ("0.36.0", "0.35.0")


def register() -> None:
    """The entry point that vLLM calls in each of its processes."""
    if not switched_on("vLLM"):
        return
    try:
        importlib.import_module("plait.integrations.vllm._layers")
    except (ImportError, AttributeError) as error:
        raise SystemExit(
            f"PLAIT_VLLM is 1, but plait cannot replace the layers of vLLM "
            f"{installed_release('vllm')}: {error}. Install vllm=={_RELEASES[0]}, or unset "
            "PLAIT_VLLM."
        ) from error
