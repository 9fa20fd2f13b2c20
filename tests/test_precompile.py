"""`plait precompile`. Its lists are checked against the calls that the callers really make."""

import dataclasses
import json

import pytest
import torch
import transformers

import plait
from harness import BF16, run_python
from listing import watch
from plait import _precompile
from plait._cli import main
from plait.bench import memory
from plait.integrations.transformers import enable
from plait.models import read_model
from plait.models._built_in import NAMES
from plait.models.shapes import KDA
from released import serving_layers as released_layers
from serving_example import CONFIGS, layers
from transformers_models import build, left_padded, logits_in_pieces


def listed(capsys, model, *options):
    assert main(["precompile", "--model", str(model), "--arch", "sm_90", "--list", *options]) == 0
    return set(capsys.readouterr().out.splitlines())


def sweep(example, stack):
    """Passes of many sizes. No tensor is written, so they cost nothing."""

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    def run(tokens, rows, **fields):
        batch = example.Batch(tokens, zeros(rows), zeros(rows, 600), zeros(rows), **fields)
        for block in stack.blocks:
            block(stack.embedding[tokens], batch)

    drafts = stack.setup.drafts
    counted = drafts and example is released_layers
    for rows in [*range(1, 10), 13, 16, 17, 33, 64, 99, 100, 132, 256, 1000]:
        run(zeros(rows, 1 + drafts), rows, **{"accepted": zeros(rows)} if counted else {})
    for tokens in [1, 2, 3, 9, 33, 64, 65, 511, 512, 1500, 2048, 4096, 8192, 20000]:
        for rows in (rows for rows in (1, 2, 5, 40, 200) if rows <= tokens):
            run(zeros(tokens), rows, offsets=zeros(rows + 1), resumed=zeros(rows) > 0)
    if example is not released_layers:
        stack.pool.copy(zeros(1), zeros(1))
        stack.pool.accept(zeros(3), zeros(3))


def watched_loops(monkeypatch, model, examples, *setup, **options):
    blocks = tuple({*model.blocks} - {"mlp"})
    model = dataclasses.replace(model, hidden_size=8, vocab_size=1, blocks=blocks)
    seen = watch(monkeypatch, run=False)
    for example in examples:
        monkeypatch.setattr(example, "linear", lambda x, w: x.new_empty(*x.shape[:-1], len(w)))
        sweep(
            example,
            example.Stack(example.Setup(model, torch.device("cpu"), 3, 4, *setup, **options)),
        )
    return seen


@pytest.mark.parametrize(
    ("config", "tp", "drafts", "cache", "invariant"),
    [
        ("nemotron-3-nano", 1, 0, None, False),
        ("nemotron-3-nano", 8, 3, "fp8", False),
        ("qwen3.5-35b", 1, 0, None, True),
        ("qwen3.5-35b", 4, 15, None, False),
        ({"model_type": "falcon_h1", "mamba_d_ssm": 3072, "mamba_n_heads": 24}, 2, 0, None, False),
        ({"model_type": "bailing_hybrid", "dtype": "float16"}, 1, 1, None, False),
    ],
    ids=str,
)
def test_the_list_is_what_the_serving_loop_and_its_released_form_can_need(
    config, tp, drafts, cache, invariant, tmp_path, monkeypatch, capsys, request
):
    file = CONFIGS / f"{config}.json"
    if isinstance(config, dict):
        (file := tmp_path / "config.json").write_text(json.dumps(config))
    request.addfinalizer(lambda: plait.set_batch_invariant(False))
    plait.set_batch_invariant(invariant)
    options = ["--tp", str(tp), "--drafts", str(drafts), *(["--cache", cache] if cache else [])]
    kernels = listed(capsys, file, *options)

    examples = layers, released_layers
    seen = watched_loops(monkeypatch, read_model(file, tp), examples, drafts, cache)
    assert len(seen.planned) > 5 and seen.planned <= kernels
    assert seen.listed == kernels


