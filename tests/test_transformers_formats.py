"""`enable(model, state_format=...)`, with which a cache holds plait's own slots."""

import copy
import pickle

import pytest
import torch
import transformers

from harness import BF16
from plait.bench.reference import relative_error
from plait.integrations.transformers import disable, enable
from transformers_models import (
    ENDS,
    LENGTHS,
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
    on_plait,
    recurrent_layers,
    require_attention_that_skips_pads,
)

#: Of fp32 logits, in norm: four times the spacing of the values that a step reads.
ERRORS = {"int16": 2**-12, "float16": 2**-8, "bfloat16": 2**-5, "int8": 2**-5, "byte_planes": 2**-5}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@every_family
def test_every_family_with_pads_and_more_steps_than_a_log_holds(family):
    require_attention_that_skips_pads(family)
    stock, (tokens, mask) = model_of(family), left_padded([28, 9])
    mask[0, 5:7] = mask[0, 12] = 0
    model = on_plait(stock, "cpu", state_format="int16")
    ours = logits_in_pieces(model, tokens, mask, [*range(7, 26), 28])
    assert relative_error(ours, float64_logits(stock, tokens, mask)) < ERRORS["int16"]


@each_recurrence
def test_each_format_is_as_close_as_its_bits_allow(device, family):
    stock, (tokens, mask) = model_of(family), left_padded(LENGTHS)
    exact, errors = float64_logits(stock, tokens, mask), {}
    for name, most in ERRORS.items():
        ours = logits_in_pieces(on_plait(stock, device, state_format=name), tokens, mask, ENDS)
        errors[name] = relative_error(ours, exact)
        assert errors[name] < most, name
    assert errors["int16"] < errors["float16"] < errors["bfloat16"] < errors["int8"]


def test_byte_planes_make_a_cache_smaller():
    stock = build("qwen3_5", linear_key_head_dim=128, linear_value_head_dim=128).to(BF16)
    sizes = []
    for name in ("float32", "byte_planes"):
        model, cache = on_plait(stock, "cpu", state_format=name), new_cache(stock)
        feed(model, cache, *left_padded([3]), 0, 3)
        entry = cache.layers[0]
        sizes.append(entry.recurrent_states[0].nbytes + entry.conv_states[0].nbytes)
    assert sizes[1] < 0.7 * sizes[0]


@each_recurrence
def test_beams_and_a_static_cache_used_twice(device, family):
    stock = model_of(family)
    model, prompts = on_plait(stock, device, state_format="int16"), left_padded([9, 4])
    ours, theirs = (generated(m, *prompts, num_beams=3) for m in (model, stock))
    assert_same_generation(ours, theirs, ERRORS["int16"])
    cache = transformers.StaticCache(stock.config, 20)
    for prompts in (left_padded([9, 4]), left_padded([2, 7])):
        ours = generated(model, *prompts, disable_compile=True, **cache_argument(model, cache))
        assert_same_generation(ours, generated(stock, *prompts), ERRORS["int16"])
        cache.reset()


@each_recurrence
def test_a_copy_of_a_cache_has_its_log(device, family):
    model = on_plait(model_of(family), device, state_format="byte_planes")
    cache, (tokens, mask) = new_cache(model), left_padded([8, 7])
    for start, end in [(0, 5), (5, 6), (6, 7)]:
        feed(model, cache, tokens, mask, start, end)
    copies = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
    expected = feed(model, cache, tokens, mask, 7, 8)
    assert all(feed(model, each, tokens, mask, 7, 8).equal(expected) for each in copies)


@needs_rollback
@each_recurrence
def test_drafts_that_are_rolled_back(device, family):
    stock, (tokens, mask) = model_of(family), left_padded([12])
    model, cache = on_plait(stock, device, state_format="int16"), new_cache(stock)
    pieces = [feed(model, cache, tokens, mask, *span) for span in [(0, 4), (4, 5)]]
    cache.activate_past_recording(recurrent_states_to_keep=3)
    for start, end, rejected in [(5, 9, 3), (6, 10, 1), (9, 12, 0)]:
        pieces.append(feed(model, cache, tokens, mask, start, end)[:, : end - start - rejected])
        cache.crop(-rejected)
    exact = float64_logits(stock, tokens, mask)
    assert relative_error(torch.cat(pieces, 1)[0], exact) < ERRORS["int16"]


@each_recurrence
@pytest.mark.parametrize(
    ("first", "then"), [("float32", "int16"), ("int16", "float32"), ("float16", "bfloat16")]
)
def test_a_cache_keeps_to_its_format(family, first, then):
    model, (tokens, mask) = model_of(family), left_padded([6])
    cache = new_cache(model)
    enable(model, state_format=first)
    feed(model, cache, tokens, mask, 0, 5)
    before = cache.layers[0].recurrent_states[0].clone()
    enable(model, state_format=then)
    with pytest.raises(ValueError, match=f"^cache holds states in {first}; expected {then}"):
        feed(model, cache, tokens, mask, 5, 6)
    assert cache.layers[0].recurrent_states[0].equal(before)


@each_recurrence
@pytest.mark.parametrize("end", [6, 8])
def test_transformers_cannot_mistake_the_slots_for_its_own(family, end):
    model = on_plait(model_of(family), "cpu", state_format="int16")
    cache, (tokens, mask) = new_cache(model), left_padded([8])
    feed(model, cache, tokens, mask, 0, 5)
    disable(model)
    with pytest.raises(RuntimeError, match="must match"):
        feed(model, cache, tokens, mask, 5, end)


def test_a_later_hook_is_refused():
    model = on_plait(model_of("mamba2"), "cpu", state_format="int8")
    next(iter(recurrent_layers(model).values())).norm.register_forward_hook(print)
    with pytest.raises(RuntimeError, match=r"its norm has a hook.*with states in int8"):
        model(left_padded([3])[0])


@pytest.mark.parametrize("name", ["fp32", "", None, torch.int8])
def test_an_unknown_format(name):
    model = model_of("mamba2")
    with pytest.raises(ValueError, match=r"^state_format is .*; expected float32, byte_planes"):
        enable(model, state_format=name)
    assert disable(model) == ()
