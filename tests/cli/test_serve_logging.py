"""vLLM's logging flags and variables, as `turnout serve` reads them."""

import logging
import re

import pytest

LOGGERS = {"engine": "turnout.engine", "server": "turnout.server.run", "uvicorn": "uvicorn.error"}


@pytest.fixture
def serve(turnout, monkeypatch):
    """Runs `turnout serve` with a server that only logs, and returns its config and its log."""

    def run(flags="", **variables):
        configs = [None]

        def log_at_every_level(_, config):
            configs[0] = config
            for source, name in LOGGERS.items():
                for level in (logging.DEBUG, logging.INFO, logging.WARNING):
                    logging.getLogger(name).log(level, source)

        monkeypatch.setattr("turnout.server.run.serve", log_at_every_level)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        _, _, errors = turnout("serve", "m", *flags.split())
        return configs[0], errors

    return run


@pytest.mark.parametrize(
    ("flags", "variable", "lowest_levels"),
    [
        ("", "", dict(engine="warning", server="info", uvicorn="warning")),
        ("--verbose", "ERROR", dict(engine="info", server="info", uvicorn="warning")),
        ("--log-level debug", "ERROR", dict(engine="debug", server="debug", uvicorn="warning")),
        ("--uvicorn-log-level error", "warning", dict(engine="warning", server="warning")),
        ("", "ERROR", {}),
    ],
)
def test_the_levels(serve, flags, variable, lowest_levels):
    _, log = serve(flags, VLLM_LOGGING_LEVEL=variable)
    lines = re.findall(r"(?m)^\d{4}-\S+ turnout: (\w+): (\w+)$", log)
    assert {source: level for level, source in reversed(lines)} == lowest_levels


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("", "access_log", False),
        ("--enable-request-id-headers --max-log-len 10", "access_log", False),
        ("--enable-log-requests", "access_log", True),
        ("--uvicorn-log-level info", "access_log", True),
        ("--verbose --disable-uvicorn-access-log", "access_log", False),
        ("--disable-access-log-for-endpoints /a,/b", "unlogged_paths", ("/a", "/b")),
        ("", "log_stats_interval", 10),
        ("--disable-log-stats", "log_stats_interval", None),
        ("--root-path llm/", "path_prefix", "/llm"),
        ("--root-path /", "path_prefix", ""),
    ],
)
def test_the_flags(serve, flags, name, value):
    assert getattr(serve(flags)[0], name) == value


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        ("", dict(VLLM_LOGGING_LEVEL="loud"), "VLLM_LOGGING_LEVEL"),
        ("", dict(VLLM_LOG_STATS_INTERVAL="often"), "VLLM_LOG_STATS_INTERVAL"),
        ("--root-path https://llm.example/llm", {}, "root_path must be a URL's path"),
    ],
)
def test_a_bad_value_is_one_line_that_names_it(serve, flags, variables, cause):
    config, errors = serve(flags, **variables)
    assert (config, errors.count("\n")) == (None, 1)
    assert cause in errors
