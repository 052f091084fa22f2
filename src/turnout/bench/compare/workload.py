"""The requests that both settings answer, and an engine that is just large enough for them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from turnout import validation
from turnout.bench.images import image_tokens, why_no_images
from turnout.config.engine import EngineConfig
from turnout.config.media import MEDIA_KINDS
from turnout.config.sampling import SamplingParams
from turnout.engine.startup.model_setup import ModelSetup
from turnout.llm_engine import LLMEngine
from turnout.platforms.platform import Platform
from turnout.prompts.prompt import Prompt


@dataclass(frozen=True)
class RoundWorkload:
    """The requests of one round, which all arrive at once."""

    num_prompts: int
    input_len: int  # tokens, beside those of the image
    output_len: int
    image_size: tuple[int, int] | None = None  # width and height

    def __post_init__(self) -> None:
        validation.integer("--num-prompts", self.num_prompts, 1)
        validation.integer("--input-len", self.input_len, 1)
        # With a single token there is no time per output token.
        validation.integer("--output-len", self.output_len, 2)

    @classmethod
    def default_for(cls, platform: Platform) -> "RoundWorkload":
        if platform.kind == "cpu":
            return cls(num_prompts=4, input_len=64, output_len=16)
        return cls(num_prompts=16, input_len=256, output_len=64)

    @property
    def sampling_params(self) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=self.output_len, ignore_eos=True)

    def engine_config(self, setup: ModelSetup) -> EngineConfig:
        """Returns the setup's config, with limits that are just large enough for this workload.

        The KV cache never outgrows `max_num_seqs` sequences of `max_model_len`, so setting those
        two leaves memory for the other engine.
        """
        config = setup.config
        max_model_len = config.max_model_len or setup.model_config.max_length
        seq_len = self._image_tokens(setup) + self.input_len + self.output_len
        if seq_len > max_model_len:
            raise ValueError(
                f"each request has {seq_len} tokens of prompt and reply, "
                f"but max_model_len is {max_model_len}"
            )
        # The scheduler wants a spare block for each sequence.
        fitted_len = min(seq_len + config.block_size, max_model_len)
        no_media = dict.fromkeys(MEDIA_KINDS, 0)
        return replace(
            config,
            max_model_len=config.max_model_len or fitted_len,
            max_num_seqs=config.max_num_seqs or self.num_prompts,
            limit_mm_per_prompt=config.limit_mm_per_prompt if self.image_size else no_media,
        )

    def make_prompts(
        self, llm_engines: Mapping[str, LLMEngine], round_index: int
    ) -> dict[str, list[Prompt]]:
        """Returns one round's prompts: random tokens, after an image of noise if there is one.

        Both sides get the same tokens and images, which each prepares by its own settings.
        """
        setup = llm_engines["a"].setup
        rng = np.random.default_rng([abs(setup.config.seed), round_index])
        placeholder_ids = [
            token_id
            for llm_engine in llm_engines.values()
            for token_id in llm_engine.setup.media.placeholders.values()
        ]
        text_ids = np.delete(np.arange(setup.model_config.vocab_size), placeholder_ids)
        prompts: dict[str, list[Prompt]] = {side: [] for side in llm_engines}
        for _ in range(self.num_prompts):
            token_ids = rng.choice(text_ids, self.input_len).tolist()
            images = []
            if self.image_size:
                width, height = self.image_size
                token_ids.insert(0, setup.media.placeholders["image"])
                images.append(rng.integers(0, 256, (height, width, 3), np.uint8))
            tokens_prompt = {"prompt_token_ids": token_ids, "multi_modal_data": {"image": images}}
            for side, llm_engine in llm_engines.items():
                prompt = llm_engine.prompts.build(tokens_prompt)
                llm_engine.validator.check(prompt, self.sampling_params)
                prompts[side].append(prompt)
        return prompts

    def _image_tokens(self, setup: ModelSetup) -> int:
        if self.image_size is None:
            return 0
        reason = why_no_images(setup.media)
        if reason:
            raise ValueError(f"--image-size is not possible for {setup.config.model}: {reason}")
        return image_tokens(setup.media, self.image_size)
