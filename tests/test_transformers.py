"""Models of each family on plait, beside transformers' PyTorch path and a float64 recurrence."""

import contextlib
import copy
import functools
import io
import itertools
import pickle
import pkgutil
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

from harness import BF16, F16, F32, TARGETS
from plait.bench.reference import relative_error
from plait.integrations import transformers as integration
from plait.integrations.transformers import _calls, _layout, disable, enable
from plait.models import read_model
from transformers_models import (
    ENDS,
    FAMILIES,
    FP32_ERROR,
    LENGTHS,
    RELEASE,
    VOCABULARY,
    assert_same_generation,
    build,
    cache_argument,
    each_recurrence,
    every_family,
    feed,
    float64_logits,
    generated,
    left_padded,
    logits_in_pieces,
    model_of,
    needs_rollback,
    new_cache,
    norm_of,
    on_plait,
    recurrent_layers,
    require_attention_that_skips_pads,
    save_tokenizer,
    sparse_layers,
)

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def require_stock_decode(stock):
    if RELEASE < (5, 26) and getattr(stock.config, "mamba_rms_norm", False):
        pytest.skip("this release's Falcon-H1 cannot decode a batch")


def errors(stock, device, lengths=LENGTHS, ends=ENDS):
    """Of plait's logits and of transformers', against float64, and then against each other."""
    require_stock_decode(stock)
    tokens, mask = left_padded(lengths)
    exact = float64_logits(stock, tokens, mask)
    ours = logits_in_pieces(on_plait(stock, device), tokens, mask, ends)
    theirs = logits_in_pieces(stock, tokens, mask, ends)
    pairs = (ours, exact), (theirs, exact), (ours, theirs.double())
    return [relative_error(*pair) for pair in pairs]


@every_family
def test_prefill_and_cached_decode_of_a_left_padded_batch(device, family):
    assert max(errors(model_of(family), device)) < FP32_ERROR


@each_recurrence
@pytest.mark.parametrize("first", [1, 2])
def test_a_prompt_shorter_than_the_convolution(device, family, first):
    assert max(errors(model_of(family), device, [5], range(first, 6))) < FP32_ERROR


def scattered_pads():
    """On the right, in the middle and on the left, in steps too, and over whole calls of `ENDS`."""
    tokens, mask = left_padded([46, 46, 46, 46, 4])
    mask[0, 34:37] = mask[1, 3:9] = mask[1, 38] = mask[1, 41] = mask[2, 39:44] = mask[3, 1:45] = 0
    return tokens, mask


@every_family
def test_pads_anywhere_leave_each_row_as_if_alone(device, family):
    require_attention_that_skips_pads(family)
    stock, (tokens, mask) = model_of(family), scattered_pads()
    model, exact = on_plait(stock, device), float64_logits(stock, tokens, mask)
    assert relative_error(feed(model, None, tokens, mask, 0, 46)[mask == 1], exact) < FP32_ERROR
    assert relative_error(logits_in_pieces(model, tokens, mask, ENDS), exact) < FP32_ERROR


@each_recurrence
def test_a_first_call_of_one_pad(device, family):
    stock, (tokens, mask) = model_of(family), left_padded([4, 2])
    ours = logits_in_pieces(on_plait(stock, device), tokens, mask, [1, 2, 3, 4])
    assert relative_error(ours, float64_logits(stock, tokens, mask)) < FP32_ERROR