@pytest.mark.parametrize("state_format", ["byte_planes", "int16", "float16"])
def test_the_list_is_what_the_serving_loop_needs_in_a_format(state_format, monkeypatch, capsys):
    file = CONFIGS / "small-delta.json"
    kernels = listed(capsys, file, "--state-format", state_format, "--drafts", "2")
    seen = watched_loops(monkeypatch, read_model(file), [layers], 2, state_format=state_format)
    assert seen.planned <= kernels and seen.listed == kernels


@pytest.mark.parametrize(
    ("family", "state_format"),
    [
        *((family, None) for family in ("nemotron_h", "bamba", "qwen3_next", "olmo_hybrid")),
        *(
            (family, None)
            for family in ("falcon_h1_norm_first", "falcon_h1_no_norm", "kimi_linear")
        ),
        ("nemotron_h", "int16"),
        ("qwen3_next", "byte_planes"),
    ],
)
@torch.no_grad()
def test_the_list_is_what_transformers_can_need(
    family, state_format, tmp_path, monkeypatch, capsys
):
    build(family).to(BF16).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)  # Some weights go to fp32.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # Aligned, as on a GPU and not as in the file.
    options = ["--state-format", state_format] if state_format else []
    kernels = listed(capsys, tmp_path, "--caller", "transformers", *options)
    enable(model, state_format=state_format or "float32")
    seen = watch(monkeypatch, run=True)
    for lengths in ([9], [9, 7, 8]):
        tokens, mask = left_padded(lengths)
        model(tokens, attention_mask=mask, use_cache=False)
        logits_in_pieces(model, tokens, mask, [5, 8, 9])
        model.generate(tokens, attention_mask=mask, max_new_tokens=3)
    assert seen.planned <= kernels and seen.listed == kernels


