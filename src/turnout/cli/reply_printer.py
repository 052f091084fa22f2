"""Prints a reply as it streams, for `turnout generate` and `turnout chat`."""

import logging
import os
import sys
from collections.abc import Iterable

from turnout.outputs.request_output import ToolCall
from turnout.validation import escape_controls

logger = logging.getLogger(__name__)


class ReplyPrinter:
    """Prints the answer to standard output, and the reasoning to standard error.

    A terminal would obey control characters, so they are shown as escapes unless `exact` is set.
    """

    def __init__(self, *, exact: bool = False, reasoning_heading: str = "") -> None:
        is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._dims_reasoning = is_terminal and not os.environ.get("NO_COLOR")
        self._exact = exact
        self._reasoning_heading = reasoning_heading
        self._in_reasoning = False

    def write(self, reasoning: str, text: str) -> None:
        """Prints the next part of the reasoning, and then that of the answer."""
        if reasoning:
            heading = "" if self._in_reasoning else self._reasoning_heading
            self._in_reasoning = True
            shown = heading + escape_controls(reasoning)
            # Each part resets the style, so that Ctrl-C cannot leave the terminal dim.
            styled = f"\x1b[2m{shown}\x1b[0m" if self._dims_reasoning else shown
            print(styled, end="", file=sys.stderr, flush=True)
        if text:
            self._end_reasoning("\n\n")
            print(text if self._exact else escape_controls(text), end="", flush=True)

    def finish(self) -> None:
        """Ends the reply's last line."""
        self._end_reasoning("\n")
        print(flush=True)

    def _end_reasoning(self, separator: str) -> None:
        if self._in_reasoning:
            self._in_reasoning = False
            print(separator, end="", file=sys.stderr, flush=True)


def warn_of_tool_calls(calls: Iterable[ToolCall]) -> None:
    """Shows the calls in a reply. These commands offer no tools, but a model may call its own."""
    for call in calls:
        described = f"{call.name} with {call.arguments or 'no arguments'}"
        logger.warning("the model called the tool %s", escape_controls(described))
