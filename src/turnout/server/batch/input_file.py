"""A batch's input: its rows, and which of them earlier runs have answered.

The file is read once, so it may be a pipe, or be edited while the job runs. The bodies wait in a
temporary file and the rest in a temporary SQLite database, so memory does not grow with the input.
"""

import json
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from turnout.server.batch.rows import CustomId, Row, RowError, parse_row
from turnout.validation import short_repr

STDIN = Path("/dev/stdin")

_SCHEMA = """
CREATE TABLE rows (
    line INTEGER PRIMARY KEY,
    custom_id TEXT UNIQUE,  -- as JSON
    problem TEXT,  -- of a row that cannot be sent; the other columns are for rows that can
    digest TEXT,
    url TEXT,
    body_offset INTEGER,
    body_size INTEGER,
    result_offset INTEGER,  -- in the output, if an earlier run has answered the row
    result_size INTEGER
)
"""


class PendingRow(NamedTuple):
    """A row that needs an answer, and its line in the input."""

    line: int
    row: Row


class InputFile:
    """The rows of a batch file, as they were when the job started."""

    def __init__(self, name: str, bodies: IO[bytes], index: sqlite3.Connection) -> None:
        self.name = name
        self.num_rows = 0
        self.num_answered = 0  # by earlier runs
        self._bodies = bodies
        self._index = index
        index.execute(_SCHEMA)

    def add_row(self, line: int, text: str) -> None:
        """Checks the row on a line, and stores it or its problem."""
        self.num_rows += 1
        try:
            self._store_row(line, parse_row(text))
        except RowError as error:
            self._store_problem(line, error)

    def pending_rows(self) -> Iterator[PendingRow]:
        """Yields the rows that can be sent and have no answer yet, in the file's order."""
        query = """SELECT line, custom_id, url, body_offset, body_size FROM rows
            WHERE problem IS NULL AND result_offset IS NULL ORDER BY line"""
        for line, custom_id, url, offset, size in self._index.execute(query):
            self._bodies.seek(offset)
            yield PendingRow(line, Row(json.loads(custom_id), url, self._bodies.read(size)))

    def invalid_rows(self) -> Iterator[tuple[int, RowError]]:
        """Yields the line and the error of each row that cannot be sent."""
        query = "SELECT line, custom_id, problem FROM rows WHERE problem NOT NULL ORDER BY line"
        for line, custom_id, problem in self._index.execute(query):
            yield line, RowError(problem, json.loads(custom_id or "null"))

    def is_pending(self, custom_id: CustomId, digest: str) -> bool:
        """Returns whether the input has this very request, and no answer to it is known yet."""
        query = "SELECT 1 FROM rows WHERE custom_id = ? AND digest = ? AND result_offset IS NULL"
        return bool(self._index.execute(query, (json.dumps(custom_id), digest)).fetchone())

    def mark_answered(self, custom_id: CustomId, offset: int, size: int) -> None:
        """Records where the output has an earlier run's answer to a row."""
        statement = "UPDATE rows SET result_offset = ?, result_size = ? WHERE custom_id = ?"
        self._index.execute(statement, (offset, size, json.dumps(custom_id)))
        self.num_answered += 1

    def answer_spans(self) -> Iterator[tuple[int, int]]:
        """Yields the offset and the size of each of those answers, in the output's order."""
        query = """SELECT result_offset, result_size FROM rows
            WHERE result_offset NOT NULL ORDER BY result_offset"""
        yield from self._index.execute(query)

    def _store_row(self, line: int, row: Row) -> None:
        first_line = self._line_with(row.custom_id)
        if first_line:
            name = short_repr(row.custom_id)
            raise RowError(f"the custom_id {name} is already used on line {first_line}")
        statement = "INSERT INTO rows VALUES (?, ?, NULL, ?, ?, ?, ?, NULL, NULL)"
        key = json.dumps(row.custom_id)
        body_span = (self._bodies.tell(), len(row.body))
        self._index.execute(statement, (line, key, row.digest, row.url, *body_span))
        self._bodies.write(row.body)

    def _store_problem(self, line: int, error: RowError) -> None:
        # With an earlier row's custom_id, a reader could take the failure for that row's result.
        is_named = error.custom_id is not None and not self._line_with(error.custom_id)
        key = json.dumps(error.custom_id) if is_named else None
        statement = "INSERT INTO rows (line, custom_id, problem) VALUES (?, ?, ?)"
        self._index.execute(statement, (line, key, str(error)))

    def _line_with(self, custom_id: CustomId) -> int | None:
        query = "SELECT line FROM rows WHERE custom_id = ?"
        found = self._index.execute(query, (json.dumps(custom_id),)).fetchone()
        return found[0] if found else None


@contextmanager
def open_input(path: Path, temp_dir: str | None = None) -> Iterator[InputFile]:
    """Reads and checks every row of a batch file. Their bodies are copied to `temp_dir`."""
    name = "standard input" if path == STDIN else str(path)
    bodies = tempfile.TemporaryFile(dir=temp_dir)  # noqa: SIM115
    index = sqlite3.connect("")
    try:
        input_file = InputFile(name, bodies, index)
        try:
            for line, text in _read_lines(path, name):
                input_file.add_row(line, text)
            bodies.flush()
        except OSError as error:
            folder = temp_dir or tempfile.gettempdir()
            raise ValueError(
                f"cannot copy {name} to {folder}: {error.strerror}; give another --output-tmp-dir"
            ) from error
        yield input_file
    except sqlite3.OperationalError as error:
        raise ValueError(f"cannot keep the index of {name} in $TMPDIR: {error}") from error
    finally:
        index.close()
        with suppress(OSError):  # on a full disk, closing would repeat the write that failed
            bodies.close()


def _read_lines(path: Path, name: str) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its number. Bytes that are not UTF-8 are escaped."""
    is_stdin = path == STDIN
    source = sys.stdin.fileno() if is_stdin else path
    try:
        with open(source, encoding="utf-8", errors="surrogateescape", closefd=not is_stdin) as file:
            for number, line in enumerate(file, start=1):
                # Files that were joined with `cat` may have a byte-order mark on any line.
                text = line.removeprefix("\ufeff").rstrip()
                if text:
                    yield number, text
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror or error}") from error
