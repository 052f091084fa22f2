import asyncio

import pytest

from benchmarks.soak import soak
from tests.support.servers import Server


def test_every_api_under_malformed_and_abandoned_requests_has_no_5xx_and_no_leak(tiny):
    with Server(tiny("qwen3_vl", num_hidden_layers=1), "--max-num-seqs", 64) as server:
        (wave,) = asyncio.run(soak(server.url, server.process.pid, images=True, waves=[300]))
        assert wave["outcomes"] == {"good: 200": 180, "malformed: 400": 60, "abandoned: left": 60}
        assert not any(wave["load"].values())
        assert "Traceback" not in server.log


@pytest.mark.exhaustive
def test_2000_requests_with_some_malformed_and_some_abandoned_leave_nothing_behind(tiny):
    flags = ["--max-num-seqs", 64, "--kv-cache-memory-bytes", "13M", "--async-scheduling"]
    with Server(tiny("qwen3_vl", num_hidden_layers=3), *flags) as server:
        warm, wave = asyncio.run(
            soak(server.url, server.process.pid, images=True, waves=[500, 2000])
        )
        assert wave["outcomes"] == {
            "good: 200": 1200,
            "malformed: 400": 400,
            "abandoned: left": 400,
        }
        assert wave["load"] == dict(
            num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0
        )
        assert wave["resident_mib"][0] - warm["resident_mib"][0] < 8
        assert wave["resident_mib"][1] - warm["resident_mib"][1] < 32
        assert "error" not in server.log

        before = server.metrics()["num_preemptions_total"]
        crowded = server.complete(
            [[letter] * 1000 for letter in b"abcdefgh"], max_tokens=200, logit_bias={"65": 100}
        )
        assert {choice.text for choice in crowded.choices} == {"A" * 200}
        assert server.metrics()["num_preemptions_total"] > before
        server.wait_until_idle()
