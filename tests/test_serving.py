"""The serving example, and its benchmark."""

import functools
import importlib.util
import random
import re

import pytest
import torch

import plait
from plait.bench import reference, workload
from serving_example import CONFIGS, ROOT, layers, loop, model_of

CHUNK = 70
#: Prompts of one token, of whole chunks and of several, and outputs past a log and a page.
SIZES = [(5, 30), (150, 12), (1, 9), (70, 1), (60, 20), (141, 25), (3, 2), (20, 19), (64, 10)]
MODELS = {
    "mamba2": ("small-mamba2", {}),
    "delta": ("small-delta", {}),
    "mamba2-no-norm": ("small-mamba2", {"normed": False, "conv_width": 3}),
    "kda": ("small-delta", {"per_channel": True, "lower_bound": -5, "gate_activation": "sigmoid"}),
}


@pytest.fixture(autouse=True)
def _one_thread():
    """Thousands of tiny calls would each wait for a second thread to be scheduled."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def batch_invariant(monkeypatch):
    """PyTorch's own sums follow the batch, so they are made too exact for that to show."""

    def exactly(function):
        def exact(x, other, **options):
            other = other.double() if torch.is_tensor(other) else other
            return function(x.double(), other, **options).to(x.dtype)

        return exact

    for name in ("linear", "rms_norm"):
        monkeypatch.setattr(layers, name, exactly(getattr(layers, name)))
    plait.set_batch_invariant(True)
    yield
    plait.set_batch_invariant(False)


def new_stack(name, device, drafts, slots=5, pages=8, state_format=None, **changes):
    """Too few slots and pages for all the requests."""
    config, own_changes = MODELS[name]
    model = model_of(config, **own_changes, **changes)
    return layers.Stack(
        layers.Setup(model, torch.device(device), slots, pages, drafts, state_format=state_format)
    )


def new_requests():
    tokens = random.Random(0)
    return [loop.Request(tokens.choices(range(64), k=length), new) for length, new in SIZES]


def serve(stack, requests, draft=loop.draft_by_lookup):
    engine = loop.Engine(stack, max_length=192, chunk=CHUNK, draft=draft)
    for request in requests:
        engine.submit(request)
    engine.run()
    return engine


@functools.cache
def drafter(name, device, **changes):
    """Knows the outputs without drafts, and gets one token in four wrong."""
    serve(new_stack(name, device, 0, **changes), known := new_requests())
    outputs = {tuple(request.prompt): request.output for request in known}

    def draft(request, count):
        done, output = len(request.output), outputs[tuple(request.prompt)]
        guesses, luck = (output[done:] + [0] * count)[:count], random.Random(done)
        return [(token + (luck.random() < 0.25)) % 64 for token in guesses]

    return draft


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("name", ["mamba2", "delta"])
def test_each_request_gives_what_it_gives_alone(name, drafts, device, batch_invariant):
    draft, together = drafter(name, device), new_requests()
    engine = serve(new_stack(name, device, drafts), together, draft)
    passes = 0
    for request, alone in zip(together, new_requests(), strict=True):
        passes += serve(new_stack(name, device, drafts), [alone], draft).counts["prefill passes"]
        assert len(request.output) == request.max_new_tokens
        assert (request.output, request.logprobs) == (alone.output, alone.logprobs)

    assert passes > len(SIZES) and passes > engine.counts["prefill passes"]  # Cut, and packed.
    assert len({request.slot for request in together}) < len(together)
    pages = [page for request in together for page in request.pages]
    assert len(set(pages)) < len(pages) and sorted(engine.free_pages) == [*range(8)]
    assert drafts == 0 or 0.2 < engine.counts["accepted drafts"] / engine.counts["drafts"] < 0.8
    assert (len(engine.graphs) > 1) == (device == "cuda")


