"""Qwen3's dense models."""

from turnout.config.family import Family

FAMILY = Family(architectures=("Qwen3ForCausalLM",), qk_norm=True)
