"""A child process, its channel, and the ways in which either side ends."""

import asyncio
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from tests.support.processes import environment
from tests.support.servers import assert_gone
from turnout.process.channel import Channel, ChannelClosed
from turnout.process.child import ChildProcess, ExitStatus
from turnout.process.timers import LoopClock

CHILD_MODULE = """
import subprocess, sys
from turnout.process.parent import connect_to_parent, start_heartbeats

parent = connect_to_parent()
while True:
    match parent.receive():
        case ("echo", value):
            parent.send(value)
        case ("exit", status):
            sys.exit(status)
        case "start a compiler and block":
            compiler = subprocess.Popen(["sleep", "600"])
            parent.send(compiler.pid)
            compiler.wait()
        case "start heartbeats":
            start_heartbeats(parent, lambda: "alive")
"""
PARENT_SCRIPT = """
import time
from turnout.process.child import ChildProcess

child = ChildProcess("sample_child")
child.channel.send("start a compiler and block")
print(child.pid, child.channel.receive(), flush=True)
time.sleep(600)
"""


@pytest.fixture
def module_folder(tmp_path):
    (tmp_path / "sample_child.py").write_text(CHILD_MODULE)
    return tmp_path


@pytest.fixture
def child(module_folder, monkeypatch):
    monkeypatch.syspath_prepend(module_folder)  # a path added at run time must reach the child
    with closing(ChildProcess("sample_child")) as child:
        yield child


def test_arrays_make_the_round_trip_with_blocking_and_with_async_calls(child):
    frames = np.arange(1 << 20, dtype=np.float32).reshape(4, -1)  # more than a socket holds
    message = dict(frames=frames, strided=frames[:, ::1000], empty=np.empty(0), name="video")

    async def echo_async():
        with closing(await child.channel.to_async()) as channel:
            channel.send(("echo", message))
            return await channel.receive()

    child.channel.send(("echo", message))
    np.testing.assert_equal(child.channel.receive(), message)
    np.testing.assert_equal(asyncio.run(echo_async()), message)


def test_a_default_socket_timeout_does_not_reach_the_channel(module_folder, monkeypatch):
    monkeypatch.syspath_prepend(module_folder)
    socket.setdefaulttimeout(0.001)
    try:
        child = ChildProcess("sample_child")
    finally:
        socket.setdefaulttimeout(None)
    with closing(child):
        child.channel.send("start heartbeats")  # the child then waits for its next message
        assert [child.channel.receive(), child.channel.receive()] == ["alive", "alive"]


def test_messages_from_several_threads_arrive_whole():
    sender, receiver = map(Channel, socket.socketpair())
    arrays = [np.full(1 << 20, value, np.uint8) for value in range(4)]
    with closing(sender), closing(receiver):
        for array in arrays:
            threading.Thread(target=sender.send, args=[array], daemon=True).start()
        received = [receiver.receive() for _ in arrays]
    np.testing.assert_equal(sorted(received, key=lambda array: array[0]), arrays)


def test_an_exit_closes_the_channel_and_gives_its_status(child):
    child.channel.send(("exit", 7))
    with pytest.raises(ChannelClosed):
        child.channel.receive()
    assert child.exit_status() == ExitStatus(7)
    assert not child.is_alive()
    child.channel.send("is dropped")


@pytest.mark.parametrize(
    ("returncode", "expected_signal", "text"),
    [(0, None, "exit status 0"), (9, None, "exit status 9"), (-9, signal.SIGKILL, "SIGKILL")],
)
def test_an_exit_status_tells_a_signal_from_an_exit(returncode, expected_signal, text):
    assert ExitStatus(returncode).signal is expected_signal
    assert str(ExitStatus(returncode)) == text


def test_silence_times_out_and_heartbeats_break_it(child):
    with pytest.raises(TimeoutError):
        child.channel.receive(timeout=0.05)
    child.channel.send("start heartbeats")
    assert child.channel.receive(timeout=60) == "alive"


def test_closing_a_child_also_ends_what_it_has_started(child):
    child.channel.send("start a compiler and block")
    compiler = psutil.Process(child.channel.receive())
    child.close()
    assert child.exit_status().signal is signal.SIGKILL
    assert_gone([compiler])


def test_a_child_and_what_it_has_started_die_with_a_parent_that_is_killed(module_folder):
    command = [sys.executable, "-c", PARENT_SCRIPT]
    options = dict(env=environment(), cwd=module_folder, stdout=subprocess.PIPE)
    with subprocess.Popen(command, **options) as parent:
        processes = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        parent.kill()
    assert_gone(processes)


def test_a_suspension_does_not_count_as_time_spent_waiting(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    clock = LoopClock(interval=0.5)
    now += 0.25
    assert clock.tick() == 0.25
    now += 3600
    assert clock.seconds_since_tick == 3600
    assert clock.tick() == 1.0
