"""Video and audio in real containers. Every host here is a mock on this machine."""

import asyncio
import base64
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openai
import pytest
from PIL import Image

pytest.importorskip("av")

from tests.support.containers import audio_bytes, numbered_frames, tone, video_bytes
from tests.support.engines import PICTURES, greedy, logprobs_of, small_llm
from tests.support.processes import environment
from tests.support.servers import Server, eventually
from turnout.errors import InputError
from turnout.multimodal.video_decode import VideoFile
from turnout.server.capacity import Capacity
from turnout.server.media_pool import MAX_THREADS, MediaPool
from turnout.server.metrics import Metrics
from turnout.server.middleware import RequestMiddleware
from turnout.server.request_log import RequestLogMiddleware
from turnout.server.settings import ServerConfig

QUESTION = dict(type="text", text="What is it?")
WITH_SOUND = dict(use_audio_in_video=True)
# Python imports this as it starts. Whoever reads the frames of held.mp4 waits until it is deleted.
# The memory budget is 64 MiB, whatever the host has.
GATE = """
import sys, time
import tests.support.child_site.sitecustomize  # which this file hides
if "serve" in sys.orig_argv:
    from turnout.multimodal.video_decode import VideoFile
    def frames(self, indices, frames=VideoFile.frames):
        if getattr(self.source, "name", "") == "held.mp4":
            print("a decoder waits", file=sys.stderr, flush=True)
            while self.source.exists():
                time.sleep(0.01)
        return frames(self, indices)
    VideoFile.frames = frames
    from turnout.server.capacity import Capacity
    def start(self, max_completions, max_bytes, start=Capacity.__init__):
        start(self, max_completions, 64 << 20)
    Capacity.__init__ = start
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    frames = numbered_frames(30, 56, 84)
    sound = tone(300, 1, 22050)
    contents = {
        "clip.mp4": video_bytes(frames, sound=tone(440, 3, 44100)),
        "silent.webm": video_bytes(frames[::-1], "webm"),
        "large.mp4": video_bytes(numbered_frames(4, 512, 512)),
        "tone.wav": audio_bytes(sound, 22050),
        "tone.mp3": audio_bytes(sound, 22050, "mp3"),
        "page.html": b"<html>Sign in</html>",
    }
    contents |= {
        f"cut {name}": contents[name][: len(contents[name]) // 2]
        for name in ("clip.mp4", "tone.wav")
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    PICTURES[0].save(folder / "picture.png")
    for number in range(4):
        Image.fromarray(frames[number + 1]).save(folder / f"{number}.jpg")
    return folder


@pytest.fixture(scope="module")
def site(files):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=files)
    ) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def gated(files, tmp_path_factory):
    """Starts a server that has the gate."""
    folder = tmp_path_factory.mktemp("gate")
    (folder / "sitecustomize.py").write_text(GATE)
    flags = ["--enforce-eager", "--allowed-local-media-path", files]
    path = f"{folder}:{environment()['PYTHONPATH']}"
    return lambda model, *more: Server(model, *flags, *more, PYTHONPATH=path)


@pytest.fixture(scope="module")
def omni(tiny, gated):
    flags = """
        --limit-mm-per-prompt.video 2 --limit-mm-per-prompt.audio 3
        --media-io-kwargs.video.num_frames 4 --mm-processor-kwargs.max_pixels 12544
        --max-request-video-pixels 1m --allowed-media-domains 127.0.0.1
    """
    with gated(tiny("qwen2_5_omni"), *flags.split()) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def offline(tiny):
    settings = dict(
        media_io_kwargs=dict(video=dict(num_frames=4)), mm_processor_kwargs=dict(max_pixels=12544)
    )
    return small_llm(tiny("qwen2_5_omni"), enforce_eager=True, **settings)


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


def by_url(kind, url):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def inline(kind, path):
    return by_url(kind, f"data:{kind}/{path.suffix[1:]};base64,{encoded(path)}")


def assert_as_offline(omni, offline, parts, items, **options):
    """Checks the reply to `parts`, which hold `items`, and returns the prompt's length."""
    messages = [
        dict(role="user", content=[*({"type": kind, kind: item} for kind, item in items), QUESTION])
    ]
    (expected,) = offline.chat(messages, greedy(6), mm_processor_kwargs=options)
    fields = dict(ignore_eos=True, return_token_ids=True, mm_processor_kwargs=options)
    reply = omni.chat([*parts, QUESTION], max_tokens=6, logprobs=True, extra_body=fields)
    (choice,) = reply.choices
    assert reply.prompt_token_ids == expected.prompt_token_ids
    assert choice.token_ids == expected.outputs[0].token_ids
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert logprobs == pytest.approx(logprobs_of(expected.outputs[0]), abs=1e-3)
    body = dict(
        messages=[dict(role="user", content=[*parts, QUESTION])], mm_processor_kwargs=options
    )
    assert omni.ask("/tokenize", body)[1]["tokens"] == expected.prompt_token_ids
    return reply.usage.prompt_tokens


