"""The requests that both settings answer, and an engine that is just large enough for them."""

from dataclasses import dataclass, replace

import numpy as np

from turnout import validation
from turnout.bench.images import image_tokens, why_no_images
from turnout.config.engine import EngineConfig
from turnout.config.media import KINDS
from turnout.config.sampling import SamplingParams
from turnout.engine.setup import ModelSetup
from turnout.llm_engine import LLMEngine
from turnout.platforms.platform import Platform
from turnout.prompts.prompt import Prompt


@dataclass(frozen=True)
class Workload:
    """One round. All its requests arrive at once."""

    num_prompts: int
    input_len: int  # tokens, beside those of the image
    output_len: int
    image_size: tuple[int, int] | None = None  # width and height

    def __post_init__(self) -> None:
        validation.integer("--num-prompts", self.num_prompts, 1)
        validation.integer("--input-len", self.input_len, 1)
        validation.integer(
            "--output-len", self.output_len, 2
        )  # or there is no time per output token

    @classmethod
    def usual(cls, platform: Platform) -> "Workload":
        return cls(4, 64, 16) if platform.kind == "cpu" else cls(16, 256, 64)

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=self.output_len, ignore_eos=True)

    def engine_config(self, setup: ModelSetup) -> EngineConfig:
        """The KV cache never outgrows max_num_seqs whole contexts, so setting those two leaves room for a rival."""
        config, most = setup.config, setup.config.max_model_len or setup.model.max_length
        length = self._image_tokens(setup) + self.input_len + self.output_len
        if length > most:
            raise ValueError(
                f"each request has {length} tokens of prompt and reply, but max_model_len is {most}"
            )
        roomy = min(
            length + config.block_size, most
        )  # the scheduler wants a spare block for each sequence
        return replace(
            config,
            max_model_len=config.max_model_len or roomy,
            max_num_seqs=config.max_num_seqs or self.num_prompts,
            limit_mm_per_prompt=config.limit_mm_per_prompt
            if self.image_size
            else dict.fromkeys(KINDS, 0),
            enable_prefix_caching=False,
        )

    def prompts(self, llm_engine: LLMEngine, number: int) -> list[Prompt]:
        """Random tokens, each after an image of noise if there is one. They follow from the seed and the number."""
        config, model = llm_engine.setup.config, llm_engine.setup.model
        rng = np.random.default_rng([abs(config.seed), number])
        placeholders = llm_engine.setup.media.placeholders
        tokens, prompts = np.delete(np.arange(model.vocab_size), list(placeholders.values())), []
        for _ in range(self.num_prompts):
            ids, images = rng.choice(tokens, self.input_len).tolist(), []
            if self.image_size:
                ids, images = (
                    [placeholders["image"], *ids],
                    [rng.integers(0, 256, (*self.image_size[::-1], 3), np.uint8)],
                )
            prompts.append(
                llm_engine.prompts.build(
                    {"prompt_token_ids": ids, "multi_modal_data": {"image": images}}
                )
            )
            llm_engine.admission.check(prompts[-1], self.params)
        return prompts

    def _image_tokens(self, setup: ModelSetup) -> int:
        if self.image_size is None:
            return 0
        if cause := why_no_images(setup.media):
            raise ValueError(f"--image-size is not possible for {setup.config.model}: {cause}")
        return image_tokens(setup.media, self.image_size)
