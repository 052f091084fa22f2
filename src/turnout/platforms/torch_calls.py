"""Deprecated: import `find_tensors` from `turnout.platforms.cpu_graph`."""

from turnout.platforms.cpu_graph import find_tensors as tensors

__all__ = ["tensors"]
