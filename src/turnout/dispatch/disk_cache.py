"""The folder that verdicts and compiled code are kept in. No problem with it stops a start.

Entries are replaced atomically, so there are no locks to wait for or to leave behind. Each reader
validates what it reads.
"""

import contextlib
import functools
import os
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from turnout.errors import warn_once

VARIABLE = "TURNOUT_CACHE_DIR"


def folder() -> Path:
    """Returns the configured cache folder, which may not exist or be writable."""
    configured = os.environ.get(VARIABLE) or platformdirs.user_cache_dir("turnout")
    # Path.expanduser raises an error if there is no home folder.
    return Path(os.path.expanduser(configured)).absolute()  # noqa: PTH111


def read(name: str) -> Iterator[bytes]:
    """Yields each copy of an entry, newest first.

    A copy in the fallback folder is newer, since it was written because the other could not be.
    """
    fallback = None if _is_writable(folder()) else _fallback_folder(create=False)
    for root in filter(None, (fallback, folder())):
        with contextlib.suppress(OSError):
            yield (root / name).read_bytes()


def write(name: str, content: bytes) -> None:
    """Writes an entry, or warns once if it cannot."""
    try:
        path = writable_folder() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        warn_once(
            f"cannot write to {folder()} ({error.strerror}), "
            "so the next start will be as slow as this one"
        )


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file atomically: a reader finds the old content or the new, never a part."""
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def writable_folder() -> Path:
    """Returns the cache folder, or else a temporary one that only this user can write to."""
    if _is_writable(folder()):
        return folder()
    fallback = _fallback_folder(create=True) or _process_folder()
    warn_once(
        f"cannot write to {folder()}, so {fallback} is used; set {VARIABLE} to a folder that lasts"
    )
    return fallback


def _is_writable(path: Path) -> bool:
    """Creates a folder if it can, and returns whether this process may write to it."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(path, os.W_OK | os.X_OK)


def _fallback_folder(create: bool) -> Path | None:
    """Returns this user's temporary folder, or None if it is missing or not private.

    Its name can be guessed and code is loaded from it, so nobody else may have access.
    """
    try:
        path = Path(tempfile.gettempdir(), f"turnout-{os.getuid()}")
        if create:
            path.mkdir(mode=0o700, exist_ok=True)
        status = path.lstat()
    except (OSError, AttributeError):  # Windows has no user ids
        return None
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
    return path if stat.S_ISDIR(status.st_mode) and is_private else None


@functools.cache
def _process_folder() -> Path:
    """Returns a new temporary folder, which no later process will find."""
    return Path(tempfile.mkdtemp(prefix="turnout-"))
