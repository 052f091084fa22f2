"""The error for bad input, and warnings that are logged only once."""

import functools
import logging

logger = logging.getLogger(__name__)


class InputError(ValueError):
    """Something that the user gave is wrong, and the message says what.

    The server answers it with a 400. Any other ValueError is a fault of Turnout's, which the server
    logs and answers with a 500.
    """


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning about the installation, which every engine in a process would repeat."""
    logger.warning(message)