@pytest.mark.parametrize(
    ("kind", "name"),
    [("video", "clip.mp4"), ("video", "silent.webm"), ("audio", "tone.wav"), ("audio", "tone.mp3")],
)
def test_each_way_to_send_a_file_gives_the_offline_reply(omni, offline, files, site, kind, name):
    path = files / name
    parts = [
        inline(kind, path),
        by_url(kind, path.as_uri()),
        by_url(kind, f"{site}/{name}") | dict(uuid="same"),
    ]
    if kind == "audio":
        parts.append(
            dict(type="input_audio", input_audio=dict(data=encoded(path), format=path.suffix[1:]))
        )
    for part in parts:
        assert_as_offline(omni, offline, [part], [(kind, path)])


def test_a_video_can_be_a_list_of_jpeg_frames(omni, offline, files):
    paths = sorted(files.glob("*.jpg"))
    part = by_url("video", "data:video/jpeg;base64," + ",".join(map(encoded, paths)))
    assert_as_offline(omni, offline, [part], [("video", paths)])


def test_kinds_mix_and_a_videos_sound_is_heard_when_asked_for(omni, offline, files):
    items = [
        ("audio", files / "tone.mp3"),
        ("video", files / "clip.mp4"),
        ("image", files / "picture.png"),
    ]
    parts = [inline(*item) for item in items]
    without_sound = assert_as_offline(omni, offline, parts, items)
    with_sound = assert_as_offline(omni, offline, parts, items, **WITH_SOUND)
    assert with_sound - without_sound == 3 * 25 + 2  # with the sound's two marks


