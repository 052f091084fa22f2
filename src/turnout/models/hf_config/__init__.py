"""Reads a Hugging Face checkpoint's config files into a `ModelConfig`, as transformers reads them.

Each key gives the result that it gives in transformers, or a refusal that names it. This package
imports neither torch nor transformers.
"""

from turnout.models.hf_config.model import read_model_config

__all__ = ["read_model_config"]
