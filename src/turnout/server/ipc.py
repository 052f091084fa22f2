"""What the HTTP process and the engine's process say to each other: pickles, over a private pair of sockets."""

import asyncio
import itertools
import pickle
import socket
import struct
from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from turnout.config.engine import EngineConfig
from turnout.config.sampling import SamplingParams
from turnout.engine.admission import Admission
from turnout.outputs.events import TokenEvent
from turnout.outputs.parse_options import ParseOptions
from turnout.prompts.builder import PromptBuilder
from turnout.prompts.prompt import Prompt

HEARTBEAT_SECONDS = 0.5
_HEADER = struct.Struct("QQ")  # the bytes of the arrays, and of the pickle after them
flatten = attrgetter(
    *(each.name for each in fields(TokenEvent))
)  # a tuple pickles ten times as fast as the event


class Start(NamedTuple):
    config: EngineConfig
    log_level: int


class EngineRequest(NamedTuple):
    """One prompt, checked and ready for the engine."""

    prompt: Prompt
    params: SamplingParams
    reading: ParseOptions
    constrained: bool  # by a grammar


class Add(NamedTuple):
    request_id: str
    job: EngineRequest


class Abort(NamedTuple):
    request_id: str
    completion: int


class Progress(NamedTuple):
    phase: str
    done: float


class Log(NamedTuple):
    level: int
    message: str


class Ready(NamedTuple):
    """All that it takes to check a request without the engine."""

    prompts: PromptBuilder
    admission: Admission
    sampling_defaults: dict[str, Any]
    plan: dict[str, Any]
    host_memory: int  # bytes


class Report(NamedTuple):
    """Of one step."""

    events: list[tuple[Any, ...]]
    running: int
    waiting: int
    cache_usage: float
    preemptions: int  # since the last report
    received: int  # completions that the engine has taken or refused, in all


class Refused(NamedTuple):
    request_id: str
    reason: str


class RequestFailed(NamedTuple):
    """A fault of Turnout's own has ended one request, and has been logged."""

    request_id: str
    error_name: str


class Terminated(NamedTuple):
    """The engine's process, or one of its ranks, got SIGTERM. It works on, so that the server can drain."""

    who: str


class Heartbeat(NamedTuple):
    """Sent by a thread of the engine's process at a steady pace, whatever the engine is doing."""

    busy: bool = False  # the engine has work
    progress: int = 0  # steps and kernel calls so far
    cpu_seconds: float = 0.0  # that the process has used
    allowed_cpu_seconds: float = 0.0  # that the kernel which is running may rightly use


class Quit(NamedTuple):
    """The server is done, which the other ranks must not take for a death."""


class Failed(NamedTuple):
    reason: str


def encode(message: object) -> bytes:
    return b"".join(encode_in_parts(message))


def encode_in_parts(message: object) -> list[bytes | memoryview]:
    """Arrays go beside the pickle as they are: copying a video's frames would hold up every stream."""
    arrays: list[pickle.PickleBuffer] = []
    inner = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append)
    views = [array.raw() for array in arrays]
    sizes = [len(view) for view in views]
    body = pickle.dumps((inner, sizes), pickle.HIGHEST_PROTOCOL)
    return [_HEADER.pack(sum(sizes), len(body)), *views, body]


def receive(channel: socket.socket) -> Any:
    """Raises EOFError once the other process has gone."""
    arrays, body = _HEADER.unpack(_read(channel, _HEADER.size))
    return _decode(_read(channel, arrays + body), arrays)


async def receive_async(reader: asyncio.StreamReader) -> Any:
    arrays, body = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    return _decode(memoryview(await reader.readexactly(arrays + body)), arrays)


def _decode(data: memoryview, arrays: int) -> Any:
    inner, sizes = pickle.loads(data[arrays:])
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return pickle.loads(inner, buffers=[data[start:stop] for start, stop in edges])


def _read(channel: socket.socket, size: int) -> memoryview:
    data, done = np.empty(size, np.uint8).data, 0
    while done < size:
        # In one call where it can be, since each return takes the interpreter's lock from the engine's thread.
        if not (count := channel.recv_into(data[done:], size - done, socket.MSG_WAITALL)):
            raise EOFError
        done += count
    return data
