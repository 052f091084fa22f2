"""Llama, and the models that keep its layout, such as SmolLM2."""

from turnout.config.family import Family

FAMILY = Family(architectures=("LlamaForCausalLM",))
