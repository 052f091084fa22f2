"""Helpers for scripts, under the names that they have in vLLM."""
