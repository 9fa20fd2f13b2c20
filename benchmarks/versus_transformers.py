"""Times `generate` on stock transformers and on plait, with real sizes and random weights."""

import argparse
import contextlib
import functools
import itertools
import statistics
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import torch
import transformers

from plait.bench.reference import relative_error
from plait.integrations.transformers import disable, enable
from plait.models.shapes import DTYPES

Clock = Callable[[], float]

_QWEN = {
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_key_value_heads": 2,
    "head_dim": 256,
}

#: Each keeps one period of its layers, and the same share of its vocabulary, so that the output
#: projection weighs what it does in the whole model.
MODELS: dict[str, dict[str, Any]] = {
    "granite-4-350m": {
        "model_type": "granitemoehybrid", "hidden_size": 768, "vocab_size": 25088,
        "num_hidden_layers": 8, "layer_types": ["linear_attention"] * 7 + ["full_attention"],
        "mamba_n_heads": 48, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_chunk_size": 256,
        "num_attention_heads": 12, "num_key_value_heads": 4, "position_embedding_type": "nope",
        "num_local_experts": 0, "shared_intermediate_size": 2048, "tie_word_embeddings": True,
    },
    "qwen3.5-0.8b": _QWEN | {
        "model_type": "qwen3_5_text", "hidden_size": 1024, "vocab_size": 41344,
        "num_hidden_layers": 4, "linear_num_value_heads": 16, "num_attention_heads": 8,
        "intermediate_size": 3584, "tie_word_embeddings": True,
    },
    "nemotron-3-nano": {
        "model_type": "nemotron_h", "hidden_size": 2688, "vocab_size": 17664,
        "hybrid_override_pattern": "MEMEM*E", "chunk_size": 128,
        "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128,
        "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
    "qwen3.5-35b": _QWEN | {
        "model_type": "qwen3_5_moe_text", "hidden_size": 2048, "vocab_size": 24832,
        "num_hidden_layers": 4, "linear_num_value_heads": 32, "num_attention_heads": 16,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}  # fmt: skip

#: For each device, the default models, and workloads as batch x prompt tokens + new tokens.
#: Prompts fill whole chunks, since stock would pay for the padding.
DEFAULTS = {
    "cpu": (["granite-4-350m", "qwen3.5-0.8b"], ["1x256+32", "1x1024+32", "8x256+32"]),
    "cuda": (["nemotron-3-nano", "qwen3.5-35b"], ["1x8192+64", "16x512+64"]),
}
PEERS = ("causal_conv1d", "fla", "mamba_ssm")
SIDES: dict[str, Callable[[Any], object]] = {"stock": disable, "plait": enable}
#: Of the first recurrent layer's output, the only one whose input is the same on both sides. With
#: random weights, later layers soon pick other experts.
MOST_DIFFERENCE = 0.02


def workload(text: str) -> tuple[int, ...]:
    batch, prompt, new = sizes = tuple(map(int, text.replace("+", "x").split("x")))
    if min(batch, prompt, new - 1) < 1:
        raise ValueError(text)
    return sizes


def build(name: str, device: str, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.for_model(**MODELS[name], eos_token_id=None, pad_token_id=0)
    torch.manual_seed(0)
    models: Any = transformers.AutoModelForCausalLM
    with torch.device(device):
        return models.from_config(config, dtype=dtype).eval()


def generate(model: Any, prompts: torch.Tensor, new: int, clock: Clock) -> list[float]:
    """The seconds to the first token, for each later one and in all."""
    first: list[float] = []

    def note_first(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if not first:
            first.append(clock())
        return logits

    start = clock()
    model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=new, do_sample=False,
        logits_processor=[note_first],
    )  # fmt: skip
    end = clock()
    return [first[0] - start, (end - first[0]) / (new - 1), end - start]


def recurrent_layers(model: Any) -> list[torch.nn.Module]:
    return [module for module in model.modules() if hasattr(module, "A_log")]


def first_layers_output(model: Any, prompts: torch.Tensor) -> torch.Tensor:
    """For the prompts. It also warms up a step."""
    outputs: list[torch.Tensor] = []
    layer = recurrent_layers(model)[0]
    with layer.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
        generate(model, prompts, 2, time.perf_counter)
    return outputs[0]


def peers_called(model: Any) -> list[str]:
    """Seen, since transformers falls back to PyTorch when one of them fails to import."""
    packages: set[str] = set()

    def note(frame: types.FrameType, *_: object) -> None:
        packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])

    prompts = torch.ones(1, 8, dtype=torch.long, device=model.device)
    generate(model, prompts, 2, time.perf_counter)  # Imports and compiles, which are slow watched.
    sys.setprofile(note)
    try:
        generate(model, prompts, 2, time.perf_counter)
    finally:
        sys.setprofile(None)
    return [peer for peer in PEERS if peer in packages]


def recurrence_share(model: Any, prompts: torch.Tensor, new: int, clock: Clock) -> float:
    """Of a generation's time, that in the recurrent layers but not in their projections."""
    seconds = 0.0

    def add(sign: int, *_: object) -> None:
        nonlocal seconds
        seconds += sign * clock()

    with contextlib.ExitStack() as hooks:
        for layer in recurrent_layers(model):
            linear = [child for child in layer.children() if isinstance(child, torch.nn.Linear)]
            for module, sign in [(layer, 1), *((child, -1) for child in linear)]:
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(add, -sign)))
                hooks.enter_context(module.register_forward_hook(functools.partial(add, sign)))
        *_, whole = generate(model, prompts, new, clock)
    return seconds / whole


