"""Plain data: what a model is, and how the user wants it run.

The classes here check their own values, but nothing here opens a file or uses a tensor. The code
that reads a checkpoint's config files is in `models/hf_config/` and in `checkpoint/`.
"""

from turnout.config.reasoning import ReasoningConfig

__all__ = ["ReasoningConfig"]
