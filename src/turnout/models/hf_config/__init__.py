"""Reads a Hugging Face checkpoint's config files into a `ModelConfig`, as transformers reads them.

Each key gives the result that it gives in transformers, or a refusal that names it. This package
imports neither torch nor transformers.
"""

from turnout.models.hf_config.model import read_model_config
from turnout.models.hf_config.overrides import apply_hf_overrides

__all__ = ["apply_hf_overrides", "read_model_config"]
