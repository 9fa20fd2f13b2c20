"""Serves a hybrid model with random weights as an engine would. docs/serving.md explains it."""

import argparse
import collections
import dataclasses
import itertools
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from serving_layers import PAD_SLOT, Batch, Setup, Stack, pages_for
from torch import Tensor

from plait.models import read_model

CONFIGS = Path(__file__).with_name("serving_configs")


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    output: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    slot: int = PAD_SLOT
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  #: tokens that its slot and pages hold
    accepted: int = 1  #: of its last step's tokens

    def emit(self, tokens: list[int], logprobs: list[float]) -> None:
        room = self.max_new_tokens - len(self.output)
        self.output += tokens[:room]
        self.logprobs += logprobs[:room]


def draft_by_lookup(request: Request, count: int) -> list[int]:
    """Guesses that the last token is followed by what followed it the time before."""
    *before, last = text = request.prompt + request.output
    start = len(before) - before[::-1].index(last) if last in before else len(before)
    return list(itertools.islice(itertools.cycle(text[start:]), count))


def greedy(logits: Tensor) -> tuple[Tensor, Tensor]:
    logprobs, tokens = logits.log_softmax(-1, dtype=torch.float32).max(-1)
    return tokens, logprobs


class CapturedDecode:
    """A decode of one batch size as a CUDA graph, which reads each batch from the same tensors."""

    def __init__(self, stack: Stack, padding: Batch) -> None:
        self.batch, self.graph = padding, torch.cuda.CUDAGraph()
        greedy(stack(padding))  # For cuBLAS, which cannot start in a capture. It changes no slot.
        with torch.cuda.graph(self.graph):
            self.result = greedy(stack(padding))

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        for name, tensor in vars(self.batch).items():
            if tensor is not None:
                tensor.copy_(getattr(batch, name))
        self.graph.replay()
        return self.result


