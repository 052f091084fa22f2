"""A linear layer whose weights are quantized, and whose activations are not."""
