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
from functools import cached_property
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import descendants, environment

SMALL_ENGINE_FLAGS = (
    "--no-trial --dtype float32 --max-num-seqs 8 --max-num-batched-tokens 512 "
    "--kv-cache-memory-bytes 64M"
)
_GREEDY = dict(temperature=0, max_tokens=12)


def eventually(condition, seconds=200):
    """Returns the condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)


def assert_gone(processes):
    """Asserts that the processes end soon."""

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    assert eventually(lambda: all(map(has_ended, processes)), 30)


def read_to_end(connection):
    """Returns all that a socket receives until the server closes it."""
    received = b""
    with connection, suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


class Server:
    """A server on a free port, which is killed when its `with` block ends.

    `launcher` goes between `python` and `-m turnout`, and `variables` into the environment.
    """

    def __init__(self, model, *flags, key=None, wait=True, launcher=(), small=True, **variables):
        self.model = str(model)
        self.key = key
        self.keys = [key, f"{key}-2"] if key else []  # the second is another tenant's
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [sys.executable, *launcher, "-m", "turnout", "serve", self.model, "--port", "0"]
        if small:
            command += SMALL_ENGINE_FLAGS.split()
        command += map(str, flags)
        if key:
            command += ["--api-key", *self.keys]
        self.process = subprocess.Popen(
            command, env=environment(**variables), stdout=self._log, stderr=self._log
        )
        if wait:
            self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            for process in [*self.children(), self.process]:
                process.kill()
        self.process.wait()
        self._log.close()

    def wait(self):
        """Waits until the server listens, and notes its address."""

        def announcement():
            return re.search(r"serving .* at (\S+:(\d+))", self.log)

        eventually(lambda: announcement() or self.process.poll())
        address = announcement()
        assert address, self.log
        self.url = address[1]
        self.port = int(address[2])

    @cached_property
    def client(self):
        """OpenAI's client, which is imported only by the tests that use it."""
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    @cached_property
    def anthropic(self):
        """Anthropic's client, which sends the key as `x-api-key`."""
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=self.key or "none", max_retries=0)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def children(self):
        return descendants(self.process.pid)

    def chat(self, content="Hi", **fields):
        """Returns a greedy reply to a user message's content, or to a list of messages."""
        is_conversation = isinstance(content, list) and "role" in content[0]
        messages = content if is_conversation else [dict(role="user", content=content)]
        create = self.client.chat.completions.create
        return create(model=self.model, messages=messages, **(_GREEDY | fields))

    def complete(self, prompt="Hi", **fields):
        """Returns a greedy completion."""
        return self.client.completions.create(model=self.model, prompt=prompt, **(_GREEDY | fields))

    def ask(self, path, body=None, headers=None, method=None):
        """Returns a response's status and content. `body` is bytes, or a value to send as JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        method = method or ("GET" if body is None else "POST")
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)) as connection:
            connection.request(method, path, data, self.headers if headers is None else headers)
            response = connection.getresponse()
            text = response.read().decode()
        is_json = "json" in response.getheader("content-type", "")
        return response.status, json.loads(text) if is_json else text

    def connect(self):
        """Returns a raw socket to the server."""
        return socket.create_connection(("127.0.0.1", self.port))

    def post_head(self, path, headers=None):
        """Returns the first lines of a raw POST, to which more headers can be added."""
        lines = [f"POST {path} HTTP/1.1", "Host: localhost"]
        lines += [f"{name}: {value}" for name, value in (headers or self.headers).items()]
        return "".join(f"{line}\r\n" for line in lines).encode()

    def open(self, body, then=b"", path="/v1/completions"):
        """Returns a socket that has sent a request, and buffers little of the reply."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps(body).encode()
        head = self.post_head(path) + b"Content-Length: %d\r\n\r\n" % len(data)
        connection.sendall(head + data + then)
        return connection

    def metrics(self):
        """Returns the values by name, without its prefix and with any finish reason after it."""
        _, text = self.ask("/metrics")
        values = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                name = sample.name.removeprefix("vllm:")
                reason = sample.labels.get("finished_reason")
                values[f"{name}[{reason}]" if reason else name] = sample.value
        return values

    def load(self):
        """Returns the numbers of running and waiting requests."""
        metrics = self.metrics()
        return metrics["num_requests_running"], metrics["num_requests_waiting"]

    def wait_until_idle(self):
        eventually(lambda: self.load() == (0, 0))
        assert self.metrics()["kv_cache_usage_perc"] == 0
