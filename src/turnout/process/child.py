"""The parent's side of a child process: starts it, talks to it, and ends it."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from turnout.process.channel import Channel
from turnout.process.limits import pool_size_variables
from turnout.process.parent import PARENT_PID_VARIABLE

_STDERR = 2
_EXIT_TIMEOUT = 10.0  # seconds; a process that is stuck in a driver cannot be ended at all


@dataclass(frozen=True)
class ExitStatus:
    """How a process ended. As text it is the signal's name, or "exit status N"."""

    returncode: int  # as in `subprocess`, the negated number of a signal

    @property
    def signal(self) -> signal.Signals | None:
        """The signal that ended the process, if one did."""
        try:
            return signal.Signals(-self.returncode)
        except ValueError:
            return None

    def __str__(self) -> str:
        return self.signal.name if self.signal else f"exit status {self.returncode}"


class ChildProcess:
    """Runs `python -m module` in a process group of its own, with a channel to it.

    The module gets its end of the channel from `connect_to_parent`. All that it prints goes to
    `output`. The user's own environment variables override `default_env`.
    """

    def __init__(
        self,
        module: str,
        *,
        output: IO[bytes] | int = _STDERR,
        default_env: Mapping[str, str] | None = None,
    ) -> None:
        parent_end, child_end = socket.socketpair()
        parent_end.setblocking(True)  # whatever the user has given socket.setdefaulttimeout
        with child_end:
            try:
                self._popen = _spawn(module, child_end.fileno(), output, default_env)
            except BaseException:
                parent_end.close()
                raise
        self.channel = Channel(parent_end)

    @property
    def pid(self) -> int:
        return self._popen.pid

    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def join(self, timeout: float) -> None:
        """Waits for the child to exit, for at most `timeout` seconds."""
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout)

    def exit_status(self) -> ExitStatus:
        """Returns how the child ended. Call it once the child has exited or closed its channel."""
        self.join(_EXIT_TIMEOUT)
        return ExitStatus(self._popen.returncode or 0)

    def send_signal(self, number: signal.Signals) -> None:
        """Sends a signal to the child alone."""
        self._popen.send_signal(number)

    def kill(self) -> None:
        """Kills the child and every process that it has started, without waiting for them."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        """Kills the child and waits for it, after which its memory on the device is free."""
        self.kill()
        self.join(_EXIT_TIMEOUT)
        self.channel.close()


def close_all(children: Iterable[ChildProcess]) -> None:
    """Closes several children. All are killed first, because a GPU is slow to release each one."""
    children = list(children)
    for child in children:
        child.kill()
    for child in children:
        child.close()


def _spawn(
    module: str,
    channel_fd: int,
    output: IO[bytes] | int,
    default_env: Mapping[str, str] | None,
) -> "subprocess.Popen[bytes]":
    """Starts the module, whose only argument is the file descriptor of its end of the channel."""
    environment = {
        **pool_size_variables(),
        **(default_env or {}),
        **os.environ,
        "PYTHONPATH": _python_path(),
        PARENT_PID_VARIABLE: str(os.getpid()),
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(channel_fd)],
        env=environment,
        pass_fds=[channel_fd],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,  # Ctrl-C is for the parent, which then ends the child
    )


def _python_path() -> str:
    """Returns a PYTHONPATH with this process's import paths, even those added at run time."""
    paths = [path for path in sys.path if isinstance(path, str) and path]
    paths.append(str(Path(__file__).parents[2]))  # the folder that holds `turnout`
    if "" in sys.path:
        paths.append(os.curdir)
    return os.pathsep.join(paths)
