"""The `plait` command."""

import argparse
import importlib.util
import os
import stat
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import plait
from plait._native import library
from plait.models._built_in import NAMES
from plait.models.shapes import CACHE_DTYPES, DTYPES, STATE_FORMATS

#: Each module of `plait.bench` that has a workload, and the options that only some of them take.
_BENCHMARKS = {
    "decode": {"state", "batch", "tokens"},
    "prefill": {"state", "batch", "length"},
    "delta-decode": {"state", "batch", "tokens"},
    "deferred": {"state", "batch", "tokens", "length"},
    "pool": {"state", "batch", "tokens", "length"},
    "delta-prefill": {"state", "batch", "length"},
    "layer": {"state", "batch", "tokens"},
    "conv": {"batch", "length"},
    "attention": {"cache", "batch", "tokens", "length"},
    "sparse": {"cache", "batch", "tokens", "length"},
    "select": {"cache", "batch", "tokens", "length"},
    "norm": {"tokens"},
}
_SMALL_FORMATS = ("byte_planes", "int16", "float16", "bfloat16", "int8")
_MODEL_HELP = f"a config.json, its folder, a hub id, or {', '.join(NAMES)}"


def _gpus() -> str:
    return "\n          ".join(library.gpu_info())


def _compiler() -> str:
    return "NVRTC {} ({})".format(*library.compiler_info())


def _cache() -> str:
    if (name := library.cache_folder()) is None:
        return "none: set PLAIT_CACHE_DIR or HOME"
    folder = Path(name).absolute()
    sizes = [entry.stat().st_size for entry in folder.glob("*/*.kernel")]
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    access = "" if nearest.is_dir() and os.access(nearest, os.W_OK) else ", read-only"
    return f"{folder} ({len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB{access})"


def _info(_: argparse.Namespace) -> None:
    print(f"plait     {plait.__version__}")
    print("cpu       {} threads, {}".format(*library.cpu_info()))
    for name, describe in (("gpu", _gpus), ("compiler", _compiler), ("cache", _cache)):
        try:
            print(f"{name:<10}{describe()}")
        except RuntimeError as missing:
            print(f"{name:<10}none: {missing}")


def _require(command: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise RuntimeError(f"{command} needs {module}, which the extra plait[bench] installs")


def _precompile(options: argparse.Namespace) -> None:
    _require("precompile", "torch")
    from plait._precompile import run

    run(options)


def _bench(options: argparse.Namespace) -> None:
    for foreign in sorted(set().union(*_BENCHMARKS.values()) - _BENCHMARKS[options.op]):
        if getattr(options, foreign):
            raise ValueError(f"--{foreign} does not apply to --op {options.op}")
    for state in options.state or ():
        if state not in DTYPES and options.op != "pool":
            raise ValueError(
                f"--state is {state}; for --op {options.op}, expected one of {', '.join(DTYPES)}"
            )
    _require("bench", "torch", *["matplotlib"] * bool(options.plot))
    from plait.bench.command import run

    run(options)


def _accuracy(options: argparse.Namespace) -> None:
    _require("accuracy", "torch")
    if importlib.util.find_spec("transformers") is None:
        raise RuntimeError("accuracy needs transformers: pip install transformers")
    from plait._accuracy import run

    run(options)


def _count(most: int, least: int = 1) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"got {text!r}; expected {least} to {most}")
        return int(text)

    return count


def _is_writable(path: Path) -> bool:
    try:
        is_folder = stat.S_ISDIR(path.stat().st_mode)
    except FileNotFoundError:
        return os.access(path.resolve().parent, os.W_OK)
    except OSError:
        return False
    return not is_folder and os.access(path, os.W_OK)


def _file(*suffixes: str) -> Callable[[str], Path]:
    """Refuses now a file that could not be written after minutes of measuring."""

    def file(text: str) -> Path:
        path = Path(text)
        if suffixes and path.suffix not in suffixes:
            raise argparse.ArgumentTypeError(f"got {text!r}; expected {', '.join(suffixes)}")
        if text != "-" and not _is_writable(path):
            raise argparse.ArgumentTypeError(f"got {text!r}; expected a file in a writable folder")
        return path

    return file


