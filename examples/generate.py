"""Continues prompts with a transformers model whose recurrent layers run on plait.

python examples/generate.py ibm-granite/granite-4.0-h-350m "The capital of France is"
"""

import argparse
import sys

import torch
import transformers

from plait.integrations.transformers import enable


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a hub id or a local folder")
    parser.add_argument("prompts", nargs="+", help="continued together, as one batch")
    parser.add_argument("--tokens", type=int, default=64, help="the most to add to each prompt")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--state-format", default="float32", help="such as byte_planes")
    parser.add_argument("--stock", action="store_true", help="leave plait out, to compare")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error(f"--tokens is {options.tokens}; expected at least 1")
    if options.stock and options.state_format != "float32":
        parser.error("--state-format is plait's, and --stock leaves plait out")
    if not all(options.prompts):
        parser.error("a prompt is empty; expected some text")
    return options


def main() -> None:
    options = parse_options()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model).to(options.device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
        if not options.stock:
            print(enable(model, state_format=options.state_format), file=sys.stderr)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"cannot run {options.model}: {error}")

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(options.prompts, padding=True, return_tensors="pt").to(options.device)
    sequences = model.generate(
        inputs.input_ids,
        attention_mask=inputs.attention_mask,
        max_new_tokens=options.tokens,
        do_sample=False,
        pad_token_id=tokenizer.pad_token_id,
    )
    print(*tokenizer.batch_decode(sequences, skip_special_tokens=True), sep="\n\n")


if __name__ == "__main__":
    main()
