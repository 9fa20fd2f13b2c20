"""Models of each family on plait, beside transformers' PyTorch path and a float64 recurrence."""

import copy
import io
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from harness import BF16, F16, TARGETS
from plait.bench.reference import relative_error
from plait.integrations import transformers as integration
from plait.integrations.transformers import disable, enable
from transformers_models import (
    FAMILIES,
    VOCABULARY,
    build,
    feed,
    float64_logits,
    left_padded,
    logits_in_pieces,
    model_of,
    new_cache,
    recurrent_layers,
)

#: Of fp32 logits, in norm. A wrong token or state is off by 1e-2 or more.
FP32_ERROR = 2e-5
#: A prefill, two steps, a further chunk, and two steps.
LENGTHS, ENDS = [46, 11, 29], [37, 38, 39, 44, 45, 46]
ROOT = Path(__file__).parents[1]

every_family = pytest.mark.parametrize("family", FAMILIES)
both_recurrences = pytest.mark.parametrize("family", ["nemotron_h", "qwen3_5"])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def on_plait(model, device):
    """A copy. The stock model stays on the CPU, where transformers takes no other kernels."""
    model = copy.deepcopy(model).to(device)
    assert enable(model).taken == tuple(recurrent_layers(model))
    return model


def errors(stock, device, lengths=LENGTHS, ends=ENDS):
    """Of plait's logits and of transformers', against float64, and then against each other."""
    tokens, mask = left_padded(lengths)
    exact = float64_logits(stock, tokens, mask)
    ours = logits_in_pieces(on_plait(stock, device), tokens, mask, ends)
    theirs = logits_in_pieces(stock, tokens, mask, ends)
    pairs = (ours, exact), (theirs, exact), (ours, theirs.double())
    return [relative_error(*pair) for pair in pairs]


def generated(model, tokens, mask, **options):
    return model.generate(
        tokens.to(model.device), attention_mask=mask.to(model.device), max_new_tokens=8,
        do_sample=False, output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip


def assert_same_generation(ours, theirs):
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    logits = torch.cat(ours.logits).cpu()
    assert relative_error(logits, torch.cat(theirs.logits).double()) < FP32_ERROR


@every_family
def test_prefill_and_cached_decode_of_a_left_padded_batch(device, family):
    assert max(errors(model_of(family), device)) < FP32_ERROR


@both_recurrences
@pytest.mark.parametrize("first", [1, 2])
def test_a_prompt_shorter_than_the_convolution(device, family, first):
    assert max(errors(model_of(family), device, [5], range(first, 6))) < FP32_ERROR


@every_family
def test_no_cache_and_padding_anywhere(device, family):
    stock, (tokens, mask) = model_of(family), left_padded([20, 20, 9])
    mask[0, 15:] = mask[1, 6:9] = 0
    ours, theirs = (
        feed(model, None, tokens, mask, 0, 20)[mask == 1]
        for model in (on_plait(stock, device), stock)
    )
    assert relative_error(ours, theirs.double()) < FP32_ERROR


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*((family, BF16) for family in FAMILIES), ("granite", F16), ("qwen3_5", F16)],
    ids=str,
)
def test_half_precision_is_as_close_to_float64_as_stock(device, family, dtype):
    ours, theirs, _ = errors(model_of(family, dtype=dtype), device)
    # Most of either error comes from the other layers' roundings, which fall at random.
    assert ours < 1.25 * theirs


@pytest.mark.parametrize(
    ("family", "change"),
    [("mamba2", {"time_step_limit": (0.2, 0.4)}), ("zamba2", {"time_step_min": 0.3})],
)
def test_stock_forgets_the_time_steps_limit_in_decode_and_plait_does_not(device, family, change):
    stock = build(family, **change)
    assert max(errors(stock, device, ends=[46])) < FP32_ERROR
    ours, theirs, _ = errors(stock, device)
    assert ours < FP32_ERROR and theirs > 100 * FP32_ERROR


@pytest.mark.parametrize(
    ("family", "change"), [("mamba2", {"use_bias": True}), ("falcon_h1", {"mamba_proj_bias": True})]
)
def test_stock_lets_the_projections_bias_in_from_padding_and_plait_does_not(device, family, change):
    stock = build(family, **change)
    assert max(errors(stock, device, lengths=[46, 46])) < FP32_ERROR
    ours, theirs, _ = errors(stock, device)
    assert ours < FP32_ERROR and theirs > 100 * FP32_ERROR


