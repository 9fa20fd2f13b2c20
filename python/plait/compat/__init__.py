"""Adapters with other libraries' exact signatures, so that switching is one changed import."""

from plait.compat import causal_conv1d, fla, flashinfer, mamba_ssm

__all__ = ["causal_conv1d", "fla", "flashinfer", "mamba_ssm"]
