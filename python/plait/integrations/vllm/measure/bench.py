"""Times decode and prefill in vLLM, with and without plait, and counts the requests that fit."""

import argparse
import collections
import random
import statistics
import sys
import time
from typing import Any

from plait.integrations.vllm.measure.engines import Engine, in_waves, print_table, random_tokens

#: Decode after a longer prompt resumes from the prefix cache, or prefill would take all the time.
SHORT_CONTEXT = 32
#: An answer's tokens before the timed ones, and those, which are whole cycles of a log.
_SHORT, _TIMED = 16, 96
#: With room for a request that started early.
_ANSWER = _TIMED + 2 * _SHORT
#: In a row, of which the later half counts.
_PROMPTS = 6
#: The tokens of each request that is counted.
_COUNTED = 1024

_draws = random.Random(0)


def _prompts(llm: Any, batch: int, tokens: int, draws: Any) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": random_tokens(llm, draws, tokens)} for _ in range(batch)]


def _sampling(answer: int) -> Any:
    from vllm import SamplingParams

    return SamplingParams(max_tokens=answer, temperature=0, ignore_eos=True, detokenize=False)


def _seconds(llm: Any, batch: int, prompt: int, answer: int, draws: Any = _draws) -> float:
    prompts = _prompts(llm, batch, prompt, draws)
    start = time.perf_counter()
    llm.generate(prompts, _sampling(answer), use_tqdm=False)
    return time.perf_counter() - start


def _decode_seconds(llm: Any, batch: int, context: int, answer: int) -> float:
    """Of the same prompts each time."""
    return _seconds(llm, batch, context, answer, random.Random(1))


def _warm_up(llm: Any, batches: list[int], context: int, prompt: int) -> None:
    for batch in batches:
        if batch > (most := _requests_that_fit(llm, context + _ANSWER)):
            raise ValueError(f"the cache holds {most} requests; expected the batch of {batch}")
        _decode_seconds(llm, batch, context, _SHORT)
    _seconds(llm, 1, prompt, 1)


def _steps(llm: Any, batch: int, context: int) -> list[tuple[float, list[int]]]:
    """When each step's tokens came, and how many each request then had."""
    from vllm.sampling_params import RequestOutputKind

    engine, sampling, steps = llm.llm_engine, _sampling(_ANSWER), []
    sampling.output_kind = RequestOutputKind.DELTA
    tokens = {f"timed-{index}": 0 for index in range(batch)}
    for name, prompt in zip(tokens, _prompts(llm, batch, context, random.Random(1)), strict=True):
        engine.add_request(name, prompt, sampling)
    while engine.has_unfinished_requests():
        for output in engine.step():
            tokens[output.request_id] += len(output.outputs[0].token_ids)
        steps.append((time.perf_counter(), list(tokens.values())))
    return steps


def _decode_ms(llm: Any, batch: int, context: int) -> float:
    """While every request decodes. They arrive over several steps, which differ from run to run."""
    if context > SHORT_CONTEXT:  # Another batch or a prompt may have evicted them.
        _decode_seconds(llm, batch, context, 2)
    steady = [
        (seconds, statistics.fmean(tokens))
        for seconds, tokens in _steps(llm, batch, context)
        if min(tokens) >= _SHORT and max(tokens) < _ANSWER
    ]
    if len(steady) < 2:
        raise ValueError(f"the {batch} requests never decoded together; expected room for them all")
    start, before = steady[0]
    end, after = next((step for step in steady if step[1] >= before + _TIMED), steady[-1])
    return (end - start) / (after - before) * 1e3


def _prefill_ms(llm: Any, prompt: int) -> float:
    """The first few run faster, until the card's clock has fallen to hold its power limit."""
    times = [_seconds(llm, 1, prompt, 1) for _ in range(_PROMPTS)]
    return statistics.median(times[_PROMPTS // 2 :]) * 1e3


def _requests_that_fit(llm: Any, context: int) -> int:
    return int(min(llm.collective_rpc("requests_that_fit", args=(context,))))


def _kernel_times(llm: Any, batch: int, prompt: int, answer: int, draws: Any = _draws) -> Any:
    """The first rank's."""
    llm.collective_rpc("start_timing_kernels")
    _seconds(llm, batch, prompt, answer, draws)
    return llm.collective_rpc("stop_timing_kernels")[0]


def _top_kernels(busy_us: float, calls: dict[str, list[float]]) -> str:
    merged: dict[str, list[float]] = collections.defaultdict(list)
    for kernel, times in calls.items():
        is_product = "nvjet" in kernel or "gemm" in kernel.lower()
        merged["matrix products" if is_product else kernel.removeprefix("void ")[:48]] += times
    ranked = sorted(merged.items(), key=lambda item: -sum(item[1]))
    return f"the GPU is busy for {busy_us / 1e3:.3f} ms; " + "; ".join(
        f"{name} {len(times)} x {statistics.fmean(times):.1f} us" for name, times in ranked[:8]
    )


def _decode_profile(llm: Any, batch: int, context: int) -> str:
    """A step's busy time, which is short of the wall clock's where the host is the limit."""
    _decode_seconds(llm, batch, context, 2)
    (short, _), (long, calls) = (
        _kernel_times(llm, batch, context, answer, random.Random(1)) for answer in (2, 2 + _SHORT)
    )
    return f"in a step, {_top_kernels((long - short) / _SHORT, calls)}"


def _prefill_profile(llm: Any, prompt: int) -> str:
    return _top_kernels(*_kernel_times(llm, 1, prompt, 1))


def _engine_options(args: argparse.Namespace) -> dict[str, Any]:
    step = 1 + (args.options.get("speculative_config") or {}).get("num_speculative_tokens", 0)
    defaults = {
        "max_model_len": max(args.prompt, args.context, _COUNTED) + _ANSWER,
        "max_num_seqs": max(args.batches),
        "max_num_batched_tokens": max(args.prompt, SHORT_CONTEXT * max(args.batches)),
        "enable_prefix_caching": args.context > SHORT_CONTEXT,
        "compilation_config": {"cudagraph_capture_sizes": [step * n for n in args.batches]},
    }
    return defaults | dict(args.options)


def _profiles(engine: Engine, args: argparse.Namespace) -> list[str]:
    fewest, most = min(args.batches), max(args.batches)
    work: dict[str, tuple[Any, ...]] = {
        f"batch {batch}": (_decode_profile, batch, args.context) for batch in (fewest, most)
    }
    work["prompt"] = _prefill_profile, args.prompt
    return [
        f"{engine.variant}, {name}: {kernels}"
        for name, call in work.items()
        if (kernels := engine.call(*call))
    ]


def run(args: argparse.Namespace) -> int:
    work: dict[str, tuple[Any, ...]] = {
        f"Batch {batch}, ms a token": (_decode_ms, batch, args.context) for batch in args.batches
    }
    work[f"A prompt of {args.prompt:,}, ms"] = _prefill_ms, args.prompt
    columns = [["", *work, f"Requests of {_COUNTED:,} tokens that fit"]]
    notes, failed = [], False
    for wave in in_waves(args.variants, args.together, args.model, _engine_options(args)):
        for engine in wave:
            engine.send(_warm_up, args.batches, args.context, args.prompt)
        for engine in wave:
            engine.receive()
        times = collections.defaultdict(list)
        for turn in range(args.rounds):
            first = turn % len(wave)  # The one before leaves the card more or less hot.
            for name, call in work.items():
                for engine in wave[first:] + wave[:first]:
                    times[engine, name].append(engine.call(*call))
        for engine in wave:
            fit = engine.call(_requests_that_fit, _COUNTED)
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
