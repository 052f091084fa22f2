"""A batch's output: results are appended as they finish, and a later run resumes from them.

Whenever the process is killed, the file holds whole results and at most the start of another.
"""

import errno
import fcntl
import io
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from turnout.output_files import is_stream, keep_copy, write_error
from turnout.server.batch.input_file import InputFile
from turnout.server.batch.results import EarlierResult, Result, is_cut_short
from turnout.server.batch.rows import short_digest

STDOUT = Path("/dev/stdout")

# How a rename fails for a file that is mounted by itself, or whose folder is read-only.
_CANNOT_REPLACE = (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS)
logger = logging.getLogger(__name__)


class ResultStream:
    """An output that cannot be read back, such as a pipe. Every run starts from the first row."""

    def __init__(self, path: Path, file: IO[bytes], model_digest: str) -> None:
        self.path = path
        self._file = file
        self._model_digest = model_digest

    def is_terminal(self) -> bool:
        return self._file.isatty()

    def find_answers(self, input_file: InputFile) -> None:
        """Marks the input's rows that an earlier run has answered. It changes no file."""

    def prepare(self, input_file: InputFile) -> None:
        """Leaves only those answers in the output, ready for more results."""

    def write(self, result: Result) -> None:
        """Adds a result, and hands it to the operating system at once."""
        with self._naming_errors():
            self._file.write(result.encode(self._model_digest))
            self._file.flush()

    def sync(self) -> None:
        """Waits until the results are on the disk."""

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # the reader has left, which is no error to report
            raise
        except OSError as error:
            raise write_error(self.path, error) from error


class ResultFile(ResultStream):
    """An output that is a regular file. It is locked while the job runs."""

    def __init__(self, path: Path, model_digest: str) -> None:
        super().__init__(path, _open_locked(path), model_digest)
        self._answer_bytes = 0
        self._answers_end = 0  # the offset after the last answer
        self._has_other_lines = False  # which no run of this job would write again

    def close(self) -> None:
        self._file.close()

    def find_answers(self, input_file: InputFile) -> None:
        num_other_lines = 0
        first_other_line = 0
        for line, offset, content in self._read_lines():
            result = EarlierResult.parse(content)
            is_replaceable = result.custom_id is None if result else is_cut_short(content)
            if is_replaceable:
                continue
            if result and self._answers_pending_row(result, input_file):
                assert result.custom_id is not None
                input_file.mark_answered(result.custom_id, offset, len(content))
                self._answer_bytes += len(content)
                self._answers_end = offset + len(content)
            else:
                num_other_lines += 1
                first_other_line = first_other_line or line
        self._has_other_lines = num_other_lines > 0
        if self._has_other_lines:
            logger.warning(
                "%s has lines that answer no row of %s as it is now (%d, from line %d on); "
                "they will be moved to another file",
                self.path,
                input_file.name,
                num_other_lines,
                first_other_line,
            )

    def prepare(self, input_file: InputFile) -> None:
        self._check_not_replaced()
        with self._naming_errors():
            if self._has_other_lines:
                self._move_other_lines(input_file)
            elif self._answer_bytes == self._answers_end:  # nothing else stands between them
                self._file.truncate(self._answers_end)
            else:
                self._remove_failures(input_file)
            size = self._file.seek(0, os.SEEK_END)
            if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
                self._append(b"\n")

    def write(self, result: Result) -> None:
        with self._naming_errors():
            self._append(result.encode(self._model_digest))
        self._check_not_replaced()

    def sync(self) -> None:
        with self._naming_errors():
            os.fsync(self._file.fileno())
        self._check_not_replaced()

    def _check_not_replaced(self) -> None:
        """Stops a job whose results would go to a file that no one can open, as after an edit."""
        if not _is_same_file(self._file, self.path):
            raise ValueError(f"{self.path} was moved, replaced or removed during the job")

    def _read_lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Yields the number, the offset and the bytes of each line that is not blank."""
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            offset = reader.seek(0)
            for number, content in enumerate(reader, start=1):
                if content.strip():
                    yield number, offset, content
                offset += len(content)

    def _answers_pending_row(self, result: EarlierResult, input_file: InputFile) -> bool:
        """Returns whether an answer still holds. One by another model is refused."""
        assert result.custom_id is not None
        if not input_file.is_pending(result.custom_id, result.request_digest):
            return False
        if result.model_digest != self._model_digest:
            raise ValueError(
                f"{self.path} has answers to these rows from another model, or from other settings "
                "that change replies; resume with the first command, or give another -o"
            )
        return True

    def _append(self, content: bytes) -> None:
        """Adds all of `content` to the file, or none of it if the disk is full."""
        size = self._file.seek(0, os.SEEK_END)
        try:
            while content:
                num_written = self._file.write(content)
                content = content[num_written:]
        except OSError:
            with suppress(OSError):  # or the next run drops the partial line
                self._file.truncate(size)
            raise

    def _move_other_lines(self, input_file: InputFile) -> None:
        """Keeps the whole file under a numbered name, and leaves only the answers in this one.

        It never writes in place: beside a mounted file, the copy would go with the container.
        """
        try:
            keep_copy(self.path.resolve())
            self._replace_with_answers(input_file)
        except OSError as error:
            raise ValueError(
                f"cannot move those lines out of {self.path}: {error.strerror}; give another -o"
            ) from error

    def _remove_failures(self, input_file: InputFile) -> None:
        """Leaves only the answers in the file, in one step if it can be renamed."""
        try:
            self._replace_with_answers(input_file)
        except OSError as error:
            if error.errno not in _CANNOT_REPLACE:
                raise
            # A kill from here on leaves the first answers, and the other rows run again.
            with tempfile.TemporaryFile() as answers:
                self._copy_answers(input_file, answers)
                self._file.truncate(0)
                answers.seek(0)
                for line in answers:
                    self._append(line)

    def _replace_with_answers(self, input_file: InputFile) -> None:
        """Renames a new file, which has only the answers, over this one."""
        target = self.path.resolve()
        # The name is always the same, so that what a killed run left there is cleared away.
        temporary = target.with_name(f".turnout-{short_digest(os.fsencode(target.name))}")
        temporary.unlink(missing_ok=True)
        replacement = _open_locked(temporary)
        try:
            with suppress(OSError):
                shutil.copymode(target, temporary)
            with open(replacement.fileno(), "ab", closefd=False) as writer:
                self._copy_answers(input_file, writer)
            os.fsync(replacement.fileno())
            temporary.replace(target)
        except BaseException:
            replacement.close()
            temporary.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = replacement

    def _copy_answers(self, input_file: InputFile, destination: IO[bytes]) -> None:
        for offset, size in input_file.answer_spans():
            destination.write(os.pread(self._file.fileno(), size, offset))
        destination.flush()


@contextmanager
def open_output(path: Path, model_digest: str) -> Iterator[ResultStream]:
    """Opens the output, and leaves what it holds as it is."""
    if path == STDOUT:
        yield ResultStream(path, sys.stdout.buffer, model_digest)
    elif is_stream(path):
        with path.open("ab") as stream:
            yield ResultStream(path, stream, model_digest)
    else:
        with closing(ResultFile(path, model_digest)) as result_file:
            yield result_file


def _open_locked(path: Path) -> io.FileIO:
    """Opens a file for appending, or refuses it if another job is writing it."""
    while True:
        file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ValueError(f"cannot write {path}: another job is writing it") from None
        except OSError:
            logger.warning("%s cannot be locked, so let no other job write it", path)
        if _is_same_file(file, path):
            return file
        file.close()  # the job that held the lock has just replaced the file


def _is_same_file(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
