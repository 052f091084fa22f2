"""Times a workload's calls on any engine that has vLLM's Python API."""

import random
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image

from turnout.bench.engine.workloads import GenerateCall, Workload
from turnout.config.allowed_media import allowed_media
from turnout.config.engine import EngineConfig
from turnout.config.model import ModelConfig

STANDARD_TOKENS = range(1000, 100000)
_MAX_BLOCK_SIZE = 256  # a prompt's last block is computed again, even if it is cached


def prompt_tokens(model: ModelConfig) -> list[int]:
    """Returns the token ids that prompts are drawn from.

    They are the standard ones, as far as the model has them and reads them as text.
    """
    media = allowed_media(EngineConfig(model=model.architecture), model)
    placeholder_ids = set(media.placeholders.values())
    stop = min(STANDARD_TOKENS.stop, model.vocab_size)
    start = min(STANDARD_TOKENS.start, stop // 4)
    return [token_id for token_id in range(start, stop) if token_id not in placeholder_ids]


class WorkloadRunner:
    """Makes calls on an `LLM`, and times them.

    Prompts come from one seeded stream, so every engine gets the same, and only a call that is
    `cached` repeats another.
    """

    def __init__(self, llm: Any, params_class: Callable[..., Any], model: ModelConfig) -> None:
        """Wraps an engine, whose own `SamplingParams` is `params_class`."""
        self.llm = llm
        self.vision = model.vision
        self._params_class = params_class
        self._token_ids = prompt_tokens(model)
        self._text_rng = random.Random(0)
        self._pixel_rng = np.random.default_rng(0)
        self._prompts: list[dict[str, Any]] = []  # of the last call

    def run(
        self, workload: Workload, progress: Callable[[float], None] = lambda done: None
    ) -> list[float]:
        """Makes the workload's calls, and returns its samples."""
        seconds = []
        for index, call in enumerate(workload.calls):
            progress(index / len(workload.calls))
            seconds.append(self.time_call(call))
        return workload.to_samples(seconds)

    def time_call(self, call: GenerateCall) -> float:
        """Returns the seconds that one call of `generate` takes."""
        if not call.cached:
            self._prompts = [
                self._make_prompt(length, call.image_size) for length in call.input_lens
            ]
        params = [
            self._params_class(temperature=0, max_tokens=length, ignore_eos=True, detokenize=False)
            for length in call.output_lens
        ]
        start = perf_counter()
        outputs = self.llm.generate(self._prompts, params, use_tqdm=False)
        elapsed = perf_counter() - start
        _check_lengths([len(output.outputs[0].token_ids) for output in outputs], call.output_lens)
        if call.cached:
            _check_cached([output.num_cached_tokens or 0 for output in outputs], call.input_lens)
        return elapsed

    def _make_prompt(self, length: int, image_size: tuple[int, int] | None) -> dict[str, Any]:
        token_ids = [self._text_rng.choice(self._token_ids) for _ in range(length)]
        if image_size is None:
            return {"prompt_token_ids": token_ids}
        assert self.vision
        start_mark, end_mark = self.vision.marks
        width, height = image_size
        noise = self._pixel_rng.integers(0, 256, (height, width, 3), dtype=np.uint8)
        return {
            "prompt_token_ids": [start_mark, self.vision.image_token_id, end_mark, *token_ids],
            "multi_modal_data": {"image": Image.fromarray(noise)},
        }


def _check_lengths(actual_lens: Sequence[int], expected_lens: Sequence[int]) -> None:
    pairs = zip(actual_lens, expected_lens, strict=True)
    num_short = sum(actual != expected for actual, expected in pairs)
    if num_short:
        raise RuntimeError(
            f"{num_short} of {len(expected_lens)} replies ended early, so their time says nothing"
        )


def _check_cached(cached_lens: Sequence[int], input_lens: Sequence[int]) -> None:
    pairs = zip(cached_lens, input_lens, strict=True)
    num_missed = sum(cached < length - _MAX_BLOCK_SIZE for cached, length in pairs)
    if num_missed:
        raise RuntimeError(
            f"{num_missed} of {len(input_lens)} prompts were not in the prefix cache, "
            "so the time would include their prefill"
        )
