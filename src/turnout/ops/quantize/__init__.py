"""Quantizes activations to 8 bits, with scales that are found from the values."""
