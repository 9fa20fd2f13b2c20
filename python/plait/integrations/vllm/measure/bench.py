"""Times decode and prefill in vLLM, with and without plait, and counts the requests that fit."""

import argparse
import collections
import random
import statistics
import sys
import time
from typing import Any
from unittest import mock

from plait.integrations.vllm.measure.engines import Engine, in_waves, print_table, random_tokens

_DECODE_PROMPT = 32
#: Decode is the difference between two answers, so prefill cancels. It spans whole cycles of a log.
_SHORT, _LONG = 16, 112
#: The tokens of each request that is counted.
_CONTEXT = 1024

_draws = random.Random(0)


def _seconds(llm: Any, batch: int, prompt: int, answer: int) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": random_tokens(llm, _draws, prompt)} for _ in range(batch)]
    sampling = SamplingParams(max_tokens=answer, temperature=0, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start


def _warm_up(llm: Any, batches: list[int], prompt: int) -> None:
    for batch in batches:
        if batch > (most := _requests_that_fit(llm, _DECODE_PROMPT + _LONG)):
            raise ValueError(f"the cache holds {most} requests; expected the batch of {batch}")
        _seconds(llm, batch, _DECODE_PROMPT, _SHORT)
    _seconds(llm, 1, prompt, 1)


def _decode_ms(llm: Any, batch: int) -> float:
    short, long = (_seconds(llm, batch, _DECODE_PROMPT, answer) for answer in (_SHORT, _LONG))
    return (long - short) / (_LONG - _SHORT) * 1e3


def _prefill_ms(llm: Any, prompt: int) -> float:
    return _seconds(llm, 1, prompt, 1) * 1e3


def _requests_that_fit(llm: Any, context: int) -> int:
    """By vLLM's own count of the blocks that each holds."""
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    core = llm.llm_engine.engine_core.engine_core
    with mock.patch.object(core.vllm_config.model_config, "max_model_len", context):
        caches = core.scheduler.kv_cache_config
        return int(get_max_concurrency_for_kv_cache_config(core.vllm_config, caches))


def _top_kernels(llm: Any, batch: int, prompt: int, answer: int) -> str:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _seconds(llm, batch, prompt, answer)
    totals: collections.Counter[str] = collections.Counter()
    calls: collections.Counter[str] = collections.Counter()
    for event in profile.key_averages():
        is_product = "nvjet" in event.key or "gemm" in event.key.lower()
        name = "matrix products" if is_product else event.key.removeprefix("void ")[:48]
        totals[name] += event.device_time_total
        calls[name] += event.count
    if not (whole := totals.total()):
        return "no kernel ran in the engine's own process"
    return f"{whole / 1e3:.0f} ms; " + "; ".join(
        f"{name} {spent / whole:.1%} ({calls[name]} x {spent / calls[name]:.1f} us)"
        for name, spent in totals.most_common(8)
    )


def _engine_options(args: argparse.Namespace) -> dict[str, Any]:
    step = 1 + (args.options.get("speculative_config") or {}).get("num_speculative_tokens", 0)
    defaults = {
        "max_model_len": max(args.prompt, _CONTEXT) + _LONG,
        "max_num_seqs": max(args.batches),
        "max_num_batched_tokens": max(args.prompt, _DECODE_PROMPT * max(args.batches)),
        "enable_prefix_caching": False,
        "compilation_config": {"cudagraph_capture_sizes": [step * n for n in args.batches]},
    }
    return defaults | dict(args.options)


def _profiles(engine: Engine, args: argparse.Namespace) -> list[str]:
    fewest, most = min(args.batches), max(args.batches)
    work = {f"batch {batch}": (batch, 2, 2 * _SHORT + 2) for batch in (fewest, most)}
    work["prompt"] = (1, args.prompt, 1)
    return [
        f"{engine.variant}, {name}: {kernels}"
        for name, sizes in work.items()
        if (kernels := engine.call(_top_kernels, *sizes))
    ]


def run(args: argparse.Namespace) -> int:
    work: dict[str, tuple[Any, int]] = {
        f"Batch {batch}, ms a token": (_decode_ms, batch) for batch in args.batches
    }
    work[f"A prompt of {args.prompt:,}, ms"] = _prefill_ms, args.prompt
    columns = [["", *work, f"Requests of {_CONTEXT:,} tokens that fit"]]
    notes, failed = [], False
    for wave in in_waves(args.variants, args.together, args.model, _engine_options(args)):
        for engine in wave:
            engine.send(_warm_up, args.batches, args.prompt)
        for engine in wave:
            engine.receive()
        times = collections.defaultdict(list)
        for _ in range(args.rounds):
            for name, call in work.items():
                for engine in wave:
                    times[engine, name].append(engine.call(*call))
        for engine in wave:
            fit = engine.call(_requests_that_fit, _CONTEXT)
            if not engine.failure:
                medians = (f"{statistics.median(times[engine, name]):.3f}" for name in work)
                columns.append([str(engine.variant), *medians, str(fit)])
                print("Timed", *columns[-1], file=sys.stderr, flush=True)
            if args.profile:
                notes += _profiles(engine, args)
            if engine.failure:
                notes.append(f"{engine.variant} failed: {engine.failure}")
                # vLLM's replay leaves out many models.
                failed |= engine.variant.kernels != "replay"
    print_table(list(zip(*columns, strict=True)))
    for note in notes:
        print(f"\n{note}", flush=True)
    return int(failed or len(columns) == 1)
