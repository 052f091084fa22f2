"""Warnings about the installation, which every engine in a process would otherwise repeat."""

import functools
import logging

logger = logging.getLogger(__name__)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
