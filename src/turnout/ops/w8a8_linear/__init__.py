"""A linear layer whose weights and activations both have 8 bits."""
