"""Whole models in SGLang's own scheduler and radix cache, against transformers, in fp32."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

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


@pytest.mark.parametrize(
    ("name", "state_format", "options", "cached"),
    [
        ("nemotron", "", {}, [64, 203, 0, 128]),
        ("qwen", "int16", {}, [64, 203, 0, 128]),
        ("qwen", "", NO_BUFFER, [77, 227, 28, 137]),
    ],
)
def test_two_turns(name, state_format, options, cached, tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    for key, weight in model.named_parameters():  # Long memories, so that a wrong state shows.
        if key.endswith(("A_log", "dt_bias")):
            weight.data.uniform_(-3, 0)
        if key.endswith("conv1d.weight"):
            weight.data.normal_(0, 0.5)
    model.save_pretrained(tmp_path)
    config, results = tmp_path / "config.json", tmp_path / "turns.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | ALIASES))

    script = Path(__file__).with_name("sglang_chats.py")
    arguments = json.dumps(options | {"model_path": str(tmp_path)}), results
    switches = {"PLAIT_SGLANG": "1", "PLAIT_STATE_FORMAT": state_format}
    run = subprocess.run(
        [sys.executable, script, *arguments], capture_output=True, text=True, check=False,
        env=os.environ | switches | {"SGLANG_MAMBA_CONV_DTYPE": "float32"},
    )  # fmt: skip
    assert run.returncode == 0, run.stderr
    assert f"plait defers its writes. A slot has {state_format or 'float32'} states" in run.stderr

    turns = json.loads(results.read_text())
    for tokens, logprobs, _ in turns:
        with torch.no_grad():
            exact = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].log_softmax(-1)
        chosen = exact[range(len(exact)), tokens[1:]][-len(logprobs) :]
        assert (chosen - torch.tensor(logprobs)).abs().max() < LARGEST_GAP
    # Those past their first prompts, of 53, 203, 4 and 113 tokens, are from a decode.
    assert [count for *_, count in turns[4:]] == cached
