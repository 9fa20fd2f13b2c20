"""Runs `plait accuracy`: what a state format does to a model's predictions of a text."""

import argparse
import dataclasses
import importlib
import sys
from pathlib import Path
from typing import Any

import torch

from plait.integrations import transformers as integration
from plait.integrations.transformers import _cache
from plait.integrations.transformers._calls import Arguments
from plait.integrations.transformers._layer import Layer, forward_name
from plait.integrations.transformers._layout import ORDINARY
from plait.integrations.transformers._texts import Packing

#: The tokens of one forward, which bounds the memory of the logits and of attention.
_CHUNK = 256
#: Positions are reported up to here, and then in spans that double.
_FIRST_SPAN = 256
_REFERENCE, _BF16 = "float32", "bf16 activations"


class _Stepping(Layer):
    """Takes a prompt one decode step at a time, since a format's error arises in those.

    The text is known, so the rest of the model can still take many tokens at once.
    """

    def prefill(self, inputs: Arguments, entry: _cache.Entry, packing: Packing) -> Any:
        self.allocate(entry, inputs["projection"])
        memory, described = _cache.memory_of(entry), self.describe()
        tokens = zip(*(rows.unbind(1) for rows in inputs.values()), strict=True)
        steps = (dict(zip(inputs, token, strict=True)) for token in tokens)
        outputs = [self.call("step", *described, memory, self.state_format, t) for t in steps]
        return torch.stack(outputs, 1)


class _Decoder:
    """A model that reads a text with one state format. Several can share the model."""

    def __init__(self, model: Any, state_format: str) -> None:
        report = integration.enable(model, state_format=state_format)
        if report.left:
            raise ValueError(f"{state_format} cannot be measured on all the layers: {report}")
        self.model, self.layers = model, []
        for module in map(model.get_submodule, report.taken):
            routed = getattr(module, forward_name(module)).__self__
            stepping = type("Stepping", (_Stepping, type(routed)), {})(module)
            vars(stepping).update(vars(routed))
            self.layers.append(stepping)
        self.cache: dict[str, Any] = {}

    def predict(self, tokens: torch.Tensor) -> torch.Tensor:
        """The log probabilities of what follows each of the text's next tokens."""
        for layer in self.layers:
            setattr(layer.module, forward_name(layer.module), layer.forward)
        output = self.model(tokens[None], use_cache=True, **self.cache)
        # Each release and family takes its cache back under the name that it returns it by.
        name = next(name for name, value in output.items() if hasattr(value, "layers"))
        self.cache = {name: output[name]}
        return torch.log_softmax(output.logits[0], -1, dtype=torch.float64)


@dataclasses.dataclass
class Figures:
    """For each position of the text but the last, in nats."""

    #: The KL divergence of the prediction from that with fp32 states and activations.
    divergence: torch.Tensor
    #: Minus the log probability of the token that follows.
    loss: torch.Tensor


@torch.no_grad()
def measure(
    model: Any, bf16_model: Any, tokens: torch.Tensor, formats: list[str]
) -> dict[str, Figures]:
    decoders = {_REFERENCE: _Decoder(model, ORDINARY), _BF16: _Decoder(bf16_model, ORDINARY)}
    decoders |= {name: _Decoder(model, name) for name in formats}
    count = len(tokens) - 1
    figures = {name: Figures(*torch.zeros(2, count, dtype=torch.float64)) for name in decoders}
    for start in range(0, count, _CHUNK):
        span = slice(start, min(start + _CHUNK, count))
        for name, decoder in decoders.items():
            predicted = decoder.predict(tokens[span])
            if name == _REFERENCE:
                exact, weights = predicted, predicted.exp()
            # A token that the model rules out has a log probability of minus infinity.
            terms = torch.where(weights == 0, 0, weights * (exact - predicted))
            figures[name].divergence[span] = terms.sum(-1)
            figures[name].loss[span] = -predicted.gather(1, tokens[1:][span, None])[:, 0]
        if sys.stderr.isatty():
            print(f"[{span.stop}/{count}]", end="\r", file=sys.stderr, flush=True)
    return figures


