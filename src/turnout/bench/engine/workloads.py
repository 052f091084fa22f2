"""The standard workloads as plain data: their calls, and how the seconds of those become a figure."""

import random
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

SIZES = ("standard", "small")
NAMES = ("decode", "decode-batch", "prefill", "image", "image-batch", "mixed")
CACHE_BYTES = 48 << 30
_WARM_UP_TOKENS = 8


class Call(NamedTuple):
    """One call of `generate`. Its requests arrive at once, and none ends early."""

    prompts: Sequence[int]  # the tokens of each, beside those of its image
    replies: Sequence[int]
    image: tuple[int, int] | None = None  # the width and height of one in each prompt

    @classmethod
    def alike(
        cls, count: int, prompt: int, reply: int, image: tuple[int, int] | None = None
    ) -> "Call":
        return cls([prompt] * count, [reply] * count, image)


class Step(NamedTuple):
    sequences: int
    tokens: int  # that each has by the step's end
    decodes: bool  # it computes only the last of them


class Workload(NamedTuple):
    title: str
    unit: str
    calls: list[Call]
    samples: Callable[
        [Sequence[float]], list[float]
    ]  # from the seconds of each call. The figure is their median.
    step: Step | None = None  # what the figure is the time of, if that is one step of the decoder


def workloads(size: str) -> dict[str, Workload]:
    """By name, in the order that they run. The small ones take a CPU about a minute for a small model."""
    if size == "small":
        text = [decode(1, 32, 32), decode(16, 32, 32), prefill(256)]
        rest = [image((256, 192), warm_up=1), image_batch((256, 192), 8, 16), mixed(16, 16, 64)]
    else:
        text = [decode(1, 128, 256), decode(64, 512, 256), prefill(4096)]
        rest = [
            image((1024, 768), warm_up=16),
            image_batch((1024, 768), 200, 121),
            mixed(256, 100, 1024),
        ]
    return dict(zip(NAMES, text + rest, strict=True))


def usual_names(vision: bool) -> list[str]:
    return [*NAMES[:3], *(["image", "image-batch"] if vision else ["mixed"])]


def standard_settings(vision: bool) -> dict[str, Any]:
    """Arguments of `LLM`, which vLLM's takes too."""
    media = dict(
        limit_mm_per_prompt={"image": 1, "video": 0}, mm_processor_kwargs={"max_pixels": 1 << 20}
    )
    return dict(
        load_format="dummy",
        dtype="bfloat16",
        max_model_len=8192,
        enable_prefix_caching=False,
        max_num_seqs=64 if vision else 256,
        kv_cache_memory_bytes=CACHE_BYTES,
        **(media if vision else {}),
    )


def decode(batch: int, prompt: int, steps: int) -> Workload:
    """Calls that end at the first token give the time of everything but the steps."""
    return Workload(
        f"Decode, batch {batch}",
        "ms/step",
        _repeated(batch, prompt, steps + 1, runs=3) + _repeated(batch, prompt, 1, runs=3),
        lambda seconds: [(each - median(seconds[5:])) / steps * 1e3 for each in seconds[1:4]],
        Step(batch, prompt + steps // 2, decodes=True),
    )


def prefill(prompt: int) -> Workload:
    calls = _repeated(1, prompt, 1, runs=5)
    return Workload(
        f"Prefill of {prompt:,} tokens", "ms", calls, _later_ms, Step(1, prompt, decodes=False)
    )


def mixed(count: int, shortest: int, longest: int) -> Workload:
    lengths = random.Random(0)
    prompts, replies = (
        [lengths.randint(shortest, longest) for _ in range(count)] for _ in range(2)
    )
    title = f"{count:,} mixed requests"
    return Workload(
        title, "tokens/s", [Call(prompts, replies)], lambda seconds: [sum(replies) / seconds[0]]
    )


def image(size: tuple[int, int], warm_up: int) -> Workload:
    calls = [Call.alike(warm_up, 77, _WARM_UP_TOKENS, size), *[Call.alike(1, 77, 1, size)] * 7]
    return Workload("One {}×{} image to the first token".format(*size), "ms", calls, _later_ms)


def image_batch(size: tuple[int, int], count: int, reply: int) -> Workload:
    calls = [Call.alike(count, 77, reply, size)]
    return Workload(
        f"{count} image requests", "requests/s", calls, lambda seconds: [count / seconds[0]]
    )


def _repeated(batch: int, prompt: int, reply: int, runs: int) -> list[Call]:
    """After one that warms up."""
    return [
        Call.alike(batch, prompt, min(reply, _WARM_UP_TOKENS)),
        *[Call.alike(batch, prompt, reply)] * runs,
    ]


def _later_ms(seconds: Sequence[float]) -> list[float]:
    return [each * 1e3 for each in seconds[1:]]