@every_family
@pytest.mark.parametrize("beams", [1, 3])
def test_generate(device, family, beams):
    stock, prompts = model_of(family), left_padded([9, 4])
    ours, theirs = (
        generated(m, *prompts, num_beams=beams) for m in (on_plait(stock, device), stock)
    )
    assert_same_generation(ours, theirs)
    if beams > 1:
        assert (theirs.beam_indices.diff() != 0).any(), "no beam took another's state"


@both_recurrences
def test_drafts_that_are_rolled_back(device, family):
    stock, (tokens, mask) = model_of(family), left_padded([16])
    model = on_plait(stock, device)
    cache = new_cache(model)
    cache.activate_past_recording(recurrent_states_to_keep=4)
    pieces, start = [], 0
    for accepted, rejected in [(2, 3), (1, 4), (5, 0), (1, 0), (2, 1), (5, 2)]:
        end = start + accepted
        drafts = torch.cat([tokens[:, :end], left_padded([rejected + 1])[0][:, 1:]], 1)
        logits = feed(model, cache, drafts, torch.ones_like(drafts), start, end + rejected)
        cache.crop(-rejected)
        pieces.append(logits[0, :accepted])
        start = end
    assert relative_error(torch.cat(pieces), float64_logits(stock, tokens, mask)) < FP32_ERROR


@both_recurrences
def test_generate_with_drafts_from_the_prompt(device, family):
    stock, tokens = model_of(family), torch.arange(2, VOCABULARY)[None]
    prompt = tokens, torch.ones_like(tokens)
    ours = generated(on_plait(stock, device), *prompt, prompt_lookup_num_tokens=3)
    assert_same_generation(ours, generated(stock, *prompt))


@both_recurrences
def test_a_static_cache_used_twice(device, family):
    stock = model_of(family)
    model, cache = on_plait(stock, device), transformers.StaticCache(stock.config, 20)
    for lengths in ([9, 4], [2, 7]):
        prompts = left_padded(lengths)
        ours = generated(model, *prompts, cache=cache, disable_compile=True)
        assert_same_generation(ours, generated(stock, *prompts))
        cache.reset()


@both_recurrences
@pytest.mark.parametrize("switches", [(enable, disable) * 3, (disable, enable) * 3])
def test_either_side_continues_the_others_cache(family, switches):
    model, (tokens, mask) = model_of(family), left_padded(LENGTHS)
    exact, cache, pieces = float64_logits(model, tokens, mask), new_cache(model), []
    for switch, start, end in zip(switches, [0, *ENDS], ENDS, strict=False):
        switch(model)
        pieces.append(feed(model, cache, tokens, mask, start, end))
    assert relative_error(torch.cat(pieces, 1)[mask == 1], exact) < FP32_ERROR
    counts = [getattr(entry, "cumulative_length_linear", None) for entry in cache.layers]
    assert [count for count in counts if count is not None] == [46, 46]


@both_recurrences
@pytest.mark.parametrize(
    "packing",
    [{"seq_idx": [[0] * 5 + [1] * 7]}, {"cu_seq_lens_q": [0, 5, 12]}],
    ids=lambda packing: next(iter(packing)),
)
def test_packed_sequences_stay_apart(device, family, packing):
    stock, hidden = model_of(family), torch.randn(1, 12, 32)
    theirs, ours = (
        next(iter(recurrent_layers(m).values())) for m in (stock, on_plait(stock, device))
    )
    packing = {name: torch.tensor(value, device=device).int() for name, value in packing.items()}
    alone = torch.cat([theirs(part) for part in hidden.split([5, 7], 1)], 1)
    assert relative_error(ours(hidden.to(device), **packing).cpu(), alone.double()) < FP32_ERROR
    with pytest.raises(ValueError, match=f"^{next(iter(packing))} came with a cache"):
        ours(hidden.to(device), cache=new_cache(stock), **packing)


