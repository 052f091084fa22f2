"""Reports the progress of long work: as a bar on standard error, and in the log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

Progress = Callable[[str, float], None]  # takes a phase, and the fraction of it that is done
logger = logging.getLogger(__name__)


@contextmanager
def progress_bar(
    shown: bool = True,
    plain: bool = False,
    redraws: int = 10,
    log_phase: Callable[[str], None] | None = None,
) -> Iterator[Progress]:
    """Yields a function that takes the name of a phase and the fraction of it that is done.

    The bar is drawn on a terminal or in a notebook, `redraws` times a second. Elsewhere, `plain`
    gives each phase one line instead, which `log_phase` writes if it is given.
    """
    import rich.console  # here, as the child processes that import this module draw nothing
    import rich.progress

    console = rich.console.Console(stderr=True)
    drawn = shown and (console.is_terminal or console.is_jupyter)
    bar = rich.progress.Progress(
        rich.progress.SpinnerColumn(),
        "{task.description}",
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
        refresh_per_second=redraws,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=1)

    def report(phase: str, done: float) -> None:
        if phase != bar.tasks[0].description:
            bar.reset(task, description=phase)
            if drawn:
                bar.start()
            elif plain and log_phase:
                log_phase(phase)
            elif plain:
                console.out(f"{phase}...", highlight=False)
        bar.update(task, completed=done)

    try:
        yield report
    finally:
        if drawn:
            bar.stop()


@contextmanager
def timed_phase(name: str, progress: Progress) -> Iterator[Callable[[float], None]]:
    """Reports a phase of start-up and logs its time. It yields a function for the fraction done."""
    start = time.perf_counter()
    progress(name, 0.0)
    yield partial(progress, name)
    progress(name, 1.0)
    logger.info("%s took %.1f s", name.lower(), time.perf_counter() - start)
