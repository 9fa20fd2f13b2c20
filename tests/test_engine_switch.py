"""What the engines' plug-ins do before they import an engine. scripts/test-engines has the rest."""

import importlib

import pytest

from plait.integrations._switch import switched_on


@pytest.fixture(params=["vllm", "sglang"])
def engine(request):
    return request.param


@pytest.fixture
def install(engine, tmp_path, monkeypatch):
    """Makes that version seem installed. It has no code, so importing it fails."""

    def install(version):
        record = tmp_path / f"{engine}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {engine}\nVersion: {version}\n")
        (tmp_path / f"{engine}.py").touch()
        monkeypatch.syspath_prepend(tmp_path)

    return install


def register(engine):
    importlib.import_module(f"plait.integrations.{engine}").register()


@pytest.mark.parametrize("value", [None, "", "0"])
def test_off_accepts_any_version_in_silence(engine, install, value, monkeypatch, caplog):
    install("0.1.0")
    monkeypatch.delenv(f"PLAIT_{engine.upper()}", raising=False)
    if value is not None:
        monkeypatch.setenv(f"PLAIT_{engine.upper()}", value)
    register(engine)
    assert not caplog.messages


def test_another_value_stops_the_engine(engine, monkeypatch):
    monkeypatch.setenv(f"PLAIT_{engine.upper()}", "yes")
    with pytest.raises(SystemExit, match=f"PLAIT_{engine.upper()} is 'yes'; expected 1"):
        register(engine)


@pytest.mark.parametrize("version", ["0.35.1", "1.0.1.post1", "0.35.0rc1"])
def test_an_unknown_version_without_the_layers_stops(engine, install, version, monkeypatch):
    install(version)
    monkeypatch.setenv(f"PLAIT_{engine.upper()}", "1")
    with pytest.raises(SystemExit, match=f" {version}.* Install {engine}==[0-9.]+, or unset"):
        register(engine)


def test_an_unknown_state_format_stops_the_engine(engine, install, monkeypatch):
    install("2.0")
    monkeypatch.setenv(f"PLAIT_{engine.upper()}", "1")
    monkeypatch.setenv("PLAIT_STATE_FORMAT", "fp16")
    with pytest.raises(SystemExit, match=r"PLAIT_STATE_FORMAT is 'fp16'; expected .* float16"):
        switched_on(engine, "2.0")


def test_any_build_of_the_known_version_switches_on(engine, install, monkeypatch, caplog):
    install("2.0+cu129")
    monkeypatch.setenv(f"PLAIT_{engine.upper()}", "1")
    assert switched_on(engine, "2.0")
    assert "plug-in is on" in caplog.text
