"""The child's side of a `ChildProcess`: connects to the parent, reports to it, and dies with it."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from turnout.process.channel import Channel

HEARTBEAT_INTERVAL = 0.5  # seconds
# The parent passes its pid, because it may die before the child can ask who its parent is.
PARENT_PID_VARIABLE = "_TURNOUT_PARENT"
_PARENT_POLL_INTERVAL = 0.5  # seconds


def connect_to_parent() -> Channel:
    """Returns the channel to the parent, and makes this process die when the parent does.

    A parent that is killed cannot end its child, nor the compilers that the child has started.
    """
    parent_pid = int(os.environ[PARENT_PID_VARIABLE])
    threading.Thread(target=_die_with_parent, args=[parent_pid], daemon=True).start()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)  # a default timeout in either process would make it non-blocking
    return Channel(connection)


def start_heartbeats(parent: Channel, make_heartbeat: Callable[[], object]) -> None:
    """Starts a thread that sends `make_heartbeat()` to the parent at a steady pace."""

    def send_forever() -> None:
        while True:
            parent.send(make_heartbeat())
            time.sleep(HEARTBEAT_INTERVAL)

    threading.Thread(target=send_forever, daemon=True).start()


def kill_own_process_group() -> None:
    """Kills this child, and every process that it has started."""
    os.killpg(os.getpid(), signal.SIGKILL)


def _die_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_INTERVAL)
    kill_own_process_group()
