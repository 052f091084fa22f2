"""An engine that hangs ends the server, and one that is only slow does not."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from tests.support.planted import plant
from tests.support.servers import Server, assert_gone, eventually
from turnout.ops.attention.op import ATTENTION
from turnout.ops.norm.op import NORM, NormSpec
from turnout.platforms.activity import KernelActivity
from turnout.process.parent import HEARTBEAT_INTERVAL
from turnout.server.ipc import Heartbeat
from turnout.server.settings import ENGINE_TIMEOUT
from turnout.server.step_time_bound import max_cpu_seconds
from turnout.server.watchdog import EngineWatchdog

AN_HOUR = 3600
# Runs `-m turnout ...` with less of the grace period, which is there for tensor parallelism.
SHORT_GRACE_LAUNCHER = """
import sys
from turnout.cli.main import main
from turnout.server import watchdog
watchdog.GRACE_PERIOD = 0.5
raise SystemExit(main(sys.argv[3:]))
"""


def seconds_until_hung(heartbeat_at):
    """Returns when a watchdog reports a hang, or None if it does not within an hour.

    `heartbeat_at` returns the heartbeat of each second, or None for silence.
    """
    watchdog = EngineWatchdog(ENGINE_TIMEOUT)
    for second in range(AN_HOUR):
        heartbeat = heartbeat_at(second)
        if heartbeat:
            watchdog.record(heartbeat)
        watchdog.tick(1)
        if watchdog.silent or watchdog.stalled:
            return second
    return None


def busy(progress=7, cpu_seconds=0.0, allowed=0.0):
    return Heartbeat(
        busy=True, progress=progress, cpu_seconds=cpu_seconds, allowed_cpu_seconds=allowed
    )


HUNG = {
    "frozen": lambda second: None if second else busy(),
    "frozen while idle": lambda second: None if second else Heartbeat(busy=False),
    "waiting for ever": lambda second: busy(cpu_seconds=second / 1000, allowed=AN_HOUR),
    "polling": lambda second: busy(cpu_seconds=second / 10, allowed=2),
    "spinning": lambda second: busy(cpu_seconds=second, allowed=1),
}
ALIVE = {
    "idle": lambda second: Heartbeat(busy=False),
    "a kernel every 40 s": lambda second: busy(progress=second // 40),
    "a large CPU kernel": lambda second: busy(second // 600, cpu_seconds=second, allowed=600),
}


@pytest.mark.parametrize("name", HUNG)
def test_a_hang_is_found_within_a_minute(name):
    assert ENGINE_TIMEOUT <= seconds_until_hung(HUNG[name]) < 55


@pytest.mark.parametrize("name", ALIVE)
def test_slow_work_is_no_hang(name):
    assert seconds_until_hung(ALIVE[name]) is None


def test_a_kernel_on_a_cpu_is_allowed_time_by_its_own_cost():
    activity = KernelActivity()
    running = [Mock(num_computed_tokens=100_000)]

    def allowed_seconds(op, spec, num_tokens):
        activity.recorded(op, spec, len)(torch.empty(num_tokens))
        return max_cpu_seconds(activity, running, weight_bytes=0)

    assert allowed_seconds(NORM, NormSpec(dtype=torch.float32, size=4096, eps=1e-6), 1024) < 1
    assert allowed_seconds(ATTENTION, Mock(heads=32, head_dim=128), 1024) > 1000


@pytest.fixture
def start_faulty_server(tiny, monkeypatch, tmp_path):
    """Starts a server with a timeout of 2 s, whose norm kernel has a fault once it is ready."""

    def start(fault):
        plugin = plant(monkeypatch, tmp_path, fault)
        cue_file = tmp_path / "cue"
        monkeypatch.setenv("PYTHONPATH", str(plugin.parent), prepend=":")
        monkeypatch.setenv("PLANTED_CUE", str(cue_file))
        server = Server(
            tiny("llama", num_hidden_layers=2),
            *("--engine-timeout", 2, "--enforce-eager", "--kernels=-numba"),
            launcher=["-c", SHORT_GRACE_LAUNCHER],
        )
        cue_file.write_text(str(server.children()[0].pid))
        return server

    return start


def assert_fails_its_request_and_exits(server, symptom):
    engine = server.children()[0]
    with ThreadPoolExecutor() as pool:
        request = pool.submit(server.complete, n=3)
        assert eventually(lambda: server.load() == (0, 3))
        assert request.exception().status_code == 503
        assert symptom in request.exception().message
    assert server.process.wait(60) == 1
    error = f"turnout: error: the engine failed: the engine's process hangs: {symptom}\n"
    assert server.log.endswith(error)
    assert_gone([engine])


def test_a_step_that_never_returns_ends_the_server(start_faulty_server):
    with start_faulty_server("hangs_on_cue") as server:
        assert_fails_its_request_and_exits(server, "a step has made no progress for 2 s")


def test_a_slow_step_may_outlast_the_timeout_but_a_frozen_engine_may_not(start_faulty_server):
    with start_faulty_server("slow_on_cue") as server:
        # The step runs five norms of 0.7 s, and each one that returns counts as progress.
        assert server.complete(max_tokens=1).usage.completion_tokens == 1
        assert server.ask("/health")[0] == 200

        time.sleep(2 * HEARTBEAT_INTERVAL)  # until a heartbeat has said that the engine is idle
        server.children()[0].suspend()
        assert_fails_its_request_and_exits(server, "it has not answered for 2 s")
