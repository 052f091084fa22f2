"""Checks and times kernels in child processes, where a crash costs nothing."""
