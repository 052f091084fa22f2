"""The main module of a tensor-parallel worker: runs its shard of the model until the group ends."""

import contextlib
import logging
import os
import signal
from typing import TYPE_CHECKING, NoReturn

from turnout.distributed.rank_info import STARTUP_TIMEOUT, RankInfo, RankProcess
from turnout.distributed.worker_process import WorkerArgs, WorkerExit, WorkerHeartbeat
from turnout.logs import TimestampHandler
from turnout.process.channel import Channel, ChannelClosed
from turnout.process.parent import connect_to_parent, start_heartbeats
from turnout.progress import progress_bar

if TYPE_CHECKING:
    from turnout.distributed.watchdog import RankWatchdog

logger = logging.getLogger("turnout")


def main() -> None:
    parent = connect_to_parent()
    with contextlib.suppress(ChannelClosed):
        run_worker(parent, parent.receive())


def run_worker(parent: Channel, args: WorkerArgs) -> NoReturn:
    """Joins the group, loads the model and serves the driver. Tells the parent why it exits."""
    rank_info = args.rank_info
    log = _configure_logging(rank_info, args.log_level)
    heartbeat = WorkerHeartbeat(STARTUP_TIMEOUT)
    if (
        rank_info.under_torchrun
    ):  # otherwise the parent is the driver, whose watchdog covers this rank
        start_heartbeats(parent, lambda: heartbeat)

    watchdog = None
    try:
        # Imported here, so that the parent hears of a failure and gets heartbeats meanwhile.
        import torch

        from turnout.distributed.tp_group import TPGroup
        from turnout.engine.tensor_parallel import worker_loop
        from turnout.engine.worker import Worker

        torch.set_num_threads(args.num_threads or torch.get_num_threads())
        worker = Worker(args.config, rank_info, lambda reason: _exit(parent, reason))
        assert isinstance(worker.group, TPGroup)
        watchdog = worker.group.watchdog
        signal.signal(signal.SIGTERM, lambda *_: watchdog.record_sigterm())

        shows_progress = rank_info.local_rank == 0
        with progress_bar(
            shows_progress,
            plain=shows_progress,
            log_phase=lambda phase: log.write("info", f"{phase}..."),
        ) as progress:
            runner = worker.start(progress)
        if rank_info.under_torchrun:
            heartbeat = WorkerHeartbeat(args.config.distributed_timeout_seconds)
            parent.send(heartbeat)
        if shows_progress:
            log.write("info", f"rank {rank_info.rank} of {rank_info.world_size} is ready")
        worker_loop(runner, worker.group)
    except BaseException as error:
        reason = _exit_reason(error, rank_info, watchdog)
        if reason and logger.isEnabledFor(logging.INFO):
            logger.exception("the worker failed")
        _exit(parent, reason)


def _configure_logging(rank_info: RankInfo, level: int) -> TimestampHandler:
    """Returns the log's handler. Only a machine's first rank warns, since the others would too."""
    handler = TimestampHandler(f"turnout: rank {rank_info.rank}")
    logging.basicConfig(format="%(message)s", handlers=[handler])
    is_verbose = level < logging.WARNING
    logger.setLevel(level if rank_info.local_rank == 0 or is_verbose else logging.ERROR)
    return handler


def _exit_reason(error: BaseException, rank_info: RankInfo, watchdog: "RankWatchdog | None") -> str:
    """Returns the group's reason for ending if it has one, and otherwise describes the error."""
    if watchdog is not None and watchdog.reason is not None:
        return watchdog.reason
    message = str(error) or type(error).__name__
    if rank_info.under_torchrun:  # the error names its rank, or this rank's own parent prints it
        return message
    return f"{RankProcess.here(rank_info.rank)} failed: {message}"


def _exit(parent: Channel, reason: str) -> NoReturn:
    """Exits at once, because tidying up could wait on a device that has failed."""
    parent.send(WorkerExit(reason))
    os._exit(1 if reason else 0)


if __name__ == "__main__":
    main()
