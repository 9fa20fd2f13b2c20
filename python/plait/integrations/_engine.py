"""What the plug-ins of both serving engines need around plait's layers and pools."""

import logging
from collections.abc import Callable
from typing import Any

import torch

import plait
from plait.compat._shared import STEP_TOKENS


def refuse_options(variable: str, draft_tokens: int, options: dict[str, object]) -> None:
    """Raises if the engine was started with one of `options`, or verifies too many tokens."""
    for name, given in options.items():
        if given:
            raise ValueError(
                f"plait's plug-in cannot serve {name}. Change that, or unset {variable}."
            )
    if draft_tokens > STEP_TOKENS:
        raise ValueError(
            f"a speculative step has {draft_tokens} tokens; plait takes at most {STEP_TOKENS}. "
            f"Draft fewer, or unset {variable}."
        )


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_pdl(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


class Announcer:
    """Runs plait's calls, and logs the plan of the first one for each kind of work."""

    def __init__(self, logger: logging.Logger) -> None:
        self.logger = logger
        self.announced: set[str] = set()

    def run(self, work: str, call: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling() and work not in self.announced:
            plan = plait.explain(call, *args, **options)
            self.announced.add(work)
            self.logger.info(
                "plait %s takes %s: %s on %s", plait.__version__, work, plan.algorithm, plan.target
            )
            for note in plan.notes:
                self.logger.warning("plait's %s is off its fastest path: %s", work, note)
        return call(*args, **options)
