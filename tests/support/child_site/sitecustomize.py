"""Runs at the start of every Python that a test starts, to make its garbage collector cheaper.

The collector takes a third of the time of a process that only imports PyTorch: it walks the new
modules again and again while they load, and then all of them at exit.
"""

import atexit
import gc
import sys

gc.set_threshold(100_000)


@atexit.register
def skip_the_last_collection():
    if "triton" not in sys.modules:  # its bindings would report their frozen objects as leaks
        gc.freeze()
