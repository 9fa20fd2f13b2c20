"""A benchmark and a check of the plug-in, on any model: ``python -m plait.integrations.vllm``."""
