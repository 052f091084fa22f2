"""How the trial's pool schedules tasks and detects hangs. Threads stand in for its processes."""

import itertools
import os
import socket
import threading
from collections import deque
from contextlib import suppress

import pytest

from tests.support.described import H100
from turnout.dispatch.trial import child, pool
from turnout.dispatch.trial.messages import ChildReady, Done, Running, Setup, Task
from turnout.process.channel import Channel, ChannelClosed


class ThreadChild:
    """Speaks a trial child's protocol from a thread, and calls `work` for each task."""

    pid = os.getpid()

    def __init__(self, work):
        self.channel, parent = map(Channel, socket.socketpair())
        threading.Thread(target=self._serve, args=[parent, work], daemon=True).start()

    def _serve(self, parent, work):
        with suppress(ChannelClosed):
            parent.receive()
            parent.send(ChildReady(free_memory=0))
            while True:
                work(parent.receive())
                parent.send(Done({}))
        parent.close()

    def is_alive(self):
        return True

    def kill(self):
        pass

    def close(self):
        self.channel.close()


def test_a_kernel_s_later_checks_wait_for_those_that_compile_it_and_then_run_side_by_side(
    monkeypatch,
):
    compiling = [Task("norm", "narrow", tokens, ("triton",), compiles=True) for tokens in (1, 64)]
    later = [Task("norm", "narrow", tokens, ("triton",)) for tokens in (5, 16)]
    unrelated = [
        Task("norm", "wide", 5, ("triton",)),
        Task("norm", "narrow", 1, ("numba",), compiles=True),
    ]
    tasks = [compiling[0], *later, compiling[1], *unrelated]

    # A task ends only once all the others of its barrier are running too.
    first_barrier = threading.Barrier(len(compiling + unrelated), timeout=30)
    later_barrier = threading.Barrier(len(later), timeout=30)
    finished = []
    started_too_early = []

    def work(task):
        if task in later and not set(compiling) <= set(finished):
            started_too_early.append(task)
        with suppress(threading.BrokenBarrierError):
            (later_barrier if task in later else first_barrier).wait()
        finished.append(task)

    monkeypatch.setattr(child, "ChildProcess", lambda *_, **__: ThreadChild(work))
    monkeypatch.setattr(pool, "max_children", lambda platform, free_memory: 4)
    trial_pool = pool.Pool(Setup(H100, None), free=1)
    results = list(trial_pool.run(deque(tasks), lambda task: task, together=True))
    trial_pool.shrink(0)

    assert not started_too_early
    assert not first_barrier.broken
    assert not later_barrier.broken
    assert sorted(task for task, _ in results) == sorted(tasks)


def seconds_until_hung(monkeypatch, starved_fraction=0.0, compiles_for=0):
    """Returns when a kernel that never ends counts as hung."""
    starved_seconds = itertools.count(0, starved_fraction)
    monkeypatch.setattr(child, "seconds_held_up", lambda pid: next(starved_seconds))
    detector = child.HangDetector(os.getpid(), Running("slow"))
    seconds = 1
    while not detector.tick(1, compiler_seconds=min(seconds, compiles_for)):
        seconds += 1
    return seconds


def test_time_without_a_core_does_not_count_towards_a_hang(monkeypatch):
    assert seconds_until_hung(monkeypatch) == child.PATIENCE
    starved = seconds_until_hung(monkeypatch, starved_fraction=0.8)
    assert 3 * child.PATIENCE < starved < 4 * child.PATIENCE


@pytest.mark.parametrize(("compiles_for", "hung_after"), [(150, 240), (10**9, 61 * 60)])
def test_a_working_compiler_extends_the_timeout_up_to_a_limit(
    monkeypatch, compiles_for, hung_after
):
    assert seconds_until_hung(monkeypatch, compiles_for=compiles_for) == hung_after
