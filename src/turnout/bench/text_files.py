"""Reads the text files that users give to the benchmarks."""

import io
import json
from pathlib import Path


def read_text(path: str | Path) -> str:
    """Reads a file in UTF-8, UTF-16 or UTF-32, with any line endings."""
    try:
        content = Path(path).expanduser().read_bytes()
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not {error.encoding.upper()} text; save the file as UTF-8"
        ) from error
