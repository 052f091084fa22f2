"""Real video and audio files, made with PyAV."""

import io
from fractions import Fraction

import av
import numpy as np

# By extension: FFmpeg's muxer, the video codec and the audio codec.
_KINDS = {
    "mp4": ("mp4", "libx264", "aac"),
    "mov": ("mov", "libx264", "pcm_s16le"),
    "webm": ("webm", "libvpx-vp9", "libopus"),
    "mkv": ("matroska", "libx264", "flac"),
    "gif": ("gif", "gif", None),
    "avi": ("avi", "mpeg4", "pcm_s16le"),
    "ts": ("mpegts", "libx264", "aac"),
    "flv": ("flv", "libx264", "aac"),
    "wav": ("wav", None, "pcm_s16le"),
    "aiff": ("aiff", None, "pcm_s16be"),
    "mp3": ("mp3", None, "libmp3lame"),
    "flac": ("flac", None, "flac"),
    "m4a": ("ipod", None, "aac"),
    "aac": ("adts", None, "aac"),
    "ogg": ("ogg", None, "libopus"),
}
_CODEC_OPTIONS = {
    "libx264": {"crf": "10", "preset": "veryfast"},
    "libx265": {"crf": "10", "preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"crf": "10", "b": "0", "deadline": "realtime", "cpu-used": "8"},
    "mpeg4": {"qmax": "2"},
}


def tone(hertz, seconds, rate, level=0.5):
    return (level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(
        np.float32
    )


def numbered_frames(count, height=32, width=64):
    """Returns frames that show their numbers in eight stripes, which survive any codec."""
    bits = np.arange(count)[:, None] >> (np.arange(width) * 8 // width) & 1
    return np.broadcast_to(
        (bits * 255).astype(np.uint8)[:, None, :, None], (count, height, width, 3)
    ).copy()


def number_of(image):
    row = np.asarray(image.convert("L"))[image.height // 2]
    return sum(1 << bit for bit in range(8) if row[(2 * bit + 1) * image.width // 16] > 127)


def video_bytes(
    frames,
    container="mp4",
    fps=10,
    times=None,
    rotation=0,
    sound=None,
    sound_rate=44100,
    *,
    mirrored=False,
    sound_start=0.0,
    codec=None,
    codec_options=None,
    options=None,
    streamed=False,
    **settings,
):
    """Returns a video file.

    `frames` is uint8 [T, H, W, 3 or 4], and `times` their seconds. A player turns them left by
    `rotation`. `options` go to the muxer, and `settings` are attributes of the encoder, such as
    `pix_fmt` and `colorspace`.
    """
    muxer, default_codec, sound_codec = _KINDS[container]
    codec = codec or default_codec
    fps = Fraction(fps).limit_denominator(1001)
    tick = 1 / fps if times is None else Fraction(1, 1000)
    stamps = range(len(frames)) if times is None else [round(time * 1000) for time in times]
    file = _Pipe() if streamed else io.BytesIO()
    with av.open(file, "w", muxer, container_options=options) as output:
        stream = output.add_stream(
            codec, fps, options=_CODEC_OPTIONS.get(codec, {}) | (codec_options or {})
        )
        encoder = stream.codec_context
        (height, width) = frames[0].shape[:2]
        pixels = "rgb8" if codec == "gif" else "yuv420p"
        for key, value in (
            dict(width=width, height=height, pix_fmt=pixels, time_base=tick) | settings
        ).items():
            setattr(encoder, key, value)
        encoder.thread_count = 1
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        packets = (
            []
            if sound is None
            else _sound_packets(output, sound_codec, sound, sound_rate, sound_start)
        )
        matrix = {1: "ITU709", 9: "BT2020"}.get(settings.get("colorspace"), "ITU601")
        colors = (
            {}
            if codec == "gif"
            else dict(dst_colorspace=matrix, dst_color_range=settings.get("color_range", 1))
        )
        for stamp, array in zip(stamps, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(array), "rgba" if array.shape[2] == 4 else "rgb24"
            )
            frame = frame.reformat(format=encoder.pix_fmt, threads=1, **colors)
            frame.pts = stamp
            frame.time_base = tick
            packets += stream.encode(frame)
        packets += stream.encode(None)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def audio_bytes(
    samples,
    rate,
    container="wav",
    *,
    codec=None,
    cover=None,
    tags=None,
    options=None,
    streamed=False,
):
    """Returns an audio file.

    `samples` is float [samples] or [channels, samples]. `cover` is a uint8 [H, W, 3] image.
    """
    muxer, _, default_codec = _KINDS[container]
    # PyAV takes this muxer to have no place for a picture.
    if muxer == "ipod" and cover is not None:
        muxer = "mp4"
        options = {"brand": "M4A "} | (options or {})
    file = _Pipe() if streamed else io.BytesIO()
    with av.open(file, "w", muxer, container_options=options) as output:
        output.metadata.update(tags or {})
        packets = _sound_packets(output, codec or default_codec, samples, rate, 0)
        if cover is not None:
            picture = output.add_stream("png")
            encoder = picture.codec_context
            encoder.height, encoder.width, encoder.pix_fmt = *cover.shape[:2], "rgb24"
            picture.disposition = av.stream.Disposition.attached_pic
            packets = (
                picture.encode(av.VideoFrame.from_ndarray(cover, "rgb24"))
                + picture.encode(None)
                + packets
            )
        output.mux(packets)
    return file.getvalue()


def _sound_packets(output, codec, samples, rate, start):
    channels = np.ascontiguousarray(np.atleast_2d(samples), dtype=np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(channels)]
    stream = output.add_stream(codec, 48000 if codec == "libopus" else rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
    frame.sample_rate = rate
    frame.time_base = Fraction(1, rate)
    frame.pts = round(start * rate)
    if codec.startswith("pcm"):  # which would otherwise be one packet
        frames = av.AudioResampler("fltp", layout, rate, frame_size=1024)
        return [
            p
            for part in frames.resample(frame) + frames.resample(None)
            for p in stream.encode(part)
        ]
    return stream.encode(frame) + stream.encode(None)


class _Pipe:
    """A muxer cannot go back in this to fill in sizes, as when a recorder streams."""

    def __init__(self):
        file = io.BytesIO()
        self.write = file.write
        self.getvalue = file.getvalue
