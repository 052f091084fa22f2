"""Starts Turnout's modules in child processes, talks to them and supervises them.

The kernel trial, the tensor-parallel workers, the server's engine and its grammar check all use it.
"""

from turnout.process.child import _spawn as start_module
from turnout.process.limits import allow_connections

__all__ = ["allow_connections", "start_module"]
