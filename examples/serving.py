"""Serves a hybrid model with random weights as an engine would. docs/serving.md explains it."""

import argparse
import collections
import dataclasses
import itertools
import random
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from serving_layers import PAD_SLOT, PAGE_SIZE, Batch, Setup, Stack, pages_for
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
    reused: int = 0  #: those of them that came from the prefix cache

    @property
    def room(self) -> int:
        return self.max_new_tokens - len(self.output)

    def emit(self, tokens: list[int], logprobs: list[float]) -> None:
        self.output += tokens
        self.logprobs += logprobs


@dataclasses.dataclass
class Prefix:
    """A slot as it was after some tokens, and their pages, which requests may share."""

    slot: int
    pages: list[int]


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
    """Each step admits what fits, prefills up to `chunk` tokens, and decodes the other requests.

    `cache_slots` of the pool's slots keep the prefixes that were used last.
    """

    def __init__(
        self,
        stack: Stack,
        max_length: int,
        chunk: int,
        draft: Callable[[Request, int], list[int]] = draft_by_lookup,
        cache_slots: int = 0,
    ) -> None:
        self.stack, self.setup, self.chunk, self.draft = stack, stack.setup, chunk, draft
        self.max_length, self.cache_slots = max_length, cache_slots
        self.max_running = self.setup.slots - 1 - cache_slots
        if cache_slots < 0 or self.max_running < 1:
            raise ValueError(f"cache_slots is {cache_slots}; expected 0 to {self.setup.slots - 2}")
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        #: By their tokens. The first is the next to go.
        self.prefixes: collections.OrderedDict[tuple[int, ...], Prefix] = collections.OrderedDict()
        self.counts: collections.Counter[str] = collections.Counter()
        self.graphs: dict[int, CapturedDecode] = {}

    def free_slot(self) -> int:
        taken = [request.slot for request in self.running]
        taken += [prefix.slot for prefix in self.prefixes.values()]
        return max({*range(self.setup.slots)} - {PAD_SLOT, *taken})

    def pages_left_by(self, holders: Iterable[Request | Prefix]) -> list[int]:
        return sorted({*range(self.setup.pages)}.difference(*(each.pages for each in holders)))

    @property
    def free_pages(self) -> list[int]:
        return self.pages_left_by([*self.running, *self.prefixes.values()])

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

    def longest_prefix(self, request: Request) -> tuple[int, ...]:
        """It leaves at least one token to run, whose logits give the first output."""
        text = tuple(request.prompt[:-1])
        found = sorted((key for key in self.prefixes if key == text[: len(key)]), key=len)
        for key in found:
            self.prefixes.move_to_end(key)
        return found[-1] if found else ()

    def admit(self) -> None:
        """A request takes all its pages at once, so that only prefixes are ever evicted."""
        while self.waiting and len(self.running) < self.max_running:
            request, key = self.waiting[0], self.longest_prefix(self.waiting[0])
            prefix = self.prefixes.get(key, Prefix(PAD_SLOT, []))
            shared = prefix.pages[: len(key) // PAGE_SIZE]
            own = self.pages_needed(request) - len(shared)
            if own > len(self.pages_left_by(self.running)):
                return
            if own > len(self.free_pages):
                self.prefixes.popitem(last=False)
                continue
            request.slot, request.pages = self.free_slot(), shared + self.free_pages[:own]
            if key:
                self.stack.pool.copy(self.ints([prefix.slot]), self.ints([request.slot]))
                if len(key) % PAGE_SIZE:  # The request will write the rest of that page.
                    self.stack.copy_page(prefix.pages[-1], request.pages[len(shared)])
                request.cached = request.reused = len(key)
                self.counts["reused tokens"] += len(key)
            self.running.append(self.waiting.popleft())

    def cache_prefix(self, request: Request) -> None:
        """Keeps the request as it is now, whatever its slot has pending."""
        key = tuple((request.prompt + request.output)[: request.cached])
        if not self.cache_slots or key in self.prefixes:
            return
        if len(self.prefixes) == self.cache_slots:
            self.prefixes.popitem(last=False)
        prefix = self.prefixes[key] = Prefix(self.free_slot(), request.pages[: pages_for(len(key))])
        self.stack.pool.copy(self.ints([request.slot]), self.ints([prefix.slot]))

    def retire(self) -> None:
        for request in [r for r in self.running if not r.room]:
            self.cache_prefix(request)  # For the chat's next turn.
            self.running.remove(request)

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
            end = (request.cached // self.chunk + 1) * self.chunk
            chunk = request.prompt[request.cached : end]
            if 0 < len(chunk) <= room:
                chunks[request] = chunk
                room -= len(chunk)
        if not chunks:
            return
        tokens, logprobs = (t.tolist() for t in greedy(self.stack(self.prefill_batch(chunks))))
        for i, (request, chunk) in enumerate(chunks.items()):
            request.cached += len(chunk)
            if request.cached % self.chunk == 0:
                self.cache_prefix(request)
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
        accepted = []
        for i, request in enumerate(requests):
            kept = 1
            while kept < min(1 + drafts, request.room) and inputs[i][kept] == tokens[i][kept - 1]:
                kept += 1
            request.emit(tokens[i][:kept], logprobs[i][:kept])
            request.cached += kept
            accepted.append(kept)
            self.counts.update({"drafts": drafts, "accepted drafts": kept - 1})
        if drafts:
            self.stack.pool.accept(self.ints([r.slot for r in requests]), self.ints(accepted))
        self.counts["decode passes"] += 1


def chat(engine: Engine, count: int) -> list[tuple[Request, Request]]:
    """Chats of two turns, which all open with the same system prompt. Returns each one's turns."""
    luck, vocabulary = random.Random(0), range(engine.setup.model.vocab_size)
    system_prompt = luck.choices(vocabulary, k=engine.chunk)

    def turn(histories: list[list[int]]) -> list[Request]:
        requests = []
        for history in histories:
            message = luck.choices(vocabulary, k=luck.randint(1, 192))
            requests.append(Request(history + message, luck.randint(1, 64)))
            engine.submit(requests[-1])
        engine.run()
        return requests

    chats: list[tuple[Request, Request]] = []
    while left := count - len(chats):
        first = turn([system_prompt] * min(left, engine.max_running))
        chats += zip(first, turn([r.prompt + r.output for r in first]), strict=True)
    return chats


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=CONFIGS / "small-mamba2.json", help="a config.json, folder or hub id")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--drafts", type=int, choices=range(16), default=0, metavar="0..15", help="in each step")
    add("--requests", type=int, choices=range(1, 1001), default=24, metavar="1..1000", help="chats")
    add("--state-format", help="such as int16 or byte_planes; by default the config's dtype")
    options = parser.parse_args(arguments)
    try:
        setup = Setup(
            read_model(options.model), torch.device(options.device), slots=1 + 8 + 24, pages=160,
            drafts=options.drafts, state_format=options.state_format,
        )  # fmt: skip
        engine = Engine(Stack(setup), max_length=768, chunk=256, cache_slots=24)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    start = time.perf_counter()
    chats = chat(engine, options.requests)
    seconds = time.perf_counter() - start

    def sizes(r: Request) -> str:
        return f"{r.reused:3} cached, {len(r.output):2} out"

    for first, second in chats:
        print(
            f"slot {first.slot:2}: {len(first.prompt)} tokens in, {sizes(first)}; "
            f"then {len(second.prompt)} in, {sizes(second)}: {second.output[:8]}"
        )
    print(*(f"{count} {name}" for name, count in engine.counts.items()), sep=", ")
    tokens = sum(len(request.output) for turns in chats for request in turns)
    print(f"{tokens} tokens in {seconds:.2f} s on {setup.device}")


if __name__ == "__main__":
    main()
