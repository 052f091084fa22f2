"""Files that a command writes when its work is done. Writing one never loses what was there."""

import itertools
import logging
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_MODEL_FILES = (
    "*config.json",
    "*.safetensors",
    "*.index.json",
    "tokenizer.*",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_MAX_STEM_BYTES = 200  # which leaves a file's name room for a number
_KEPT = "%s existed, and is kept as %s"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputFile:
    """Where a command saves its result. A symbolic link is followed, and stays a link."""

    path: Path
    inputs: Sequence[Path] = ()  # the files that the command reads, and folders of them
    append: bool = False

    def check(self, make_folder: bool = False) -> None:
        """Refuses now what would fail after minutes of work."""
        self._refuse_inputs()
        check_writable(self.path, make_folder, in_place=self.append)

    def write(self, content: bytes) -> None:
        """Saves `content`. Unless it is appended, an earlier file is kept under a numbered name."""
        self._refuse_inputs()  # a link may have changed during the run
        try:
            if is_stream(self.path):
                with self.path.open("ab") as stream:
                    stream.write(content)
            elif self.append or _is_empty(self.path):
                self._write_in_place(content)
            else:
                _replace(self.path, content)
        except OSError as error:
            raise write_error(self.path, error) from error

    def _write_in_place(self, content: bytes) -> None:
        """Adds all of `content` to the file, or none of it. Other runs wait their turn."""
        with self.path.open("a+b", buffering=0) as file:
            _lock(file.fileno())
            size = file.seek(0, os.SEEK_END)
            if size and not self.append:  # another run has filled it meanwhile
                _replace(self.path, content)
                return
            if size:
                file.seek(size - 1)
                if file.read(1) != b"\n":  # vLLM leaves its line open
                    content = b"\n" + content
            try:
                while content:
                    num_written = file.write(content)
                    content = content[num_written:]
            except BaseException:
                file.truncate(size)
                raise

    def _refuse_inputs(self) -> None:
        # `Path.is_file` would raise for a name that is too long.
        if not os.path.isfile(self.path):  # noqa: PTH113
            return
        for source in self.inputs:
            for file in source.rglob("*") if source.is_dir() else [source]:
                with suppress(OSError):  # the command reports an input that is missing
                    if self.path.samefile(file):
                        raise ValueError(
                            f"cannot write {self.path}: it is this command's input {file}"
                        )


def model_files(*models: str | os.PathLike[str] | None) -> list[Path]:
    """Returns the files that Turnout reads in those of the models that are local folders."""
    files: list[Path] = []
    for model in filter(None, models):
        for pattern in _MODEL_FILES:
            files += _glob(Path(model).expanduser(), pattern)
    return files


def check_writable(path: Path, make_folder: bool = False, in_place: bool = False) -> None:
    """Refuses a path that cannot be written, and neither makes nor changes the file.

    A file that is not written `in_place` also needs room beside it for the earlier one.
    """
    try:
        if make_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        # Opening a pipe would wait for its reader, and closing it would end it.
        if is_stream(path):
            return
        try:
            os.close(os.open(path, os.O_WRONLY))
            needs_folder = not in_place and not _is_empty(path)
        except FileNotFoundError:
            needs_folder = True
        if needs_folder:
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise write_error(path, error) from error


def keep_copy(path: Path) -> None:
    """Copies a file to a numbered name, before a command changes it."""
    kept = _reserve_name(_numbered_names(path))
    try:
        with suppress(OSError):
            shutil.copymode(path, kept)
        shutil.copyfile(path, kept)
        with kept.open("rb") as file:
            os.fsync(file.fileno())
    except BaseException:
        kept.unlink()
        raise
    logger.warning(_KEPT, path.name, kept)


def write_error(path: Path, error: OSError) -> ValueError:
    """Returns the error for a file that cannot be written."""
    if isinstance(error, FileExistsError):
        return ValueError(f"cannot write {path}: {error.filename} is not a folder")
    return ValueError(f"cannot write {path}: {error.strerror or error}")


def _replace(path: Path, content: bytes) -> None:
    """Puts `content` at `path`, and whatever is there under a numbered name.

    The content is on the disk before anything moves, and no step overwrites a file that another
    run may have made meanwhile.
    """
    target = path.resolve()
    with suppress(OSError):
        if target.stat().st_size == len(content) and target.read_bytes() == content:
            return
    temporary = target.with_name(f".turnout-{uuid.uuid4().hex}")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, temporary)
        while not _publish(temporary, target):
            _move_aside(target, temporary)
    finally:
        temporary.unlink(missing_ok=True)


def _publish(temporary: Path, target: Path) -> bool:
    """Gives the temporary file the target's name, and returns False if that name is taken."""
    try:
        target.hardlink_to(temporary)
    except FileExistsError:
        return False
    except OSError:  # the file system has no hard links
        return _create(target, temporary.read_bytes())
    return True


def _create(target: Path, content: bytes) -> bool:
    """Writes a new file, and returns False if that name is taken."""
    try:
        file = target.open("xb")
    except FileExistsError:
        return False
    with file:
        _lock(file.fileno())
        if file.seek(0, os.SEEK_END):  # another run found it empty, and filled it
            return False
        file.write(content)
    return True


def _move_aside(target: Path, temporary: Path) -> None:
    """Moves the earlier file to a numbered name, or else gives that name to the new content."""
    kept = _reserve_name(_numbered_names(target))
    try:
        target.replace(kept)
    except FileNotFoundError:  # another run has just moved it
        kept.unlink()
    except OSError as error:  # such as a single file that is mounted into a container
        temporary.replace(kept)
        raise OSError(error.errno, f"{error.strerror}, so the result is in {kept}") from error
    else:
        logger.warning(_KEPT, target.name, kept)


def _numbered_names(path: Path) -> Iterator[Path]:
    """Yields result.1.json, result.2.json and so on for result.json."""
    stem = os.fsencode(path.stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
    for number in itertools.count(1):
        yield path.with_name(f"{stem}.{number}{path.suffix}")


def _reserve_name(names: Iterator[Path]) -> Path:
    """Makes an empty file under the first name that is free, so that no other run takes it."""
    while True:
        name = next(names)
        with suppress(FileExistsError):
            name.touch(exist_ok=False)
            return name


def _lock(descriptor: int) -> None:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def is_stream(path: Path) -> bool:
    """Returns whether the path is a pipe, a device or an open descriptor.

    None of those can be renamed.
    """
    return str(path).startswith(_DESCRIPTORS) or path.is_fifo() or path.is_char_device()


def _is_empty(path: Path) -> bool:
    """Returns whether the path is an empty file, as `mktemp` makes, and so no earlier result."""
    try:
        return path.is_file() and path.stat().st_size == 0
    except FileNotFoundError:
        return False


def _glob(folder: Path, pattern: str) -> Iterable[Path]:
    try:
        return list(folder.glob(pattern))
    except OSError:  # a served model's name need not be a path at all
        return []
