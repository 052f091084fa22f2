"""Finds the cause of a kernel's failure, and whether it is transient.

Libraries that build their kernels wrap every failure in one exception, and some only log the cause.
So both the exception and what the process printed are searched. Compilers and vendors' libraries
give their errors no type or code, which is why this module classifies them by their text.
"""

import re
import subprocess
from collections.abc import Iterator
from urllib.error import URLError

import torch

_MAX_LINE_LENGTH = 300
_TRANSIENT_TYPES = (
    KeyboardInterrupt,
    MemoryError,
    torch.OutOfMemoryError,
    ConnectionError,
    TimeoutError,
    URLError,
    subprocess.TimeoutExpired,
)
_TRANSIENT_SYMPTOMS = (
    # Memory
    r"out of memory|memory exhausted|(can't|cannot) allocate memory",
    r"ALLOC_FAILED|bad_alloc|Memory allocation failure",
    # A compiler that was killed, as gcc, a shell, nvcc, Python, Triton and ninja report it
    r"Killed signal|(?-i:\b(Killed|Terminated)\b)|signal (9|15)\b|SIG(KILL|TERM)",
    r"(code|status)[ =](137|143|-9|-15)\b",
    r"interrupted by user",
    # The disk
    r"No space left|Disk quota exceeded|Read-only file system|Permission denied",
    r"Stale file handle|Input/output error|Text file busy",
    # The network
    r"Max retries|name resolution|Name or service not known|Could not resolve host",
    r"Network is unreachable|No route to host|Connection (refused|reset|aborted)",
    r"(connection|connect|read|operation) timed out|Too Many Requests|\b5\d\d Server Error",
    r"(Failed|Unable) to (download|fetch|get checksums)|Download failed",
    # Locks and limits that other processes hold
    r"to acquire (the )?(file )?lock|lock.* could not be acquired|database is locked",
    r"Too many open files|Resource temporarily unavailable|can't start new thread",
    r"busy or unavailable",
)
_TRANSIENT = re.compile("|".join(_TRANSIENT_SYMPTOMS), re.IGNORECASE)
# A compiler's or a linker's own diagnostic, unlike the command lines and summaries around it.
_DIAGNOSTIC = re.compile(
    r"\b(error|fatal)( #?[\w-]+)? *:|: not found|command not found"
    r"|undefined reference|cannot find -l",
    re.IGNORECASE,
)
# The modules in a stack dump that show a process to be waiting for something outside it.
_WAITS = {
    "a file lock": re.compile(r'File ".*/(filelock/[\w/]+|file_baton)\.py"'),
    "the network": re.compile(
        r'File ".*/(socket|ssl|http/client|urllib3/[\w/]+|httpcore/[\w/]+)\.py"'
    ),
}


def describe(error: BaseException) -> str:
    """Returns one line with the error's type and its summary."""
    return ": ".join(filter(None, [type(error).__name__, summary(error)]))


def summary(error: BaseException) -> str:
    """Returns one line with the error's message, and the cause if a build's output hides it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")] or [""]
    quotes_source = re.match(r"at \d+:\d+", lines[0])  # Triton's compiler gives the cause last
    message = lines[-1] if quotes_source else lines[0]
    return with_cause(message[:_MAX_LINE_LENGTH], full_text(error)).strip()


def with_cause(reason: str, output: str) -> str:
    """Returns `reason`, with the line of `output` that best explains it if that adds anything."""
    for pattern in (_TRANSIENT, _DIAGNOSTIC):
        if pattern.search(reason):
            return reason
        for line in output.splitlines():
            match = pattern.search(line)
            if match:
                return f"{reason} ({_excerpt(line, match.start())})"
    return reason


def full_text(error: BaseException) -> str:
    """Returns the messages of the error and its causes, with the output of any failed command."""
    parts = []
    for link in _chain(error):
        parts.append(str(link))
        if isinstance(link, subprocess.CalledProcessError):
            for output in filter(None, (link.stdout, link.stderr)):
                is_bytes = isinstance(output, bytes)
                parts.append(output.decode(errors="replace") if is_bytes else output)
    return "\n".join(dict.fromkeys(parts))


def is_transient(error: BaseException) -> bool:
    """Returns whether the error comes from the machine's state, and so may not recur."""
    by_type = any(isinstance(link, _TRANSIENT_TYPES) for link in _chain(error))
    return by_type or shows_transient_fault(full_text(error))


def shows_transient_fault(output: str) -> bool:
    """Returns whether a process's output mentions a fault that may not recur."""
    return _TRANSIENT.search(output) is not None


def awaited(stack_dump: str) -> str | None:
    """Returns what a process was waiting for, if its stack shows a lock or the network."""
    return next((name for name, pattern in _WAITS.items() if pattern.search(stack_dump)), None)


def _excerpt(line: str, position: int) -> str:
    """Returns as much of a long line as fits, from a little before `position`."""
    start = min(position - _MAX_LINE_LENGTH // 3, len(line) - _MAX_LINE_LENGTH)
    start = max(start, 0)
    return line[start : start + _MAX_LINE_LENGTH].strip()


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yields the error and those that led to it, even where `raise ... from None` hides them."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__