@every_family
def test_texts_that_only_positions_tell_apart_are_refused(device, family):
    if family == "mamba2" and RELEASE < (5, 26):
        pytest.skip("this release's Mamba-2 drops position_ids")
    model, (tokens, _) = on_plait(model_of(family), device), left_padded([8])
    tokens, cache = tokens.to(device), new_cache(model)
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2]], device=device)
    masked = {"attention_mask": torch.ones_like(tokens)}
    for options in ({"use_cache": False}, masked, cache_argument(model, cache)):
        with pytest.raises(ValueError, match=r"^position_ids start again .* cu_seq_lens_q"):
            model(tokens, position_ids=positions, **options)
    assert not any(any(getattr(e, "has_previous_state", {}).values()) for e in cache.layers)
    disable(model)
    model(tokens, position_ids=positions)


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_5", "qwen3_next", "kimi_linear"])
def test_texts_with_positions_and_offsets_are_each_as_if_alone(device, family):
    stock, (tokens, mask) = model_of(family), left_padded([5, 3])
    packed = {"position_ids": [[0, 1, 2, 3, 4, 0, 1, 2]], "cu_seq_lens_q": [0, 5, 8]}
    packed = {name: torch.tensor(value, device=device) for name, value in packed.items()}
    ours = on_plait(stock, device)(tokens[mask == 1][None].to(device), use_cache=False, **packed)
    assert relative_error(ours.logits[0].cpu(), float64_logits(stock, tokens, mask)) < FP32_ERROR


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*((family, BF16) for family in FAMILIES), ("granite", F16), ("qwen3_5", F16)],
    ids=str,
)
def test_half_precision_is_as_close_to_float64_as_stock(device, family, dtype):
    ours, theirs, _ = errors(model_of(family, dtype=dtype), device, LENGTHS * 3)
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
    require_stock_decode(stock)
    ours, theirs = (
        generated(m, *prompts, num_beams=beams) for m in (on_plait(stock, device), stock)
    )
    assert_same_generation(ours, theirs)
    if beams > 1:
        assert (theirs.beam_indices.diff() != 0).any(), "no beam took another's state"


@needs_rollback
@each_recurrence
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


@needs_rollback
@each_recurrence
def test_a_padded_batch_is_rolled_back_over_several_calls(device, family):
    stock, (tokens, mask) = model_of(family), left_padded([14, 14, 7])
    mask[1, 1:4] = 0
    model, wrong = on_plait(stock, device), tokens.roll(1, 0)
    cache = new_cache(model)
    cache.activate_past_recording(recurrent_states_to_keep=2)
    first = feed(model, cache, tokens, mask, 0, 9)[:, :8]
    cache.crop(-1)
    for start, end in [(8, 9), (9, 12), (12, 13)]:
        feed(model, cache, wrong, mask, start, end)
    cache.crop(-5)
    late = mask.clone()
    late[0, 12] = 0
    with pytest.raises(ValueError, match="has a pad among the last 3 tokens, which this cache may"):
        feed(model, copy.deepcopy(cache), tokens, late, 8, 14)
    ours = torch.cat([first, feed(model, cache, tokens, mask, 8, 14)], 1)[mask == 1]
    assert relative_error(ours, float64_logits(stock, tokens, mask)) < FP32_ERROR


@needs_rollback
@each_recurrence
def test_generate_with_drafts_from_the_prompt(device, family):
    stock, tokens = model_of(family), torch.arange(2, VOCABULARY)[None]
    prompt = tokens, torch.ones_like(tokens)
    ours = generated(on_plait(stock, device), *prompt, prompt_lookup_num_tokens=3)
    assert_same_generation(ours, generated(stock, *prompt))


@each_recurrence
def test_a_static_cache_used_twice(device, family):
    stock = model_of(family)
    model, cache = on_plait(stock, device), transformers.StaticCache(stock.config, 20)
    for lengths in ([9, 4], [2, 7]):
        prompts = left_padded(lengths)
        ours = generated(model, *prompts, disable_compile=True, **cache_argument(model, cache))
        assert_same_generation(ours, generated(stock, *prompts))
        cache.reset()


@each_recurrence
@pytest.mark.parametrize("switches", [(enable, disable) * 3, (disable, enable) * 3])
def test_either_side_continues_the_others_cache(family, switches):
    model, (tokens, mask) = model_of(family), left_padded(LENGTHS)
    exact, cache, pieces = float64_logits(model, tokens, mask), new_cache(model), []
    for switch, start, end in zip(switches, [0, *ENDS], ENDS, strict=False):
        switch(model)
        pieces.append(feed(model, cache, tokens, mask, start, end))
    assert relative_error(torch.cat(pieces, 1)[mask == 1], exact) < FP32_ERROR
    counts = [getattr(entry, "cumulative_length_linear", None) for entry in cache.layers]
    assert [count for count in counts if count is not None] == [46, 46] * (RELEASE >= (5, 26))


@each_recurrence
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
        ours(hidden.to(device), new_cache(stock), **packing)


