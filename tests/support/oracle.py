"""What transformers computes for a checkpoint. torchvision is never used.

A prompt has one of three forms:

- A string is one user turn, with the images first. With `raw`, it skips the chat template.
- Token ids skip the template too. Both must then hold one placeholder for each image.
- A dict is a prompt as `LLM.generate` takes it, with lists of images, videos and audio. For those,
  only transformers 5.27 or newer gives the tokens and positions that Turnout follows.

transformers takes seconds to import, so it is imported only where it is used.
"""

import contextlib
import functools
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

Prompt = str | Sequence[int] | dict[str, Any]
MULTIMODAL_CLASSES = dict(
    qwen2_5_omni="Qwen2_5OmniThinkerForConditionalGeneration",
    qwen2_5_vl="Qwen2_5_VLForConditionalGeneration",
    qwen3_5="Qwen3_5ForConditionalGeneration",
    qwen3_5_moe="Qwen3_5MoeForConditionalGeneration",
    qwen3_vl="Qwen3VLForConditionalGeneration",
    qwen3_vl_moe="Qwen3VLMoeForConditionalGeneration",
)
_SPEECH_PREFIXES = ("talker.", "token2wav.")

# Where these are installed, transformers runs their GPU kernels in place of its own PyTorch code.
sys.modules.update(fla=None, causal_conv1d=None)


