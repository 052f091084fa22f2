"""Reads a checkpoint's config files."""

from turnout.config.generation import read_generation_config

__all__ = ["read_generation_config"]
