"""Times the serving example's passes on plait, and on the peers' kernels. docs/serving.md says how.

Progress goes to standard error, and the table to standard output.
"""

import argparse
import copy
import dataclasses
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import serving_peers
import torch
from serving_peers import Candidate
from torch import Tensor

import plait
from plait._cli import _count
from plait.bench.command import _device_name
from plait.bench.measure import WrongResult
from plait.bench.reference import worst_error
from plait.bench.timing import microseconds
from plait.bench.workload import NotRun
from plait.models import read_model

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))
example = importlib.import_module("serving_layers")

#: The width of a dense MLP with as many weights as the experts that one token uses.
MLP_WIDTHS = {"nemotron-3-nano": 6 * 1856 + 3712, "qwen3.5-35b": (8 + 1) * 512 * 3 // 2}
LIBRARIES = ("vllm", "flashinfer", "mamba_ssm", "fla", "causal_conv1d", "fa3")
#: What `plait bench` allows the three stages against float64, summed over both sides.
TOLERANCE = 2**-5


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def changed(original: Any, **attributes: Any) -> Any:
    """A copy that shares every other tensor."""
    result = copy.copy(original)
    vars(result).update(attributes)
    return result


@dataclasses.dataclass
class Pass:
    """One pass of the loop, over and over."""

    stack: Any
    batch: Any

    def __post_init__(self) -> None:
        self.setup, self.decode = self.stack.setup, self.batch.offsets is None
        self.layers, pool = self.stack.recurrent, self.stack.pool
        for layer, *memory in zip(self.layers, pool.states, pool.conv_states, strict=True):
            layer.state, layer.conv_state = memory  # For the peers.
        self.method = "decode" if self.decode else "prefill"
        #: After this many, every log has been folded into its state once.
        self.steps = self.setup.log_length if self.decode else 1
        width = len(self.layers[0].in_proj)
        self.projections = self.setup.normal(self.steps, *self.batch.tokens.shape, width)

    def stagger(self) -> None:
        """Spreads the requests over the fold cycle, as if they had come one by one."""
        phases = torch.arange(len(self.batch.slots), device=self.setup.device) % self.steps
        for turn, layer in itertools.product(range(self.steps), self.layers):
            slots = self.batch.slots.where(phases > turn, example.PAD_SLOT)
            # Its slots have only just been written.
            waiting = changed(layer, dependent_launch=False)
            waiting.mix(self.projections[turn], changed(self.batch, slots=slots))

    def on(self, chain: Sequence[Candidate], layer: Any) -> Any:
        """The layer, with these three stages in the place of plait's calls."""
        stages = [candidate(layer, self.batch) for candidate in chain]

        def mix(projection: Tensor, _: Any) -> Tensor:
            rows = projection.flatten(0, -2)
            y = serving_peers.conv_input(layer, rows)
            for stage in stages:
                y = stage(y, rows)
            return y.view(*projection.shape[:-1], -1)

        return changed(layer, mix=mix)

    def results(self, convert: Callable[[Any], Any]) -> list[Tensor]:
        """A layer's outputs over more than a fold cycle, and then its pools, which are copies."""
        first = self.layers[0]
        state, window = first.state.clone(), first.conv_state.clone()
        pool = plait.Pool(
            [first.layer], states=[state], conv_states=[window],
            logs=[torch.zeros_like(first.pool.logs[0])], log_length=self.setup.log_length,
        )  # fmt: skip
        layer = convert(changed(first, pool=pool, state=state, conv_state=window))
        inputs = [*self.projections, *self.projections[: 2 * self.decode]]
        # Each step ends before the next starts, which would otherwise load the state too early.
        outputs = [layer.mix(projection, self.batch).cpu() for projection in inputs]
        pool.settle(self.batch.slots)
        return [*outputs, state[self.batch.slots], window[self.batch.slots]]

    def check(self, convert: Callable[[Any], Any]) -> float:
        return checked_error(zip(self.results(convert), self.results(copy.copy), strict=True))

    def layer_time(self, convert: Callable[[Any], Any]) -> float:
        """Of one layer's convolution, scan and norm. Four prefills outgrow any cache."""
        layers = [convert(layer) for layer in self.layers[: None if self.decode else 4]]
        turns = [*itertools.product(self.projections, layers)]
        return microseconds(
            lambda i: turns[i][1].mix(turns[i][0], self.batch), len(turns), self.setup.device
        )

    def model_time(
        self, convert: Callable[[Any], Any], attention: Callable[[Any], Any] = copy.copy
    ) -> float:
        converters = {"recurrent": convert, "attention": attention, "mlp": copy.copy}
        blocks = zip(self.setup.model.blocks, self.stack.blocks, strict=True)
        stack = changed(self.stack, blocks=[converters[kind](block) for kind, block in blocks])
        return microseconds(lambda _: stack(self.batch).argmax(-1), self.steps, self.setup.device)

    def with_flash_attention(self, layer: Any) -> Any:
        return changed(layer, attend=serving_peers.flash_attention_3(layer, self.batch))

    def check_flash_attention(self) -> None:
        layer = self.stack.blocks[self.setup.model.blocks.index("attention")]
        x = self.setup.normal(*self.batch.tokens.shape, self.setup.model.hidden_size)
        checked_error([(self.with_flash_attention(layer)(x, self.batch), layer(x, self.batch))])


def checked_error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    error = worst_error((theirs, ours.double()) for theirs, ours in pairs)
    if not error <= TOLERANCE:
        raise WrongResult(f"it is off from plait by {error:.2g}")
    return error


@dataclasses.dataclass
class Peers:
    """Tries the libraries, and keeps the reason for each candidate that gives no time."""

    libraries: Sequence[str]
    not_run: dict[str, str] = dataclasses.field(default_factory=dict)

    def attempt(self, name: str, action: Callable[[], Any]) -> Any:
        try:
            return action() or True
        except Exception as error:  # A peer may refuse a call in any way it likes.
            reason = str(error).strip().partition("\n")[0]
            self.not_run[name] = (
                reason if isinstance(error, NotRun) else f"{type(error).__name__}: {reason}"
            )
            say(f"  {name} not run: {self.not_run[name]}")
            return None

    def chains(self, work: Pass) -> Iterator[tuple[str, Sequence[Candidate]]]:
        found: list[dict[str, Candidate]] = []
        mamba2 = serving_peers.is_mamba2(work.layers[0])
        for stage, candidates in serving_peers.peers(mamba2, work.decode).items():
            found.append({})
            for name, candidate in candidates.items():
                bind = functools.partial(candidate, work.layers[0], work.batch)
                label = f"{name} {stage}"
                if name.split()[0] in self.libraries and self.attempt(
                    f"{work.method}, {label}", bind
                ):
                    found[-1][label] = candidate
        for chain in itertools.product(*(stage.items() for stage in found)):
            yield " + ".join(dict(chain)), [*dict(chain).values()]

    def best(self, work: Pass) -> tuple[str, float, float] | None:
        """The fastest chain's name, its time for a layer, and the whole model's with it."""
        timed = []
        for name, chain in self.chains(work):
            convert = functools.partial(work.on, chain)
            if time := self.attempt(
                f"{work.method}, {name}", functools.partial(checked_time, work, name, convert)
            ):
                timed.append((time, name, convert))
        if not timed:
            return None
        time, name, convert = min(timed, key=lambda entry: entry[0])
        attends = "fa3" in self.libraries and "attention" in work.setup.model.blocks
        if attends and self.attempt(f"{work.method}, fa3", work.check_flash_attention):
            return f"{name} + fa3", time, work.model_time(convert, work.with_flash_attention)
        return f"{name} + plait's attention", time, work.model_time(convert)


def checked_time(work: Pass, name: str, convert: Callable[[Any], Any]) -> float:
    error, time = work.check(convert), work.layer_time(convert)
    say(f"  {name}: {time:.2f} us, off from plait by {error:.1e}")
    return time


def measure(work: Pass, peers: Peers) -> Iterator[tuple[str, float, float, str]]:
    """Each contender's name, its times for a layer and for the model, and its speed-ups."""
    ours: dict[str, Callable[[Any], Any]] = {"plait": copy.copy}
    if work.decode:
        work.stagger()
        separate = serving_peers.separate_steps(serving_peers.is_mamba2(work.layers[0]))
        if work.setup.device.type == "cuda":
            ours["plait, no dependent launch"] = functools.partial(changed, dependent_launch=False)
        ours["plait, three calls and no log"] = functools.partial(work.on, separate)
    rows = []
    for name, convert in ours.items():
        rows.append((name, checked_time(work, name, convert), work.model_time(convert)))
        say(f"    the whole model: {rows[-1][2]:.0f} us")
    best = peers.best(work)
    for name, layer, model in rows:
        yield name, layer, model, f"{best[1] / layer:.2f}x, {best[2] / model:.2f}x" if best else "-"
    if best:
        yield *best, "-"


def passes(source: str, options: argparse.Namespace) -> Iterator[tuple[str, Pass]]:
    file = EXAMPLES / f"serving_configs/{source}.json" if source in MLP_WIDTHS else source
    model, rows = read_model(file), options.batch
    if model.per_channel or not model.normed or model.gate_activation != "silu":
        raise ValueError(
            f"--model is {source}; expected Mamba-2 or Gated DeltaNet, with a SiLU norm"
        )
    model = dataclasses.replace(model, state=options.state or model.state)
    columns, prompt_pages = (example.pages_for(n) for n in (options.context, options.tokens))
    setup = example.Setup(
        model, torch.device(options.device), rows + 1, max(rows * columns, prompt_pages),
        mlp_width=MLP_WIDTHS.get(source, 4 * model.hidden_size),
    )  # fmt: skip
    stack = example.Stack(setup)
    torch.manual_seed(0)
    memory = [*stack.pool.states, *stack.pool.conv_states]
    for block in stack.blocks:
        if isinstance(block, example.Attention):
            memory += [block.k_cache, block.v_cache]
    for tensor in memory:
        tensor.normal_()

    ints = functools.partial(torch.tensor, dtype=torch.int32, device=setup.device)
    slots, pages = (ints(torch.randperm(n).tolist()) for n in (rows, setup.pages))
    tokens = ints(torch.randint(model.vocab_size, (max(rows, options.tokens),)).tolist())
    if "decode" in options.passes:
        table = pages[: rows * columns].view(rows, columns)
        batch = example.Batch(tokens[:rows, None], slots + 1, table, ints([options.context] * rows))
        yield f"decode, batch {rows}", Pass(stack, batch)
    if "prefill" in options.passes:
        count = options.tokens
        batch = example.Batch(
            tokens[:count], slots[:1] + 1, pages[None, :prompt_pages], ints([count]),
            offsets=ints([0, count]), resumed=ints([0]).bool(),
        )  # fmt: skip
        yield f"prefill, {count} tokens", Pass(stack, batch)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", default=[*MLP_WIDTHS], help="those two by default, or configs")
    add("--passes", nargs="+", choices=("decode", "prefill"), default=["decode", "prefill"])
    add(
        "--peers", nargs="*", choices=LIBRARIES, help="by default all on a GPU, and none on the CPU"
    )
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--state", choices=("fp32", "bf16", "fp16"), help="by default the config's")
    add("--batch", type=_count(1024), default=16, help="of a decode")
    add("--context", type=_count(1 << 20), default=4096, help="cached tokens of each in a decode")
    add("--tokens", type=_count(1 << 16), default=8192, help="of a prefill")
    options = parser.parse_args(arguments)
    if options.peers is None:
        options.peers = LIBRARIES if options.device == "cuda" else ()

    print(f"On {_device_name(torch.device(options.device))}, in microseconds\n")
    print("| Model | Pass | Kernels | Conv, scan and norm | Whole model | Speed-ups |")
    print("|---|---|---|--:|--:|--:|")
    notes = [] if options.peers else ["No peer was run: none was asked for."]
    for source in options.model:
        peers = Peers(options.peers)
        try:
            for label, work in passes(source, options):
                say(f"{source}, {label}")
                for name, layer, model, gains in measure(work, peers):
                    cells = source, label, name, f"{layer:.2f}", f"{model:.0f}", gains
                    print("|", " | ".join(cells), "|", flush=True)
        except (ValueError, OSError) as error:
            parser.error(str(error))
        notes += [f"{source}, {name} not run: {reason}" for name, reason in peers.not_run.items()]
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
