"""Runs chats of two turns in SGLang's whole engine. Arguments: its options as JSON, and a file.

A script, since each of the engine's processes imports it again and so gets these stand-ins.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import sglang
import torch
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.layers.rotary_embedding import base as rotary

OPTIONS = {
    "sampling_backend": "pytorch", "grammar_backend": "none", "skip_tokenizer_init": True,
    "context_length": 512, "max_total_tokens": 4096, "max_running_requests": 3,
    "max_mamba_cache_size": 24, "chunked_prefill_size": 128, "mamba_track_interval": 64,
    "log_level": "info",
}  # fmt: skip

if torch.cuda.is_available():
    OPTIONS |= {"dtype": "bfloat16", "attention_backend": "triton", "cuda_graph_bs_decode": [1, 3]}
    OPTIONS |= {"cuda_graph_bs_prefill": [32, 128], "mem_fraction_static": 0.97}  # They share it.
else:
    OPTIONS |= {"device": "cpu", "dtype": "float32", "attention_backend": "torch_native"}
    OPTIONS["disable_cuda_graph"] = True
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    rotary._is_cpu = True  # It would otherwise import a GPU's kernel.
    torch.Tensor.pin_memory = lambda tensor: tensor

if __name__ == "__main__":
    engine, turns = sglang.Engine(**OPTIONS | json.loads(sys.argv[1])), []
    text = iter(Path(json.__file__).read_bytes())  # Each byte is a token.
    histories = [[*islice(text, length)] for length in (50, 200, 1, 110)]
    for _ in range(2):
        prompts = [[*history, *islice(text, 3)] for history in histories]
        sampling = {"temperature": 0, "max_new_tokens": 25, "ignore_eos": True}
        answers = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
        histories = []
        for prompt, answer in zip(prompts, answers, strict=True):
            histories.append(prompt + answer["output_ids"])
            logprobs = [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]
            turns.append([histories[-1], logprobs, answer["meta_info"]["cached_tokens"]])
    Path(sys.argv[2]).write_text(json.dumps(turns))
    engine.shutdown()