def float64_recurrent(w, x):
    model, projection = w["model"], x @ w["in_proj"].T

    def convolved(inputs):
        past = torch.zeros(inputs.shape[1], model.conv_width)
        return reference.causal_conv1d(past, inputs.T, w["conv_weight"], w["conv_bias"], "silu")[
            0
        ].T

    if "D" in w:
        heads, head_dim, dstate, groups = model.recurrence
        z, mixed, dt = projection.tensor_split([heads * head_dim, -heads], 1)
        x, B, C = convolved(mixed).tensor_split([heads * head_dim, -groups * dstate], 1)
        y, _ = reference.mamba_scan(
            torch.zeros(heads, head_dim, dstate), x.unflatten(1, (heads, -1)), dt, w["A"],
            *(t.unflatten(1, (groups, -1)) for t in (B, C)), w["D"], None, w["dt_bias"], True,
        )  # fmt: skip
        y, size = y.flatten(1), heads * head_dim // groups
        if not model.normed:
            return y * z * z.sigmoid()
        return reference.gated_rms_norm(y, w["norm_weight"], z, size, layers.EPS)

    key_heads, heads, key_dim, value_dim = model.recurrence
    z_start = model.recurrence.conv_channels
    b_start = z_start + heads * value_dim
    mixed, z, b, a = projection.tensor_split([z_start, b_start, b_start + heads], 1)
    q, k, v = convolved(mixed).tensor_split([key_heads * key_dim, -heads * value_dim], 1)
    y, _ = reference.delta_rule_scan(
        torch.zeros(heads, value_dim, key_dim),
        q=q.unflatten(1, (key_heads, -1)), k=k.unflatten(1, (key_heads, -1)),
        v=v.unflatten(1, (heads, -1)), a=a.unflatten(1, (heads, -1)), b=b, A_log=w["A_log"],
        dt_bias=w["dt_bias"], lower_bound=model.lower_bound, use_qk_l2norm=True,
    )  # fmt: skip
    return reference.gated_rms_norm(
        y, w["norm_weight"], z.view(y.shape), None, layers.EPS, model.gate_activation, True
    ).flatten(1)


def float64_attention(w, x):
    heads, kv_heads, head_dim = w["shape"]
    q, k, v = (x @ w["in_proj"].T).unflatten(1, (-1, head_dim)).tensor_split([heads, -kv_heads], 1)
    visible = torch.ones(len(x), len(x), dtype=torch.bool).tril()
    return reference.attention(q, k, v, visible, head_dim**-0.5)[0].flatten(1)


def float64_logprobs(stack, tokens):
    """After each token of one request, with no cache, chunks or drafts."""

    def weights(owner):
        return {k: v.cpu().double() if torch.is_tensor(v) else v for k, v in vars(owner).items()}

    x = weights(stack)["embedding"][tokens]
    for kind, block in zip(stack.setup.model.blocks, stack.blocks, strict=True):
        w, normed = weights(block), reference.gated_rms_norm(x, eps=layers.EPS)
        if kind == "mlp":
            x = x + torch.nn.functional.silu(normed @ w["up"].T) @ w["down"].T
        else:
            mix = float64_recurrent if kind == "recurrent" else float64_attention
            x = x + mix(w, normed) @ w["out_proj"].T
    return (reference.gated_rms_norm(x, eps=layers.EPS) @ weights(stack)["head"].T).log_softmax(1)


def check_against_float64(stack, requests):
    # Logits of up to 4, after a few roundings to the least precise dtype. Attention's is 16-bit.
    half = torch.float16 if stack.setup.model.dtype == "fp32" else torch.bfloat16
    tolerance = 4 * 4 * torch.finfo(half).eps / 2
    for request in requests:
        exact = float64_logprobs(stack, request.prompt + request.output)
        exact = exact[len(request.prompt) - 1 : -1]
        chosen = exact[range(len(exact)), request.output]
        assert (chosen - torch.tensor(request.logprobs)).abs().max() < tolerance
        assert (exact.amax(1) - chosen).max() < 2 * tolerance


@pytest.mark.parametrize(
    ("name", "drafts", "dtype"),
    [(name, drafts, "fp32") for name in MODELS for drafts in (0, 3)]
    + [("mamba2", 15, "bf16"), ("delta", 0, "bf16")],
)
def test_the_stack_matches_a_float64_model(name, drafts, dtype, device):
    stack, requests = new_stack(name, device, drafts, dtype=dtype), new_requests()
    serve(stack, requests, drafter(name, device, dtype=dtype) if drafts else None)
    check_against_float64(stack, requests)


@pytest.mark.parametrize(
    ("name", "drafts", "state_format", "pages"),
    [
        ("mamba2", 0, None, 40),
        ("delta", 3, None, 40),
        ("kda", 3, "int16", 40),
        ("delta", 3, None, 6),
    ],
)
def test_later_turns_and_shared_prompts_resume_from_the_cache(
    name, drafts, state_format, pages, device
):
    """With 6 pages, prefixes are evicted to make room."""
    stack, luck = (
        new_stack(name, device, drafts, 12, pages, state_format, dtype="fp32"),
        random.Random(1),
    )
    engine = loop.Engine(stack, max_length=192, chunk=CHUNK, cache_slots=8)

    def turn(*histories):
        requests = [loop.Request(h + luck.choices(range(64), k=9), 21) for h in histories]
        for request in requests:
            engine.submit(request)
        engine.run()
        check_against_float64(stack, requests)
        return requests

    system_prompt = luck.choices(range(64), k=CHUNK + 3)
    (a,) = turn(system_prompt)
    b, c, d = turn(system_prompt, a.prompt + a.output, a.prompt + a.output)
    (e,) = turn(c.prompt + c.output)
    whole_turns = [len(r.prompt + r.output) - 1 for r in (a, a, c)]
    assert (a.reused, b.reused) == (0, CHUNK)
    assert pages == 6 or [c.reused, d.reused, e.reused] == whole_turns
    assert drafts == 0 or 0 < engine.counts["accepted drafts"] < engine.counts["drafts"]


