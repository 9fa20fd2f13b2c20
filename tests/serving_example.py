"""Makes the serving example importable, and sets it up at its configs' sizes."""

import dataclasses
import importlib
import sys
from pathlib import Path

from plait.models import read_model

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "examples/serving_configs"

sys.path.append(str(ROOT / "examples"))
loop, layers = (importlib.import_module(name) for name in ("serving", "serving_layers"))


def model_of(config, **changes):
    return dataclasses.replace(read_model(CONFIGS / f"{config}.json"), **changes)
