"""Seeded prompts with images, video and audio. `record.py` records transformers' results."""

import functools
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from tests.support.oracle import picture
from tests.support.tiny import PLACEHOLDERS, QWEN3_VISION

RATE = 16000
MEL = 160  # samples a mel frame; the audio tower's window is 200 frames


def width_first():
    """Returns a patch that makes Pillow scale an image's width before its height.

    From version 13 on, it may scale the height first, which rounds differently. The record must
    hold for any version.
    """
    resize = Image.Image.resize

    def in_two_passes(image, size, *arguments, **options):
        scaled_in_width = resize(image, (size[0], image.height), *arguments, **options)
        return resize(scaled_in_width, size, *arguments, **options)

    return mock.patch.object(Image.Image, "resize", in_two_passes)


def frames(count: int, height: int, width: int, seed: int = 0) -> np.ndarray:
    """Returns noise on a coarser pattern, so that the frames still differ once they are shrunk."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 192, (count, height // 8 + 1, width // 8 + 1, 3), dtype=np.uint8)
    fine = rng.integers(0, 64, (count, height, width, 3), dtype=np.uint8)
    return coarse.repeat(8, 1).repeat(8, 2)[:, :height, :width] + fine


def sound(samples: int, seed: int = 0) -> tuple[np.ndarray, int]:
    """Returns notes of a tenth of a second over noise, and their sampling rate."""
    rng = np.random.default_rng(seed)
    note_length = RATE // 10
    num_notes = samples // note_length + 1
    pitches_and_volumes = rng.uniform(low=(100, 0.05), high=(6000, 0.6), size=(num_notes, 2))
    pitch, volume = pitches_and_volumes.repeat(note_length, 0)[:samples].T
    notes = volume * np.sin(2 * np.pi * np.cumsum(pitch) / RATE)
    return (notes + rng.uniform(-0.02, 0.02, samples)).astype(np.float32), RATE


def kind_of(part: Any) -> str:
    if isinstance(part, str):
        return "text"
    if isinstance(part, Image.Image):
        return "image"
    return "audio" if isinstance(part, tuple) and part[0].ndim == 1 else "video"


class Case:
    """One user turn. A list is a video and its sound, and `options` are mm_processor_kwargs."""

    def __init__(self, *parts: Any, **options: Any) -> None:
        self.parts = parts
        self.has_sound = any(isinstance(part, list) for part in parts)
        self.options = options | (dict(use_audio_in_video=True) if self.has_sound else {})

    def prompt(self, family: str) -> dict[str, Any]:
        """Returns the prompt for `generate`, and for the oracle."""
        text = ""
        media = {}
        for part in self.parts:
            if isinstance(part, str):
                text += part
                continue
            items = part if isinstance(part, list) else [part]
            text += PLACEHOLDERS[family][kind_of(items[0])]
            for item in items:
                media.setdefault(kind_of(item), []).append(item)
        text = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        return dict(prompt=text, multi_modal_data=media, mm_processor_kwargs=self.options)

    def messages(self) -> list[dict[str, Any]]:
        """Returns the messages for `chat`, which cannot give an array of frames a sound."""
        types = [kind_of(part).replace("image", "image_pil") for part in self.parts]
        content = [{"type": kind, kind: part} for kind, part in zip(types, self.parts, strict=True)]
        return [{"role": "user", "content": content}]


@functools.cache
def media_cases(family: str) -> dict[str, Case]:
    """Returns a family's cases, by name."""
    cell = 32 if family in QWEN3_VISION else 28
    limits = dict(min_pixels=4 * cell**2, max_pixels=12 * cell**2)
    # Left alone, Omni enlarges a frame to 128 tokens.
    small = limits if family == "qwen2_5_omni" else {}
    clip = frames(47, 56, 60, 1)
    sampled = dict(do_sample_frames=True)
    chosen = (
        frames(6, 60, 56, 2),
        dict(fps=25.0, total_num_frames=190, frames_indices=[3, 20, 71, 100, 150, 189]),
    )
    steady = frames(10, 56, 84, 3)
    cases = {
        "images": Case(
            picture(40, 40, 1), "and", picture(150, 70, 2), picture(56, 84, 3), "Which?"
        ),
        "ragged windows": Case(picture(168, 280, 4), picture(500, 230, 5), "Where?"),
        "whole windows": Case(picture(112, 224, 6), "What?"),
        "odd frame count": Case(frames(5, 2 * cell, 3 * cell, 4), "How many?", **small),
        "frames enlarged": Case(frames(2, 34, 40, 5), "Who?"),
        "frames shrunk": Case(frames(4, 420, 610, 6), "Why?", **small),
        "frames of several windows": Case(frames(3, 140, 252, 17), "Say."),
        "pixel limits": Case(frames(5, 150, 260, 8), picture(200, 130, 7), "Size?", **limits),
        # These three differ only in their rate.
        "half a second a step": Case(steady, "When?", fps=4, **small),
        "two thirds of a second a step": Case(steady, "When?", fps=3, **small),
        "five seconds a step": Case(steady, "When?", fps=0.4, **small),
        # In float32, Omni's sixth step falls just short of position 10.
        "a time that rounds down": Case(frames(12, 56, 56, 13), "Quick?", fps=25, **small),
        "whole clip": Case((clip[:9], dict(fps=3.0)), "All?", **small),
        "sampled by rate": Case((clip, dict(sampled, fps=12.5)), "Some?", fps=2, **small),
        "sampled by count": Case((clip, dict(fps=10.0)), "Six?", num_frames=6, **sampled, **small),
        "sampled already": Case(chosen, "Then?", **small),
        "video, image": Case("See ", frames(4, 56, 56, 9), picture(64, 96, 8), "Same?", **small),
        "image, two videos, image": Case(
            picture(60, 60, 9),
            chosen,
            " or ",
            frames(3, 84, 56, 10),
            picture(56, 112, 10),
            "Pick.",
            fps=1,
            **small,
        ),
    }
    return cases | (_audio_cases(small) if family == "qwen2_5_omni" else {})