@both_recurrences
def test_a_layer_compiles_whole(device, family):
    model, hidden = on_plait(model_of(family), device), torch.randn(2, 7, 32, device=device)
    layer = next(iter(recurrent_layers(model).values()))
    torch.compiler.reset()
    compiled, caches = torch.compile(layer, backend="aot_eager", fullgraph=True), {}
    for piece in hidden.split([5, 1, 1], 1):
        ours, eager = (f(piece, caches.setdefault(f, new_cache(model))) for f in (compiled, layer))
        assert ours.equal(eager)


@pytest.mark.gpu
@both_recurrences
def test_generate_compiles_its_decode_into_cuda_graphs(family):
    stock, prompts = model_of(family), left_padded([9, 4])
    ours = generated(on_plait(stock, "cuda"), *prompts, cache_implementation="static")
    assert_same_generation(ours, generated(stock, *prompts))


@both_recurrences
def test_autocast(device, family):
    stock, (tokens, mask) = model_of(family), left_padded(LENGTHS)
    exact = float64_logits(stock, tokens, mask)
    with torch.autocast("cpu", BF16), torch.autocast(device, BF16):
        ours, theirs = (
            logits_in_pieces(m, tokens, mask, ENDS) for m in (on_plait(stock, device), stock)
        )
    assert relative_error(ours, exact) < 1.25 * relative_error(theirs, exact)


@every_family
def test_every_gpu_takes_these_layers(family):
    module, _ = recurrent_layers(model_of(family, dtype=BF16)).values()
    notes = {target: integration._layer_for(module).check(target) for target in TARGETS}
    # Without a norm the scan reads z from the projection, whose rows are 584 bytes apart here.
    assert ("aligned to 8 bytes" in str(notes)) == (family == "falcon_h1_no_norm")


def runs_on_plait(model):
    """The names of the layers that do without their own forward, which fails without this."""
    names = []
    for name, layer in recurrent_layers(model).items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys.modules[type(layer).__module__], "causal_conv1d_forward", None)
            try:
                layer(torch.randn(1, 2, 32, dtype=layer.A_log.dtype))
                names.append(name)
            except TypeError:
                pass
    return tuple(names)


@every_family
def test_enable_says_what_it_took_and_disable_undoes_it(family):
    model, other, (tokens, _) = model_of(family), model_of(family), left_padded([6])
    names, before = tuple(recurrent_layers(model)), model(tokens).logits
    for _ in range(2):
        assert enable(model) == integration.Report(names, {}, ())
    assert (runs_on_plait(model), runs_on_plait(other)) == (names, ())
    assert model.state_dict().keys() == other.state_dict().keys()
    assert (disable(model), disable(model), runs_on_plait(model)) == (names, (), ())
    assert model(tokens).logits.equal(before)


def test_the_report_reads_well():
    assert str(enable(model_of("granite"))) == (
        "plait runs 2 of 2 recurrent layers: model.layers.{0,2}.mamba"
    )


