"""A batch's input, with an index of its rows and of those that are already answered.

The index is a temporary SQLite database, so that memory does not grow with the number of rows.
"""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from turnout.server.batch.rows import CustomId, Row, RowError, parse_row
from turnout.server.batch.splitter import RawRow, SplitError, split_rows
from turnout.validation import short_repr

STDIN = Path("/dev/stdin")

_SCHEMA = """
CREATE TABLE rows (
    line INTEGER,
    offset INTEGER,
    size INTEGER,
    custom_id TEXT UNIQUE,  -- as JSON
    digest TEXT,  -- of a row that can be sent
    problem TEXT,  -- of any other row
    result_offset INTEGER,  -- in the output, if an earlier run has answered the row
    result_size INTEGER
)
"""


class PendingRow(NamedTuple):
    """A row that needs an answer, and its line in the input."""

    line: int
    row: Row


class InputFile:
    """The rows of a batch file. It reads the file once to index it, and then each row as needed."""

    def __init__(self, name: str, file: IO[bytes], index: sqlite3.Connection) -> None:
        self.name = name
        self.num_rows = 0
        self.num_answered = 0  # by earlier runs
        self._file = file
        self._index = index

    def build_index(self, max_row_bytes: int) -> None:
        """Reads and checks every row."""
        self._index.execute(_SCHEMA)
        try:
            for raw_row in split_rows(self._file, max_row_bytes):
                self._add(raw_row, max_row_bytes)
                self.num_rows += 1
        except SplitError as error:
            raise ValueError(f"{self.name}, {error}") from None

    def pending_rows(self) -> Iterator[PendingRow]:
        """Yields the rows that can be sent and have no answer yet, in the file's order."""
        query = """SELECT line, offset, size, digest FROM rows
            WHERE problem IS NULL AND result_offset IS NULL ORDER BY rowid"""
        for line, offset, size, digest in self._index.execute(query):
            row = None
            with suppress(RowError):
                row = parse_row(os.pread(self._file.fileno(), size, offset))
            if row is None or row.digest != digest:
                raise ValueError(f"{self.name} changed during the job, at or before line {line}")
            yield PendingRow(line, row)

    def invalid_rows(self) -> Iterator[tuple[int, RowError]]:
        """Yields the line and the error of each row that cannot be sent."""
        query = "SELECT line, custom_id, problem FROM rows WHERE problem NOT NULL ORDER BY rowid"
        for line, custom_id, problem in self._index.execute(query):
            yield line, RowError(problem, json.loads(custom_id or "null"))

    def is_pending(self, custom_id: CustomId, digest: str) -> bool:
        """Returns whether the input has this very request, and no answer to it is known yet."""
        query = "SELECT 1 FROM rows WHERE custom_id = ? AND digest = ? AND result_offset IS NULL"
        return bool(self._index.execute(query, (json.dumps(custom_id), digest)).fetchone())

    def mark_answered(self, custom_id: CustomId, result: RawRow) -> None:
        """Records where the output has an earlier run's answer to a row."""
        statement = "UPDATE rows SET result_offset = ?, result_size = ? WHERE custom_id = ?"
        self._index.execute(statement, (result.offset, result.size, json.dumps(custom_id)))
        self.num_answered += 1

    def answer_spans(self) -> Iterator[tuple[int, int]]:
        """Yields the offset and the size of each of those answers, in the output's order."""
        query = """SELECT result_offset, result_size FROM rows
            WHERE result_offset NOT NULL ORDER BY result_offset"""
        yield from self._index.execute(query)

    def _add(self, raw_row: RawRow, max_row_bytes: int) -> None:
        custom_id: CustomId | None
        digest = None
        problem = None
        try:
            if raw_row.content is None:
                raise RowError(f"the row is larger than {max_row_bytes:,} bytes (--max-body-bytes)")
            row = parse_row(raw_row.content)
        except RowError as error:
            custom_id = error.custom_id
            problem = str(error)
        else:
            custom_id = row.custom_id
            digest = row.digest

        statement = "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, NULL, NULL)"
        place = (raw_row.line, raw_row.offset, raw_row.size)
        key = None if custom_id is None else json.dumps(custom_id)
        try:
            self._index.execute(statement, (*place, key, digest, problem))
        except sqlite3.IntegrityError:
            # Its result has no custom_id, or a reader could take it for that of the first row.
            query = "SELECT line FROM rows WHERE custom_id = ?"
            (first_line,) = self._index.execute(query, (key,)).fetchone()
            problem = f"the custom_id {short_repr(custom_id)} is already used on line {first_line}"
            self._index.execute(statement, (*place, None, None, problem))


@contextmanager
def open_input(path: Path, max_row_bytes: int, temp_dir: str | None = None) -> Iterator[InputFile]:
    """Opens and indexes a batch file. A pipe is first copied to a file in `temp_dir`."""
    name = "standard input" if path == STDIN else str(path)
    with ExitStack() as stack:
        try:
            file: IO[bytes]
            file = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            if not file.seekable() or file.tell():
                copy = stack.enter_context(tempfile.TemporaryFile(dir=temp_dir))
                shutil.copyfileobj(file, copy)
                file = copy
        except OSError as error:
            raise ValueError(f"cannot read {name}: {error.strerror or error}") from error

        index = stack.enter_context(closing(sqlite3.connect("")))
        try:
            input_file = InputFile(name, file, index)
            input_file.build_index(max_row_bytes)
            yield input_file
        except sqlite3.OperationalError as error:
            raise ValueError(f"cannot keep the index of {name} in $TMPDIR: {error}") from error
