"""Qwen2 and Qwen2.5."""

from turnout.config.family import Family

FAMILY = Family(architectures=("Qwen2ForCausalLM",), qkv_bias=True)
