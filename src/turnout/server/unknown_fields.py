"""The keys of a request that no API defines: near misses are found, and the others are logged."""

import logging
import threading
from collections.abc import Iterable

MAX_LOGGED_NAMES = 256
_MAX_NAME_LENGTH = 64  # a longer key is no near miss, and the log has only its start
_MIN_LETTERS_FOR_TYPO = 5  # in a shorter name one letter makes another word, such as top_a
# Clients send these keys on purpose, for other servers, although each is close to a field.
_DELIBERATE_KEYS = frozenset(
    ("audios", "inputs", "mode", "models", "reasoningEffort", "requestId", "score", "speed")
)

logger = logging.getLogger(__name__)


class NearMisses:
    """Finds the field that a key misspells: by one letter, by case, or by its underscores."""

    def __init__(self, field_names: Iterable[str]) -> None:
        self._fields_by_spelling: dict[str, str] = {}
        for name in sorted(field_names):
            self._fields_by_spelling |= dict.fromkeys(_spellings(name), name)

    def find(self, key: str) -> str | None:
        """Returns the field that an unknown key was meant to be, or None if none is close."""
        if key in _DELIBERATE_KEYS or len(key) > _MAX_NAME_LENGTH:
            return None
        for spelling in _spellings(key):
            if spelling in self._fields_by_spelling:
                return self._fields_by_spelling[spelling]
        return None


def _spellings(name: str) -> list[str]:
    """Returns a name's letters, and then those letters with each one left out.

    Two names have one of these in common if a letter was added, dropped, changed or moved.
    """
    letters = name.lower().replace("_", "").replace("-", "").replace(" ", "")
    if len(letters) < _MIN_LETTERS_FOR_TYPO:
        return [letters]
    return [letters, *(letters[:index] + letters[index + 1 :] for index in range(len(letters)))]


class IgnoredFieldLog:
    """Names each ignored key once. Clients choose the keys, so their number is bounded."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._lock = threading.Lock()  # requests are validated in several threads

    def add(self, key: str, owner: str) -> None:
        """Logs a key of `owner`, which says what holds it, unless it has been logged before."""
        if len(self._names) == MAX_LOGGED_NAMES:  # a body may hold a million keys
            return
        name = key[:_MAX_NAME_LENGTH]
        with self._lock:
            if name in self._names or len(self._names) == MAX_LOGGED_NAMES:
                return
            self._names.add(name)
            logger.warning("ignoring the key %a in %s, now and in later requests", name, owner)
            if len(self._names) == MAX_LOGGED_NAMES:
                logger.warning("%d ignored keys have been named; no more will be", len(self._names))


ignored_fields = IgnoredFieldLog()
