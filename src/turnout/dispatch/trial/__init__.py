"""The trial checks and benchmarks kernels in child processes, where a crash costs nothing.

In the parent, `run` decides what to try, `pool` hands it to children and `store` keeps the
verdicts. In a child, `worker` calls `check` and `benchmark`.
"""
