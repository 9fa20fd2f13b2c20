"""`plait accuracy`, on small saved models."""

import math

import pytest
import torch
from torch.nn.functional import kl_div

from harness import BF16
from plait import _accuracy, _cli
from plait.integrations.transformers._layout import STATE_FORMATS
from transformers_models import (
    VOCABULARY,
    each_recurrence,
    float64_logits,
    left_padded,
    logits_in_pieces,
    model_of,
    on_plait,
    save_tokenizer,
)

#: Every byte of it is a token of these models.
TEXT = "12 + 30, 7 - 41\n(5 * 6) / 2\n" * 2


@pytest.fixture
def saved(tmp_path):
    model_of("qwen3_5").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def run(capsys, model, text, *options):
    file = model.parent / "text.txt"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    status = _cli.main(["accuracy", str(model), "--text", str(file), *options])
    output = capsys.readouterr()
    return output.out if status == 0 else output.err.splitlines()[-1]


def rows_of(output):
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]
    return {name: cells for name, *cells in rows}


@each_recurrence
@torch.no_grad()
def test_the_figures_are_those_of_decoding_token_by_token(device, family, monkeypatch):
    monkeypatch.setattr(_accuracy, "_CHUNK", 13)
    stock, (tokens, mask) = model_of(family), left_padded([41])
    models = model_of(family).to(device), model_of(family, BF16).to(device)
    figures = _accuracy.measure(*models, tokens[0].to(device), ["byte_planes", "int16"])

    exact = float64_logits(stock, tokens, mask)[:-1].log_softmax(-1)
    loss = torch.nn.functional.nll_loss(exact, tokens[0, 1:], reduction="none")
    assert torch.allclose(figures["float32"].loss, loss, atol=1e-4, rtol=0)
    assert not figures["float32"].divergence.any()

    def divergence(model, ends):
        """After a first call of one pad, even the first token is a step."""
        padded = (torch.nn.functional.pad(each, (1, 0)) for each in (tokens, mask))
        decoded = logits_in_pieces(model, *padded, ends)[:-1].double().log_softmax(-1)
        return float(kl_div(decoded, exact, reduction="batchmean", log_target=True))

    planes = on_plait(stock, device, state_format="byte_planes")
    measured = figures["byte_planes"].divergence.mean().item()
    assert measured == pytest.approx(divergence(planes, range(1, 43)), rel=0.05)
    assert measured > 100 * divergence(planes, [42])
    assert measured > 100 * figures["int16"].divergence.mean()
    # Matrix products of other sizes round otherwise.
    half = divergence(on_plait(model_of(family, BF16), device), range(1, 43))
    assert 0.25 < figures["bf16 activations"].divergence.mean() / half < 4


def test_the_tables():
    def figures(early, late, loss):
        divergence = torch.tensor([early] * 256 + [late] * 344, dtype=torch.float64)
        return _accuracy.Figures(divergence, torch.full_like(divergence, math.log(loss)))

    given = {"float32": (0, 0, 4), "bf16 activations": (0.1, 0.1, 5), "int8": (0.01, 0.2, 3)}
    rows = rows_of(_accuracy._tables({name: figures(*each) for name, each in given.items()}))
    assert rows["int8"] == ["1.19e-01", "1.19", "3.00000", "-25.0000%"]
    assert rows["1 to 256"] == ["1.00e-01", "1.00e-02 (0.1)"]
    assert rows["257 to 512"] == rows["513 to 600"] == ["1.00e-01", "2.00e-01 (2)"]


@pytest.mark.parametrize("family", ["mamba2", "falcon_h1", "glm5_next"])
@torch.no_grad()
def test_the_command_with_a_tokenizer(device, family, tmp_path, capsys):
    stock, (tokens, mask) = model_of(family), left_padded([21])
    stock.save_pretrained(tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    text = " ".join(f"w{token}" for token in [*tokens[0].tolist(), 5, 6])
    options = ["--tokens", "20", "--format", "int8", "int16", "--device", device]
    rows = rows_of(run(capsys, tmp_path / "model", text, *options))
    loss = torch.nn.functional.cross_entropy(
        float64_logits(stock, tokens, mask)[:-1], tokens[0, 1:]
    )
    assert float(rows["float32"][2]) == pytest.approx(loss.exp().item(), rel=1e-4)
    assert 0 < float(rows["int16"][0]) < float(rows["int8"][0]) and len(rows["1 to 20"]) == 3


def test_a_text_as_users_save_it(saved, capsys):
    clean = run(capsys, saved, TEXT, "--bytes")
    assert clean.startswith(f"{len(TEXT) - 1} decode steps") and "byte_planes" in rows_of(clean)
    for newline in ("\r\n", "\r"):
        assert run(capsys, saved, "\ufeff" + TEXT.replace("\n", newline), "--bytes") == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.encode("utf-16"), "is not UTF-8"),
        (TEXT.encode("utf-16-le"), "holds NUL bytes, as UTF-16 does"),
        ("1 £".encode("cp1252"), "is not UTF-8"),
        ("\ufeff", "has 0 tokens; expected at least 2"),
        ("1z", f"has the token 122; expected those of the model, which has {VOCABULARY}"),
    ],
)
def test_a_text_that_cannot_be_measured(saved, text, message, capsys):
    error = run(capsys, saved, text, "--bytes")
    assert error.startswith("plait: --text ") and message in error


def test_what_is_missing_is_named(saved, capsys):
    assert "tokenizer (if a token is a byte, give --bytes)" in run(capsys, saved, TEXT)
    assert _cli.main(["accuracy", str(saved), "--text", str(saved / "none.txt")]) == 1
    assert "none.txt cannot be read: No such file" in capsys.readouterr().err
    for name, what in [("model.safetensors", "weights"), ("config.json", "config")]:
        (saved / name).write_text("{")
        assert f"cannot load {saved}'s {what}: " in run(capsys, saved, TEXT, "--bytes")


def test_the_command_offers_every_format_that_enable_takes():
    assert ("float32", *_cli._SMALL_FORMATS) == STATE_FORMATS
