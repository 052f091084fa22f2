"""A mixture of experts with FP8 weights and FP8 activations."""
