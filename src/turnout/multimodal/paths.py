"""Media that are given as a path."""

import os
from pathlib import Path
from typing import IO

from turnout.errors import InputError


def with_path(name: str, source: object) -> str:
    path = (
        os.fspath(source)
        if isinstance(source, str | os.PathLike)
        else getattr(source, "filename", "")
    )  # PIL's
    return f"{name} ({str(path)[:200]!r})" if path else name


def open_path(source: str | os.PathLike[str]) -> IO[bytes]:
    path = Path(source).expanduser()
    if not path.is_file():  # opening a pipe could wait for ever
        raise InputError("it is not a regular file" if path.exists() else "there is no such file")
    return path.open("rb")
