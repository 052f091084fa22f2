"""The standard workloads as plain data: their calls, and how their times become a figure."""

import random
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any, NamedTuple

SIZES = ("standard", "small")
NAMES = ("decode", "decode-batch", "prefill", "image", "image-batch", "mixed", "decode-long")
KV_CACHE_BYTES = 48 << 30
_WARM_UP_OUTPUT_LEN = 8
_IMAGE_TEXT_LEN = 77  # tokens of text after an image


class GenerateCall(NamedTuple):
    """One call of `generate`. Its requests arrive at once, and none ends early."""

    input_lens: Sequence[int]  # of each request, beside the tokens of its image
    output_lens: Sequence[int]
    image_size: tuple[int, int] | None = None  # the width and height of one in each prompt
    cached: bool = False  # it has the prompts of the call before, which the prefix cache holds

    @classmethod
    def uniform(
        cls, count: int, input_len: int, output_len: int, image_size: tuple[int, int] | None = None
    ) -> "GenerateCall":
        """Returns a call whose requests all have the same lengths."""
        return cls([input_len] * count, [output_len] * count, image_size)


class StepShape(NamedTuple):
    """The size of one step of the decoder."""

    num_seqs: int
    seq_len: int  # of each sequence, by the step's end
    is_decode: bool  # a decode computes only the last token, and a prefill all of them


class Workload(NamedTuple):
    """Calls that are timed, and that together give one figure."""

    title: str
    unit: str
    calls: list[GenerateCall]
    # Turns the seconds of each call into samples, whose median is the figure.
    to_samples: Callable[[Sequence[float]], list[float]]
    step: StepShape | None = None  # set if the figure is the time of one step of the decoder

    @property
    def needs_prefix_caching(self) -> bool:
        return any(call.cached for call in self.calls)


def make_workloads(size: str) -> dict[str, Workload]:
    """Returns every workload by name, in the order in which they run.

    The small ones take a CPU about a minute for a small model.
    """
    if size == "small":
        return {
            "decode": decode(batch_size=1, input_len=32, num_steps=32),
            "decode-batch": decode(batch_size=16, input_len=32, num_steps=32),
            "prefill": prefill(input_len=256),
            "image": image((256, 192), warm_up_requests=1),
            "image-batch": image_batch((256, 192), count=8, output_len=16),
            "mixed": mixed(count=16, min_len=16, max_len=64),
            "decode-long": long_decode(batch_size=8, input_len=512, num_steps=32),
        }
    return {
        "decode": decode(batch_size=1, input_len=128, num_steps=256),
        "decode-batch": decode(batch_size=64, input_len=512, num_steps=256),
        "prefill": prefill(input_len=4096),
        "image": image((1024, 768), warm_up_requests=16),
        "image-batch": image_batch((1024, 768), count=200, output_len=121),
        "mixed": mixed(count=256, min_len=100, max_len=1024),
        "decode-long": long_decode(batch_size=64, input_len=4000, num_steps=128),
    }


def default_names(vision: bool) -> list[str]:
    """Returns the workloads that run when the user names none."""
    text_names = ["decode", "decode-batch", "prefill"]
    return [*text_names, "image", "image-batch"] if vision else [*text_names, "mixed"]


def standard_settings(vision: bool, workloads: Iterable[Workload] = ()) -> dict[str, Any]:
    """Returns the arguments of `LLM` for a standard run of the workloads. vLLM's takes them too."""
    settings: dict[str, Any] = {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "max_model_len": 8192,
        "enable_prefix_caching": any(workload.needs_prefix_caching for workload in workloads),
        "max_num_seqs": 64 if vision else 256,
        "kv_cache_memory_bytes": KV_CACHE_BYTES,
    }
    if vision:
        settings["limit_mm_per_prompt"] = {"image": 1, "video": 0}
        settings["mm_processor_kwargs"] = {"max_pixels": 1 << 20}
    return settings


