"""Decoding reserves its memory first, waits its turn, and gives it back."""

import io
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image, ImageFile

from tests.support.containers import audio_bytes, numbered_frames, tone, video_bytes
from tests.support.servers import eventually
from turnout.multimodal import audio, colors, video_decode
from turnout.multimodal.image import ImageSource
from turnout.multimodal.items import MediaItem, Placeholder
from turnout.multimodal.memory import (
    BudgetFullError,
    MemoryAccount,
    MemoryBudget,
    OverBudgetError,
    memory_account,
    reserve_memory,
)
from turnout.multimodal.processor import built_on_threads
from turnout.prompts.prompt import Prompt

MIB = 1 << 20


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@contextmanager
def memory_budget(limit):
    budget = MemoryBudget(limit, "the test's")
    token = memory_account.set(MemoryAccount(budget))
    try:
        yield budget
    finally:
        memory_account.reset(token)


def record_held_bytes(monkeypatch, budget, owner, name):
    """Returns a list that gets the budget's held bytes at each call of a function."""
    seen = []
    function = getattr(owner, name)

    def watched(*arguments, **options):
        seen.append(budget.held)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, watched)
    return seen


class DecodingThread:
    """A thread that reserves bytes, and holds them until it is finished."""

    def __init__(self, budget, size, body=0):
        self.started = threading.Event()
        self._finish = threading.Event()
        self.account = MemoryAccount(budget)
        assert budget.try_acquire(body)
        self.account.held = body
        self._size = size

    def arrive(self):
        budget = self.account.budget
        self.result = ThreadPoolExecutor(1).submit(self._run)
        eventually(
            lambda: self.result.done() or self.account in [r.account for r in budget._reservations],
            20,
        )
        with budget._condition:  # which a thread that may start holds until it has its bytes
            return self

    def finish(self):
        assert self.started.wait(20)
        self._finish.set()
        self.result.result(20)

    def _run(self):
        with self.account.reserve(self._size, 0):
            self.started.set()
            assert self._finish.wait(60)


@pytest.fixture(scope="module")
def omni(make_builder):
    return make_builder(family="qwen2_5_omni")


# With the peak bytes a pixel that decoding and converting were measured to take.
@pytest.mark.parametrize(
    ("mode", "format", "options", "measured"),
    [
        ("1", "PNG", {}, 5),
        ("I;16", "PNG", {}, 6),
        ("RGBA", "PNG", {}, 8),
        ("P", "GIF", {}, 6),
        ("RGB", "BMP", {}, 4),
        ("RGB", "JPEG", {}, 4),
        ("CMYK", "JPEG", dict(progressive=True), 12),
        ("RGB", "TIFF", dict(compression="tiff_lzw"), 10),
        ("RGB", "WEBP", dict(method=0), 16),
        ("RGBA", "AVIF", dict(speed=10), 14),
        ("RGBA", "JPEG2000", {}, 24),
    ],
)
def test_an_image_is_charged_before_it_is_loaded(
    omni, monkeypatch, mode, format, options, measured
):
    data = saved(Image.new(mode, (800, 600)), format, **options)
    with memory_budget(100 * MIB) as budget:
        seen = record_held_bytes(monkeypatch, budget, ImageSource, "decode")
        omni.raw("a", [("image", data)])
    assert len(seen) == 1 and seen[0] >= measured * 800 * 600
    assert budget.held == 0


def test_an_image_that_could_never_fit_is_refused_from_its_header(omni, monkeypatch):
    data = saved(Image.new("1", (4000, 4000)), "PNG")
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with (
        memory_budget(64 * MIB),
        pytest.raises(OverBudgetError, match=r"takes \d+ MiB, but the limit is the test's"),
    ):
        omni.raw("a", [("image", data)])


def test_a_prompt_s_images_are_decoded_one_at_a_time(omni):
    images = [("image", saved(Image.new("L", (1000, 1000), level), "PNG")) for level in range(6)]
    with memory_budget(16 * MIB):
        assert len(omni.raw("a", images).placeholders) == 6


@pytest.mark.parametrize("container", ["mp4", "flv", "gif"])
def test_a_video_s_first_frame_and_the_rest_are_charged(omni, monkeypatch, container):
    data = video_bytes(numbered_frames(12, 480, 640), container, fps=2)
    with memory_budget(100 * MIB) as budget:
        first = record_held_bytes(monkeypatch, budget, video_decode, "_decode_alone")
        rest = record_held_bytes(monkeypatch, budget, video_decode, "_to_image")
        omni.raw("a", [("video", data)])
    assert first[-1] > 3 * 480 * 640
    assert len(rest) == 12 and min(rest) > 10 * 4 * 480 * 640
    assert budget.held == 0


def test_frames_that_outgrow_the_first_are_charged_as_they_do(omni):
    small = video_bytes(numbered_frames(2), "ts", fps=2)
    with memory_budget(50 * MIB) as budget:
        omni.raw("a", [("video", small + video_bytes(numbered_frames(2, 64, 128), "ts", fps=2))])
        with pytest.raises(OverBudgetError):
            omni.raw(
                "a", [("video", small + video_bytes(numbered_frames(2, 720, 1280), "ts", fps=2))]
            )
    assert budget.held == 0


def test_a_list_of_frames_is_charged_for_its_largest(omni, monkeypatch):
    frames = [saved(Image.new("1", (side, side)), "PNG") for side in (56, 2000)]
    with memory_budget(100 * MIB) as budget:
        seen = record_held_bytes(monkeypatch, budget, ImageSource, "decode")
        omni.raw("a", [("video", frames)])
    assert min(seen) > 0 and seen[-1] > 5 * 2000 * 2000


