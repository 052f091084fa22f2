"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TimeElapsedColumn


@contextmanager
def progress_bar(
    shown: bool = True, plain: bool = False, redraws: int = 10
) -> Iterator[Callable[[str, float], None]]:
    """Yields a function that takes the name of a phase and the fraction of it that is done.

    The bar is drawn on a terminal or in a notebook, `redraws` times a second. Elsewhere, `plain`
    gives each phase one line instead.
    """
    console = Console(stderr=True)
    drawn = shown and (console.is_terminal or console.is_jupyter)
    bar = Progress(
        SpinnerColumn(),
        "{task.description}",
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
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
            elif plain:
                console.out(f"{phase}...", highlight=False)
        bar.update(task, completed=done)

    try:
        yield report
    finally:
        if drawn:
            bar.stop()