def test_a_copy_runs_on_its_own_weights():
    model, saved = on_plait(model_of("mamba2"), "cpu"), io.BytesIO()
    torch.save(model, saved)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    tokens, _ = left_padded([6])
    before = model(tokens).logits
    for layer in recurrent_layers(model).values():
        layer.A_log += 1
    assert not model(tokens).logits.equal(before)
    for other in copies:
        assert len(runs_on_plait(other)) == 2 and other(tokens).logits.equal(before)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda layer: setattr(layer, "forward", layer.forward.__call__), "replaced its forward"),
        (lambda layer: setattr(layer, "activation", "gelu"), "conv_activation is .gelu."),
        (lambda layer: setattr(layer, "norm", torch.nn.LayerNorm(64)), "its norm is a LayerNorm"),
        (lambda layer: layer.to("meta"), "its weights are on meta"),
        (lambda layer: layer.double(), "float64"),
        (
            lambda layer: setattr(layer, "__class__", type("Own", (type(layer),), {})),
            r"plait does not know \S*Own",
        ),
    ],
)
def test_a_layer_that_cannot_be_taken_is_left_with_a_warning(spoil, reason):
    model = model_of("mamba2")
    (first, spoiled), (second, _) = recurrent_layers(model).items()
    spoil(spoiled)
    with pytest.warns(UserWarning, match=f"runs 1 of 2 .*\nleft {first}: .*{reason}"):
        report = enable(model)
    assert (report.taken, list(report.left), disable(model)) == ((second,), [first], (second,))


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("llama", "LlamaForCausalLM with no recurrent layer that plait can take; it knows .*Bamba"),
        ("mamba", r"left backbone.layers.0.mixer: plait does not know \S*MambaMixer"),
    ],
)
def test_a_model_with_no_layer_to_take(model_type, message):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    with pytest.raises(ValueError, match=message):
        enable(transformers.AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize("switch", [enable, disable])
def test_a_name_is_not_a_model(switch):
    with pytest.raises(TypeError, match="model is str; expected a loaded transformers model"):
        switch("Qwen/Qwen3.5-0.8B")


@pytest.mark.parametrize("version", ["4.57.1", "5.2.0", "5.17.0", "5.270.0", "6.0.0.dev0"])
def test_an_unknown_release(monkeypatch, version):
    model = model_of("mamba2")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(RuntimeError, match=f"^transformers is {version}; expected .*pip install"):
        enable(model)
    assert runs_on_plait(model) == ()


def test_training_is_refused():
    model, (tokens, _) = on_plait(model_of("mamba2"), "cpu"), left_padded([6])
    with torch.enable_grad():
        with pytest.raises(RuntimeError, match=r"gradients are on.*disable\(model\)"):
            model(tokens)
        assert not model.requires_grad_(False)(tokens).logits.requires_grad


def test_a_cache_that_does_not_fit_is_left_as_it_was():
    model, (tokens, mask) = on_plait(model_of("mamba2"), "cpu"), left_padded([6, 6])
    cache = new_cache(model)
    feed(model, cache, tokens, mask, 0, 5)
    before = cache.layers[0].recurrent_states[0].clone()
    with pytest.raises(ValueError, match="cache holds 2 sequences; expected 1"):
        feed(model, cache, tokens[:1], mask[:1], 5, 6)
    cache.activate_past_recording(recurrent_states_to_keep=256)
    with pytest.raises(ValueError, match="256 draft tokens; expected at most 255"):
        feed(model, cache, tokens, mask, 5, 6)
    assert cache.layers[0].recurrent_states[0].equal(before)
    with pytest.raises(ValueError, match="cache holds a DynamicLayer for layer 0"):
        feed(
            model, transformers.DynamicCache(config=transformers.LlamaConfig()), tokens, mask, 0, 5
        )


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["generate.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples/generate.py"), run_name="__main__")


def save_tokenizer(folder):
    """Each token is a word, its own number. Like many, it has none for padding."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)})
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(
        folder
    )


@pytest.mark.parametrize("family", ["granite", "qwen3_next"])
def test_the_example_on_a_saved_model(device, family, tmp_path, monkeypatch, capsys):
    stock, prompts = model_of(family), [[5, 9, 33, 4, 17], [8, 21]]
    stock.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)

    def text(tokens):
        return " ".join(f"w{token}" for token in tokens if token)

    run_example(monkeypatch, tmp_path, *map(text, prompts), "--tokens", 8, "--device", device)
    alone = [torch.tensor([prompt]) for prompt in prompts]
    expected = [text(generated(stock, t, torch.ones_like(t)).sequences[0].tolist()) for t in alone]
    output = capsys.readouterr()
    assert output.out.strip().split("\n\n") == expected
    assert "plait runs 2 of 2" in output.err


def test_the_example_names_a_folder_that_holds_no_model(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"^cannot run .*config\.json"):
        run_example(monkeypatch, tmp_path, "w5")


def test_the_benchmark_runs_both_sides(device):
    benchmark = runpy.run_path(str(ROOT / "benchmarks/versus_transformers.py"))
    model, sides = model_of("qwen3_5").to(device), []

    def clock():
        sides.append(any("forward" in vars(layer) for layer in recurrent_layers(model).values()))
        return len(sides) * (1 if sides[-1] else 3)

    row = benchmark["compare"](model, benchmark["workload"]("2x5+3"), 1, clock)
    # Three passes through two layers, each with five projections: 36 of 74 ticks lie between them.
    assert row.split(" | ")[1:8] == [
        "3,000.0 / 1,000.0", "3.00", "1,500.0 / 500.0", "3.00", "6,000.0 / 2,000.0", "3.00",
        "49% / 49%",
    ]  # fmt: skip