def compare(model: Any, sizes: tuple[int, ...], rounds: int, clock: Clock) -> str:
    """A row of the table. The sides take turns on one model, so that a busy spell hits both."""
    batch, prompt, new = sizes
    prompts = torch.randint(1, model.config.vocab_size, (batch, prompt), device=model.device)
    outputs, shares = {}, []
    for side, switch in SIDES.items():
        switch(model)
        outputs[side] = first_layers_output(model, prompts)
        shares.append(recurrence_share(model, prompts, new, clock))
    difference = relative_error(outputs["plait"], outputs["stock"].double())
    verdict = "" if difference < MOST_DIFFERENCE else ", TOO FAR APART TO COMPARE"

    seconds: dict[str, list[list[float]]] = {side: [] for side in SIDES}
    for _, (side, switch) in itertools.product(range(rounds), SIDES.items()):
        switch(model)
        seconds[side].append(generate(model, prompts, new, clock))
    medians = (map(statistics.median, zip(*seconds[side], strict=True)) for side in SIDES)
    cells = [f"{batch}x{prompt}+{new}"]
    for stock, ours in zip(*medians, strict=True):
        cells += [f"{stock * 1e3:,.1f} / {ours * 1e3:,.1f}", f"{stock / ours:.2f}"]
    cells += [" / ".join(f"{share:.0%}" for share in shares), f"{difference:.0e}{verdict}"]
    return f"| {' | '.join(cells)} |"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=DEFAULTS, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--model", nargs="+", choices=MODELS)
    parser.add_argument("--workload", nargs="+", type=workload, metavar="BATCHxPROMPT+NEW")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--rounds", type=int, default=3, help="the median of this many is shown")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="one thread's CPU time, for a machine that is shared",
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; expected at least 1")
    if options.device == "cuda" and (options.cpu_time or not torch.cuda.is_available()):
        parser.error("--device cuda needs a GPU, and takes no --cpu-time")
    return options


def main() -> None:
    options = parse_options()
    models, workloads = DEFAULTS[options.device]
    if options.cpu_time:
        torch.set_num_threads(1)

    def clock() -> float:
        if options.device == "cuda":
            torch.cuda.synchronize()
        return time.process_time() if options.cpu_time else time.perf_counter()

    on_gpu = options.device == "cuda"
    where = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} thread(s)"
    print(f"{where}, {options.dtype}, transformers {transformers.__version__}; ms, stock / plait")
    for name in options.model or models:
        model = build(name, options.device, getattr(torch, DTYPES[options.dtype]))
        kernels = " and ".join(peers_called(model)) or "PyTorch alone"
        print(f"\n{name}, {model.num_parameters() / 1e6:,.0f}M weights; stock runs on {kernels}\n")
        print("| Workload | Prefill | Gain | Step | Gain | In all | Gain | Recurrence | Error |")
        print("|---" + "|--:" * 8 + "|")
        for sizes in options.workload or map(workload, workloads):
            print(compare(model, sizes, options.rounds, clock), flush=True)
        del model


if __name__ == "__main__":
    main()
