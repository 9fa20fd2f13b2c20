"""What plait knows of models: their configs, and their layers' sizes. It needs no PyTorch."""

from plait.models._config import Model, read_model

__all__ = ["Model", "read_model"]
