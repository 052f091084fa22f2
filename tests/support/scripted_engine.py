"""The HTTP side of the server on an engine that sends the tokens that a test gives it."""

import asyncio
import json
from typing import NamedTuple

from starlette.datastructures import Headers

from tests.outputs.streams import grouped_events
from turnout.config.engine import EngineConfig
from turnout.llm_engine import LLMEngine
from turnout.outputs.events import SchedulerStats
from turnout.outputs.processor import OutputProcessor
from turnout.server import ipc
from turnout.server.app import make_app
from turnout.server.downloader import Downloader
from turnout.server.engine_client import EngineClient
from turnout.server.metrics import Metrics
from turnout.server.served_model import ServedModel
from turnout.server.settings import ServerConfig
from turnout.server.watchdog import EngineWatchdog


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class ScriptedEngine:
    """Stands in for the engine's process and its channel, and sends the events of `script`."""

    def __init__(self):
        self.script = None  # takes an `AddRequest`, and returns the events of each step
        self._messages = asyncio.Queue()

    async def connect(self):
        return self

    async def receive(self):
        await asyncio.sleep(0)
        return await self._messages.get()

    def report(self, message):
        """Sends the server a message that is no step's output."""
        self._messages.put_nowait(message)

    def send(self, message):
        if isinstance(message, ipc.AddRequest):
            stats = SchedulerStats(0, 0, 0.0, 0)
            for events in self.script(message):
                self._messages.put_nowait(ipc.StepOutput.pack(events, stats, num_received=0))


class ScriptedServer:
    """The real app and engine client on a `ScriptedEngine`, called without a socket.

    `bodies` has, by path, the fields that every request starts from.
    """

    def __init__(self, model, bodies=None):
        self._bodies = bodies or {}
        self.engine = ScriptedEngine()
        self.metrics = Metrics("m")
        processor = OutputProcessor(model.reply_format)
        self._client = EngineClient(self.engine, processor, self.metrics, EngineWatchdog(600))
        self._app = make_app(model, self._client, self.metrics, Downloader(model.config))

    async def __aenter__(self):
        await self._client.connect()
        return self

    async def __aexit__(self, *_):
        pass

    async def whole(self, path, **fields):
        return json.loads(await self._post(path, fields))

    async def chunks(self, path, **fields):
        """Returns the data of a stream's events. Those that have no name must end in [DONE]."""
        body = await self._post(path, fields | dict(stream=True))
        events = body.strip().split(b"\n\n")
        if not body.startswith(b"event: "):
            assert events.pop() == b"data: [DONE]"
        return [json.loads(event.partition(b"data: ")[2]) for event in events]

    async def request(self, method, target, fields=None, headers=None):
        """Returns the `Reply` to a request for a path, which may have a query."""
        body = b"" if fields is None else json.dumps(fields).encode()
        received = asyncio.Queue()
        received.put_nowait(dict(type="http.request", body=body))
        sent = []

        async def send(message):
            sent.append(message)

        path, _, query = target.partition("?")
        raw_headers = Headers(headers or {}).raw
        scope = dict(
            type="http", method=method, path=path, headers=raw_headers, query_string=query.encode()
        )
        await self._app(scope, received.get, send)
        start, *parts = sent
        content = b"".join(part["body"] for part in parts)
        return Reply(start["status"], Headers(raw=start["headers"]), content)

    async def _post(self, path, fields):
        reply = await self.request("POST", path, self._bodies.get(path, {}) | fields)
        return reply.body

    def metric(self, name):
        labels = dict(model_name="m", engine="0")
        return self.metrics.registry.get_sample_value(f"vllm:{name}", labels)


def served_model(folder, scheduling_policy="auto", **settings):
    """Returns the `ServedModel` of a checkpoint, under the name "m"."""
    config = EngineConfig.from_arguments(folder, trial=False, kv_cache_memory_bytes=8 << 20)
    llm_engine = LLMEngine(config)
    ready = ipc.Ready(
        llm_engine.prompts, llm_engine.validator, sampling_defaults={}, plan={}, host_memory=1 << 30
    )
    ready = ready._replace(scheduling_policy=scheduling_policy)
    return ServedModel(ServerConfig(served_model_name=["m"], **settings), ready)


def recite(tokens, group_size):
    """Returns a script that sends these tokens, `group_size()` of them in each step."""

    def script(request):
        events = grouped_events(request.request_id, tokens, "stop", group_size)
        return [[event] for event in events]

    return script
