"""What a batch job shows on standard error: its progress, its first failures and a summary."""

import asyncio
import logging
import sys
import time
from datetime import timedelta

import rich.console
import rich.progress

from turnout.server.batch.results import Result
from turnout.validation import escape_controls, one_line

MAX_SHOWN_FAILURES = 10
_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 30.0  # between lines of progress, where there is no terminal
# The counts in each API's `usage`. Anthropic's has three that add up to the prompt.
_INPUT_KEYS = (
    "prompt_tokens",
    "input_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
)
_OUTPUT_KEYS = ("completion_tokens", "output_tokens")
logger = logging.getLogger(__name__)


class Report:
    """Counts a job's results. Its rates are those of this run alone."""

    def __init__(self, num_rows: int, num_answered_earlier: int) -> None:
        self.num_rows = num_rows
        self.num_answered = num_answered_earlier
        self.num_failed = 0
        self._num_answered_earlier = num_answered_earlier
        self._input_tokens = 0
        self._output_tokens = 0
        self._start_time = time.monotonic()

    @property
    def num_left(self) -> int:
        return self.num_rows - self.num_answered - self.num_failed

    def record(self, result: Result) -> None:
        """Counts a result that has been written."""
        if result.error:
            self._record_failure(result.error["message"])
            return
        assert result.response
        self.num_answered += 1
        usage = result.response["body"]["usage"]
        self._input_tokens += sum(usage.get(key) or 0 for key in _INPUT_KEYS)
        self._output_tokens += sum(usage.get(key) or 0 for key in _OUTPUT_KEYS)

    async def show_progress(self, may_draw: bool) -> None:
        """Draws a bar on a terminal, or else prints a line now and then, until it is cancelled."""
        console = rich.console.Console(stderr=True)
        while not (may_draw and console.is_interactive):
            await asyncio.sleep(_LOG_SECONDS)
            print_status(self._progress_text())

        columns = (rich.progress.BarColumn(bar_width=20), "{task.description}")
        with rich.progress.Progress(
            *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False
        ) as bar:
            task = bar.add_task("", total=self.num_rows)
            while True:
                num_done = self.num_rows - self.num_left
                bar.update(task, completed=num_done, description=self._progress_text())
                bar.refresh()
                await asyncio.sleep(_REDRAW_SECONDS)

    def summary(self) -> str:
        """Returns the line that ends a run, whether or not the job has finished."""
        text = f"{self.num_answered:,} of {self.num_rows:,} rows answered"
        if self._num_answered_earlier:
            text += f" ({self._num_answered_earlier:,} by earlier runs)"
        if self.num_failed:
            text += f", {self.num_failed:,} failed"
        if self.num_left:
            text += f", {self.num_left:,} left"
        if self._input_tokens:
            seconds = time.monotonic() - self._start_time
            text += (
                f"; {self._input_tokens:,} tokens in and {self._output_tokens:,} out, "
                f"in {seconds:,.1f} s"
            )
        return text

    def _record_failure(self, message: str) -> None:
        self.num_failed += 1
        if self.num_failed <= MAX_SHOWN_FAILURES:
            logger.warning("%s", escape_controls(one_line(message)))
        elif self.num_failed == MAX_SHOWN_FAILURES + 1:
            logger.warning("more rows have failed; the output has the error of each")

    def _progress_text(self) -> str:
        seconds = time.monotonic() - self._start_time
        text = f"{self.num_rows - self.num_left:,}/{self.num_rows:,} rows"
        if self.num_failed:
            text += f", {self.num_failed:,} failed"
        num_new_answers = self.num_answered - self._num_answered_earlier
        if num_new_answers:
            time_left = timedelta(seconds=round(seconds / num_new_answers * self.num_left))
            text += f", {self._output_tokens / seconds:,.0f} tokens/s, {time_left} left"
        return text


def print_status(message: str) -> None:
    print(f"turnout: {message}", file=sys.stderr, flush=True)
