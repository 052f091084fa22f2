"""Reads a checkpoint's config files."""

from turnout.config.model import read_model_config

__all__ = ["read_model_config"]
