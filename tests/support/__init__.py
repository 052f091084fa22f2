"""Tiny checkpoints, and transformers as the independent judge of what they should produce."""
