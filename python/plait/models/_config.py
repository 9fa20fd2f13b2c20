"""Reads a model's sizes from its config.json."""

import dataclasses
import importlib
import json
import os
import re
from pathlib import Path

from plait.models._families import FAMILIES
from plait.models._fields import Fields
from plait.models.shapes import DTYPES, AttentionShape, DeltaRuleShape, Mamba2Shape, SparseShape

#: A config that lists how each expert is quantised has several MiB. Parsing may take 30 times that.
_MOST_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Model:
    """What one rank of a model holds."""

    #: The config's model_type.
    family: str
    hidden_size: int
    vocab_size: int
    #: Each is "recurrent", "attention" or "mlp", which includes mixtures of experts.
    blocks: tuple[str, ...]
    recurrence: Mamba2Shape | DeltaRuleShape
    #: None also if it is latent or sparse; `blocks` then omits it.
    attention: AttentionShape | None
    conv_width: int
    conv_bias: bool
    #: False if the model has no norm there, or if ranks share a norm group and must all-reduce.
    normed: bool
    norm_before_gate: bool
    #: Of the weights and of the recurrent state, as keys of `DTYPES`.
    dtype: str
    state: str
    gate_activation: str = "silu"
    #: KDA: a decay for each key channel, whose log may have a bound.
    per_channel: bool = False
    lower_bound: float | None = None
    #: Qwen4's attention. Every rank has the whole indexer.
    sparse: SparseShape | None = None

    @property
    def log_kind(self) -> str:
        """As `plait.log_shape` names its recurrence."""
        if isinstance(self.recurrence, Mamba2Shape):
            return "mamba2"
        return "kda" if self.per_channel else "delta_rule"


def model_of(values: object, tp: int) -> Model:
    if not isinstance(values, dict):
        raise ValueError(f"it holds a {type(values).__name__}; expected a JSON object")
    outer = Fields(values, "", tp)
    text = outer.nested("text_config") if outer.has("text_config") else outer

    def innermost(*names: str) -> tuple[Fields, str]:
        fields = text if any(map(text.has, names)) else outer
        return fields, fields.spelling(*names)

    def dtype(names: tuple[str, ...], default: str, **others: str) -> str:
        fields, name = innermost(*names)
        return str(fields.choice(name, default, {v: k for k, v in DTYPES.items()} | others))

    fields, name = innermost("model_type")
    family = str(fields.get(name, "")).removesuffix("_text")
    read, hidden, vocab = FAMILIES.get(family) or fields.choice(name, None, FAMILIES)
    hidden = text.size("hidden_size", hidden, 1 << 16)
    return Model(
        family=family,
        hidden_size=hidden,
        vocab_size=text.size("vocab_size", vocab, 1 << 22),
        # The engines serve an fp32 checkpoint in 16 bits too.
        dtype=dtype(("dtype", "torch_dtype"), "bfloat16", float32="bf16"),
        state=dtype(("mamba_ssm_cache_dtype", "mamba_ssm_dtype"), "float32"),
        **read(text, hidden),
    )


def _downloaded(name: str) -> Path:
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError:
        raise ValueError(
            "there is no such file or folder, and a hub id needs the package huggingface_hub"
        ) from None
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # Its errors are those of whichever HTTP client it has.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"there is no such file or folder, and the hub says: {reason}") from error


def _config_file(source: str) -> Path:
    path = Path(os.path.expanduser(source))
    if (
        not path.exists()
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
        and path.suffix != ".json"
    ):
        return _downloaded(source)
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        found = "this folder has no config.json" if path.is_dir() else "there is no such file"
        raise ValueError(f"{found}; expected a config.json, its folder, or a hub id as owner/name")
    if (size := file.stat().st_size) > _MOST_BYTES:
        raise ValueError(
            f"it has {size:,} bytes; expected a config of up to {_MOST_BYTES >> 20} MiB"
        )
    return file


def read_model(source: str | Path, tp: int = 1) -> Model:
    """One rank's sizes, with heads shared among `tp` ranks as vLLM and SGLang share them.

    `source` is a config.json, a folder with one, or a hub id.

    Raises:
        ValueError: For a config that plait cannot serve, naming the field.
    """
    if tp < 1:
        raise ValueError(f"tp is {tp}; expected at least 1")
    try:
        return model_of(json.loads(_config_file(str(source)).read_bytes()), tp)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{source}: it is not JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
