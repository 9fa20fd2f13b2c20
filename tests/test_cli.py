import importlib
import json
import re
from pathlib import Path

import pytest

import plait
from harness import HAS_GPU, run_python
from plait._cli import main
from plait.bench import decode, memory, timing, workload
from plait.models.shapes import SPARSE

CONFIGS = Path(__file__).parents[1] / "examples/serving_configs"
SMALL = ["bench", "--model", "granite-4-350m", "--state", "bf16", "--batch", "1", "2"]


@pytest.fixture(autouse=True)
def _quick_and_without_peers(monkeypatch):
    monkeypatch.setattr(timing, "_WORKING_SET_BYTES", 1)
    monkeypatch.setattr(workload, "_module", ImportError)


def test_info(capsys):
    assert main(["info"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["plait"] == plait.__version__
    assert lines["compiler"].startswith("NVRTC 1") and "kernels" in lines["cache"]
    assert lines["gpu"].startswith("cuda:0 " if HAS_GPU else "none: a GPU call needs")


def test_info_says_what_is_missing():
    source = "from plait._cli import main; main(['info'])"
    output = run_python(source, CUDA_VISIBLE_DEVICES="", PLAIT_NVRTC="/no/libnvrtc.so")
    assert "none: a GPU call needs" in output and "none: NVRTC is missing" in output


def test_bench_prints_a_table_and_writes_json_and_a_plot(device, tmp_path, capsys):
    files = ["--json", str(tmp_path / "rows.json"), "--plot", str(tmp_path / "rows.png")]
    assert main([*SMALL, "--device", device, "--tokens", "1", "3", *files]) == 0
    printed = capsys.readouterr()
    assert "[4/4]" in printed.err and "GB/s" in printed.out and printed.out.count("granite") == 4
    assert ("flashinfer not run: not installed" in printed.out) == (device == "cuda")
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [(row["tokens"], row["batch"]) for row in rows] == [(1, 1), (1, 2), (3, 1), (3, 2)]
    for row in rows:
        moved = 48 * 32 * 128 * 2 * row["batch"] * (1 + row["tokens"])
        assert row["gb_per_s"] == pytest.approx(moved / row["us"]["plait"] / 1e3)
        assert 0 < row["error"]["plait"] < 2**-8
    assert (tmp_path / "rows.png").read_bytes().startswith(b"\x89PNG")


def test_bench_prefill(device, capsys):
    small = ["--model", "granite-4-small-tp8", "--batch", "2", "--length", "70"]
    assert main(["bench", "--op", "prefill", *small, "--device", device, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["prompts"] == "2 x 70" and 0 < row["error"]["plait"] < 5e-3
    assert main(["bench", *small]) == 1
    assert "--length does not apply to --op decode" in capsys.readouterr().err


def test_the_cpu_prefill_peer_gets_steps_that_it_does_not_round(capsys, monkeypatch):
    monkeypatch.setattr(workload, "_module", importlib.import_module)
    small = ["--model", "granite-4-small-tp8", "--length", "70"]
    assert main(["bench", "--op", "prefill", *small, "--device", "cpu", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["error"]["transformers"] < 1e-5


def test_bench_norm(device, capsys):
    small = ["--model", "granite-4-350m", "olmo-hybrid", "--tokens", "3"]
    assert main(["bench", "--op", "norm", *small, "--device", device, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert len(rows) == 2 and all(0 < row["error"]["plait"] < 2**-8 for row in rows)


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("delta-decode --model kimi-linear olmo-hybrid --state bf16 --batch 1 --tokens 1 2", 4),
        ("layer --model granite-4-350m qwen3.5-35b --state bf16 --batch 2 --tokens 1 2", 4),
        ("deferred --model granite-4-350m --state bf16 --batch 4 --tokens 1 2 --length 3", 3),
        (
            "pool --model granite-4-350m kimi-linear --state int16 --batch 2 --tokens 2 --length 3",
            2,
        ),
        ("conv --model granite-4-350m --batch 2 --length 70", 2),
        ("delta-prefill --model qwen3.5-122b-tp8 --batch 2 --length 70", 2),
    ],
)
def test_bench_the_delta_rule_the_convolution_and_the_layers(device, arguments, count, capsys):
    assert main(["bench", "--op", *arguments.split(), "--device", device, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert len(rows) == count and all(0 < row["error"]["plait"] < 2**-7 for row in rows)


@pytest.mark.parametrize(("op", "count"), [("select", 2), ("sparse", 4)])
def test_bench_sparse_attention(device, capsys, monkeypatch, op, count):
    monkeypatch.setattr("plait.bench.timing._REPLAYS", 1)
    small = ["--batch", "2", "--length", "2100", "--tokens", "1", "2", "--no-peers"]
    assert main(["bench", "--op", op, *small, "--device", device, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert len(rows) == count
    assert all(row["us"]["plait"] > 0 and row["error"]["plait"] < 4e-3 for row in rows)


def test_bench_reads_a_configs_sparse_attention(tmp_path, capsys):
    sizes = {"head_dim": 64, "indexer_head_dim": 64, "indexer_budget": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen4"} | sizes))
    small = ["--batch", "1", "--length", "70", "--device", "cpu", "--json"]
    assert main(["bench", "--op", "select", "--model", str(tmp_path), *small]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert SPARSE[row["model"]].top_k == 8
    assert main(["bench", "--op", "sparse", "--model", "qwen3.5-35b", "--tp", "2", *small]) != 0
    assert "has no sparse attention" in capsys.readouterr().err


def test_bench_attention(device, capsys):
    small = ["--model", "granite-4-350m", "--batch", "2", "--length", "70", "--tokens", "1", "3"]
    assert main(["bench", "--op", "attention", *small, "--device", device, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["cache"], row["queries"]) for row in rows] == [
        (cache, queries) for cache in ("bf16", "fp8") for queries in ("1", "3")
    ]
    assert all(0 < row["error"]["plait"] < 4e-3 and row["floor_us"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tokens 17", "--tokens is 17; for --op decode, expected 1 to 16"),
        ("--model gpt-oss", "--model is gpt-oss; for --op decode, expected one of nemotron"),
        ("--model nemotron", "--model is nemotron; expected a config.json, its folder, a hub id"),
        ("--model gpt-oss --tp 2", "--tp applies to a config, and gpt-oss is a built-in shape"),
        ("--model granite-4-small-tp8 --tp 2", "--tp applies to a config, and granite-4-small-tp8"),
        ("--model qwen3.5-35b --tp 3", "qwen3.5-35b: linear_num_key_heads is not set, so it is 16"),
        ("--op deferred --length 2 --tokens 4", "--length is 2; for --op deferred, expected at"),
        ("--op deferred --length 16 3 --tokens 1 4", "expected at least --tokens, 4"),
        ("--op prefill --batch 4096 --length 1048576", "expected a smaller --batch or --length"),
        ("--op delta-prefill --batch 4096 --length 1048576", "a smaller --batch or --length"),
        ("--op conv --batch 4096 --length 1048576", "expected a smaller --batch or --length"),
        ("--op attention --batch 4096 --length 1048576", "a smaller --batch or --length"),
        ("--op pool --length 2 --tokens 4", "--length is 2; for --op pool, expected 4 to 16"),
        ("--state int16", "--state is int16; for --op decode, expected one of bf16, fp16, fp32"),
        ("--tp 2", "--tp was given without --model"),
        ("--op attention --state bf16", "--state does not apply to --op attention"),
        ("--op attention --tokens 9 --length 8", "--tokens is 9; expected at most --length, 8"),
    ],
)
def test_bench_refuses_what_the_operation_does_not_take(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("decode --batch 1 4096", "--batch"),
        ("delta-decode --batch 256 --tokens 16", "--batch or --tokens"),
        ("layer --batch 4096", "--batch"),
        ("deferred --batch 4096", "--batch"),
        ("norm --tokens 65536", "--tokens"),
    ],
)
def test_bench_refuses_a_row_that_does_not_fit_before_any_runs(
    arguments, option, monkeypatch, capsys
):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1 << 30)
    assert main(["bench", "--device", "cpu", "--op", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"GiB of memory, and 1.0 are free; expected a smaller {option}")


@pytest.mark.gpu
def test_bench_skips_a_row_that_does_not_fit_on_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1 << 30)
    assert main([*SMALL, "4096", "--json"]) == 0
    printed = capsys.readouterr()
    assert printed.err.startswith("skipped: ") and len(json.loads(printed.out)["rows"]) == 2


def test_bench_leaves_out_a_cpu_peer_that_does_not_fit(monkeypatch, capsys):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 300 << 20)
    monkeypatch.setattr(workload, "_module", importlib.import_module)
    sizes = ["--model", "granite-4-small-tp8", "--batch", "16", "--length", "9"]
    assert main(["bench", "--op", "prefill", *sizes, "--device", "cpu", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["not_run"]["transformers"].startswith("needs about")


@pytest.mark.parametrize("op", ["decode --tokens 1 3", "deferred", "attention --length 1"])
def test_bench_takes_states_and_caches_that_the_floor_does_not(op, device, tmp_path, capsys):
    sizes = {"mamba_num_heads": 6, "mamba_head_dim": 5, "ssm_state_size": 23, "n_groups": 3}
    sizes |= {"model_type": "nemotron_h", "num_key_value_heads": 1, "head_dim": 8}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    model = ["--model", str(tmp_path), "--batch", "3", "--device", device]
    assert main(["bench", *model, "--op", *op.split(), "--json"]) == 0
    assert all(row["floor_us"] > 0 for row in json.loads(capsys.readouterr().out)["rows"])


@pytest.mark.parametrize("op", ["norm", "layer", "deferred"])
def test_bench_refuses_a_norm_group_past_the_limit(op, tmp_path, capsys):
    config = {"model_type": "falcon_h1", "mamba_n_heads": 32, "mamba_d_head": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["bench", "--model", str(tmp_path), "--op", op]) == 1
    assert re.match("plait: --model .* has norm groups of 32768", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("config", "op", "operation", "moved"),
    [
        ("small-mamba2", "decode", "selective_state_update", 2 * (2 * 64 * 64) * 4),
        ("small-delta", "decode", "gated_delta_rule_update", 2 * (2 * 64 * 64) * 4),
        ("small-delta", "attention --length 70 --cache bf16", "paged_attention", 2 * 70 * 64 * 2),
    ],
)
def test_bench_takes_one_ranks_shapes_from_a_config(config, op, operation, moved, device, capsys):
    model = ["--model", str(CONFIGS / f"{config}.json"), "--tp", "2", "--batch", "1"]
    assert main(["bench", *model, "--op", *op.split(), "--device", device, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    row = document["rows"][-1]
    assert document["operation"] == operation and row["model"].endswith(f"{config}.json, tp 2")
    assert row["gb_per_s"] == pytest.approx(moved / row["us"]["plait"] / 1e3)


def test_bench_plots_a_folders_kda_model_whatever_its_name(tmp_path, capsys):
    folder, plot = tmp_path / "a $\\b{ $", tmp_path / "rows.svg"
    folder.mkdir()
    config = {"model_type": "kimi_linear", "linear_num_heads": 2, "linear_head_dim": 16}
    (folder / "config.json").write_text(json.dumps(config))
    sizes = ["--op", "prefill", "--length", "9", "--device", "cpu"]
    assert main(["bench", "--model", str(folder), *sizes, "--json", "--plot", str(plot)]) == 0
    row = json.loads(capsys.readouterr().out)["rows"][0]
    inputs_and_out, decays, beta, state = 4 * 9 * 32 * 2, 9 * 32 * 2, 9 * 2 * 2, 2 * 16 * 16 * 4
    moved = inputs_and_out + decays + beta + state
    assert row["gb_per_s"] == pytest.approx(moved / row["us"]["plait"] / 1e3)
    assert folder.name in plot.read_text()


def test_bench_json_alone_is_all_of_standard_output(capsys):
    assert main([*SMALL, "--device", "cpu", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["rows"]) == 2


@pytest.mark.parametrize("fault", [{"dt_softplus": False}, {"disable_state_update": True}], ids=str)
def test_bench_refuses_to_time_a_wrong_result(fault, monkeypatch, capsys):
    monkeypatch.setattr(decode.Workload, "contenders", lambda w: [("plait", w.plait(**fault))])
    assert main([*SMALL, "--device", "cpu"]) == 1
    assert "plait is off by" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        ["--batch", "0"],
        ["--tokens", "x"],
        ["--plot", "a.txt"],
        ["--json", "/no/a"],
        ["--json", "a" * 300],
        ["--json", "."],
    ],
)
def test_bench_refuses_bad_options_at_once(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert f"argument {arguments[0]}: got '{arguments[1]}'; expected" in capsys.readouterr().err


def test_the_readmes_example_runs(device):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1].replace("cuda", device), names)
    assert names["y"].shape == (2, 4, 4096) and names["y"].isfinite().all()
    assert names["pool"].states[0][names["slots"]].any()
