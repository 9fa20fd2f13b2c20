"""The command line."""

import argparse
import importlib.util
import json
from collections.abc import Sequence
from typing import Any

from plait.integrations.vllm.measure import bench, check
from plait.integrations.vllm.measure.engines import Variant


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _variant(text: str) -> Variant:
    try:
        return Variant.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m plait.integrations.vllm")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str | None, variants: list[str]) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument("model", help="as vLLM takes it: a folder or a name")
        added.add_argument(
            "--variants", nargs="+", type=_variant, default=list(map(Variant.parse, variants)),
            metavar="VARIANT",
            help="vllm, replay (its --use-replayssm) or plait, each with an optional :FORMAT of "
            "its states and +BACKEND for its attention, as in plait:byte_planes+PLAIT "
            f"(default: {' '.join(variants)})",
        )  # fmt: skip
        added.add_argument(
            "--options", type=_options, default={}, metavar="JSON",
            help="arguments of vllm.LLM for every variant, such as tensor_parallel_size or "
            "speculative_config",
        )  # fmt: skip
        added.add_argument(
            "--together", type=_positive, default=1, metavar="N",
            help="how many variants share the GPU and take turns; above 1, --options must give "
            "kv_cache_memory_bytes (default: 1)",
        )  # fmt: skip
        return added

    timed = command("bench", bench.__doc__, ["vllm", "replay", "plait"])
    timed.add_argument("--batches", nargs="+", type=_positive, default=[1, 16, 96], metavar="N")
    timed.add_argument(
        "--context", type=_positive, default=bench.SHORT_CONTEXT, metavar="N",
        help="the tokens of a request before its decode (default: %(default)s)",
    )  # fmt: skip
    timed.add_argument("--prompt", type=_positive, default=8192, help="its tokens (default: 8192)")
    timed.add_argument("--rounds", type=_positive, default=3, help="for a median (default: 3)")
    timed.add_argument("--profile", action="store_true", help="also times the GPU's kernels")
    checked = command("check", check.__doc__, ["vllm", "plait"])
    checked.add_argument("--tokens", type=_positive, default=64, help="of an answer (default: 64)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    if len(set(args.variants)) < len(args.variants):
        parser.error("--variants names one twice")
    if args.together > 1 and "kv_cache_memory_bytes" not in args.options:
        parser.error("with --together above 1, --options must give kv_cache_memory_bytes")
    if args.command == "check" and (len(args.variants) < 2 or args.variants[0].kernels == "plait"):
        parser.error("--variants must start with one of vLLM's, to which the others are held")
    if importlib.util.find_spec("vllm") is None:
        parser.error("vLLM is not installed")
    return bench.run(args) if args.command == "bench" else check.run(args)
