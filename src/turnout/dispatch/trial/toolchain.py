"""Finds the tools that kernels compile with, and says what to do when one is missing."""

import os
import re
import shutil
import sysconfig
from pathlib import Path
from typing import NamedTuple


class _Tool(NamedTuple):
    installed: bool
    # A pattern in the error that its absence causes. Libraries give such errors no type or code.
    symptom: str
    cure: str


def installed_tools() -> list[bool]:
    """Returns whether each tool is installed. A verdict holds only while this is unchanged."""
    return [tool.installed for tool in _find_tools()]


def cure(failure: str) -> str | None:
    """Returns what to install, if a missing tool explains the failure."""
    for tool in _find_tools():
        if not tool.installed and re.search(tool.symptom, failure):
            return tool.cure
    return None


def _find_tools() -> list[_Tool]:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    # Debian's default scheme names the wrong folder for the headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    python_header = Path(sysconfig.get_path("include", scheme), "Python.h")
    nvcc = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin", "nvcc")
    return [
        _Tool(
            installed=any(map(shutil.which, compilers)),
            symptom=rf"C compiler|Errno.*: '{re.escape(compilers[0])}'",
            cure="no C compiler: install gcc, or set CC to one that exists",
        ),
        _Tool(
            installed=os.access(python_header, os.R_OK),
            symptom=r"Python\.h|CalledProcessError",
            cure="no Python.h: install Python's headers (python3-dev)",
        ),
        _Tool(
            installed=any(map(shutil.which, ("nvcc", str(nvcc)))),
            symptom="nvcc",
            cure="no nvcc: install the CUDA toolkit",
        ),
        _Tool(
            installed=shutil.which("ninja") is not None,
            symptom="[Nn]inja",
            cure="no ninja: pip install ninja",
        ),
    ]
