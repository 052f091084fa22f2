"""The benchmarks of `turnout bench`: kernels, engine, serve and compare."""