@pytest.mark.parametrize(
    ("family", "state_format"),
    [("nemotron_h", "float32"), ("qwen3_5", "float32"), ("kimi_linear", "byte_planes")],
)
def test_a_layer_compiles_whole_and_once_for_all_caches(device, family, state_format):
    model = on_plait(model_of(family), device, state_format=state_format)
    layer = next(iter(recurrent_layers(model).values()))
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    mask = torch.tensor([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1]], device=device)
    for stance in ("default", "fail_on_recompile"):
        caches, hidden = {}, torch.randn(2, 7, 32, device=device)
        for piece, pads in zip(hidden.split([5, 1, 1], 1), [mask, None, None], strict=True):
            with torch.compiler.set_stance(stance):
                ours, eager = (
                    f(piece, caches.setdefault(f, new_cache(model)), pads)
                    for f in (compiled, layer)
                )
            assert ours.equal(eager)


@each_recurrence
def test_an_exported_layer_has_its_own_weights(family):
    layer = next(iter(recurrent_layers(on_plait(model_of(family), "cpu")).values()))
    hidden, saved = torch.randn(2, 5, 32), io.BytesIO()
    expected = layer(hidden)
    torch.export.save(torch.export.export(layer, (hidden,)), saved)
    layer.conv1d.weight.zero_()
    assert torch.export.load(io.BytesIO(saved.getvalue())).module()(hidden).equal(expected)


def test_a_model_compiles_whole_with_its_positions():
    model, (tokens, mask) = on_plait(model_of("nemotron_h"), "cpu"), left_padded([6, 4])
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert feed(compiled, None, tokens, mask, 0, 6).equal(feed(model, None, tokens, mask, 0, 6))
    with pytest.raises(RuntimeError, match="position_ids start again"):
        compiled(tokens, position_ids=torch.arange(6)[None] % 4, use_cache=False)


@each_recurrence
def test_a_pool_is_made_once_and_holds_no_memory(family, monkeypatch):
    model, (tokens, mask) = on_plait(model_of(family), "cpu"), left_padded([9])
    cache, pool_over = new_cache(model), mock.Mock(wraps=_calls.pool_over)
    monkeypatch.setattr(_calls, "pool_over", pool_over)
    for start, end in itertools.pairwise([0, 4, 5, 6, 8, 9]):
        feed(model, cache, tokens, mask, start, end)
    assert pool_over.call_count == 2
    pool_over.reset_mock()  # It holds the calls' arguments.
    storage = StorageWeakRef(cache.layers[0].recurrent_states[0].untyped_storage())
    cache.reorder_cache(torch.tensor([0]))
    assert storage.expired()


@each_recurrence
def test_states_at_the_same_address_in_another_order(device, family):
    stock, (tokens, mask) = model_of(family), left_padded([7])
    model, cache = on_plait(stock, device), new_cache(stock)
    feed(model, cache, tokens, mask, 0, 6)
    for name in ("conv_states", "recurrent_states")[: 1 + (family != "nemotron_h")]:
        held = getattr(cache.layers[0], name)
        old = held[0]
        strides = (old.mT.contiguous().mT if old.is_contiguous() else old.contiguous()).stride()
        held[0] = old.as_strided(old.shape, strides).copy_(old.clone())
    ours = feed(model, cache, tokens, mask, 6, 7)[0]
    assert relative_error(ours, float64_logits(stock, tokens, mask)[6:]) < FP32_ERROR


@each_recurrence
def test_a_copied_or_saved_cache_goes_its_own_way(device, family):
    stock, (tokens, mask) = model_of(family), left_padded([8])
    model, exact = on_plait(stock, device), float64_logits(stock, tokens, mask)
    cache = new_cache(model)
    feed(model, cache, tokens, mask, 0, 7)
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        assert relative_error(feed(model, each, tokens, mask, 7, 8)[0], exact[7:]) < FP32_ERROR