def test_a_cached_prompt_gives_the_same_bits(device, batch_invariant):
    engine = loop.Engine(new_stack("delta", device, 0), 192, CHUNK, cache_slots=3)
    first, again = (new_requests()[1] for _ in range(2))
    for request in (first, again):
        engine.submit(request)
        engine.run()
    assert (again.reused, again.logprobs) == (2 * CHUNK, first.logprobs)


def test_a_cache_that_leaves_no_slot_is_refused():
    with pytest.raises(ValueError, match="cache_slots is 4; expected 0 to 3"):
        loop.Engine(new_stack("mamba2", "cpu", 0), 192, CHUNK, cache_slots=4)


@pytest.mark.parametrize(
    ("prompt", "new", "message"),
    [(0, 1, "is empty"), (1, 0, "is empty"), (190, 3, "193 tokens; expected at most 192")],
)
def test_a_request_that_could_never_finish_is_refused(prompt, new, message):
    with pytest.raises(ValueError, match=message):
        serve(new_stack("mamba2", "cpu", 0), [loop.Request([0] * prompt, new)])


def test_the_examples_command(device, capsys):
    model = ["--model", str(CONFIGS / "small-delta.json")]
    loop.main([*model, "--device", device, "--drafts", "2", "--requests", "10"])
    printed = capsys.readouterr().out
    assert printed.count("tokens in,") == 10 and printed.endswith(f" s on {device}\n")
    assert " accepted drafts" in printed
    # Every second turn resumes from its first, and the last two chats from the system prompt.
    assert printed.count("tokens in, 256 cached") == 2
    for line in printed.splitlines()[:10]:
        _, prompt, _, output, _, cached = map(int, re.findall(r"\d+", line)[:6])
        assert cached == prompt + output - 1


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(workload, "_module", ImportError)
    spec = importlib.util.spec_from_file_location("timed", ROOT / "benchmarks/serving.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def table_of(script, capsys, config, device, *options):
    sizes = ["--batch", "3", "--context", "70", "--tokens", "70", "--device", device]
    script.main(["--model", str(CONFIGS / f"{config}.json"), *sizes, *options])
    printed = capsys.readouterr().out
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines() if config in line]
    return {(row[1].split(",")[0], row[2]): row[3:] for row in rows if len(row) > 1}, printed


@pytest.mark.parametrize("config", ["small-mamba2", "small-delta"])
def test_the_benchmark_lists_peers_that_cannot_run(config, device, script, capsys):
    rows, printed = table_of(script, capsys, config, device, "--peers", "vllm", "flashinfer")
    assert {("decode", "plait"), ("prefill", "plait")} < rows.keys()
    assert all(float(layer) > 0 and gains == "-" for layer, _, gains in rows.values())
    assert re.search("decode, flashinfer.* scan not run: not installed", printed)
    assert "prefill, vllm conv not run: not installed" in printed


def test_the_benchmark_times_only_peers_that_agree_with_plait(script, monkeypatch, capsys):
    conv, step, norm = script.serving_peers.separate_steps(mamba2=True)

    def forgetful(layer, batch):
        return script.serving_peers._mamba_step(
            plait.selective_state_update, layer, batch, disable_state_update=True
        )

    stages = {
        "conv": {"vllm": conv},
        "scan": {"fla": forgetful, "vllm": step},
        "norm": {"vllm": norm},
    }
    monkeypatch.setattr(script.serving_peers, "peers", lambda *_: stages)
    options = "--passes", "decode", "--peers", "vllm", "fla", "fa3"
    rows, printed = table_of(script, capsys, "small-mamba2", "cpu", *options)
    ours, theirs = (
        rows["decode", "plait"],
        rows["decode", "vllm conv + vllm scan + vllm norm + plait's attention"],
    )
    assert float(ours[2].split("x")[0]) == pytest.approx(
        float(theirs[0]) / float(ours[0]), abs=0.01
    )
    assert "fla scan + vllm norm not run: WrongResult: it is off from plait by" in printed
    assert "fa3 not run: not installed" in printed
