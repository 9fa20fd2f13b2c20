"""Qwen4's sparse attention on plait, beside transformers', on texts longer than the budget."""

import contextlib
import copy
import functools
import itertools
import pickle
import sys

import pytest
import torch
import transformers

from harness import BF16, F16, F32, TARGETS
from plait.bench.reference import relative_error
from plait.integrations import transformers as integration
from plait.integrations.transformers import disable, enable
from transformers_models import (
    RELEASE,
    build,
    feed,
    float64_logits,
    generated,
    left_padded,
    logits_in_pieces,
    new_cache,
    sparse_layers,
)

pytestmark = pytest.mark.skipif(RELEASE < (5, 26), reason="plait does not know its Qwen4")
each_qwen4 = pytest.mark.parametrize("family", ["qwen4", "qwen4_exp", "qwen4_moe"])
NAME = "model.layers.1.self_attn"
#: With many index heads, no two runs tie at a score of 0, where transformers' choice is arbitrary.
SIZES = {"indexer_budget": 12, "indexer_n_heads": 24}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@functools.cache
def _built(family):
    model = build(family, **SIZES)
    for name, weight in model.get_submodule(NAME).named_parameters():
        if "norm" in name:
            weight.data.uniform_(-0.3, 0.3)
    return model


def model_of(family="qwen4", dtype=BF16, device="cpu"):
    return copy.deepcopy(_built(family)).to(device, dtype)


def enabled(model):
    assert NAME in enable(model).taken
    return model


def compared(model):
    """Runs each call of the layer on both sides, and collects each token's difference.

    Both sides then have the same input, and so select alike.
    """
    layer, errors, expected = enabled(model).get_submodule(NAME), [], []

    def before(_, args, kwargs):
        theirs = kwargs | {"cache": copy.deepcopy(kwargs.get("cache"))}
        out = type(layer).forward(layer, *args, **theirs)[0].double()
        # A pad attends to nothing, for which SDPA's back ends differ. plait gives zeros.
        real = kwargs["attention_mask"][..., -out.shape[1] - 1 :].diff() > 0
        expected.append(out.where(real[..., None], 0))

    def after(_, __, out):
        theirs = expected.pop()
        errors.append(((out[0] - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-9)).max())

    layer.register_forward_pre_hook(before, with_kwargs=True)
    layer.register_forward_hook(after)
    return errors


def assert_alike(errors, dtype=BF16):
    """Stock rounds its weights, its sum and its gate. One wrong run of three is off by over 0.2."""
    assert errors and torch.stack(errors).max() < 3 * torch.finfo(dtype).eps


def padded_anywhere():
    tokens, mask = left_padded([46, 46, 46, 46, 4])
    mask[0, 34:37] = mask[1, 3:9] = mask[1, 38] = mask[1, 41] = mask[2, 39:44] = mask[3, 1:45] = 0
    return tokens, mask


@each_qwen4
@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
def test_prefills_and_steps_with_pads_anywhere(device, family, cache):
    errors, (tokens, mask) = compared(model := model_of(family, device=device)), padded_anywhere()
    held = {"dynamic": new_cache(model), "static": transformers.StaticCache(model.config, 53)}
    ends = [0, 46] if cache == "none" else [0, 2, 3, 37, 38, 39, 44, 45, 46]
    for start, end in itertools.pairwise(ends):
        feed(model, held.get(cache), tokens, mask, start, end)
    assert_alike(errors)


def test_packed_texts(device):
    errors, lengths = compared(model := model_of(device=device)), [23, 1, 0, 32, 18]
    positions = torch.cat([*map(torch.arange, lengths)])[None].to(device)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    tokens = left_padded([sum(lengths)])[0].to(device)
    model(tokens, position_ids=positions, cu_seq_lens_q=offsets, use_cache=False)
    assert_alike(errors)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generate_with_beams_and_with_drafts(options):
    errors, tokens = compared(model := model_of(dtype=F16)), torch.arange(2, 61)[None]
    generated(model, tokens, torch.ones_like(tokens), **options)
    assert_alike(errors, F16)


