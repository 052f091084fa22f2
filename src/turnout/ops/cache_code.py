"""A manager of Triton's disk cache that cannot stop a start.

Triton's own manager raises an error if it cannot write, and trusts whatever it reads: a truncated
kernel goes to the driver, and a truncated C stub kills the process with a bus error. Files keep the
names and places that it gives them.
"""

import contextlib
import functools
import hashlib
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import CacheManager, FileCacheManager
from triton.runtime.jit import JITFunction

from turnout.dispatch.disk_cache import writable_folder, write_atomically

logger = logging.getLogger(__name__)


def install() -> None:
    """Makes Triton use `CheckedCache`, unless the user has chosen a manager."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = CheckedCache


def settle_keys() -> None:
    """Computes the cache key of every imported Triton function, helpers first.

    In Triton 3.6 a kernel's key depends on which of its helpers were hashed before it, and so on
    the kernels that ran earlier: what one process compiled, another would compile again.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("turnout.ops.") and name.endswith("_code"):
            for value in vars(module).values():
                _settle(value)


def _settle(function: Any) -> None:
    """Hashes a Triton function after the helpers that it calls. Other values are ignored."""
    if not isinstance(function, JITFunction) or function.hash is not None:
        return
    for name in set(function.fn.__code__.co_names) - {function.fn.__name__}:
        _settle(function.fn.__globals__.get(name))
    try:
        _ = function.cache_key
    except Exception:
        # This must fail no other kernel. With Triton's placeholder cleared, the function's own
        # launch raises the error again.
        function.hash = None
        return
    # Each launch would compare every constant that the function and its helpers use, for a
    # microsecond each. None ever changes, and the key has their values by now.
    function.used_global_vals = {}


class CheckedCache(CacheManager):  # type: ignore[misc]
    """A cache that trusts a file only beside its checksum.

    What cannot be written to Triton's folder goes to Turnout's.
    """

    def __new__(cls, key: str, override: bool = False, dump: bool = False) -> Any:
        if override or dump:  # those two folders hold files that people read and edit
            return FileCacheManager(key, override=override, dump=dump)
        return super().__new__(cls)

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key

    def get_file(self, filename: str) -> str | None:
        for folder in self._folders():
            path = folder / filename
            with contextlib.suppress(OSError):
                if _checksum_path(path).read_bytes() == _checksum(path.read_bytes()):
                    return str(path)
        return None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        for folder in self._folders():
            with contextlib.suppress(OSError):
                return _store(folder / filename, content)
        return _store(Path(_scratch().name, self.key, filename), content)

    def get_group(self, filename: str) -> dict[str, str] | None:
        listing = self.get_file(f"__grp__{filename}")
        if listing is None:
            return None
        group = {}
        for name, stored in json.loads(Path(listing).read_bytes())["child_paths"].items():
            path = self.get_file(Path(stored).name)  # the folder may have been moved since
            if path is None:
                return None
            group[name] = path
        return group

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps({"child_paths": group}), f"__grp__{filename}")

    def _folders(self) -> Iterator[Path]:
        """Yields the folders that may hold this key's files, Triton's first.

        Triton's is read even if it cannot be written: an image may come with it filled, and with no
        compiler.
        """
        if knobs.cache.dir:
            yield Path(knobs.cache.dir, self.key)
        yield writable_folder() / "triton" / self.key


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _store(path: Path, content: bytes) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    _write_if_different(path, content)
    _write_if_different(_checksum_path(path), _checksum(content))
    return str(path)


def _write_if_different(path: Path, content: bytes) -> None:
    """Writes a file, unless an engine that started at the same time has just done so.

    On NFS, replacing a file takes it away from other machines, which may have loaded it as code.
    """
    with contextlib.suppress(OSError):
        if path.read_bytes() == content:
            return
    write_atomically(path, content)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary folder, for when the others fail, as on a full disk.

    Some folder is needed, because Triton reads back what it stores.
    """
    logger.warning(
        "every start will compile the Triton kernels: cannot write to %s",
        writable_folder() / "triton",
    )
    return tempfile.TemporaryDirectory(prefix="turnout-")
