"""What the Numba kernels share: threads, a cache, a vector type and one matrix product."""