class Engine:
    """Each step admits what fits, prefills up to `chunk` tokens, and decodes the other requests."""

    def __init__(
        self,
        stack: Stack,
        max_length: int,
        chunk: int,
        draft: Callable[[Request, int], list[int]] = draft_by_lookup,
    ) -> None:
        self.stack, self.setup, self.chunk, self.draft = stack, stack.setup, chunk, draft
        self.max_length = max_length
        self.free_slots = [slot for slot in range(self.setup.slots) if slot != PAD_SLOT]
        self.free_pages = list(range(self.setup.pages))
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self.graphs: dict[int, CapturedDecode] = {}

    def pages_needed(self, request: Request) -> int:
        return pages_for(len(request.prompt) + request.max_new_tokens + self.setup.drafts)

    def submit(self, request: Request) -> None:
        length = len(request.prompt) + request.max_new_tokens
        if not request.prompt or request.max_new_tokens < 1:
            raise ValueError("request is empty; expected a prompt, and at least one new token")
        if length > self.max_length or self.pages_needed(request) > self.setup.pages:
            raise ValueError(
                f"request has {length} tokens; expected at most {self.max_length}, "
                f"which fit in the cache's {self.setup.pages} pages"
            )
        self.waiting.append(request)

    def run(self) -> None:
        while self.waiting or self.running:
            self.step()

    def step(self) -> None:
        self.admit()
        self.prefill()
        self.retire()
        self.decode()
        self.retire()

    def admit(self) -> None:
        """A request takes all its pages at once, so that none is ever evicted."""
        while self.waiting and self.free_slots:
            if (pages := self.pages_needed(self.waiting[0])) > len(self.free_pages):
                return
            request = self.waiting.popleft()
            request.slot = self.free_slots.pop()
            request.pages = [self.free_pages.pop() for _ in range(pages)]
            self.running.append(request)

    def retire(self) -> None:
        for request in [r for r in self.running if len(r.output) == r.max_new_tokens]:
            self.running.remove(request)
            self.free_slots.append(request.slot)
            self.free_pages += request.pages

    def page_table(self, requests: list[Request]) -> list[list[int]]:
        columns = pages_for(self.max_length + self.setup.drafts)
        return [request.pages + [0] * (columns - len(request.pages)) for request in requests]

    def ints(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.setup.device)

    def prefill_batch(self, chunks: dict[Request, list[int]]) -> Batch:
        ints = self.ints
        return Batch(
            tokens=ints([*itertools.chain(*chunks.values())]),
            slots=ints([request.slot for request in chunks]),
            pages=ints(self.page_table([*chunks])),
            lengths=ints([request.cached + len(chunk) for request, chunk in chunks.items()]),
            offsets=ints([0, *itertools.accumulate(map(len, chunks.values()))]),
            resumed=ints([request.cached for request in chunks]) > 0,
        )

    def prefill(self) -> None:
        """A prompt is cut at multiples of `chunk`, so that its roundings depend on no other's."""
        chunks, room = {}, self.chunk
        for request in self.running:
            chunk = request.prompt[request.cached : request.cached + self.chunk]
            if 0 < len(chunk) <= room:
                chunks[request] = chunk
                room -= len(chunk)
        if not chunks:
            return
        tokens, logprobs = (t.tolist() for t in greedy(self.stack(self.prefill_batch(chunks))))
        for i, (request, chunk) in enumerate(chunks.items()):
            request.cached += len(chunk)
            if request.cached == len(request.prompt):
                request.emit([tokens[i]], [logprobs[i]])
        self.counts["prefill passes"] += 1

    def decode_batch(self, requests: list[Request], inputs: list[list[int]], size: int) -> Batch:
        """Rows with the pad slot and no length fill it up to `size`."""
        ints, tokens, missing = self.ints, 1 + self.setup.drafts, size - len(requests)
        rows = requests + [Request([], 0)] * missing
        return Batch(
            tokens=ints(inputs + [[0] * tokens] * missing),
            slots=ints([row.slot for row in rows]),
            pages=ints(self.page_table(rows)),
            lengths=ints([request.cached + tokens for request in requests] + [0] * missing),
            accepted=ints([row.accepted for row in rows]) if self.setup.drafts else None,
        )

    def run_decode(self, requests: list[Request], inputs: list[list[int]]) -> tuple[Tensor, Tensor]:
        size = 1 << (len(requests) - 1).bit_length()  # Few sizes, so few graphs.
        batch = self.decode_batch(requests, inputs, size)
        if self.setup.device.type == "cpu":
            return greedy(self.stack(batch))
        if size not in self.graphs:
            self.graphs[size] = CapturedDecode(self.stack, self.decode_batch([], [], size))
        return self.graphs[size](batch)

    def decode(self) -> None:
        """Runs each request's last token and its drafts. A draft is right if the model would have
        chosen it, and then the model's choice after it counts too."""
        if not (requests := [request for request in self.running if request.output]):
            return
        drafts = self.setup.drafts
        inputs = [[r.output[-1], *(self.draft(r, drafts) if drafts else ())] for r in requests]
        tokens, logprobs = (t.tolist() for t in self.run_decode(requests, inputs))
        for i, request in enumerate(requests):
            kept = 1
            while kept <= drafts and inputs[i][kept] == tokens[i][kept - 1]:
                kept += 1
            request.emit(tokens[i][:kept], logprobs[i][:kept])
            request.accepted = kept
            request.cached += kept
            self.counts.update({"drafts": drafts, "accepted drafts": kept - 1})
        self.counts["decode passes"] += 1


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=CONFIGS / "small-mamba2.json", help="a config.json, folder or hub id")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--drafts", type=int, choices=range(16), default=0, metavar="0..15", help="in each step")
    add("--requests", type=int, choices=range(1, 1001), default=24, metavar="1..1000")
    options = parser.parse_args(arguments)
    try:
        model = read_model(options.model)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    setup = Setup(model, torch.device(options.device), slots=9, pages=48, drafts=options.drafts)
    engine = Engine(Stack(setup), max_length=512, chunk=256)
    random.seed(0)
    requests = [
        Request(random.choices(range(model.vocab_size), k=length), random.randint(1, 64))
        for length in random.choices(range(1, 449), k=options.requests)
    ]
    start = time.perf_counter()
    for request in requests:
        engine.submit(request)
    engine.run()
    seconds = time.perf_counter() - start

    for r in requests:
        print(f"slot {r.slot}: {len(r.prompt):3} tokens in, {len(r.output):2} out: {r.output[:8]}")
    print(*(f"{count} {name}" for name, count in engine.counts.items()), sep=", ")
    print(f"{sum(len(r.output) for r in requests)} tokens in {seconds:.2f} s on {setup.device}")


if __name__ == "__main__":
    main()
