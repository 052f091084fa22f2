"""Puts a setup's plan to the trial, and meanwhile reads the checkpoint into the host's page cache."""

import contextlib
import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from turnout.dispatch import advice
from turnout.dispatch.trial.run import Progress, try_plan
from turnout.engine.setup import ModelSetup
from turnout.ops.catalog import installed_catalog
from turnout.platforms.host import host_memory

_READ_BYTES = 16 << 20
logger = logging.getLogger(__name__)


def run_trial(
    setup: ModelSetup,
    progress: Progress,
    files: Sequence[Path] = (),
    free: int | None = None,
    retry: bool = False,
) -> ModelSetup:
    """The setup with its plan decided by verdicts, unless the user wants no trial."""
    if not setup.config.trial:
        return setup
    done = threading.Event()
    reader = threading.Thread(target=_read_ahead, args=(files, done), daemon=True)

    def report(phase: str, share: float) -> None:
        if (
            reader.ident is None and setup.plan.platform.asynchronous
        ):  # it would disturb a CPU's times
            reader.start()
        progress(phase, share)

    try:
        return replace(setup, plan=try_plan(setup.plan, installed_catalog, report, free, retry))
    finally:
        done.set()


def advise(setup: ModelSetup) -> None:
    for message in filter(None, (advice.warning(setup.plan, setup.wants_graphs), setup.plan.hint)):
        logger.warning(message)


def _read_ahead(files: Sequence[Path], done: threading.Event) -> None:
    buffer, room = bytearray(_READ_BYTES), host_memory().available // 2
    with contextlib.suppress(OSError):  # loading reports it
        for path in files:
            with path.open("rb", buffering=0) as file:
                while room > 0 and not done.is_set() and (count := file.readinto(buffer)):
                    room -= count
