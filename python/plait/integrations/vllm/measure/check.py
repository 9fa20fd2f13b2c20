"""Holds vLLM's log-probabilities, with and without plait, to those of transformers in fp32."""

import argparse
import dataclasses
import os
import random
import sys
from typing import Any

from plait.integrations.vllm.measure.engines import in_waves, print_table, random_tokens

#: A variant's mean gap may be this many times the first one's.
_BOUND = 1.1
#: The likeliest tokens at each position, whose log-probabilities are compared.
_CANDIDATES = 8
_DEFAULTS = {
    "max_model_len": 8192,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 1024,
    "enable_prefix_caching": True,
    "disable_log_stats": False,
}
_COUNTERS = {
    "Cached tokens": "vllm:prefix_cache_hits",
    "Preemptions": "vllm:num_preemptions",
    "Accepted drafts": "vllm:spec_decode_num_accepted_tokens",
}


@dataclasses.dataclass
class Answer:
    prompt: list[int]
    tokens: list[int]
    #: For each token, the candidates' log-probabilities.
    candidates: list[dict[int, float]]


@dataclasses.dataclass
class Served:
    answers: dict[str, list[Answer]]
    counts: dict[str, int]
    #: In batch-invariant mode, the lengths of the prompts whose answers had other bits alone.
    varying: list[int] | None


def _answers(
    llm: Any, prompts: list[list[int]], tokens: int, preempt: bool = False
) -> list[Answer]:
    from vllm import SamplingParams

    sampling = SamplingParams(
        max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, logprobs=_CANDIDATES
    )
    engine, finished = llm.llm_engine, {}
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
    while engine.has_unfinished_requests():
        for result in engine.step():
            if result.finished:
                finished[int(result.request_id)] = result.outputs[0]
            elif preempt and len(result.outputs[0].token_ids) >= tokens // 3:
                preempt = False
                engine.reset_prefix_cache(reset_running_requests=True)
    return [
        Answer(
            prompt,
            list(finished[index].token_ids),
            [{t: each.logprob for t, each in row.items()} for row in finished[index].logprobs],
        )
        for index, prompt in enumerate(prompts)
    ]


def _counts(llm: Any) -> dict[str, int]:
    metrics = llm.get_metrics()
    return {
        name: int(sum(each.value for each in metrics if each.name == metric))
        for name, metric in _COUNTERS.items()
    }


def _serve(llm: Any, tokens: int) -> Served:
    config, draws = llm.llm_engine.vllm_config, random.Random(0)
    budget = config.scheduler_config.max_num_batched_tokens
    room = config.model_config.max_model_len - 2 * tokens - 40

    def prompt(length: int) -> list[int]:
        # Phrases recur, so that drafts can be looked up.
        phrases = [random_tokens(llm, draws, 8) for _ in range(6)]
        text = [token for _ in range(room // 8 + 1) for token in draws.choice(phrases)]
        return text[: max(1, min(length, room))]

    mixed = [prompt(n) for n in (1, 2, 3, 63, 64, 65, budget + 1, 5, 700, 2 * budget + 77, 17, 4)]
    answers = {"Mixed batches": _answers(llm, mixed, tokens)}
    varying = None
    if os.environ.get("VLLM_BATCH_INVARIANT") == "1":
        llm.reset_prefix_cache()
        varying = [
            len(each.prompt)
            for each in answers["Mixed batches"]
            if _answers(llm, [each.prompt], tokens) != [each]
        ]
    # These answers cross the end of a block, at which the next turn can then resume.
    block = config.cache_config.block_size
    first = [prompt(block - tokens // 2 + i) for i in range(4)] + [prompt(block + 40)]
    answers["Across blocks"] = turn = _answers(llm, first, tokens)
    again = [each.prompt + each.tokens + prompt(1 + 8 * i) for i, each in enumerate(turn)]
    answers["Second turns"] = _answers(llm, again, tokens)
    answers["Preempted"] = _answers(llm, [prompt(n) for n in (9, 40, 130, 300)], tokens, True)
    if selected := getattr(config.model_config.hf_text_config, "indexer_budget", None):
        # Phrases that recur would give the indexer runs of nearly equal scores.
        lengths = [selected * halves // 2 - tokens // 2 for halves in (2, 3, 4, 5)]
        texts = [random_tokens(llm, draws, max(1, min(length, room))) for length in lengths]
        answers["Past the indexer's budget"] = _answers(llm, texts, tokens)
    return Served(answers, _counts(llm), varying)


def _reference(model: str, options: dict[str, Any]) -> Any:
    # transformers would run on these or on the hub's kernels, which compute in less than fp32.
    sys.modules.update(dict.fromkeys(("fla", "mamba_ssm", "causal_conv1d")))  # type: ignore[arg-type]
    import torch
    from transformers import AutoModelForCausalLM

    torch.backends.cudnn.allow_tf32 = False
    loading = {name: options[name] for name in ("revision", "trust_remote_code") if name in options}
    reference: Any = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, use_kernels=False, **loading
    )
    if not torch.cuda.is_available():
        return reference
    # Its plain scans need gigabytes too.
    fits = reference.get_memory_footprint() < torch.cuda.mem_get_info()[0] / 2
    return reference.cuda() if fits else reference


def _gaps(reference: Any, answer: Answer) -> list[float]:
    import torch

    with torch.inference_mode():
        ids = torch.tensor([answer.prompt + answer.tokens[:-1]], device=reference.device)
        logits = reference(ids, use_cache=False).logits[0, len(answer.prompt) - 1 :]
        expected = logits.log_softmax(-1).cpu().numpy()
    return [
        abs(float(row[token]) - served)
        for row, candidates in zip(expected, answer.candidates, strict=True)
        for token, served in candidates.items()
    ]


def run(args: argparse.Namespace) -> int:
    # The scheduler then steps when it is told to, so that every variant gets the same batches.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    options, results, problems = _DEFAULTS | args.options, {}, []
    for wave in in_waves(args.variants, args.together, args.model, options):
        for engine in wave:
            engine.send(_serve, args.tokens)
        for engine in wave:
            if served := engine.receive():
                results[engine.variant] = served
            else:
                problems.append(f"{engine.variant} failed: {engine.failure}")

    reference = _reference(args.model, options) if results else None
    columns, means = {}, {}
    for variant, served in results.items():
        gaps = {
            name: [gap for answer in answers for gap in _gaps(reference, answer)]
            for name, answers in served.answers.items()
        }
        gaps["All"] = every = [gap for each in gaps.values() for gap in each]
        means[variant] = sum(every) / len(every)
        columns[variant] = (
            {f"{name}, mean gap": f"{sum(each) / len(each):.5f}" for name, each in gaps.items()}
            | {"Largest gap": f"{max(every):.3f}"}
            | {name: str(count) for name, count in served.counts.items()}
        )
        if served.varying is not None:
            columns[variant]["Requests with other bits alone"] = str(len(served.varying))
        if served.varying:
            problems.append(f"{variant} gives other bits alone for prompts of {served.varying}")
        first = args.variants[0]
        if first in means and not means[variant] <= _BOUND * means[first]:
            problems.append(f"{variant} has a mean gap of over {_BOUND} times {first}'s")

    if columns:
        names = max(columns.values(), key=len)
        rows = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
        print_table([["", *map(str, columns)], *rows])
    passed = f"Every mean gap is within {_BOUND} times {args.variants[0]}'s."
    print("", *problems or [passed], sep="\n", flush=True)
    return int(bool(problems))