@each_qwen4
def test_a_whole_model_is_as_close_to_float64_as_stock(device, family):
    stock, (tokens, mask) = model_of(family), left_padded([46, 31, 40] * 3)
    exact = float64_logits(stock, tokens, mask)
    # The median, since on either side a rounding changes a few tokens' selections.
    ours, theirs = (
        (logits_in_pieces(m, tokens, mask, [37, 38, 44, 45, 46]) - exact).norm(dim=-1).median()
        for m in (enabled(model_of(family, device=device)), stock)
    )
    assert ours < 1.25 * theirs


def test_stock_continues_its_cache():
    (tokens, mask), logits = left_padded([40, 33]), []
    for switch in (lambda _: None, disable):
        model = enabled(model_of())
        feed(model, cache := new_cache(model), tokens, mask, 0, 30)
        switch(model)
        logits.append(feed(model, cache, tokens, mask, 30, 40))
    assert relative_error(logits[0], logits[1].double()) < 0.05


def test_a_model_compiles_whole(device):
    model, (tokens, mask) = enabled(model_of(device=device)), left_padded([30, 21])
    torch.compiler.reset()
    compiled, logits = torch.compile(model, backend="aot_eager", fullgraph=True), []
    for each in (compiled, model):
        feed(model, cache := transformers.StaticCache(model.config, 32), tokens, mask, 0, 29)
        logits.append(feed(each, cache, tokens, mask, 29, 30))
    assert logits[0].equal(logits[1])


def test_the_report_and_a_saved_copy(monkeypatch):
    model, (tokens, _) = model_of(), left_padded([20])
    assert str(report := enable(model)) == (
        "plait runs 3 of 3 recurrent and sparse attention layers: "
        "model.layers.{0,2}.linear_attn, model.layers.1.self_attn"
    )
    assert report.sparse == tuple(sparse_layers(model)) == (NAME,)
    monkeypatch.setattr(sys.modules[type(model).__module__], "select_compression_indices", None)
    assert pickle.loads(pickle.dumps(model))(tokens).logits.equal(model(tokens).logits)
    assert disable(model) == report.taken
    with pytest.raises(TypeError, match="not callable"):
        model(tokens)


def test_every_gpu_takes_these_layers():
    layer = integration._sparse_layer_for(model_of().get_submodule(NAME))
    assert [layer.check(target) for target in TARGETS] == [()] * len(TARGETS)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda layer: layer.to(F32), "its weights are float32; sparse attention takes bfloat16"),
        (lambda layer: layer.to("meta"), "its weights are on meta"),
        (lambda layer: layer.indexer.register_forward_hook(print), "its indexer has a hook"),
        (lambda layer: setattr(layer, "indexer", torch.nn.Identity()), "indexer is a Identity"),
        (lambda layer: setattr(layer.indexer, "compress_ratio", 65), "run_length is 65"),
        (lambda layer: setattr(layer, "forward", layer.forward.__call__), "replaced its forward"),
    ],
)
def test_a_layer_that_cannot_be_taken_is_left_with_a_warning(spoil, reason):
    spoil((model := model_of()).get_submodule(NAME))
    with pytest.warns(UserWarning, match=f"runs 2 of 3 .*\nleft {NAME}: .*{reason}"):
        assert list(enable(model).left) == [NAME]


def test_an_untested_release_keeps_them(monkeypatch):
    model = model_of()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.270.0")
    with pytest.warns(UserWarning, match=f"left {NAME}: plait knows it in transformers 5.26 and"):
        enable(model)


def test_calls_that_plait_cannot_serve_go_to_transformers():
    model, (tokens, _) = model_of(), left_padded([20])
    model.set_attn_implementation("eager")
    enabled(model)
    with pytest.warns(UserWarning, match="to transformers while output_attentions is set"):
        (weights,) = model(tokens, output_attentions=True).attentions
    assert (weights[0, 0, -1] > 0).sum() == SIZES["indexer_budget"]
    layer, hidden = model.get_submodule(NAME), torch.randn(1, 20, 32, dtype=BF16)
    call = functools.partial(layer, hidden, (hidden, hidden), torch.arange(21)[None])
    with (
        torch.autocast("cpu", F16),
        pytest.warns(UserWarning, match="autocast differ in dtype"),
        contextlib.suppress(RuntimeError),  # On the CPU, transformers cannot mix them either.
    ):
        call()
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients are on"):
        assert call()[0].requires_grad
