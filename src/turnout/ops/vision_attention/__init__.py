"""Attention in both directions within each run of patches."""
