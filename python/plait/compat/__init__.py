"""Adapters with other libraries' exact signatures, so that switching is one changed import."""

from plait.compat import flashinfer, mamba_ssm

__all__ = ["flashinfer", "mamba_ssm"]
