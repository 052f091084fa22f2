"""An engine that hangs ends the server, and one that is only slow does not."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from tests.support.planted import plant
from tests.support.servers import Server, assert_gone, eventually
from turnout.engine.work_bound import max_cpu_seconds
from turnout.ops.attention.op import ATTENTION
from turnout.ops.norm.op import NORM, NormSpec
from turnout.platforms.activity import KernelActivity
from turnout.server.ipc import Heartbeat
from turnout.server.settings import ENGINE_TIMEOUT
from turnout.server.watchdog import Watchdog

AN_HOUR = 3600


def seconds_until_hung(heartbeat_at):
    """Gives a watchdog the heartbeat of each second, or None for silence. Returns None if an hour passes."""
    watchdog = Watchdog(ENGINE_TIMEOUT)
    for second in range(AN_HOUR):
        heartbeat = heartbeat_at(second)
        if heartbeat:
            watchdog.heard(heartbeat)
        watchdog.tick(1)
        if watchdog.silent or watchdog.stalled:
            return second
    return None


HUNG = {
    "frozen": lambda second: None if second else Heartbeat(busy=True),
    "frozen while idle": lambda second: None if second else Heartbeat(busy=False),
    "waiting for ever": lambda second: Heartbeat(
        True, 7, cpu_seconds=second / 1000, allowed_cpu_seconds=AN_HOUR
    ),
    "polling": lambda second: Heartbeat(True, 7, cpu_seconds=second / 10, allowed_cpu_seconds=2),
    "spinning": lambda second: Heartbeat(True, 7, cpu_seconds=second, allowed_cpu_seconds=1),
}
ALIVE = {
    "idle": lambda second: Heartbeat(busy=False),
    "a kernel every 40 s": lambda second: Heartbeat(True, second // 40),
    "a large kernel on a CPU": lambda second: Heartbeat(
        True, second // 600, cpu_seconds=second, allowed_cpu_seconds=600
    ),
}


@pytest.mark.parametrize("name", HUNG)
def test_a_hang_is_found_within_a_minute(name):
    assert ENGINE_TIMEOUT <= seconds_until_hung(HUNG[name]) < 55


@pytest.mark.parametrize("name", ALIVE)
def test_slow_work_is_no_hang(name):
    assert seconds_until_hung(ALIVE[name]) is None


def test_a_kernel_on_a_cpu_is_allowed_time_by_its_own_cost():
    activity = KernelActivity()
    running = [Mock(computed=100_000)]

    def allowed(op, spec, tokens):
        activity.recorded(op, spec, len)(torch.empty(tokens))
        return max_cpu_seconds(activity, running, weight_bytes=0)

    assert allowed(NORM, NormSpec(dtype=torch.float32, size=4096, eps=1e-6), 1024) < 1
    assert allowed(ATTENTION, Mock(heads=32, head_dim=128), 1024) > 1000


def assert_fails_its_request_and_exits(server, cause):
    engine = server.children()[0]
    with ThreadPoolExecutor() as pool:
        request = pool.submit(server.complete, n=3)
        assert eventually(lambda: server.load() == (0, 3))
        assert request.exception().status_code == 503
        assert cause in request.exception().message
    assert server.process.wait(60) == 1
    assert server.log.endswith(
        f"turnout: error: the engine failed: the engine's process hangs: {cause}\n"
    )
    assert_gone([engine])


def test_a_frozen_engine_ends_the_server(tiny):
    with Server(tiny("llama"), "--engine-timeout", 2) as server:
        server.children()[0].suspend()
        assert_fails_its_request_and_exits(server, "it has not answered for 2 s")


@pytest.fixture
def faulty_server(tiny, monkeypatch, tmp_path):
    """Starts a server whose norm kernel has a fault."""

    def start(fault):
        plugin = plant(monkeypatch, tmp_path, fault)
        monkeypatch.setenv("PYTHONPATH", str(plugin.parent), prepend=":")
        monkeypatch.setenv("PLANTED_CUE", str(tmp_path / "cue"))
        server = Server(tiny("llama"), "--engine-timeout", 2, "--enforce-eager")
        (tmp_path / "cue").write_text(str(server.children()[0].pid))
        return server

    return start


def test_a_step_that_never_returns_ends_the_server(faulty_server):
    with faulty_server("hangs_on_cue") as server:
        assert_fails_its_request_and_exits(server, "a step has made no progress for 2 s")


def test_a_step_may_outlast_the_timeout_while_its_kernels_return(faulty_server):
    with faulty_server("slow_on_cue") as server:  # nine norms of 0.7 s
        assert server.complete(max_tokens=1).usage.completion_tokens == 1
        assert server.ask("/health")[0] == 200
