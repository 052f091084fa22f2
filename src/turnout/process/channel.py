"""The connection between a parent and its child: pickled messages over a private socket pair.

A frame is a header, the raw bytes of the message's arrays, and then the pickle. The arrays travel
outside the pickle because copying a video's frames into it would hold up every stream of a server.
"""

import asyncio
import itertools
import multiprocessing.connection
import pickle
import socket
import struct
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from turnout.process.timers import SilenceTimer

_HEADER = struct.Struct("QQ")  # the size of the arrays, and the size of the pickle after them
_POLL_INTERVAL = 0.5  # seconds
_ASYNC_BUFFER_BYTES = 1 << 24


class ChannelClosed(EOFError):
    """The process at the other end has exited or closed the channel."""


class Channel:
    """One end of a connection, with blocking calls. Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._owns_socket = True
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        """Sends a message, or drops it if the other end has gone, which `receive` then reports."""
        frame = b"".join(_encode(message))
        with self._send_lock, suppress(OSError):
            self._socket.sendall(frame)

    def receive(self, timeout: float | None = None) -> Any:
        """Returns the next message.

        Raises ChannelClosed if the other end has gone, and TimeoutError after `timeout` seconds of
        silence. Time for which this process was suspended does not count.
        """
        if timeout is not None:
            self._wait_for_message(timeout)
        array_bytes, pickle_bytes = _HEADER.unpack(self._read(_HEADER.size))
        return _decode(self._read(array_bytes + pickle_bytes), array_bytes)

    def poll(self, timeout: float = 0.0) -> bool:
        """Returns whether a message or the channel's end arrives within `timeout` seconds."""
        try:
            return wait_for_any([self], timeout)
        except (ValueError, OSError):  # another thread has closed this end
            return True

    async def to_async(self) -> "AsyncChannel":
        """Hands the connection over to the running event loop. Blocking calls end here."""
        reader, writer = await asyncio.open_unix_connection(
            sock=self._socket, limit=_ASYNC_BUFFER_BYTES
        )
        # The event loop now closes the socket, which must not be done behind its back.
        self._owns_socket = False
        return AsyncChannel(reader, writer)

    def close(self) -> None:
        if self._owns_socket:
            self._socket.close()

    def _wait_for_message(self, timeout: float) -> None:
        silence = SilenceTimer(timeout)
        interval = min(_POLL_INTERVAL, timeout)
        while not self.poll(interval):
            silence.tick(interval)
            if silence.expired:
                raise TimeoutError(f"no message came for {timeout:g} s")

    def _read(self, size: int) -> memoryview:
        buffer = np.empty(size, np.uint8).data  # unlike a bytearray, it is not zeroed first
        filled = 0
        while filled < size:
            # MSG_WAITALL, because each return takes the GIL from the engine's thread.
            try:
                count = self._socket.recv_into(buffer[filled:], size - filled, socket.MSG_WAITALL)
            except OSError as error:
                raise ChannelClosed from error
            if count == 0:
                raise ChannelClosed
            filled += count
        return buffer


class AsyncChannel:
    """One end of a connection, for an asyncio event loop. `Channel.to_async` makes it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: object) -> None:
        """Queues a message without copying its arrays, or drops it if the channel has closed."""
        if not self._writer.is_closing():
            self._writer.writelines(_encode(message))

    async def receive(self) -> Any:
        """Returns the next message. Raises ChannelClosed if either end has closed."""
        try:
            header = await self._reader.readexactly(_HEADER.size)
            array_bytes, pickle_bytes = _HEADER.unpack(header)
            payload = await self._reader.readexactly(array_bytes + pickle_bytes)
        except (EOFError, OSError) as error:
            raise ChannelClosed from error
        return _decode(memoryview(payload), array_bytes)

    def close(self) -> None:
        """Closes the channel at once, and drops the messages that are still queued."""
        self._writer.transport.abort()


def wait_for_any(channels: Iterable[Channel], timeout: float) -> bool:
    """Waits until one of the channels has a message or has ended. Returns False on a timeout."""
    sockets = [channel._socket for channel in channels]
    return bool(multiprocessing.connection.wait(sockets, timeout))


def _encode(message: object) -> list[bytes | memoryview]:
    """Returns the parts of a message's frame. Those for its arrays are views, not copies."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
    arrays = [buffer.raw() for buffer in buffers]
    sizes = [len(array) for array in arrays]
    envelope = pickle.dumps((pickled, sizes), pickle.HIGHEST_PROTOCOL)
    return [_HEADER.pack(sum(sizes), len(envelope)), *arrays, envelope]


def _decode(payload: memoryview, array_bytes: int) -> Any:
    """Returns the message in a frame's payload. Its arrays are views of the payload."""
    pickled, sizes = pickle.loads(payload[array_bytes:])
    offsets = itertools.accumulate(sizes, initial=0)
    arrays = [payload[start:stop] for start, stop in itertools.pairwise(offsets)]
    return pickle.loads(pickled, buffers=arrays)
