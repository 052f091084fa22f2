"""Makes a workload's calls on any engine that has vLLM's Python API."""

import random
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image

from turnout.bench.engine.workloads import Call, Workload
from turnout.config.allowed_media import allowed_media
from turnout.config.engine import EngineConfig
from turnout.config.model import ModelConfig

STANDARD_TOKENS = range(1000, 100000)


def prompt_tokens(model: ModelConfig) -> list[int]:
    """The ids that prompts are drawn from: the standard ones, as far as the model has them and reads them as text."""
    media = set(allowed_media(EngineConfig(model=model.architecture), model).placeholders.values())
    stop = min(STANDARD_TOKENS.stop, model.vocab_size)
    return [
        token for token in range(min(STANDARD_TOKENS.start, stop // 4), stop) if token not in media
    ]


class Caller:
    """Prompts are drawn from one seeded stream, so every engine gets the same, and no call repeats another's."""

    def __init__(self, llm: Any, sampling_params: Callable[..., Any], model: ModelConfig) -> None:
        self.llm, self.vision, self._sampling_params = llm, model.vision, sampling_params
        self._tokens, self._text, self._pixels = (
            prompt_tokens(model),
            random.Random(0),
            np.random.default_rng(0),
        )

    def samples(
        self, workload: Workload, progress: Callable[[float], None] = lambda done: None
    ) -> list[float]:
        seconds: list[float] = []
        for call in workload.calls:
            progress(len(seconds) / len(workload.calls))
            seconds.append(self.seconds(call))
        return workload.samples(seconds)

    def seconds(self, call: Call) -> float:
        prompts = [self._prompt(length, call.image) for length in call.prompts]
        params = [
            self._sampling_params(
                temperature=0, max_tokens=length, ignore_eos=True, detokenize=False
            )
            for length in call.replies
        ]
        start = perf_counter()
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        elapsed = perf_counter() - start
        _check_lengths([len(each.outputs[0].token_ids) for each in outputs], call.replies)
        return elapsed

    def _prompt(self, length: int, image: tuple[int, int] | None) -> dict[str, Any]:
        ids = [self._text.choice(self._tokens) for _ in range(length)]
        if image is None:
            return {"prompt_token_ids": ids}
        assert self.vision
        start, end = self.vision.marks
        noise = Image.fromarray(self._pixels.integers(0, 256, (*image[::-1], 3), dtype=np.uint8))
        ids = [start, self.vision.image_token_id, end, *ids]
        return {"prompt_token_ids": ids, "multi_modal_data": {"image": noise}}


def _check_lengths(found: Sequence[int], wanted: Sequence[int]) -> None:
    if short := sum(have != want for have, want in zip(found, wanted, strict=True)):
        raise RuntimeError(
            f"{short} of {len(wanted)} replies ended early, so their time says nothing"
        )
