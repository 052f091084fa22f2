"""A rank other than the first: `python -m turnout.engine.worker_main FD` runs its share of a model until the group ends."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NoReturn

from turnout import process
from turnout.distributed.rank_info import STARTUP_TIMEOUT, RankProcess
from turnout.distributed.worker_process import WorkerArgs
from turnout.progress import progress_bar

if TYPE_CHECKING:
    from turnout.distributed.watchdog import RankWatchdog

logger = logging.getLogger("turnout")


class Life:
    def __init__(self, parent: Connection) -> None:
        self._parent, self._sending = parent, threading.Lock()
        self._orders: WorkerArgs = parent.recv()
        self._watch: RankWatchdog | None = None
        self._patience = STARTUP_TIMEOUT

    def run(self) -> NoReturn:
        config, place, level, threads = self._orders
        # The first rank of a machine speaks for it. The others would say the same.
        speaks = place.local_rank == 0 or level < logging.WARNING
        logging.basicConfig(format=f"turnout: rank {place.rank}: %(message)s")
        logger.setLevel(level if speaks else logging.ERROR)
        if place.launched:
            threading.Thread(target=self._answer, daemon=True).start()
        try:
            import torch

            from turnout.distributed.tp_group import TPGroup
            from turnout.engine.tensor_parallel import worker_loop
            from turnout.engine.worker import Worker

            torch.set_num_threads(threads or torch.get_num_threads())
            worker = Worker(config, place, self._leave)
            assert isinstance(worker.group, TPGroup)
            self._watch = watch = worker.group.watchdog
            signal.signal(signal.SIGTERM, lambda *_: setattr(watch, "terminated", True))
            with progress_bar(place.local_rank == 0, plain=place.local_rank == 0) as progress:
                runner = worker.start(progress)
            if place.launched:
                self._patience = config.distributed_timeout_seconds
                self._tell(self._patience)
            if place.local_rank == 0:
                print(
                    f"turnout: rank {place.rank} of {place.world_size} is ready",
                    file=sys.stderr,
                    flush=True,
                )
            worker_loop(runner, worker.group)
        except BaseException as error:
            reason = self._watch.reason if self._watch else None
            if reason != "" and logger.isEnabledFor(logging.INFO):
                traceback.print_exc()
            if (
                reason is None
            ):  # under torchrun, the error says whose it is, or is printed by this rank's parent
                reason = str(error) or type(error).__name__
                reason = (
                    reason if place.launched else f"{RankProcess.here(place.rank)} failed: {reason}"
                )
            self._leave(reason)

    def _answer(self) -> None:
        while True:
            self._tell(self._patience)
            time.sleep(1)

    def _tell(self, message: float | str) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._parent.send(message)

    def _leave(self, reason: str) -> NoReturn:
        self._tell(reason)
        os._exit(1 if reason else 0)  # at once: tidying up could wait on a device that has failed


if __name__ == "__main__":
    process.end_with_parent()
    with contextlib.suppress(EOFError):
        Life(Connection(int(sys.argv[1]))).run()
