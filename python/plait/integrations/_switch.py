"""What decides whether an engine's plug-in runs. Engines load every installed plug-in."""

import importlib.metadata
import logging
import os

STATE_FORMATS = ("float32", "bfloat16", "float16", "int16", "int8", "byte_planes")


def installed_release(engine: str) -> str:
    return importlib.metadata.version(engine).partition("+")[0]  # The rest names a build.


def chosen_state_format() -> str | None:
    """What ``PLAIT_STATE_FORMAT`` asks for. None leaves the states in the engine's dtype."""
    value = os.environ.get("PLAIT_STATE_FORMAT", "")
    if value and value not in STATE_FORMATS:
        raise SystemExit(
            f"PLAIT_STATE_FORMAT is {value!r}; expected one of {', '.join(STATE_FORMATS)}, or "
            "nothing for the engine's dtype"
        )
    return value or None


def switched_on(engine: str, release: str | None = None) -> bool:
    """Whether the user asked for plait in `engine`. Given a `release`, it accepts no other.

    It exits where it cannot go on: SGLang would log an exception, and serve without plait.
    """
    variable = f"PLAIT_{engine.upper()}"
    value = os.environ.get(variable, "")
    if value in ("", "0"):
        return False
    if value != "1":
        raise SystemExit(f"{variable} is {value!r}; expected 1 to run {engine} on plait, or 0")
    if release not in (None, installed := installed_release(engine)):
        raise SystemExit(
            f"{variable} is 1, but {engine} is {installed}; plait's plug-in knows {release} only. "
            f"Install {engine.lower()}=={release}, or unset {variable}."
        )
    chosen_state_format()  # A misspelt one stops the engine before it loads a model.
    # A warning, because an engine may load its plug-ins before it sets up its logging.
    logging.getLogger(f"{engine.lower()}.plait").warning(
        "plait's plug-in is on. It takes Mamba-2, Gated DeltaNet and KDA layers, and %s.",
        "attention" if engine == "vLLM" else "no others",
    )
    return True