def decode(batch_size: int, input_len: int, num_steps: int) -> Workload:
    """Returns the workload that times a decode step.

    Calls that end at the first token give the time of everything but the steps.
    """
    full_calls = _warm_up_and_repeat(batch_size, input_len, num_steps + 1, runs=3)
    first_token_calls = _warm_up_and_repeat(batch_size, input_len, 1, runs=3)

    def to_samples(seconds: Sequence[float]) -> list[float]:
        _, *full_times = seconds[: len(full_calls)]
        _, *first_token_times = seconds[len(full_calls) :]
        overhead = median(first_token_times)
        return [(total - overhead) / num_steps * 1e3 for total in full_times]

    return Workload(
        title=f"Decode, batch {batch_size}",
        unit="ms/step",
        calls=full_calls + first_token_calls,
        to_samples=to_samples,
        step=StepShape(batch_size, seq_len=input_len + num_steps // 2, is_decode=True),
    )


def long_decode(batch_size: int, input_len: int, num_steps: int) -> Workload:
    """Returns the workload that times a decode step after long prompts.

    Their prefill takes many steps, during which the first requests would already be decoding. So it
    is done once, and the timed calls find it in the prefix cache and all start in one step.
    """
    workload = decode(batch_size, input_len, num_steps)
    first_call, *other_calls = workload.calls
    return workload._replace(
        title=f"Decode, batch {batch_size} after {input_len:,} tokens",
        calls=[first_call, *(call._replace(cached=True) for call in other_calls)],
    )


def prefill(input_len: int) -> Workload:
    """Returns the workload that times one prompt up to its first token."""
    return Workload(
        title=f"Prefill of {input_len:,} tokens",
        unit="ms",
        calls=_warm_up_and_repeat(1, input_len, 1, runs=5),
        to_samples=_milliseconds_after_warm_up,
        step=StepShape(num_seqs=1, seq_len=input_len, is_decode=False),
    )


def mixed(count: int, min_len: int, max_len: int) -> Workload:
    """Returns the workload that measures the throughput of requests of random lengths."""
    rng = random.Random(0)
    input_lens = [rng.randint(min_len, max_len) for _ in range(count)]
    output_lens = [rng.randint(min_len, max_len) for _ in range(count)]
    return Workload(
        title=f"{count:,} mixed requests",
        unit="tokens/s",
        calls=[GenerateCall(input_lens, output_lens)],
        to_samples=lambda seconds: [sum(output_lens) / seconds[0]],
    )


def image(size: tuple[int, int], warm_up_requests: int) -> Workload:
    """Returns the workload that times one image up to its first token."""
    warm_up = GenerateCall.uniform(warm_up_requests, _IMAGE_TEXT_LEN, _WARM_UP_OUTPUT_LEN, size)
    timed = GenerateCall.uniform(1, _IMAGE_TEXT_LEN, 1, size)
    width, height = size
    return Workload(
        title=f"One {width}×{height} image to the first token",
        unit="ms",
        calls=[warm_up] + [timed] * 7,
        to_samples=_milliseconds_after_warm_up,
    )


def image_batch(size: tuple[int, int], count: int, output_len: int) -> Workload:
    """Returns the workload that measures the throughput of requests with an image each."""
    return Workload(
        title=f"{count} image requests",
        unit="requests/s",
        calls=[GenerateCall.uniform(count, _IMAGE_TEXT_LEN, output_len, size)],
        to_samples=lambda seconds: [count / seconds[0]],
    )


def _warm_up_and_repeat(
    count: int, input_len: int, output_len: int, runs: int
) -> list[GenerateCall]:
    """Returns a short call that warms up, and then the same full call `runs` times."""
    warm_up = GenerateCall.uniform(count, input_len, min(output_len, _WARM_UP_OUTPUT_LEN))
    return [warm_up] + [GenerateCall.uniform(count, input_len, output_len)] * runs


def _milliseconds_after_warm_up(seconds: Sequence[float]) -> list[float]:
    return [call_seconds * 1e3 for call_seconds in seconds[1:]]
