"""`plait.models` under its first name, which copies of the serving example import."""

from plait.models import Model, read_model

__all__ = ["Model", "read_model"]
