"""Folders that tests share, so that slow things are made once."""

import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

VARIABLE = "TEST_CACHE_DIR"
# Holds only what is keyed on all that decides it, so runs and checkouts can share it.
PERSISTENT = Path(os.environ.get(VARIABLE) or platformdirs.user_cache_dir("turnout-tests"))


def persistent_folder(name):
    """Returns a folder that is kept between runs."""
    folder = PERSISTENT / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def with_compiled_kernels(cache_dir):
    """Returns `cache_dir`, made into a TURNOUT_CACHE_DIR that has Numba's code but no verdicts."""
    cache_dir.mkdir(parents=True, exist_ok=True)
    try:
        (cache_dir / "numba").symlink_to(persistent_folder("numba"))
    except FileExistsError:
        assert (cache_dir / "numba").is_symlink()  # another worker made it
    return cache_dir


def build_once(folder, build):
    """Returns `folder`, after `build(empty_folder)` has filled it, unless it exists already.

    The folder appears whole or not at all, so processes may race for it.
    """
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, folder.name)
            staged.mkdir()
            build(staged)
            try:
                staged.rename(folder)
            except OSError:
                assert folder.exists()  # another process finished first
    return folder


def short_hash(text):
    """Returns a few hexadecimal digits that stand for `text` in a file's name."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]