def _audio_cases(small: dict[str, int]) -> dict[str, Case]:
    film = frames(10, 56, 56, 11)
    image = picture(56, 84, 11)
    wide = dict(small, max_pixels=64 * 28 * 28)
    return {
        "short audio": Case(sound(11_111, 1), "Hear?"),
        "audio with a ragged tail": Case(sound(537 * MEL - 7, 2), "Words?"),
        "tails of one and two frames": Case(
            sound(200 * MEL + 1, 3), " then ", sound(402 * MEL, 4), "Ends?"
        ),
        "a whole window and a tail of three": Case(
            sound(200 * MEL, 5), sound(203 * MEL, 6), "Both?"
        ),
        "longer sound": Case([film[:6], sound(5 * RATE + 900, 7)], "Song?", **small),
        "shorter sound": Case([film, sound(RATE + 5000, 8)], "Tune?", **small),
        "sound at two thirds of a second a step": Case(
            [film, sound(3 * RATE + 99, 9)], "Beat?", fps=3, **small
        ),
        # No later token of the prompt reaches the position of the frame's last column.
        "a frame wider than its sound": Case(
            [frames(2, 28, 50 * 28, 12), sound(RATE // 4, 10)], "Far?", **wide
        ),
        "sound at five seconds a step": Case(
            [film[:6], sound(7 * RATE, 18)], "Slow?", fps=0.4, **small
        ),
        "audio, video, image": Case(
            sound(9000, 12), film[:4], "with", image, sound(7000, 13), "Mix?", **small
        ),
        "every kind, with sound": Case(
            sound(8000, 14),
            [film[:6], sound(41_000, 15)],
            image,
            " and ",
            [film[6:], sound(20_000, 16)],
            sound(6000, 17),
            "All?",
            **small,
        ),
    }
