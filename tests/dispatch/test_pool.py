"""How the trial's pool schedules tasks and detects hangs. Threads stand in for its processes."""

import itertools
import logging
import os
import re
import signal
import socket
import threading
from collections import deque
from contextlib import suppress

import pytest

from tests.support.described import H100
from turnout.dispatch.trial import child, pool
from turnout.dispatch.trial.messages import (
    ChildReady,
    Running,
    Task,
    TaskDone,
    TaskFailed,
    TrialSetup,
)
from turnout.dispatch.trial.run import order_for_gpu
from turnout.process.channel import Channel, ChannelClosed
from turnout.process.child import ExitStatus


class Segfault(Exception):
    pass


class ThreadChild:
    """Speaks a trial child's protocol from a thread, and calls `work` for each task.

    If that raises Segfault, the child seems to have crashed.
    """

    pid = os.getpid()

    def __init__(self, work):
        self.channel, parent = map(Channel, socket.socketpair())
        threading.Thread(target=self._serve, args=[parent, work], daemon=True).start()

    def _serve(self, parent, work):
        with suppress(ChannelClosed, Segfault):
            parent.receive()
            parent.send(ChildReady(free_memory=0))
            while True:
                task = parent.receive()
                parent.send(Running(task.providers[0]))
                work(task)
                parent.send(TaskDone({}))
        parent.close()

    def is_alive(self):
        return True

    def exit_status(self):
        return ExitStatus(-signal.SIGSEGV)

    def kill(self):
        pass

    def close(self):
        self.channel.close()


def run_tasks(monkeypatch, tasks, work, num_children):
    """Returns each task with its result. As in a trial, a kernel that fails is out for its spec."""
    monkeypatch.setattr(child, "ChildProcess", lambda *_, **__: ThreadChild(work))
    monkeypatch.setattr(pool, "max_children", lambda platform, free_memory: num_children)
    failed = set()
    results = []

    def unless_failed(task):
        return None if (task.spec, task.providers) in failed else task

    trial_pool = pool.TrialPool(TrialSetup(H100, None), free=1)
    for task, result in trial_pool.run(deque(tasks), unless_failed, together=True):
        results.append((task, result))
        if isinstance(result, TaskFailed):
            failed.add((task.spec, task.providers))
    trial_pool.shrink(0)
    return results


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

    results = run_tasks(monkeypatch, tasks, work, num_children=4)
    assert not started_too_early
    assert not first_barrier.broken
    assert not later_barrier.broken
    assert sorted(task for task, _ in results) == sorted(tasks)


def test_checks_on_the_same_arguments_go_to_one_child_in_turn(monkeypatch):
    tasks = checks_of("triton", "torch", "reference")
    children_by_arguments = {}

    def work(task):
        children = children_by_arguments.setdefault((task.spec, task.tokens), set())
        children.add(threading.get_ident())

    results = run_tasks(monkeypatch, tasks, work, num_children=4)
    assert sorted(task for task, _ in results) == sorted(tasks)
    assert [len(children) for children in children_by_arguments.values()] == [1] * 8


def test_on_a_gpu_each_kernel_compiles_once_and_then_the_checks_go_spec_by_spec():
    checks = [task._replace(compiles=task.tokens in (5, 64)) for task in checks_of("triton")]
    order = [(task.spec, task.tokens) for task in order_for_gpu(checks)]
    narrow = [("narrow", 64), ("narrow", 1), ("narrow", 16)]
    wide = [("wide", 64), ("wide", 1), ("wide", 16)]
    assert order == [("narrow", 5), ("wide", 5), *narrow, *wide]


def test_the_debug_log_has_the_times_of_each_start_and_task(monkeypatch, caplog):
    task = Task("norm", "narrow", 5, ("triton",))
    with caplog.at_level(logging.DEBUG, "turnout.dispatch.trial"):
        run_tasks(monkeypatch, [task], lambda task: None, num_children=1)
    assert [re.sub(r"\d+\.\d+", "T", message) for message in caplog.messages] == [
        f"child {os.getpid()}: start from T s took T s (trial T)",
        f"child {os.getpid()}: check of norm at 5 tokens from T s took T s (trial T, triton T)",
    ]


def checks_of(*providers):
    return [
        Task("norm", spec, tokens, (provider,))
        for tokens in (1, 5, 16, 64)
        for spec in ("narrow", "wide")
        for provider in providers
    ]


def test_a_kernel_that_crashes_costs_one_child_for_each_spec_and_one_for_a_retry(monkeypatch):
    crashed = []

    def work(task):
        if task.providers == ("faulty",):
            crashed.append(task.spec)
            raise Segfault

    results = run_tasks(monkeypatch, checks_of("sound", "faulty"), work, num_children=1)
    assert sorted(crashed) == ["narrow", "narrow", "wide"]
    passed = [task for task, result in results if isinstance(result, TaskDone)]
    assert sorted(passed) == sorted(checks_of("sound"))


def test_a_kernel_whose_crash_does_not_recur_gets_all_its_checks(monkeypatch):
    crashed = []

    def work(task):
        if task.providers == ("unlucky",) and not crashed:
            crashed.append(task)
            raise Segfault

    tasks = checks_of("sound", "unlucky")
    results = run_tasks(monkeypatch, tasks, work, num_children=1)
    assert sorted(results) == sorted((task, TaskDone({})) for task in tasks)


def seconds_until_hung(monkeypatch, starved_fraction=0.0, compiles_for=0):
    """Returns when a kernel that never ends counts as hung."""
    starved_seconds = itertools.count(0, starved_fraction)
    monkeypatch.setattr(child, "seconds_starved", lambda pid: next(starved_seconds))
    detector = child.HangDetector(os.getpid(), Running("slow"))
    seconds = 1
    while not detector.tick(1, compiler_seconds=min(seconds, compiles_for)):
        seconds += 1
    return seconds


def test_time_without_a_core_does_not_count_towards_a_hang(monkeypatch):
    assert seconds_until_hung(monkeypatch) == child.KERNEL_TIMEOUT
    starved = seconds_until_hung(monkeypatch, starved_fraction=0.8)
    assert 3 * child.KERNEL_TIMEOUT < starved < 4 * child.KERNEL_TIMEOUT


@pytest.mark.parametrize(("compiles_for", "hung_after"), [(150, 240), (10**9, 61 * 60)])
def test_a_working_compiler_extends_the_timeout_up_to_a_limit(
    monkeypatch, compiles_for, hung_after
):
    assert seconds_until_hung(monkeypatch, compiles_for=compiles_for) == hung_after
