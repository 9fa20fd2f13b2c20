"""vLLM's scheduler on random traffic: each call that the plug-in spares it would do nothing."""

import vllm_on_cpu  # noqa: F401

# isort: split
import collections
import random

import pytest
from test_vllm_models import DRAFTS, folder, started  # noqa: F401
from vllm import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

ASYNC = "vllm.v1.core.sched.async_scheduler.AsyncScheduler"


def state_of(caches):
    """A block's `repr` has its hash, its references and its place in the queue of free ones."""
    fields = [vars(manager) for manager in caches.coordinator.single_type_managers]
    kept = [[v for v in each.values() if isinstance(v, dict | set | list)] for each in fields]
    return repr([kept, caches.block_pool.blocks, len(caches.block_pool.cached_block_hash_to_block)])


def watch_spared_calls(monkeypatch):
    from plait.integrations.vllm import _allocation

    counts, ours = collections.Counter(), KVCacheManager.allocate_slots
    theirs = _allocation._vllms_allocate_slots

    def counted(*args, **options):
        counts["made"] += 1
        return theirs(*args, **options)

    def checked(caches, *args, **options):
        made = counts["made"]
        blocks = ours(caches, *args, **options)
        if counts["made"] == made:
            counts["spared"] += 1
            before = state_of(caches)
            assert theirs(caches, *args, **options) is blocks
            assert state_of(caches) == before
        return blocks

    monkeypatch.setattr(_allocation, "_vllms_allocate_slots", counted)
    monkeypatch.setattr(KVCacheManager, "allocate_slots", checked)
    return counts


def sampled(scheduler, step, draws):
    """As the model would: nothing within a prompt, and else a token and some of the drafts."""
    tokens = []
    for name in step.num_scheduled_tokens:
        accepted = draws.randint(0, len(step.scheduled_spec_decode_tokens.get(name, ())))
        is_prompt = scheduler.requests[name].is_prefill_chunk
        tokens.append([] if is_prompt else [7] * (1 + accepted))
    names = list(step.num_scheduled_tokens)
    indices = {"req_id_to_index": {name: index for index, name in enumerate(names)}}
    known = {
        k: v for k, v in indices.items() if k in ModelRunnerOutput.__annotations__
    }  # Up to 0.35.
    return ModelRunnerOutput(req_ids=names, sampled_token_ids=tokens, **known)


@pytest.mark.parametrize("folder", ["nemotron"], indirect=True)
@pytest.mark.parametrize("ahead", [0, 1], ids=["in turn", "a step ahead"])
@pytest.mark.parametrize("drafts", [None, DRAFTS], ids=["plain", "drafts"])
@pytest.mark.parametrize(
    "caching",
    [{"enable_prefix_caching": False}, {}, {"prefix_match_unit": 16}],
    ids=["no cache", "cache", "partial hits"],
)
def test_spared_calls_would_change_nothing(folder, ahead, drafts, caching, monkeypatch):  # noqa: F811
    options = {"speculative_config": drafts, "num_gpu_blocks_override": 22, "max_num_seqs": 6}
    options |= {"scheduler_cls": ASYNC} if ahead else {}
    with started(folder, **options, **caching) as llm:
        counts, draws = watch_spared_calls(monkeypatch), random.Random(0)
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        for _ in range(16):
            prompt = [7] * draws.choice([1, 16, 32, 48, 64, draws.randint(1, 100)])
            prompt += draws.choices(range(64), k=draws.choice([0, 0, 1, 30]))
            sampling = SamplingParams(max_tokens=draws.randint(20, 120), ignore_eos=True)
            llm.enqueue({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        running, requests = collections.deque(), list(scheduler.requests.values())
        while scheduler.has_unfinished_requests():
            step = scheduler.schedule()
            running.append((step, sampled(scheduler, step, draws)))
            if len(running) > ahead:
                step, output = running.popleft()
                scheduler.update_from_output(step, output)
                if drafts and not ahead:
                    guesses = [[7] * draws.randint(0, 3) for _ in output.req_ids]
                    scheduler.update_draft_token_ids(DraftTokenIds(output.req_ids, guesses))
    assert counts["spared"] > counts["made"] / 2, counts
    assert any(each.num_preemptions for each in requests)
