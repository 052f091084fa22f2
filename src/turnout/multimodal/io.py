"""Gets at a media file's bytes: from a path, a `data:` URL or a `file:` URL.

Nothing here touches the network. A thread that reads media checks `raise_if_cancelled` as it goes.
"""

import base64
import os
import re
import threading
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from turnout.errors import InputError, MediaError

# A browser's header has commas, as in "video/webm;codecs=vp9,opus".
_DATA_URL_HEADER = re.compile(r".{,1000}?;base64,", re.IGNORECASE)
# vLLM's form for a video's frames, which follow with commas between them.
_FRAMES_URL_PREFIX = "data:video/jpeg;base64,"
_MAX_URL_FRAMES = 1 << 14

# Whoever starts a thread that decodes media sets this event once the result is no longer wanted.
cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


def raise_if_cancelled() -> None:
    """Raises an InputError if the request that this thread decodes for has ended."""
    event = cancel_event.get()
    if event is not None and event.is_set():
        raise InputError("its request has ended")


def is_file(source: object) -> bool:
    """Returns whether a source is a path or a file's bytes, as opposed to decoded media."""
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview)


def name_with_path(name: str, source: object) -> str:
    """Returns the name of a source for messages, followed by its path if it has one."""
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
    else:
        path = getattr(source, "filename", "")  # of a PIL image
    return f"{name} ({str(path)[:200]!r})" if path else name


def open_path(source: str | os.PathLike[str]) -> IO[bytes]:
    """Opens a regular file for reading. Anything else is refused, since a pipe could block."""
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError("it is not a regular file" if path.exists() else "there is no such file")
    return path.open("rb")


def read_url(
    url: str, kind: str, allowed_local_media_path: str | None
) -> bytes | Path | list[bytes]:
    """Returns what a chat message's URL stands for: a file's bytes, a path, or a video's frames."""
    if kind == "video" and url[: len(_FRAMES_URL_PREFIX)].lower() == _FRAMES_URL_PREFIX:
        return _read_frames_url(url)
    scheme = url[:8].partition(":")[0].lower()
    if scheme == "data":
        return _read_data_url(url)
    if scheme == "file":
        return _resolve_file_url(url, allowed_local_media_path)
    if scheme in ("http", "https"):
        raise InputError(
            f"Turnout does not download media; send the {kind} as a data: URL, or give its bytes"
        )
    raise InputError(
        f"the {kind}'s URL must start with data: or file:, but this is {url[:60]!r}; "
        "give a file as a Path"
    )


def read_base64(body: str) -> bytes:
    """Decodes base64 in any of the dialects that clients send."""
    with suppress(ValueError):  # the usual case, at a third of the cost
        return base64.b64decode(body, validate=True)
    # Encoders variously wrap lines, escape "+", leave out the padding and use the URL-safe
    # alphabet.
    try:
        digits = b"".join(unquote_to_bytes(body).split()).rstrip(b"=")
        padding = b"=" * (-len(digits) % 4)
        return base64.b64decode(digits + padding, altchars=b"-_", validate=True)
    except ValueError as error:
        raise MediaError(f"the data is invalid base64: {error}") from error


def _read_frames_url(url: str) -> list[bytes]:
    frames = url[len(_FRAMES_URL_PREFIX) :].split(",", _MAX_URL_FRAMES)
    if len(frames) > _MAX_URL_FRAMES:
        raise InputError(f"a data: URL may hold at most {_MAX_URL_FRAMES:,} frames")
    return [read_base64(frame) for frame in frames]


def _read_data_url(url: str) -> bytes:
    header = _DATA_URL_HEADER.match(url)
    if header is None:
        raise InputError("a data: URL must have the form data:TYPE;base64,...")
    return read_base64(url[header.end() :])


def _resolve_file_url(url: str, allowed_folder: str | None) -> Path:
    """Returns the path of a `file:` URL, which must lie inside the allowed folder."""
    if not allowed_folder:
        raise InputError("file: URLs are refused unless allowed_local_media_path is set")
    try:
        parts = urlsplit(url)
        # Links and ".." could lead outside the folder, so they are followed before the check.
        path = Path(url2pathname(parts.path)).resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{url[:200]!r} is not a usable path") from error
    if parts.netloc not in ("", "localhost"):
        raise InputError(
            f"a file: URL must have the form file:///absolute/path, but this is {url[:200]!r}"
        )
    if not path.is_relative_to(Path(allowed_folder).expanduser().resolve()):
        raise InputError(f"{url[:200]!r} is outside allowed_local_media_path")
    return path
