"""Whole models in vLLM's own scheduler and model runner, against transformers. Both are in fp32."""

import vllm_on_cpu  # noqa: F401

# isort: split
import contextlib
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm.distributed import cleanup_dist_env_and_memory

from plait.integrations.vllm.measure import bench, check, engines
from plait.integrations.vllm.measure.engines import Variant

# Attention is wide, so that a block has few tokens and answers cross several.
SMALL = {
    "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_attention_heads": 4,
    "num_key_value_heads": 4, "head_dim": 32, "initializer_range": 0.2, "dtype": "float32",
}  # fmt: skip
CONFIGS = {
    "qwen": lambda: transformers.Qwen3_5TextConfig(
        **SMALL, architectures=["Qwen3_5ForCausalLM"], num_hidden_layers=6,
        layer_types=["linear_attention", "full_attention", "linear_attention"] * 2,
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16,
        linear_value_head_dim=16,
    ),
    "nemotron": lambda: transformers.NemotronHConfig(
        **SMALL, architectures=["NemotronHForCausalLM"], hybrid_override_pattern="M*MM*M",
        mamba_num_heads=4, mamba_head_dim=16, ssm_state_size=16, n_groups=2, chunk_size=16,
        num_nextn_predict_layers=0, time_step_min=1e-9,
    ),
    # Without its latent attention, which vLLM computes on a GPU only.
    "kimi": lambda: transformers.KimiLinearConfig(
        **SMALL, architectures=["KimiLinearForCausalLM"], num_hidden_layers=2,
        first_k_dense_replace=2, pad_token_id=0, bos_token_id=1, eos_token_id=2,
        linear_attn_config={
            "kda_layers": [1, 2], "full_attn_layers": [], "num_heads": 4, "head_dim": 16,
            "short_conv_kernel_size": 4,
        },
    ),
}  # fmt: skip
OPTIONS = check._DEFAULTS | {
    "enforce_eager": True, "kv_cache_memory_bytes": 1 << 25, "max_model_len": 256,
    "max_num_batched_tokens": 96, "async_scheduling": False, "dtype": "float32",
}  # fmt: skip
# A random model would reject nearly all. Its log-probabilities are right whatever is accepted.
DRAFTS = {
    "method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2,
    "rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.9, 0.7, 0.5],
}  # fmt: skip
#: A log keeps 16 bits of mantissa. A state that is one token off gives over 0.1.
LARGEST_GAP = 2e-3


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[request.param]())
    for name, weight in model.named_parameters():  # Long memories, so that a wrong state shows.
        if name.endswith(("A_log", "dt_bias")):
            weight.data.uniform_(-3, 0)
        if name.endswith("conv1d.weight"):
            weight.data.normal_(0, 0.5)
    model.save_pretrained(path := tmp_path_factory.mktemp(request.param))
    # transformers saves Kimi's dense layers under the name that its checkpoints give to experts.
    weights = load_file(file := path / "model.safetensors")
    renamed = {name.replace("block_sparse_moe", "mlp"): each for name, each in weights.items()}
    save_file({name: each.clone() for name, each in renamed.items()}, file, {"format": "pt"})
    return str(path)


@contextlib.contextmanager
def started(folder, **options):
    llm = engines._start(Variant("plait"), folder, OPTIONS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def served_gaps(llm, folder):
    """Answers cross a block's end, and second turns resume there until they are preempted."""
    block, draws = llm.llm_engine.vllm_config.cache_config.block_size, random.Random(0)
    block = min(block, 96)  # With neither attention nor a prefix cache, one spans the context.
    prompts = [draws.choices(range(64), k=n) for n in (block - 3, block - 6, 2 * block + 9)]
    first = check._answers(llm, prompts, 19)
    second = check._answers(llm, [each.prompt + each.tokens for each in first], 6, preempt=True)
    reference = check._reference(folder, {})
    return torch.tensor([gap for each in first + second for gap in check._gaps(reference, each)])


def converse(llm, folder):
    assert served_gaps(llm, folder).max() < LARGEST_GAP
    counts = check._counts(llm)
    assert counts["Preemptions"] > 0
    return counts, llm.llm_engine.vllm_config.cache_config.block_size


@pytest.mark.parametrize(
    ("drafts", "caching"), [(None, True), (DRAFTS, True), (DRAFTS, False)],
    ids=["cache", "both", "drafts"],
)  # fmt: skip
def test_prefix_caching_and_drafts(folder, drafts, caching):
    with started(folder, speculative_config=drafts, enable_prefix_caching=caching) as llm:
        counts, block = converse(llm, folder)
    assert counts["Cached tokens"] >= 4 * block * caching
    assert (counts["Accepted drafts"] > 0) == bool(drafts)


@pytest.mark.parametrize("folder", ["qwen"], indirect=True)
def test_the_attention_back_end(folder):
    """It takes no fp32, so it is held to the stand-in, which computes in that."""
    options, gaps = {"dtype": "float16", "mamba_ssm_cache_dtype": "float32"}, []
    for name in ("TRITON_ATTN", "PLAIT"):
        with started(folder, speculative_config=DRAFTS, attention_backend=name, **options) as llm:
            layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
            assert [each.backend.name for each in layers if hasattr(each, "impl")] == [name] * 2
            gaps.append(served_gaps(llm, folder).mean())
    assert gaps[1] <= check._BOUND * gaps[0]


def test_two_ranks(folder):
    with started(folder, speculative_config=DRAFTS, tensor_parallel_size=2) as llm:
        converse(llm, folder)


@pytest.mark.parametrize("folder", ["nemotron"], indirect=True)
def test_the_benchmark_reaches_a_worker_in_another_process(folder, monkeypatch):
    monkeypatch.setattr(bench, "_ANSWER", 3)
    fit = []
    for apart in "01":
        monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", apart)
        with started(folder) as llm:
            assert hasattr(llm.llm_engine.engine_core, "engine_core") == (apart == "0")
            bench._seconds(llm, 2, 4, 2)
            assert [bench._steps(llm, 2, 4)[-1][1] for _ in range(2)] == [[3, 3]] * 2
            fit.append(bench._requests_that_fit(llm, 16))
    assert fit[0] == fit[1] > 0


def test_drafts_take_no_room_for_states(folder):
    fit = []
    for drafts in (None, DRAFTS):
        with started(folder, speculative_config=drafts, enable_prefix_caching=False) as llm:
            fit.append(bench._requests_that_fit(llm, 16))
    assert fit[1] > 0.6 * fit[0]  # With a state for each draft it would be a third.
