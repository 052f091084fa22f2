"""A matrix product, with its bias, activation and residual."""
