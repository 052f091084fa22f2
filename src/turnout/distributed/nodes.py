"""Starts one machine's ranks of a model that spans several, from vLLM's `--nnodes` flags.

It does torchrun's job: the calling process becomes the machine's first rank, by the variables that
torchrun would set, and starts the machine's other ranks.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from turnout.config.engine import EngineConfig
from turnout.config.nodes import NodeConfig
from turnout.distributed.rank_info import find_rank_info
from turnout.distributed.worker_process import WorkerProcess
from turnout.platforms.host import usable_cores
from turnout.process.child import close_all

_EXIT_TIMEOUT = 2.0  # seconds
logger = logging.getLogger(__name__)


@contextmanager
def running_node(config: EngineConfig, node: NodeConfig) -> Iterator[None]:
    """Runs this machine's later ranks while the block runs its first one."""
    if node.nnodes == 1:
        yield
        return
    world_size = config.tensor_parallel_size
    if find_rank_info(world_size).under_torchrun:
        raise ValueError("under torchrun, give --nnodes to torchrun and not to turnout")
    local_world_size = world_size // node.nnodes
    os.environ.update(
        RANK=str(node.node_rank * local_world_size),
        WORLD_SIZE=str(world_size),
        LOCAL_RANK="0",
        LOCAL_WORLD_SIZE=str(local_world_size),
        MASTER_ADDR=node.master_addr,
        MASTER_PORT=str(node.master_port),
    )
    if local_world_size > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // local_world_size, 1)))

    first = find_rank_info(world_size)
    workers = []
    supervisors = []
    is_closing = threading.Event()
    try:
        for local_rank in range(1, local_world_size):
            rank_info = replace(first, rank=first.rank + local_rank, local_rank=local_rank)
            worker = WorkerProcess(config, rank_info)
            workers.append(worker)
            supervisor = threading.Thread(target=_supervise, args=[worker, is_closing], daemon=True)
            supervisor.start()
            supervisors.append(supervisor)
        yield
    finally:
        is_closing.set()
        for worker in workers:
            worker.kill()
        for supervisor in supervisors:  # They read the channels that are about to be closed.
            supervisor.join(_EXIT_TIMEOUT)
        close_all(workers)


def _supervise(worker: WorkerProcess, is_closing: threading.Event) -> None:
    """Ends a worker that hangs, and logs why one has failed. The other ranks then end too."""
    reason = worker.supervise()
    if reason and not is_closing.is_set():
        logger.error(reason)
        worker.kill()
