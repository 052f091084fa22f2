"""Tiny quantized checkpoints, which the formats' own libraries write, and their oracles."""