@each_recurrence
@pytest.mark.parametrize("change", ["written", "replaced", "eps", "dtype"])
def test_a_model_that_changes_after_it_has_run(device, family, change):
    stock, (tokens, mask) = model_of(family, BF16 if change == "dtype" else F32), left_padded([6])
    model = on_plait(stock, device)
    with torch.inference_mode():
        logits_in_pieces(model, tokens, mask, [5, 6])
    for each in (stock, model):
        for layer in recurrent_layers(each.float()).values():
            for weight in layer.parameters():
                if change == "written":
                    weight.data.mul_(0.7)
                elif change == "replaced":
                    weight.data = weight * 0.7
            if change == "eps":
                norm_of(layer).variance_epsilon = 0.5
    ours = logits_in_pieces(model, tokens, mask, [5, 6])
    assert relative_error(ours, float64_logits(stock, tokens, mask)) < FP32_ERROR


@pytest.mark.gpu
@each_recurrence
def test_generate_compiles_its_decode_into_cuda_graphs(family):
    stock, prompts = model_of(family), left_padded([9, 4])
    ours = generated(on_plait(stock, "cuda"), *prompts, cache_implementation="static")
    assert_same_generation(ours, generated(stock, *prompts))


@each_recurrence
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
    for target in TARGETS:
        notes = integration._layer_for(module).check(target)
        # Mamba-2's z lies in the projection, whose rows have no round size here.
        assert ("aligned" in str(notes)) == hasattr(module, "in_proj")


@every_family
def test_a_config_tells_the_kernels_that_a_loaded_model_needs(family, tmp_path):
    if family == "lara_mini" or RELEASE < (5, 26):
        pytest.skip("plait.models does not describe it")
    saved = model_of(family)
    saved.save_pretrained(tmp_path)
    module, _ = recurrent_layers(type(saved).from_pretrained(tmp_path, dtype=BF16)).values()
    routed = integration._layer_for(module)
    options, weights = routed.describe()
    layer = _layout.make_layer(options, _layout.as_layer_takes(options, weights), BF16)
    memory = _layout.empty_memory(options, weights, BF16, 2)
    pool = _layout.pool_over(layer, options, weights, BF16, memory, "float32")
    twin, twins_pool, _ = _layout.stand_ins(read_model(tmp_path))
    assert twin.kernels(twins_pool, "sm_90") == layer.kernels(pool, "sm_90")


def runs_on_plait(model):
    """The names of the layers that do without the stock convolution."""
    names = []
    for name, layer in recurrent_layers(model).items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys.modules[type(layer).__module__], "causal_conv1d_fn", None)
            try:
                layer(torch.randn(1, 2, 32))
                names.append(name)
            except TypeError:
                pass
    return tuple(names)


@every_family
def test_enable_says_what_it_took_and_disable_undoes_it(family):
    model, other, (tokens, _) = model_of(family), model_of(family), left_padded([6])
    names, before = tuple(recurrent_layers(model)), model(tokens).logits
    sparse = tuple(sparse_layers(model))
    left = dict.fromkeys(
        sparse, "its weights are float32; sparse attention takes bfloat16 or float16"
    )
    for _ in range(2):
        with pytest.warns(UserWarning, match="runs 2 of 3") if left else contextlib.nullcontext():
            assert enable(model) == integration.Report(names, left, (), sparse)
    assert (runs_on_plait(model), runs_on_plait(other)) == (names, ())
    assert model.state_dict().keys() == other.state_dict().keys()
    assert (disable(model), disable(model), runs_on_plait(model)) == (names, (), ())
    assert model(tokens).logits.equal(before)
    assert not any(module._forward_pre_hooks for module in model.modules())


@every_family
def test_a_layer_with_a_hook_that_plait_would_skip_is_left(family):
    model = model_of(family)
    (first, hooked), (second, _) = recurrent_layers(model).items()
    names = [name for name in ("norm", "o_norm", "conv1d", "forget_gate") if hasattr(hooked, name)]
    for name, kind in itertools.product(names, ["forward_hook", "forward_pre_hook"]):
        with (
            getattr(getattr(hooked, name), f"register_{kind}")(lambda *_: None),
            pytest.warns(UserWarning, match=f"left {first}: its {name} has a hook"),
        ):
            assert enable(model).taken == (second,)


