"""Whole models in SGLang's own scheduler and radix cache, against transformers, in fp32."""

import concurrent.futures
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

from harness import HAS_GPU

SMALL = {
    "hidden_size": 64, "intermediate_size": 64, "vocab_size": 256, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.2, "dtype": "float32",
}  # fmt: skip
CONFIGS = {
    "qwen": lambda: transformers.Qwen3_5TextConfig(
        **SMALL, architectures=["Qwen3_5ForCausalLM"], num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention"] * 2, linear_num_key_heads=2,
        linear_num_value_heads=6, linear_key_head_dim=16, linear_value_head_dim=16,
    ),
    "nemotron": lambda: transformers.NemotronHConfig(
        **SMALL, architectures=["NemotronHForCausalLM"], hybrid_override_pattern="M*M-M",
        mamba_num_heads=8, mamba_head_dim=16, ssm_state_size=16, n_groups=2, chunk_size=64,
        num_nextn_predict_layers=0, time_step_min=1e-9,
    ),
}  # fmt: skip
#: Sizes that SGLang's own kernels take.
ON_A_GPU = {
    "qwen": {"linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "nemotron": {"mamba_head_dim": 64, "ssm_state_size": 128},
}
#: SGLang's own names for some of those.
ALIASES = {"full_attention_interval": 2, "mamba_n_groups": 2}
#: It gives a finished request's own slot to the cache, with whatever its log holds.
NO_BUFFER = {
    "mamba_radix_cache_strategy": "no_buffer",
    "disable_overlap_schedule": True,
    "enable_mixed_chunk": True,
}
#: A log keeps 16 bits of mantissa, and int16 states 15. A state that is a token off gives over 0.1.
LARGEST_GAP = 2e-3


def saved_model(config, folder):
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, weight in model.named_parameters():  # Long memories, so that a wrong state shows.
        if key.endswith(("A_log", "dt_bias")):
            weight.data.uniform_(-3, 0)
        if key.endswith("conv1d.weight"):
            weight.data.normal_(0, 0.5)
        weight.data = weight.bfloat16().float()
    model.save_pretrained(folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | ALIASES))
    return model


def chats(folder, options, state_format):
    """Returns the turns, and SGLang's log. With no `state_format`, the plug-in is off."""
    switches = {"PLAIT_SGLANG": str(int(state_format is not None))}
    switches["PLAIT_STATE_FORMAT"] = state_format or ""
    switches["SGLANG_MAMBA_CONV_DTYPE"] = "bfloat16" if HAS_GPU else "float32"
    script = Path(__file__).with_name("sglang_chats.py")
    arguments = json.dumps(options | {"model_path": str(folder)})
    with tempfile.NamedTemporaryFile("r") as results:
        run = subprocess.run(
            [sys.executable, script, arguments, results.name],
            capture_output=True, text=True, check=False, env=os.environ | switches,
        )  # fmt: skip
        assert run.returncode == 0, run.stderr
        said = f"plait defers its writes. A slot has {state_format or 'float32'} states"
        assert (said in run.stderr) == (state_format is not None)
        return json.load(results), run.stderr


@torch.no_grad()
def gaps(model, turns):
    found = []
    for tokens, logprobs, _ in turns:
        exact = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].log_softmax(-1)
        chosen = exact[range(len(exact)), tokens[1:]][-len(logprobs) :]
        found.append((chosen - torch.tensor(logprobs)).abs())
    return torch.cat(found)


@pytest.mark.skipif(HAS_GPU, reason="SGLang's kernels for a GPU take no fp32")
@pytest.mark.parametrize(
    ("name", "state_format", "options", "cached"),
    [
        ("nemotron", "", {}, [64, 203, 0, 128]),
        ("qwen", "int16", {}, [64, 203, 0, 128]),
        ("qwen", "", NO_BUFFER, [77, 227, 28, 137]),
    ],
)
def test_two_turns(name, state_format, options, cached, tmp_path):
    model = saved_model(CONFIGS[name](), tmp_path)
    turns, _ = chats(tmp_path, options, state_format)
    assert gaps(model, turns).max() < LARGEST_GAP
    # Those past their first prompts, of 53, 203, 4 and 113 tokens, are from a decode.
    assert [count for *_, count in turns[4:]] == cached


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "breadth"), [("qwen", 1), ("nemotron", 4)])
def test_two_turns_in_graphs_are_as_close_as_sglangs_own(name, breadth, tmp_path):
    """In bf16. With a breadth of 1, the drafts are chains."""
    config = CONFIGS[name]()
    config.update(ON_A_GPU[name] | {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05})
    model = saved_model(config, tmp_path)
    drafts = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 4}
    drafts["speculative_ngram_max_bfs_breadth"] = breadth
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        runs = [*pool.map(chats, [tmp_path] * 3, [{}, {}, drafts], [None, "", "int16"])]
    stock, *ours = means = [float(gaps(model, turns).mean()) for turns, _ in runs]
    print(name, "mean gaps:", *means)
    assert max(ours) < 1.25 * stock  # Each is a mean of 200 tokens' roundings.
    assert all("cuda graph: True" in log for _, log in runs[:2])
    assert f"takes {'drafts' if breadth == 1 else 'draft trees'}:" in runs[2][1]
    assert all([count for *_, count in turns[4:]] == [64, 203, 0, 128] for turns, _ in runs)