def _architecture(text: str) -> str:
    if not text.startswith("sm_"):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a GPU's, such as sm_90")
    return text


def _add_precompile(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=_precompile)
    add = command.add_argument
    add("--model", required=True, help=_MODEL_HELP)
    add("--arch", required=True, type=_architecture, help="such as sm_90")
    add("--cuda", type=int, choices=(12, 13), help="of the hosts' driver; by default the newest")
    add("--tp", type=_count(1024), default=1, metavar="N", help="tensor-parallel ranks")
    callers = "loop", "transformers", "vllm", "sglang"
    add("--caller", choices=callers, default="loop", help="by default the serving example's loop")
    add("--drafts", type=_count(15, 0), default=0, metavar="N", help="draft tokens in a step")
    add("--dtype", choices=("bf16", "fp16"), help="of the weights; by default the config's")
    add("--state", choices=DTYPES, help="by default the config's, or fp32")
    add(
        "--state-format", choices=("float32", *_SMALL_FORMATS), help="a pool's, in place of --state"
    )
    add("--philox-rounds", type=_count(16), metavar="N", help="of an engine's stochastic rounding")
    add("--cache", choices=("fp8", "int8"), help="of the KV cache; by default the weights' dtype")
    add("--list", action="store_true", help="print the kernels' names, and compile nothing")


def _add_accuracy(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=_accuracy)
    add = command.add_argument
    add("model", metavar="MODEL", help="a transformers model's folder or hub id")
    add("--text", required=True, type=Path, metavar="FILE", help="UTF-8 text for it to predict")
    add(
        "--format",
        nargs="+",
        choices=_SMALL_FORMATS,
        default=["byte_planes"],
        help="of the states; by default byte_planes",
    )
    add(
        "--tokens",
        type=_count(1 << 20),
        default=4096,
        metavar="N",
        help="the most to predict, from the text's start; by default 4096",
    )
    add("--bytes", action="store_true", help="a token is a byte, and there is no tokenizer")
    add("--device", choices=("cpu", "cuda"), help="by default the GPU, if there is one")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="plait", description=plait.__doc__)
    parser.add_argument("--version", action="version", version=f"plait {plait.__version__}")
    commands = parser.add_subparsers(required=True, metavar="{info,precompile,accuracy,bench}")
    info = commands.add_parser("info", help="show the devices, the compiler and the kernel cache")
    info.set_defaults(run=_info)

    _add_precompile(
        commands.add_parser("precompile", help="compile a model's kernels, on any host")
    )
    _add_accuracy(
        commands.add_parser("accuracy", help="measure a state format on a model and a text")
    )

    bench = commands.add_parser("bench", help="check and time an operation")
    bench.set_defaults(run=_bench)
    add = bench.add_argument
    add(
        "--op",
        choices=_BENCHMARKS,
        default="decode",
        help="by default decode; decode and prefill follow the family of --model",
    )
    add("--device", choices=("cpu", "cuda"), help="by default the GPU, if there is one")
    add("--model", nargs="+", help=_MODEL_HELP)
    add("--tp", type=_count(1024), metavar="N", help="takes one of N ranks' share of a config")
    add("--state", nargs="+", choices=STATE_FORMATS, help="state dtypes, or a pool's formats")
    add("--cache", nargs="+", choices=CACHE_DTYPES, help="KV cache dtypes")
    add("--batch", nargs="+", type=_count(4096), metavar="N", help="batch sizes")
    add("--tokens", nargs="+", type=_count(1 << 16), metavar="T", help="new tokens of a sequence")
    add(
        "--length",
        nargs="+",
        type=_count(1 << 20),
        metavar="N",
        help="lengths of prompts, caches or logs",
    )
    add("--no-peers", action="store_true", help="leave out other libraries")
    add(
        "--json",
        nargs="?",
        const="-",
        type=_file(),
        metavar="FILE",
        help="write JSON to FILE, or without one print it instead of the table",
    )
    add(
        "--plot",
        nargs="?",
        const="plait-bench.png",
        type=_file(".png", ".svg", ".pdf"),
        metavar="FILE",
        help="plot each algorithm across batch sizes (default: plait-bench.png)",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, RuntimeError, OSError) as error:
        print(f"plait: {error}", file=sys.stderr)
        return 1
    return 0
