"""The error for bad input, and warnings that are logged only once."""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

logger = logging.getLogger(__name__)


class InputError(ValueError):
    """Something that the user gave is wrong, and the message says what.

    The server answers it with a 400. Any other ValueError is a fault of Turnout's, which the server
    logs and answers with a 500.
    """


class MediaError(InputError):
    """An image cannot be used, or a prompt has media that the model or the server does not take."""


class InputErrors(InputError):
    """Several things that the user gave are wrong. The message has a line for each."""

    def __init__(self, messages: Sequence[str]) -> None:
        super().__init__(messages)
        self.messages = list(messages)

    def __str__(self) -> str:
        return "\n".join(self.messages)


class Problems:
    """Collects the errors of independent checks, so that the user hears of all of them at once."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Records a ValueError that ends the block, instead of raising it."""
        try:
            yield
        except InputErrors as error:
            self.messages += error.messages
        except ValueError as error:
            self.messages.append(str(error))

    def raise_if_any(self) -> None:
        if self.messages:
            raise InputErrors(self.messages)


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning about the installation, which every engine in a process would repeat."""
    logger.warning(message)
