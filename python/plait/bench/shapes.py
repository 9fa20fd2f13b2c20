"""`plait.models.shapes` under its first name, which copies of the serving example import."""

from plait.models.shapes import *  # noqa: F403