def _tables(figures: dict[str, Figures]) -> str:
    def row(*cells: str) -> str:
        return f"| {' | '.join(cells)} |"

    def header(*names: str) -> list[str]:
        return [row(*names), "|---" + "|--:" * (len(names) - 1) + "|"]

    def mean(name: str, span: slice = slice(None)) -> torch.Tensor:
        return figures[name].divergence[span].mean()

    def share(name: str, span: slice = slice(None)) -> str:
        return f"{mean(name, span) / mean(_BF16, span):.3g}"

    lines = header("", "KL", f"KL / that of {_BF16}", "Perplexity", "Change")
    for name, each in figures.items():
        change = (each.loss - figures[_REFERENCE].loss).mean().expm1()
        perplexity = f"{each.loss.mean().exp():.5f}"
        lines.append(row(name, f"{mean(name):.2e}", share(name), perplexity, f"{change:+.4%}"))

    _, _, *formats = figures
    lines += ["", *header("KL at positions", _BF16, *formats)]
    start, count = 0, len(figures[_BF16].loss)
    while start < count:
        span = slice(start, min(max(2 * start, _FIRST_SPAN), count))
        cells = (f"{mean(name, span):.2e} ({share(name, span)})" for name in formats)
        lines.append(row(f"{start + 1:,} to {span.stop:,}", f"{mean(_BF16, span):.2e}", *cells))
        start = span.stop
    return "\n".join(lines)


def _read_text(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"--text {file} is not UTF-8 ({error}); save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"--text {file} cannot be read: {error.strerror}") from None
    if "\0" in text:
        raise ValueError(f"--text {file} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    return text


def _load(loader: Any, source: str, what: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(source, **options)
    except (
        Exception
    ) as error:  # Those of transformers, of the hub's client and of each file format.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load {source}'s {what}: {reason}") from error


def _tokens(options: argparse.Namespace, text: str, transformers: Any, config: Any) -> list[int]:
    if options.bytes:
        tokens = list(text.encode()[: options.tokens + 1])
    else:
        what = "tokenizer (if a token is a byte, give --bytes)"
        tokenizer = _load(transformers.AutoTokenizer, options.model, what)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one.
            raise ValueError(f"cannot load {options.model}'s {what}: it has no vocabulary")
        tokens = tokenizer(text, truncation=True, max_length=options.tokens + 1).input_ids
    if len(tokens) < 2:
        raise ValueError(f"--text {options.text} has {len(tokens)} tokens; expected at least 2")
    if max(tokens) >= (vocabulary := config.get_text_config().vocab_size):
        raise ValueError(
            f"--text {options.text} has the token {max(tokens)}; expected those of the model, "
            f"which has {vocabulary}"
        )
    return tokens


def run(options: argparse.Namespace) -> None:
    text = _read_text(options.text)
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch finds no GPU")
    transformers = importlib.import_module("transformers")
    config = _load(transformers.AutoConfig, options.model, "config")
    tokens = torch.tensor(_tokens(options, text, transformers, config), device=device)
    loader = transformers.AutoModelForCausalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        loader = transformers.AutoModelForImageTextToText
    model, bf16_model = (  # The hub's kernels may compute in less than the dtype.
        _load(loader, options.model, "weights", dtype=dtype, use_kernels=False).to(device)
        for dtype in (torch.float32, torch.bfloat16)
    )
    figures = measure(model, bf16_model, tokens, list(dict.fromkeys(options.format)))
    print(f"{len(tokens) - 1:,} decode steps on {device}, against fp32 states and activations.")
    print(f"KL is the mean in nats; in brackets, its ratio to that of {_BF16}.\n")
    print(_tables(figures))