@every_family
def test_a_hook_on_any_part_is_called_as_in_stock_though_it_comes_later(family):
    stock, hidden = model_of(family), torch.randn(1, 3, 32)
    theirs, ours = (
        next(iter(recurrent_layers(m).values())) for m in (stock, on_plait(stock, "cpu"))
    )
    for name, _ in theirs.named_modules():
        results = []
        for layer in (theirs, ours):
            with (
                layer.get_submodule(name).register_forward_hook(lambda _, __, out: out * 0.5),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                results.append(layer(hidden))
        assert relative_error(results[1], results[0].double()) < FP32_ERROR, name


def test_a_hook_on_all_modules_gets_the_norm_with_a_warning():
    model, (tokens, _), seen = on_plait(model_of("qwen3_5"), "cpu"), left_padded([6]), set()
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.add(m)),
        pytest.warns(UserWarning, match="leaves a layer to transformers while every module has"),
    ):
        model(tokens)
    assert {layer.norm for layer in recurrent_layers(model).values()} < seen
    assert len(runs_on_plait(model)) == 2


def test_the_report_reads_well():
    assert str(enable(model_of("granite"))) == (
        "plait runs 2 of 2 recurrent layers: model.layers.{0,2}.mamba"
    )


def test_a_model_that_the_first_release_saved():
    """That pickled each layer's forward as a method of an object that held `module` alone."""
    stock, (tokens, mask) = model_of("granite"), left_padded([6])
    model = copy.deepcopy(stock)
    for layer in recurrent_layers(model).values():
        routed = object.__new__(pkgutil.resolve_name(f"{integration.__name__}._mamba.Mamba2"))
        routed.module, layer.forward = layer, routed.forward
    ours = logits_in_pieces(pickle.loads(pickle.dumps(model)), tokens, mask, [5, 6])
    assert relative_error(ours, float64_logits(stock, tokens, mask)) < FP32_ERROR


def test_a_copy_runs_on_its_own_weights():
    model, saved = on_plait(model_of("mamba2"), "cpu"), io.BytesIO()
    tokens, _ = left_padded([6])
    before = model(tokens).logits
    torch.save(model, saved)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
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
        (lambda layer: setattr(layer.norm, "forward", torch.mul), "the forward of its norm"),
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


@pytest.fixture
def untested(monkeypatch):
    """Call it once the model is built, since that can replace the module `transformers`."""
    return lambda: monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.270.0")


@every_family
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_an_untested_release_whose_layers_agree(device, family, dtype, untested):
    stock = model_of(family, dtype)
    untested()
    state = torch.get_rng_state()
    on_plait(stock, device)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("function", "change", "reason"),
    [
        ("causal_conv1d_fn", lambda f, *a, **k: f(*a, **k).roll(1, -1), "differs from the stock"),
        ("causal_conv1d_fn", lambda f, *a, **k: f(*a, **k) * torch.nan, "differs .* by nan"),
        ("causal_conv1d_fn", lambda f, *a, **k: f(), "comparing .* raised TypeError"),
        # The layer alone is right, but its cache has the other order.
        ("torch_chunk_gated_delta_rule", lambda f, *a, **k: transposed(f, *a, **k), "differs"),
    ],
)
def test_an_untested_release_that_computes_otherwise(
    function, change, reason, untested, monkeypatch
):
    model = build("qwen3_5", linear_value_head_dim=16)
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(module, function, functools.partial(change, getattr(module, function)))
    untested()
    with pytest.raises(RuntimeError, match=f"^transformers is 5.270.0; .*{reason}.*pip install"):
        enable(model)
    assert disable(model) == ()


def transposed(scan, *arguments, initial_state, **options):
    before = None if initial_state is None else initial_state.mT
    out, state = scan(*arguments, initial_state=before, **options)
    return out, None if state is None else state.mT


def test_an_untested_release_that_has_renamed_a_part(untested):
    model = model_of("mamba2")
    del model.backbone.layers[1].mixer.time_step_limit
    untested()
    with pytest.raises(RuntimeError, match=r"reading \S*layers.1.mixer raised AttributeError"):
        enable(model)
    assert disable(model) == ()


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
    cache.layers[0].record_past, cache.layers[0].recurrent_states_to_keep = True, 256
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


def test_the_example_passes_its_format_on(tmp_path, monkeypatch):
    model_of("mamba2").save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with pytest.raises(SystemExit, match=r"^cannot run .*state_format is 'int4'"):
        run_example(monkeypatch, tmp_path, "w5", "--state-format", "int4")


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