@dataclass(frozen=True)
class Greedy:
    """The result of greedy decoding."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    # Each token's lead over the runner-up. Near zero, rounding may pick either.
    margins: list[float]


def picture(height: int, width: int, seed: int = 0) -> Image.Image:
    """Returns an image of seeded noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def load_model(
    path: Path | str, config: Any, dtype: torch.dtype = torch.float32
) -> tuple[Any, dict[str, Any]]:
    """Returns transformers' model, which for Omni is the thinker, and its report on the tensors."""
    import transformers as hf

    model_class = getattr(hf, MULTIMODAL_CLASSES.get(config.model_type, "AutoModelForCausalLM"))
    options = {}
    if config.model_type == "gpt_oss" and getattr(config, "quantization_config", None):
        options["quantization_config"] = hf.Mxfp4Config(dequantize=True)
    model, report = model_class.from_pretrained(
        path,
        config=config.thinker_config if config.model_type == "qwen2_5_omni" else config,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    model.generation_config = hf.GenerationConfig()  # no stop tokens and no repetition penalty
    # transformers 5.17 expands MXFP4 to bfloat16, whatever `dtype` says.
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data = weight.data.to(dtype)
    return model.eval(), report


class Oracle:
    """A checkpoint loaded in transformers."""

    def __init__(
        self, path: Path | str, dtype: torch.dtype = torch.float32, device: str = "cpu"
    ) -> None:
        import transformers as hf

        self.path = Path(path)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(path)
        config = hf.AutoConfig.from_pretrained(path)
        self.family = config.model_type
        model, report = load_model(path, config, dtype)
        missing = sorted(report["missing_keys"])
        unexpected = sorted(report["unexpected_keys"])
        unused = [name for name in unexpected if not name.startswith(_SPEECH_PREFIXES)]
        if missing or unused:
            raise ValueError(f"{path}: missing tensors {missing}, unused {unused}")
        self.model = model.to(device)

    @torch.no_grad()
    def greedy(
        self, prompt: Prompt, images: Sequence[Image.Image] = (), count: int = 16, raw: bool = False
    ) -> Greedy:
        """Decodes exactly `count` tokens. The end-of-sequence token does not stop it."""
        output = self.model.generate(
            **self.inputs(prompt, images, raw),
            max_new_tokens=count,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs = torch.cat(output.logits).float().log_softmax(-1)
        best, runner_up = logprobs.topk(2).values.unbind(1)
        token_ids = output.sequences[0].tolist()
        return Greedy(
            prompt_token_ids=token_ids[:-count],
            token_ids=token_ids[-count:],
            logprobs=best.tolist(),
            margins=(best - runner_up).tolist(),
        )

    def score(
        self,
        prompt: Prompt,
        images: Sequence[Image.Image],
        continuation_ids: Sequence[int],
        raw: bool = False,
    ) -> torch.Tensor:
        """Returns log-probabilities, [prompt + continuation tokens, vocab_size].

        Row i is for the token after token i.
        """
        return self._logprobs(self.inputs(prompt, images, raw, continuation_ids))

    def score_ids(self, token_ids: list[int]) -> torch.Tensor:
        """Returns what `score` does, for a prompt of token ids."""
        return self._logprobs(dict(input_ids=torch.tensor([token_ids], device=self.model.device)))

    def score_at(
        self, prompt: dict[str, Any], token_ids: list[int], positions: list[list[int]]
    ) -> torch.Tensor:
        """Returns what `score` does, for these tokens at these positions.

        Only the media come from `prompt`, so that every version of transformers agrees.
        """
        input_ids = torch.tensor([token_ids], device=self.model.device)
        text_inputs = dict(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            position_ids=input_ids.new_tensor(positions)[:, None],
        )
        return self._logprobs(self.inputs(prompt, []) | text_inputs)

    @torch.no_grad()
    def _logprobs(self, inputs: dict[str, Any]) -> torch.Tensor:
        logits = self.model(**inputs, use_cache=False).logits
        return logits[0].float().log_softmax(-1).cpu()

    @contextlib.contextmanager
    def watching_positions(self) -> Iterator[list[list[int]]]:
        """Yields lists of [3, tokens], which grow with the positions that the decoder gets."""
        seen: list[list[int]] = [[], [], []]

        def record(_: Any, arguments: tuple[torch.Tensor, torch.Tensor]) -> None:
            _, position_ids = arguments
            positions = position_ids[:, 0].expand(3, -1).long().tolist()
            for axis, new_positions in zip(seen, positions, strict=True):
                axis += new_positions

        with self.model.get_decoder().rotary_emb.register_forward_pre_hook(record):
            yield seen

    def inputs(
        self,
        prompt: Prompt,
        images: Sequence[Image.Image],
        raw: bool = False,
        continuation: Sequence[int] = (),
    ) -> dict[str, Any]:
        """Returns the model's arguments for a prompt, and makes the model forget the last one."""
        if isinstance(prompt, dict):
            inputs = self.processor(prompt)
        else:
            inputs = self._with_images(prompt, images, raw)
        continuation_ids = torch.tensor([continuation]).long()
        inputs["input_ids"] = torch.cat([inputs["input_ids"], continuation_ids], dim=1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(
                inputs["mm_token_type_ids"], (0, len(continuation))
            )
        # The model keeps the last prompt's rope_deltas, and would apply them to this one.
        for module in (self.model, self.model.model):
            if hasattr(module, "rope_deltas"):
                module.rope_deltas = None
        return {
            name: value.to(self.model.device) if torch.is_tensor(value) else value
            for name, value in inputs.items()
        }

    @functools.cached_property
    def processor(self) -> Any:
        from tests.support.processors import Processor

        return Processor(self.path, self.family, self.tokenizer)

    def _with_images(
        self, prompt: str | Sequence[int], images: Sequence[Image.Image], raw: bool
    ) -> dict[str, Any]:
        """Returns the inputs for text or token ids, with each image's placeholder expanded."""
        ids = self._encode(prompt, len(images), raw) if isinstance(prompt, str) else list(prompt)
        if not images:
            return dict(input_ids=torch.tensor([ids]))

        from transformers import Qwen2VLImageProcessorPil

        placeholder = self.model.config.image_token_id
        if ids.count(placeholder) != len(images):
            raise ValueError("the prompt needs exactly one image placeholder per image")
        processor = Qwen2VLImageProcessorPil.from_pretrained(self.path)
        inputs = dict(processor(images=list(images), return_tensors="pt"))
        image_lengths = (inputs["image_grid_thw"].prod(-1) // processor.merge_size**2).tolist()
        expanded = []
        for token_id in ids:
            repeats = image_lengths.pop(0) if token_id == placeholder else 1
            expanded += [token_id] * repeats
        inputs["input_ids"] = torch.tensor([expanded])
        if self.family != "qwen2_5_omni":
            # Without this, positions silently fall back to one dimension.
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == placeholder).long()
        return inputs

    def _encode(self, text: str, num_images: int, raw: bool) -> list[int]:
        if raw:
            return self.tokenizer.encode(text)
        # The published multimodal checkpoints keep their template in this file.
        template_file = self.path / "chat_template.json"
        template = None
        if template_file.exists():
            template = json.loads(template_file.read_text())["chat_template"]
        content: Any = text
        if num_images:
            content = [{"type": "image"}] * num_images + [{"type": "text", "text": text}]
        chat = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=template,
            add_generation_prompt=True,
            tokenize=False,
        )
        return self.tokenizer.encode(chat, add_special_tokens=False)
