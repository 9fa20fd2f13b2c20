"""What a released version offered still works. tests/cpp/released_test.cpp has the C++ structs.

To pin a release, run this file with it installed: python tests/test_released.py > released/X.json
"""

import argparse
import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch

import plait
import plait.torch_ops
from plait import _cli

MODULES = [
    "plait",
    *(f"plait.compat.{peer}" for peer in ("causal_conv1d", "fla", "flashinfer", "mamba_ssm")),
    "plait.integrations.transformers",
    "plait.integrations.sglang",
    "plait.integrations.vllm",
]
#: What the serving example took from elsewhere.
OTHERS = [
    "plait.bench.configs.read_model",
    "plait.bench.configs.Model",
    "plait.bench.shapes.Mamba2Shape",
    "plait.bench.shapes.DeltaRuleShape",
]
RELEASES = {
    path.stem: json.loads(path.read_text())
    for path in Path(__file__).with_name("released").glob("*.json")
    if path.stat().st_size
}


def parameters(name):
    """Without annotations, which no caller depends on."""
    found = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in found]
    return {
        "positional": [str(p) for p in plain if p.kind < p.KEYWORD_ONLY],
        "keyword": [str(p) for p in plain if p.kind >= p.KEYWORD_ONLY],
    }


def public_names():
    for module in MODULES:
        for name, value in vars(pkgutil.resolve_name(module)).items():
            ours = getattr(value, "__module__", "").startswith("plait") and callable(value)
            listed = getattr(pkgutil.resolve_name(module), "__all__", [name])
            if ours and name in listed and not name.startswith("_"):
                yield f"{module}.{name}"
    yield from OTHERS


def flags():
    (commands,) = (a for a in _cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{command} {(action.option_strings or [action.dest])[-1]}": {
            "values": action.nargs,
            "default": action.default,
            "required": action.required,
            "choices": list(action.choices or ()),
        }
        for command, parser in commands.choices.items()
        for action in parser._actions
    }


def pinned(kind):
    cases = [case for release in RELEASES.values() for case in release[kind].items()]
    return pytest.mark.parametrize(("name", "released"), cases, ids=[name for name, _ in cases])


def accepts(now, released):
    """A parameter may gain a default."""
    return released in (now, now.partition("=")[0])


def test_a_release_is_pinned():
    assert "0.1.0" in RELEASES


@pinned("functions")
def test_a_function_takes_what_it_took(name, released):
    now = parameters(name)
    count = len(released["positional"])
    assert len(now["positional"]) >= count
    assert all(map(accepts, now["positional"], released["positional"]))
    rest = now["positional"][count:] + now["keyword"]
    for old in released["keyword"]:
        rest.remove(next(new for new in rest if accepts(new, old)))
    assert all("=" in new or new.startswith("*") for new in rest)


@pinned("operators")
def test_an_operator_only_gains_arguments_with_defaults(name, released):
    now = getattr(torch.ops.plait, name).default._schema
    old = torch._C.parse_schema(released).arguments
    assert str(now).startswith(released.removesuffix(") -> ()")) and not now.returns
    assert all(argument.has_default_value() for argument in now.arguments[len(old) :])


def test_an_operator_runs_with_its_released_arguments_alone():
    x, out = torch.randn(3, 16), torch.empty(3, 16)
    torch.ops.plait.gated_rms_norm(x, None, None, None, 1e-6, "silu", False, out, False)
    assert out.equal(plait.gated_rms_norm(x))


@pinned("flags")
def test_a_flag_takes_what_it_took(name, released):
    now = flags()[name]
    assert (now["values"], now["default"]) == (released["values"], released["default"])
    assert now["required"] <= released["required"]
    assert not now["choices"] or set() < set(released["choices"]) <= set(now["choices"])


def test_no_new_flag_is_required():
    for release in RELEASES.values():
        commands = {name.split()[0] for name in release["flags"]}
        for name, flag in flags().items():
            assert (
                name in release["flags"] or name.split()[0] not in commands or not flag["required"]
            )


if __name__ == "__main__":
    schemas = [s for s in torch._C._jit_get_all_schemas() if s.name.startswith("plait::")]
    sections = {
        "functions": {name: parameters(name) for name in public_names()},
        "operators": {schema.name.partition("::")[2]: str(schema) for schema in schemas},
        "flags": flags(),
    }
    entries = {
        section: ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(found.items()))
        for section, found in sections.items()
    }
    print(
        "{" + ",\n".join(f'"{section}": {{\n{text}\n}}' for section, text in entries.items()) + "}"
    )