@pytest.mark.parametrize(
    ("items", "fields", "cause"),
    [
        ([("video", "clip.mp4")] * 3, {}, "3 videos, but limit_mm_per_prompt allows 2"),
        ([("audio", "tone.wav")] * 4, {}, "4 audio clips, but limit_mm_per_prompt allows 3"),
        (
            [("audio", "tone.wav")] * 3 + [("video", "clip.mp4")],
            dict(mm_processor_kwargs=WITH_SOUND),
            "4 audio clips",
        ),
        (
            [("video", "large.mp4")],
            {},
            "1,048,576 pixels decoded, but max_request_video_pixels is 1,000,000",
        ),
        (
            [("video", "clip.mp4")],
            dict(mm_processor_kwargs=dict(num_frames=6)),
            "num_frames is 6, but max_frames is 4",
        ),
        (
            [("video", "clip.mp4")],
            dict(mm_processor_kwargs=dict(fps=5)),
            "15 frames at an fps of 5, but the engine's",
        ),
        (
            [("audio", "tone.wav")],
            dict(truncate_prompt_tokens=5),
            "cannot cut a prompt that has images, video or",
        ),
    ],
)
def test_a_request_past_a_limit_is_refused(omni, files, items, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        omni.chat([inline(kind, files / name) for kind, name in items], extra_body=fields)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (dict(type="video_url", uuid="seen before"), "a part of type video_url needs this field"),
        (dict(type="input_audio", input_audio=dict(data="?!", format="wav")), "invalid base64"),
        (by_url("video", "data:video/jpeg;base64,AAAA,AAAA"), "cannot use frame 1 of video 1"),
        (by_url("audio", "file:///tone.wav"), "outside allowed_local_media_path"),
    ],
)
def test_a_malformed_part_is_refused(omni, part, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        omni.chat([part])


def test_a_model_refuses_the_kinds_that_it_lacks_or_has_switched_off(server, files):
    with pytest.raises(
        openai.BadRequestError, match="takes only text, images and videos, but the prompt has audio"
    ):
        server.chat([inline("audio", files / "tone.wav")])
    with pytest.raises(openai.BadRequestError, match="limit_mm_per_prompt switches videos off"):
        server.chat([inline("video", files / "clip.mp4")])


def test_the_log_tells_of_a_sound_track_that_is_not_heard(omni, files):
    line = "video 1 has sound, which the model hears only with use_audio_in_video"
    before = omni.log.count(line)
    omni.chat([inline("video", files / "clip.mp4")], max_tokens=1)
    assert eventually(lambda: omni.log.count(line) == before + 1)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize"])
def test_an_image_that_could_never_be_decoded_within_the_budget_is_refused(omni, tmp_path, route):
    path = tmp_path / "huge.png"
    Image.new("1", (4000, 4000)).save(path)
    status, reply = omni.ask(
        route, dict(messages=[dict(role="user", content=[inline("image", path)])])
    )
    assert status == 413
    assert "MiB, but the limit is 64 MiB of requests, media and tokens" in reply["error"]["message"]


def test_images_that_fit_the_budget_only_one_at_a_time_all_succeed(omni, tmp_path):
    path = tmp_path / "large.png"
    Image.new("1", (2200, 2200)).save(path)
    with ThreadPoolExecutor(10) as pool:
        requests = [
            pool.submit(omni.chat, [inline("image", path)], max_tokens=1) for _ in range(10)
        ]
    assert [request.result().usage.completion_tokens for request in requests] == [1] * 10


def streamed(omni):
    return omni.complete(max_tokens=100, stream=True, extra_body=dict(ignore_eos=True))


def text_of(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


def test_a_bad_file_fails_only_its_own_request(omni, files):
    cases = [
        ("video", "cut clip.mp4", "it is cut short"),
        ("audio", "cut tone.wav", "it is cut short"),
        ("video", "tone.mp3", "it is audio, with no video"),
        ("video", "picture.png", "it is an image"),
        ("video", "page.html", "it is text"),
        ("audio", "silent.webm", "it is a video with no sound"),
        ("image", "clip.mp4", "it is damaged, or is none of JPEG"),
    ]
    expected = text_of(streamed(omni))
    (engine,) = omni.children()
    engine.suspend()  # so that the stream is surely open
    try:
        beside = streamed(omni)
        for kind, name, cause in cases:
            with pytest.raises(openai.BadRequestError, match=f"cannot use {kind} 1: {cause}"):
                omni.chat([inline(kind, files / name)], stream=True)
    finally:
        engine.resume()
    assert text_of(beside) == expected
    omni.wait_until_idle()


@contextmanager
def held_videos(server, files):
    """Yields requests that occupy every video thread until the block is left."""
    held = files / "held.mp4"
    held.write_bytes((files / "clip.mp4").read_bytes())
    count = MAX_THREADS["video"]
    before = server.log.count("a decoder waits")
    with ThreadPoolExecutor(count) as pool:
        try:
            requests = [
                pool.submit(server.chat, [by_url("video", held.as_uri())]) for _ in range(count)
            ]
            eventually(lambda: server.log.count("a decoder waits") == before + count)
            yield requests
        finally:
            held.unlink()


def test_slow_videos_hold_up_nothing_else(omni, files):
    expected = text_of(streamed(omni))
    with held_videos(omni, files) as videos:
        assert text_of(streamed(omni)) == expected
        for part in (
            QUESTION,
            inline("image", files / "picture.png"),
            inline("audio", files / "tone.wav"),
        ):
            assert omni.chat([part], max_tokens=1).usage.completion_tokens == 1
        assert not any(video.done() for video in videos)
    assert all("there is no such file" in video.exception().message for video in videos)


def test_a_second_signal_does_not_wait_for_a_decoder(tiny, gated, files):
    with gated(tiny("qwen3_vl")) as server, held_videos(server, files) as videos:
        server.process.terminate()
        eventually(lambda: "a second signal" in server.log)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert all("the server is shutting down" in video.exception().message for video in videos)
        assert "Traceback" not in server.log


def test_a_client_that_leaves_counts_against_the_pool_until_its_thread_ends():
    async def run():
        pool = MediaPool()
        gate = threading.Event()
        started = []

        def ask(number):
            return asyncio.create_task(
                pool.run(["video"], lambda: started.append(number) or gate.wait())
            )

        *leaving, staying = map(ask, range(MAX_THREADS["video"] + 2))
        await asyncio.to_thread(eventually, lambda: len(started) == MAX_THREADS["video"])
        for task in leaving:
            task.cancel()
        await asyncio.wait(leaving)
        assert await pool.run(["image"], lambda: len(started)) == MAX_THREADS["video"]
        gate.set()
        assert await staying
        assert sorted(started) == [*range(MAX_THREADS["video"]), MAX_THREADS["video"] + 1]

    asyncio.run(run())


def test_decoding_stops_when_the_client_leaves(files):
    video = VideoFile(files / "clip.mp4", "video 1")
    gate = threading.Barrier(2, timeout=200)
    outcome = []

    def build():
        frames = video.frames(range(video.count))
        next(frames)
        gate.wait()
        gate.wait()
        try:
            outcome.append(len(list(frames)))
        except ValueError as error:
            outcome.append(error)

    async def leave():
        task = asyncio.create_task(MediaPool().run(["video"], build))
        await asyncio.to_thread(gate.wait)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(leave())
    gate.wait()
    assert "its request has ended" in str(eventually(lambda: outcome)[0])


def test_a_refused_requests_frames_are_freed_without_a_collection():
    held = []
    sent = []
    messages = [dict(type="http.request", body=b"")]

    def build():
        frames = np.zeros(1)
        held.append(weakref.ref(frames))
        raise InputError("it is damaged")

    async def receive():
        return messages.pop() if messages else await asyncio.Event().wait()

    async def send(message):
        sent.append(message)

    config = ServerConfig(served_model_name=["m"])
    middleware = RequestMiddleware(
        lambda *_: MediaPool().run(["video"], build), config, Capacity(1, 1), public_routes=()
    )
    middleware = RequestLogMiddleware(middleware, Metrics("m"), access_log=False, unlogged_paths=())
    gc.disable()
    try:
        asyncio.run(
            middleware(dict(type="http", method="POST", path="/", headers=[]), receive, send)
        )
        assert sent[0]["status"] == 400
        assert eventually(lambda: held[0]() is None, 20)
    finally:
        gc.enable()
