"""Tensor parallelism on torch.distributed.

Rank 0 is the driver and the other ranks are its workers. This package starts them, runs their
collectives, gives them one kernel plan, and ends them all when one fails or hangs.
"""
