"""Runs each variant of vLLM in a process of its own, since a plug-in cannot be unloaded."""

import contextlib
import dataclasses
import multiprocessing
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from plait.integrations._switch import STATE_FORMATS

_VLLM_FORMATS = ("float32", "bfloat16", "float16")
_QUERIES = "plait.integrations.vllm.measure.worker.Queries"


@dataclasses.dataclass(frozen=True)
class Variant:
    kernels: str
    state_format: str = ""
    #: One of vLLM's names for its attention back ends.
    attention: str = ""

    @classmethod
    def parse(cls, text: str) -> "Variant":
        recurrence, plus, attention = text.partition("+")
        kernels, colon, state_format = recurrence.partition(":")
        if kernels not in ("vllm", "replay", "plait"):
            raise ValueError(f"{text!r} does not start with vllm, replay or plait")
        formats = STATE_FORMATS if kernels == "plait" else _VLLM_FORMATS
        if colon and state_format not in formats:
            raise ValueError(f"{text!r} has no format of {kernels}: {', '.join(formats)}")
        if plus and not attention.isidentifier():
            raise ValueError(f"{text!r} names no attention back end after its +")
        if attention.upper() == "PLAIT" and kernels != "plait":
            raise ValueError(f"{text!r} has plait's attention; expected it to start with plait")
        return cls(kernels, state_format, attention.upper())

    def __str__(self) -> str:
        recurrence = f"{self.kernels}:{self.state_format}".removesuffix(":")
        return f"{recurrence}+{self.attention}".removesuffix("+")


def _start(variant: Variant, model: str, options: dict[str, Any]) -> Any:
    on = variant.kernels == "plait"
    os.environ.update(
        PLAIT_VLLM=str(int(on)), PLAIT_STATE_FORMAT=variant.state_format if on else ""
    )
    if not on:  # vLLM refuses the mode for many of these models.
        os.environ["VLLM_BATCH_INVARIANT"] = "0"
    options = {"skip_tokenizer_init": True, "worker_extension_cls": _QUERIES} | options
    if variant.attention:
        options["attention_backend"] = variant.attention
    if variant.kernels == "replay":
        options["use_replayssm"] = True
    if variant.state_format and not on:
        options["mamba_ssm_cache_dtype"] = variant.state_format
    if "kv_cache_memory_bytes" in options:  # vLLM would still want that share to be free.
        options.setdefault("gpu_memory_utilization", 0.01)
    from vllm import LLM

    llm = LLM(model, **options)
    if on and not any(llm.collective_rpc("runs_plait")):
        raise ValueError("no layer of the model runs on plait")
    return llm


def _serve(pipe: Connection, variant: Variant, model: str, options: dict[str, Any]) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to where the results go.
    llm = None
    try:
        llm = _start(variant, model, options)
        pipe.send((None, None))
        while request := pipe.recv():
            pipe.send((request[0](llm, *request[1:]), None))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        pipe.send((None, " ".join(f"{type(error).__name__}: {error}".split())))
    if llm is not None:
        llm.llm_engine.engine_core.shutdown()


class Engine:
    """After a failure, which `failure` then names, every call returns None."""

    def __init__(self, variant: Variant, model: str, options: dict[str, Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self.variant, self.failure = variant, ""
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, variant, model, options))
        self._process.start()
        theirs.close()

    def send(self, function: Callable[..., Any], *args: Any) -> None:
        """Starts ``function(llm, *args)``."""
        if not self.failure:
            self._pipe.send((function, *args))

    def receive(self) -> Any:
        if self.failure:
            return None
        try:
            result, failure = self._pipe.recv()
        except EOFError:
            result, failure = None, "its process died"
        self.failure = failure or ""
        return result

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        self.send(function, *args)
        return self.receive()

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(None)

    def wait(self) -> None:
        self._process.join(30)
        self._process.kill()


def in_waves(
    variants: Sequence[Variant], together: int, model: str, options: dict[str, Any]
) -> Iterator[list[Engine]]:
    """Starts that many at a time, and stops them before the next."""
    for first in range(0, len(variants), together):
        wave = [Engine(variant, model, options) for variant in variants[first : first + together]]
        try:
            for engine in wave:
                engine.receive()
            yield wave
        finally:
            for engine in wave:
                engine.stop()
            for engine in wave:
                engine.wait()


def random_tokens(llm: Any, draws: random.Random, count: int) -> list[int]:
    """The low ones, which are no model's placeholders for images."""
    return draws.choices(range(32, min(2048, llm.model_config.get_vocab_size())), k=count)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """In Markdown. The first row is the heading."""
    rule = ["---"] + ["--:"] * (len(rows[0]) - 1)
    for row in [rows[0], rule, *rows[1:]]:
        print("| " + " | ".join(row) + " |", flush=True)
