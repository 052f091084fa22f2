"""What the Numba kernels share: their threads, their cache, a vector type, and one matrix product."""