@torch.no_grad()
def test_qwen4s_lists_have_its_sparse_attention(tmp_path, monkeypatch, capsys):
    (model := build("qwen4_exp").to(BF16)).save_pretrained(tmp_path)
    kernels = listed(capsys, tmp_path, "--caller", "transformers")
    vllms = listed(capsys, tmp_path, "--caller", "vllm", "--state", "fp32", "--cache", "fp8")
    assert any("sparse::" in kernel and "cache = DType::float8" in kernel for kernel in vllms)
    enable(model)
    seen, (tokens, mask) = watch(monkeypatch, run=True), left_padded([9, 7])
    logits_in_pieces(model, tokens, mask, [5, 8, 9])
    model(tokens[:1], cu_seq_lens_q=torch.tensor([0, 4, 9]), use_cache=False)
    needed = {kernel for kernel in seen.listed if kernel.startswith(("sparse::", "selection::"))}
    assert len(needed) > 3 and needed <= kernels


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arch sm_70", "target is 'sm_70'; expected"),
        ("--arch sm_90a", "--arch: target is 'sm_90a'"),
        ("--model nemotron", "--model is nemotron; expected a config.json, its folder, a hub id"),
        ("--model gpt-oss --caller sglang", "--caller does not apply to gpt-oss"),
        ("--model granite-4-small-tp8 --tp 2", "--tp applies to a config"),
        ("--tp 3", "small-mamba2.json: mamba_num_heads is 4; expected a multiple of --tp"),
        ("--caller vllm", "--caller vllm needs --state"),
        ("--state fp16 --state-format int16", "--state and --state-format were both given"),
        ("--model gpt-oss --state-format int8", "--state-format does not apply to gpt-oss"),
        ("--caller sglang --philox-rounds 5", "--philox-rounds applies only to Mamba-2 in vllm"),
        ("--caller vllm --cache int8", "--cache is int8, which plait does not read in vLLM"),
        ("--caller sglang --cache fp8", "--cache does not apply to --caller sglang"),
        ("--caller transformers --drafts 2", "--drafts does not apply to --caller transformers"),
    ],
)
def test_refusals(options, message, capsys):
    model = ["--model", str(CONFIGS / "small-mamba2.json"), "--arch", "sm_90"]
    assert main(["precompile", *model, *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_model_that_does_not_fit_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10 << 20)
    assert main(["precompile", "--model", "nemotron-h-56b", "--arch", "sm_90", "--list"]) == 1
    assert "--model nemotron-h-56b needs about 0.1 GiB" in capsys.readouterr().err


@pytest.mark.parametrize("caller", ["vllm", "sglang"])
def test_an_engines_list_follows_its_options(caller, capsys):
    """The engines' own tests compare it with what their layers call."""

    def steps(*options):
        kernels = listed(capsys, CONFIGS / "small-mamba2.json", "--caller", caller, *options)
        return {kernel for kernel in kernels if "logged" in kernel or "fused" in kernel}

    floats, planes = steps("--state", "fp16"), steps("--state-format", "byte_planes")
    assert floats == steps("--state-format", "float16")
    assert any("fused" in kernel for kernel in floats)  # For the options that leave no log.
    assert planes and all("planes = true" in kernel for kernel in planes)
    rounded = steps("--state", "fp16", "--philox-rounds", "5")
    assert rounded and all("philox_rounds = 5" in kernel for kernel in rounded)


@pytest.mark.parametrize("name", NAMES)
def test_the_benchmarks_names(name, capsys):
    kernels = listed(capsys, name)
    assert any("attention" in kernel for kernel in kernels) == (name not in KDA)
    assert any("fused" in kernel for kernel in kernels) == (name not in ("zamba2", "gpt-oss"))
    assert any("sinks = DType::bfloat16" in kernel for kernel in kernels) == (name == "gpt-oss")


@pytest.mark.parametrize("name", ["nemotron-3-nano", "qwen3.5-35b"])
def test_a_name_has_the_kernels_of_its_config(name, capsys):
    options = "--tp", "2", "--drafts", "3"
    assert listed(capsys, name, *options) == listed(capsys, CONFIGS / f"{name}.json", *options)


def test_a_folder_comes_before_a_name(tmp_path, monkeypatch, capsys):
    (tmp_path / "gpt-oss").mkdir()
    (tmp_path / "gpt-oss/config.json").write_text((CONFIGS / "small-delta.json").read_text())
    monkeypatch.chdir(tmp_path)
    assert listed(capsys, "gpt-oss") == listed(capsys, CONFIGS / "small-delta.json")


def test_it_fills_the_cache_once_and_shows_progress(tmp_path, monkeypatch, capsys):
    # Those of the model's calls that compile quickest.
    quick, sources = (plait.reset_states, plait.append_kv), _precompile._sources

    def few(options):
        found, purpose = sources(options)
        return [source for source in found if getattr(source, "func", None) in quick], purpose

    monkeypatch.setattr(_precompile, "_sources", few)
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    command = ["precompile", "--model", str(CONFIGS / "small-delta.json"), "--arch", "sm_90"]
    for new in (2, 0):
        assert main(command) == 0
        printed = capsys.readouterr()
        assert printed.out == f"2 kernels for sm_90 are in {tmp_path}; {new} are new\n"
        assert "[2/2]" in printed.err and len([*tmp_path.glob("*/*.kernel")]) == 2
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(next(tmp_path.glob("*/*.kernel"))))
    assert main(command) == 1
    assert "cannot write the kernel cache" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_read_only_cache_serves_with_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    config = str(CONFIGS / "small-mamba2.json")
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    assert main(["precompile", "--model", config, "--arch", arch]) == 0
    files = sorted(tmp_path.rglob("*"))
    for path in (*files, tmp_path):
        path.chmod(0o555)
    source = f"""
        from serving_example import loop
        for requests in ("1", "30"):
            loop.main(["--model", {config!r}, "--requests", requests])
        try:
            loop.main(["--model", {config!r}, "--drafts", "2"])
        except RuntimeError as error:
            print(error)
    """
    output = run_python(source, PLAIT_NVRTC="/no/libnvrtc.so")
    assert output.count(" s on cuda") == 2 and sorted(tmp_path.rglob("*")) == files
    assert "the kernel cache has no usable pool::step::logged{" in output
    assert "NVRTC is missing" in output
