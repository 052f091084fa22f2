"""The folder that verdicts and compiled code are kept in. Nothing that is wrong with it stops a start.

Entries are replaced whole, so there are no locks to wait for or to leave behind. Each reader checks what it reads.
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

from turnout.dispatch.once import warn_once

VARIABLE = "TURNOUT_CACHE_DIR"


def folder() -> Path:
    named = os.environ.get(VARIABLE) or platformdirs.user_cache_dir("turnout")
    return Path(os.path.expanduser(named)).absolute()  # noqa: PTH111  # Path's raises an error if there is no home


def read(name: str) -> Iterator[bytes]:
    """Each copy of an entry. One in the spare folder was written because the other could not be, so it is newer."""
    for place in filter(
        None, (_spare(create=False) if not _writable(folder()) else None, folder())
    ):
        with contextlib.suppress(OSError):
            yield (place / name).read_bytes()


def write(name: str, content: bytes) -> None:
    try:
        path = writable_folder() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
    except OSError as error:
        warn_once(
            f"cannot write to {folder()} ({error.strerror}), so the next start will be as slow as this one"
        )


def write_whole(path: Path, content: bytes) -> None:
    """A reader finds the old content or the new, never a part."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def writable_folder() -> Path:
    """The cache folder, or else a temporary one that only this user can write to."""
    if _writable(folder()):
        return folder()
    spare = _spare(create=True) or _new_folder()
    warn_once(
        f"cannot write to {folder()}, so {spare} is used; set {VARIABLE} to a folder that lasts"
    )
    return spare


def _writable(place: Path) -> bool:
    try:
        place.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(place, os.W_OK | os.X_OK)


def _spare(create: bool) -> Path | None:
    """Its name can be guessed, and code is loaded from it, so it counts only if it is this user's alone."""
    try:
        place = Path(tempfile.gettempdir(), f"turnout-{os.getuid()}")
        if create:
            place.mkdir(mode=0o700, exist_ok=True)
        found = place.lstat()
    except (OSError, AttributeError):  # Windows has no user ids
        return None
    return (
        place
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
        else None
    )


@functools.cache
def _new_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="turnout-"))
