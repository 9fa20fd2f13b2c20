"""The verdicts and messages of vLLM's benchmark and check, with stand-ins for its engines."""

from types import SimpleNamespace

import pytest
import torch

from plait.integrations.vllm.measure import bench, check, command, engines, worker

VOCABULARY = 4


def run(module, *arguments):
    return module.run(command._parser().parse_args(arguments))


def serve(module, monkeypatch, results):
    """Each variant gives `results[variant]` to every call, or fails if that is a string."""

    def engine(variant):
        result = results[str(variant)]
        failure = result if isinstance(result, str) else ""
        answer = lambda *_: None if failure else result  # noqa: E731
        return SimpleEngine(
            variant=variant, failure=failure, send=answer, receive=answer, call=answer
        )

    monkeypatch.setattr(module, "in_waves", lambda variants, *_: [list(map(engine, variants))])


class SimpleEngine(SimpleNamespace):
    __hash__ = object.__hash__


class Uniform:
    device = "cpu"

    def __call__(self, ids, use_cache):
        return SimpleNamespace(logits=torch.zeros(*ids.shape, VOCABULARY))


def served(gap, varying=None):
    exact = -torch.tensor(VOCABULARY).log().item()
    answer = check.Answer([1, 2], [3, 0], [{3: exact + gap}, {0: exact - gap}])
    return check.Served({"Mixed batches": [answer]}, {"Preemptions": 2}, varying)


@pytest.mark.parametrize(
    ("ours", "status", "message"),
    [
        (served(0.0109), 0, "| All, mean gap | 0.01000 | 0.01090 |"),
        (served(0.0111), 1, "plait has a mean gap of over 1.1 times vllm's"),
        (served(float("nan")), 1, "plait has a mean gap of over"),
        (served(0.01, varying=[3, 65]), 1, "plait gives other bits alone for prompts of [3, 65]"),
        ("no room", 1, "plait failed: no room"),
    ],
)
def test_the_checks_verdict(ours, status, message, monkeypatch, capsys):
    serve(check, monkeypatch, {"vllm": served(0.01), "plait": ours})
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # To be put back.
    monkeypatch.setattr(check, "_reference", lambda *_: Uniform())
    assert run(check, "check", "model") == status
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(("failing", "status"), [("replay", 0), ("plait", 1)])
def test_the_benchmark_names_a_variant_that_fails(failing, status, monkeypatch, capsys):
    serve(bench, monkeypatch, {"vllm": 4, "replay": 2, "plait": 2, failing: "not supported"})
    assert run(bench, "bench", "model", "--batches", "8") == status
    printed = capsys.readouterr().out
    assert "| Batch 8, ms a token | 4.000 | 2.000 |" in printed
    assert f"{failing} failed: not supported" in printed


def test_a_variant_names_its_format_and_its_attention():
    variant = engines.Variant.parse("plait:int16+flash_attn")
    assert variant == engines.Variant("plait", "int16", "FLASH_ATTN")
    assert str(variant) == "plait:int16+FLASH_ATTN"


def test_kernels_that_overlap_count_once():
    assert worker.covered([(8, 9), (0, 5), (1, 2), (4, 6)]) == 7


@pytest.mark.parametrize("accepted", [1, 3])
def test_decode_is_timed_only_while_every_request_decodes(accepted, monkeypatch):
    def steps(late):
        """Until the late request has started, and once the other has ended, steps take longer."""
        clock = 0
        for step in range(1, 300):
            tokens = [min(max(step - delay, 0) * accepted, 128) for delay in (0, late)]
            clock += 0.004 if min(tokens) > accepted and max(tokens) < 128 else 0.05
            yield clock, tokens

    for late in (0, 3, 20):
        monkeypatch.setattr(bench, "_steps", lambda *_, late=late: steps(late))
        assert bench._decode_ms(None, 2, 32) == pytest.approx(4 / accepted)
    monkeypatch.setattr(bench, "_steps", lambda *_: steps(128))
    with pytest.raises(ValueError, match="the 2 requests never decoded together"):
        bench._decode_ms(None, 2, 32)


def test_decode_after_a_long_context_resumes_from_the_prefix_cache():
    args = command._parser().parse_args(["bench", "m", "--context", "32768"])
    options = bench._engine_options(args)
    assert options["enable_prefix_caching"] and options["max_model_len"] >= 32768 + 128


def test_a_steps_profile_leaves_out_the_prefill(monkeypatch):
    def kernel_times(llm, batch, prompt, answer, draws):
        calls = {"nvjet_a": [3.0], "a_gemm": [5.0], "void step": [9.0] * answer}
        return 5000 + 250 * answer, calls

    monkeypatch.setattr(bench, "_kernel_times", kernel_times)
    monkeypatch.setattr(bench, "_seconds", lambda *_: 0)
    assert bench._decode_profile(None, 8, 32) == (
        "in a step, the GPU is busy for 0.250 ms; step 18 x 9.0 us; matrix products 2 x 4.0 us"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["bench", "m", "--variants", "stock"],
            "'stock' does not start with vllm, replay or plait",
        ),
        (["bench", "m", "--variants", "vllm:int16"], "no format of vllm: float32"),
        (["bench", "m", "--variants", "vllm+"], "names no attention back end"),
        (["bench", "m", "--variants", "vllm+plait"], "expected it to start with plait"),
        (["bench", "m", "--variants", "plait", "plait"], "names one twice"),
        (["bench", "m", "--batches", "0"], "'0' is not a whole number above 0"),
        (["bench", "m", "--options", "[]"], "is not a JSON object"),
        (["bench", "m", "--options", "{a}"], "is not JSON"),
        (["bench", "m", "--together", "2"], "must give kv_cache_memory_bytes"),
        (["check", "m", "--variants", "plait", "vllm"], "must start with one of vLLM's"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
