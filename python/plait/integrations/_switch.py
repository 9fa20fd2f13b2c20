"""What decides whether an engine's plug-in runs. Engines load every installed plug-in."""

import importlib.metadata
import logging
import os


def switched_on(engine: str, release: str) -> bool:
    """Whether the user asked for plait in `engine`, whose one known version is `release`.

    It exits where it cannot go on: SGLang would log an exception, and serve without plait.
    """
    variable = f"PLAIT_{engine.upper()}"
    value = os.environ.get(variable, "")
    if value in ("", "0"):
        return False
    if value != "1":
        raise SystemExit(f"{variable} is {value!r}; expected 1 to run {engine} on plait, or 0")
    installed = importlib.metadata.version(engine)
    if installed.partition("+")[0] != release:  # The rest names a build, such as cu129.
        raise SystemExit(
            f"{variable} is 1, but {engine} is {installed}; plait's plug-in knows {release} only. "
            f"Install {engine.lower()}=={release}, or unset {variable}."
        )
    # A warning, because an engine may load its plug-ins before it sets up its logging.
    logging.getLogger(f"{engine.lower()}.plait").warning(
        "plait's plug-in is on. It takes Mamba-2 and Gated DeltaNet layers, and no others."
    )
    return True
