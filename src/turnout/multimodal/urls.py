"""Media URLs in chat messages. Nothing here touches the network."""

import base64
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from turnout.errors import InputError

_HEADER = re.compile(
    r".{,1000}?;base64,", re.IGNORECASE
)  # a browser's has commas: video/webm;codecs=vp9,opus
_FRAMES = "data:video/jpeg;base64,"  # vLLM's form for a video's frames, with commas between them
_MAX_FRAMES = 1 << 14


def read_url(
    url: str, kind: str, allowed_local_media_path: str | None
) -> bytes | Path | list[bytes]:
    scheme = url[:8].partition(":")[0].lower()
    if kind == "video" and url[: len(_FRAMES)].lower() == _FRAMES:
        frames = url[len(_FRAMES) :].split(",", _MAX_FRAMES)
        if len(frames) > _MAX_FRAMES:
            raise InputError(f"a data: URL may hold at most {_MAX_FRAMES:,} frames")
        return list(map(read_base64, frames))
    if scheme == "data":
        return _read_data(url)
    if scheme == "file":
        return _allowed_path(url, allowed_local_media_path)
    if scheme in ("http", "https"):
        raise InputError(
            f"Turnout does not download media; send the {kind} as a data: URL, or give its bytes"
        )
    raise InputError(
        f"the {kind}'s URL must start with data: or file:, but this is {url[:60]!r}; give a file as a Path"
    )


def _read_data(url: str) -> bytes:
    if not (header := _HEADER.match(url)):
        raise InputError("a data: URL must have the form data:TYPE;base64,...")
    return read_base64(url[header.end() :])


def read_base64(body: str) -> bytes:
    try:
        with suppress(ValueError):  # the usual case, at a third of the cost
            return base64.b64decode(body, validate=True)
        # Encoders variously wrap lines, escape "+", leave out the padding and use the URL-safe alphabet.
        digits = b"".join(unquote_to_bytes(body).split()).rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise InputError(f"the data is invalid base64: {error}") from error


def _allowed_path(url: str, allowed: str | None) -> Path:
    if not allowed:
        raise InputError("file: URLs are refused unless allowed_local_media_path is set")
    try:
        parts = urlsplit(url)
        path = Path(
            url2pathname(parts.path)
        ).resolve()  # follows links and "..", which could lead outside
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{url[:200]!r} is not a usable path") from error
    if parts.netloc not in ("", "localhost"):
        raise InputError(
            f"a file: URL must have the form file:///absolute/path, but this is {url[:200]!r}"
        )
    if not path.is_relative_to(Path(allowed).expanduser().resolve()):
        raise InputError(f"{url[:200]!r} is outside allowed_local_media_path")
    return path
