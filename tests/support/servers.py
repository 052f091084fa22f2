"""The real `turnout serve`, in its own processes, and ways to talk to it."""

import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import descendants, environment

SMALL = "--no-trial --dtype float32 --max-num-seqs 8 --max-num-batched-tokens 512 --kv-cache-memory-bytes 64M"


def eventually(condition, seconds=200):
    """Its first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return value


def assert_gone(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    assert eventually(lambda: all(map(has_ended, processes)), 30)


class Server:
    def __init__(self, model, *flags, key=None, wait=True, launcher=(), small=True, **variables):
        self.model, self.key = str(model), key
        self.keys = [key, f"{key}-2"] if key else []  # the second is another tenant's
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [sys.executable, *launcher, "-m", "turnout", "serve", self.model, "--port", "0"]
        command += SMALL.split() if small else []
        command += [*map(str, flags), *(["--api-key", *self.keys] if key else [])]
        self.process = subprocess.Popen(
            command, env=environment(**variables), stdout=self._log, stderr=self._log
        )
        if wait:
            self.wait()

    def wait(self):
        found = eventually(
            lambda: re.search(r"serving .* at (\S+:(\d+))", self.log) or self.process.poll()
        )
        assert isinstance(found, re.Match), self.log
        self.url, self.port = found[1], int(found[2])
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            for process in [*self.children(), self.process]:
                process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def children(self):
        return descendants(self.process.pid)

    def chat(self, content="Hi", **fields):
        messages = (
            content
            if isinstance(content, list) and "role" in content[0]
            else [dict(role="user", content=content)]
        )
        return self.client.chat.completions.create(
            model=self.model, messages=messages, **(_GREEDY | fields)
        )

    def complete(self, prompt="Hi", **fields):
        return self.client.completions.create(model=self.model, prompt=prompt, **(_GREEDY | fields))

    def ask(self, path, body=None, headers=None, method=None):
        """The status and the content. `body` is bytes, or a value to send as JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)) as connection:
            method = method or ("GET" if body is None else "POST")
            connection.request(method, path, data, self.headers if headers is None else headers)
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.getheader(
                "content-type", ""
            ) else text

    def open(self, body, then=b""):
        """A socket that has sent a request, and has room for little of the answer."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps(body).encode()
        headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data + then)
        return connection

    def metrics(self):
        """By name without its prefix, and with the finish reason where there is one."""
        samples = (
            s
            for family in text_string_to_metric_families(self.ask("/metrics")[1])
            for s in family.samples
        )
        return {
            s.name.removeprefix("vllm:")
            + (f"[{why}]" if (why := s.labels.get("finished_reason")) else ""): s.value
            for s in samples
        }

    def load(self):
        metrics = self.metrics()
        return metrics["num_requests_running"], metrics["num_requests_waiting"]

    def wait_until_idle(self):
        eventually(lambda: self.load() == (0, 0))
        assert self.metrics()["kv_cache_usage_perc"] == 0


_GREEDY = dict(temperature=0, max_tokens=12)
