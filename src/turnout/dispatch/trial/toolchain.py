"""The programs that kernels compile with, and what to do when one is missing."""

import os
import re
import shutil
import sysconfig
from pathlib import Path
from typing import NamedTuple


class _Tool(NamedTuple):
    present: bool
    symptom: str  # a pattern in the error
    cure: str


def _tools() -> list[_Tool]:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    scheme = sysconfig.get_default_scheme().replace(
        "posix_local", "posix_prefix"
    )  # Debian's names the wrong folder
    nvcc = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin", "nvcc")
    return [
        _Tool(
            any(map(shutil.which, compilers)),
            rf"C compiler|Errno.*: '{re.escape(compilers[0])}'",
            "no C compiler: install gcc, or set CC to one that exists",
        ),
        _Tool(
            os.access(Path(sysconfig.get_path("include", scheme), "Python.h"), os.R_OK),
            r"Python\.h|CalledProcessError",
            "no Python.h: install Python's headers (python3-dev)",
        ),
        _Tool(
            any(map(shutil.which, ("nvcc", str(nvcc)))), "nvcc", "no nvcc: install the CUDA toolkit"
        ),
        _Tool(shutil.which("ninja") is not None, "[Nn]inja", "no ninja: pip install ninja"),
    ]


def present() -> list[bool]:
    """A verdict holds only as long as this does."""
    return [tool.present for tool in _tools()]


def cure(failure: str) -> str | None:
    return next(
        (tool.cure for tool in _tools() if not tool.present and re.search(tool.symptom, failure)),
        None,
    )