def test_a_sound_is_charged_before_it_is_decoded(omni, monkeypatch):
    with memory_budget(100 * MIB) as budget:
        seen = record_held_bytes(monkeypatch, budget, audio, "_to_mono")
        prompt = omni.raw("a", [("audio", audio_bytes(tone(440, 20, 16000), 16000, "flac"))])
    assert min(seen) > 2 * 4 * 20 * 16000 + prompt.media_bytes
    assert budget.held == 0


def test_a_failed_decoding_frees_its_pixels_with_its_reservation(omni, monkeypatch):
    images = []

    def fail(image):
        images.append(weakref.ref(image))
        raise OSError("broken")

    monkeypatch.setattr("turnout.multimodal.image.to_srgb", fail)
    with memory_budget(MIB) as budget, pytest.raises(ValueError, match="broken") as caught:
        omni.raw("a", [("image", saved(Image.new("L", (56, 56)), "PNG"))])
    assert caught.value.__traceback__ and images[0]() is None and budget.held == 0


@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA", "CMYK", "I;16", "F"])
def test_converting_in_strips_changes_no_pixel(monkeypatch, mode):
    noise = np.random.default_rng(0).integers(0, 256, (50, 40, 4), np.uint8)
    noise[:20] = 1  # alone, these rows of floats would be taken for white
    image = Image.fromarray(noise)
    image = image.convert("L").convert(mode) if mode in ("I;16", "F") else image.convert(mode)
    whole = colors.to_srgb(image).tobytes()
    monkeypatch.setattr(colors, "_STRIP_PIXELS", 7 * 40)
    assert colors.to_srgb(image).tobytes() == whole


def test_a_decoder_waits_until_there_is_room():
    budget = MemoryBudget(100, "100")
    first = DecodingThread(budget, 90).arrive()
    second = DecodingThread(budget, 60).arrive()
    assert first.started.wait(20) and budget.held == 90
    first.finish()
    assert second.started.wait(20) and budget.held == 60
    second.finish()
    assert budget.held == 0


def test_small_decoders_pass_a_large_one_but_cannot_starve_it():
    budget = MemoryBudget(100, "100")
    running = DecodingThread(budget, 40).arrive()
    assert running.started.wait(20)
    large = DecodingThread(budget, 60).arrive()
    small = DecodingThread(budget, 10).arrive()
    assert small.started.wait(20)
    late = DecodingThread(budget, 10).arrive()
    assert budget.held == 50
    running.finish()
    assert large.started.wait(20) and budget.held == 70
    for decoder in (large, small, late):
        decoder.finish()


def test_decoders_together_leave_room_for_other_requests():
    budget = MemoryBudget(100, "100")
    decoders = [DecodingThread(budget, 25).arrive() for _ in range(4)]
    assert eventually(lambda: budget.held == 75, 20) and budget.try_acquire(25)
    budget.release(25)
    for decoder in decoders:
        decoder.finish()


def test_a_decoder_waits_for_a_request_that_generates():
    budget = MemoryBudget(100, "100")
    assert budget.try_acquire(50)
    decoder = DecodingThread(budget, 60).arrive()
    assert budget.held == 50
    budget.release(50)
    decoder.finish()


def test_of_two_requests_that_would_wait_for_each_other_one_is_refused():
    budget = MemoryBudget(100, "100")
    first = DecodingThread(budget, 60, body=30)
    second = DecodingThread(budget, 60, body=30)
    with budget.queued(first.account), budget.queued(second.account):
        assert isinstance(first.arrive().result.exception(20), BudgetFullError)
        second.arrive()
        budget.release(30)
        second.finish()


def test_many_decoders_all_finish_within_the_limit():
    budget = MemoryBudget(100, "100")
    rng = random.Random(0)

    def decode(size):
        with MemoryAccount(budget).reserve(size, 0):
            threading.Event().wait(0.001)
            return budget.held

    with ThreadPoolExecutor(8) as threads:
        seen = list(
            threads.map(decode, [rng.choice([1, 10, 40, 100]) for _ in range(200)], timeout=60)
        )
    assert max(seen) == 100 and budget.held == 0


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr("turnout.multimodal.processor.usable_cores", lambda: 8)


def test_a_call_s_threads_share_half_of_the_free_memory(eight_cores):
    together = threading.Barrier(2, timeout=20)

    def build(size):
        with reserve_memory(size):
            together.wait()
            return Prompt([memory_account.get().budget.held])

    with built_on_threads(build, [30 * MIB] * 8, free_bytes=200 * MIB) as prompts:
        assert max(prompt.token_ids[0] for prompt in prompts) == 60 * MIB
    with (
        built_on_threads(build, [101 * MIB], free_bytes=200 * MIB) as prompts,
        pytest.raises(
            ValueError, match="takes 101 MiB, but the limit is 100 MiB, half of the free memory"
        ),
    ):
        next(prompts)


def test_threads_stop_decoding_ahead_of_a_slow_prompt_once_the_memory_is_full(monkeypatch):
    monkeypatch.setattr("turnout.multimodal.processor.usable_cores", lambda: 2)
    built = []
    full = threading.Event()

    def build(number):
        if number == 0:
            assert full.wait(20)
        built.append(number)
        if len(built) == 5:
            full.set()
        return Prompt(
            [1],
            placeholders=(Placeholder(MediaItem.of("vision", np.zeros(MIB, np.uint8), 1), 0, 1),),
        )

    with (
        built_on_threads(build, range(50), free_bytes=8 * MIB) as prompts,
        pytest.raises(ValueError, match="over 4 MiB"),
    ):
        list(prompts)
    assert len(built) <= 7
