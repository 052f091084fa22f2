"""When each frame of a video is shown and which packets it needs, found without decoding."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from turnout.errors import InputError
from turnout.multimodal.container import MAX_PACKETS, MAX_SECONDS, packets

if TYPE_CHECKING:
    from av import Packet, VideoStream
    from av.container import InputContainer

_TOO_LONG = f"it is longer than {MAX_SECONDS:,} seconds"


class Timeline:
    """Packets are numbered in the order in which they are stored, and frames in the order in which they are shown."""

    def __init__(self, container: "InputContainer", stream: "VideoStream") -> None:
        tick = float(stream.time_base or 0)
        if len(stream.index_entries) > MAX_PACKETS:
            raise InputError(f"its video has more than {MAX_PACKETS:,} frames")
        # AVI stores no times of showing, so FFmpeg's are guesses.
        self.timed = container.format.name != "avi"
        rows = np.fromiter(_rows(packets(container, stream), self.timed, tick), dtype=(np.int64, 4))
        stamps, lengths, keys, hidden = rows.T
        # A GIF's frames are painted over one another, whatever their flags say.
        self.keys = (
            np.flatnonzero(keys)
            if keys.any() and container.format.name != "gif"
            else np.zeros(1, np.int64)
        )
        # An edit list hides frames, and a stream that was joined midway starts with some that cannot be decoded.
        shown = np.flatnonzero(hidden == 0)
        shown = shown[shown >= self.keys[0]]
        if not len(shown):
            raise InputError("it has no frames")
        shown = shown[stamps[shown] >= min(stamps[self.keys[0]], stamps[shown].max())]
        self._stamps = stamps
        self._packet_of = shown[np.argsort(stamps[shown], kind="stable")]
        self.count = len(shown)
        self.frame_of = np.full(len(stamps), -1)
        self.frame_of[self._packet_of] = np.arange(self.count)
        self.start = float(stamps[self._packet_of[0]]) * tick
        times = stamps[self._packet_of] * tick - self.start
        last = float(lengths[self._packet_of[-1]]) * tick
        rate = _constant_rate(stream, times, last, tick)
        self._times = None if rate else times
        duration = float(times[-1]) + (
            last if last > 0 else float(times[-1]) / max(1, self.count - 1)
        )
        self.fps = rate or (self.count / duration if duration else 25.0)  # 25 is FFmpeg's guess too
        if self.count / self.fps > MAX_SECONDS:
            raise InputError(_TOO_LONG)

    def frames_at(self, indices: Sequence[int]) -> NDArray[np.int64]:
        """The frame on screen at each `index / fps` seconds."""
        grid = np.array(indices, dtype=np.int64)
        if len(grid) and (grid[0] < 0 or grid[-1] >= self.count or (np.diff(grid) < 0).any()):
            raise InputError(f"frame numbers must ascend, from 0 to {self.count - 1}")
        return (
            grid
            if self._times is None
            else np.searchsorted(self._times, grid / self.fps + 1e-6, "right") - 1
        )

    def runs(self, frames: NDArray[np.int64]) -> list[range]:
        """The packets that these frames need, as ascending runs that each start at a keyframe."""
        ends = self._packet_of[frames]
        keys = np.searchsorted(self.keys, ends, "right") - 1
        # A frame that is stored after a keyframe but shown before it also leans on the frames before that.
        keys -= (self._stamps[ends] < self._stamps[self.keys[keys]]) & (keys > 0)
        runs: list[range] = []
        for start, end in sorted(zip(self.keys[keys].tolist(), ends.tolist(), strict=True)):
            if runs and start <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(runs[-1].stop, end + 1))
            else:
                runs.append(range(start, end + 1))
        return runs


def _rows(
    stored: "Iterator[Packet[Any]]", timed: bool, tick: float
) -> Iterator[tuple[int, int, bool, bool]]:
    """Each packet's time and duration in ticks, whether it is a keyframe, and whether it is hidden."""
    first, latest, end, shift = None, 0, 0, 0
    for packet in stored:
        given, length = packet.pts if timed else packet.dts, packet.duration or 0
        stamp = end if given is None else given + shift
        if not packet.is_discard:
            if (
                first is not None and packet.is_keyframe and stamp < latest
            ):  # joined recordings start the clock again
                shift, stamp = shift + end - stamp, end
            if first is None or stamp >= latest:
                latest, end = stamp, stamp + length
            first = stamp if first is None else first
            if (stamp - first) * tick > MAX_SECONDS:
                raise InputError(_TOO_LONG)
        yield stamp, length, packet.is_keyframe, packet.is_discard


def _constant_rate(
    stream: "VideoStream", times: NDArray[np.float64], last: float, tick: float
) -> float | None:
    """The nominal rate, if every frame keeps to it as nearly as the file's clock can say."""
    rates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
    if times[-1]:
        rates.append(round((len(times) - 1) / float(times[-1])))
    for rate in rates:
        ntsc = round(rate * 1.001) * 1000 / 1001  # Matroska can only come near 59.94
        rate = ntsc if abs(rate - ntsc) < 1e-4 * rate else float(rate)
        if rate > 0 and last * rate < 1.5:
            error = np.abs(times - np.arange(len(times)) / rate).max()
            if error <= min(1.01 * max(tick, 0.001), 0.25 / rate):
                return rate
    return None
