"""Runs the trial of a model's kernels, and meanwhile prefetches its checkpoint."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from turnout.dispatch.trial.run import try_plan
from turnout.engine.startup.model_setup import ModelSetup
from turnout.ops.catalog import installed_catalog
from turnout.platforms.host import host_memory
from turnout.progress import Progress

_READ_AHEAD_CHUNK_BYTES = 16 << 20


def run_trial(
    setup: ModelSetup,
    progress: Progress,
    prefetch_files: Sequence[Path] = (),
    free_bytes: int | None = None,
    retry: bool = False,
) -> ModelSetup:
    """Returns the setup with its plan decided by verdicts, unless the user wants no trial.

    While kernels are tried on a GPU, the host reads `prefetch_files` into its page cache. On a CPU
    that would disturb the timings. `free_bytes` is the device memory that the trial may use.
    """
    if not setup.config.trial:
        return setup
    trial_ended = threading.Event()
    reader = threading.Thread(target=_read_ahead, args=(prefetch_files, trial_ended), daemon=True)

    def report(phase: str, done: float) -> None:
        # Progress is reported only if some verdict is missing, so a warm start reads nothing twice.
        if setup.plan.platform.asynchronous and reader.ident is None:
            reader.start()
        progress(phase, done)

    try:
        return replace(
            setup, plan=try_plan(setup.plan, installed_catalog, report, free_bytes, retry)
        )
    finally:
        trial_ended.set()


def _read_ahead(files: Sequence[Path], stop: threading.Event) -> None:
    """Reads files into the page cache, up to half of the host's free memory.

    posix_fadvise cannot do this, as Linux reads only the first few megabytes that it asks for.
    """
    buffer = bytearray(_READ_AHEAD_CHUNK_BYTES)
    bytes_left = host_memory().available // 2
    with contextlib.suppress(OSError):  # loading reports it
        for path in files:
            with path.open("rb", buffering=0) as file:
                while bytes_left > 0 and not stop.is_set():
                    num_read = file.readinto(buffer)
                    if not num_read:
                        break
                    bytes_left -= num_read
