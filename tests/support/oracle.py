"""What transformers computes for a checkpoint. torchvision is never used.

A prompt is one user turn with the images first. With `raw`, or as token ids, it skips the chat template and must
hold one placeholder for each image. A dict is a prompt as `LLM.generate` takes it, with lists of images, videos and
audio; for those, only transformers 5.27 or newer gives the tokens and positions that Turnout follows.
"""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image

Prompt = str | Sequence[int] | dict[str, Any]
MULTIMODAL = dict(
    qwen2_5_omni="Qwen2_5OmniThinkerForConditionalGeneration",
    qwen2_5_vl="Qwen2_5_VLForConditionalGeneration",
    qwen3_vl="Qwen3VLForConditionalGeneration",
)


@dataclass(frozen=True)
class Greedy:
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    margins: list[
        float
    ]  # each winner's lead over the runner-up; near zero, rounding may pick either


def picture(height: int, width: int, seed: int = 0) -> Image.Image:
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    )


def load_model(
    path: Path | str, config: Any, dtype: torch.dtype = torch.float32
) -> tuple[Any, dict[str, Any]]:
    """Returns transformers' model, which for Omni is the thinker, and its report on the tensors."""
    model_class = getattr(hf, MULTIMODAL.get(config.model_type, "AutoModelForCausalLM"))
    options = (
        dict(quantization_config=hf.Mxfp4Config(dequantize=True))
        if config.model_type == "gpt_oss"
        else {}
    )
    own_config = config.thinker_config if config.model_type == "qwen2_5_omni" else config
    model, report = model_class.from_pretrained(
        path,
        config=own_config,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    model.generation_config = hf.GenerationConfig()  # no stop tokens and no repetition penalty
    for (
        name,
        weight,
    ) in model.named_parameters():  # 5.17 expands MXFP4 to bfloat16, whatever dtype says
        if ".experts." in name:
            weight.data = weight.data.to(dtype)
    return model.eval(), report


class Oracle:
    def __init__(
        self, path: Path | str, dtype: torch.dtype = torch.float32, device: str = "cpu"
    ) -> None:
        self.path = Path(path)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(path)
        config = hf.AutoConfig.from_pretrained(path)
        self.family = config.model_type
        model, report = load_model(path, config, dtype)
        missing = sorted(report["missing_keys"])
        unused = sorted(
            name
            for name in report["unexpected_keys"]
            if not name.startswith(("talker.", "token2wav."))
        )
        if missing or unused:
            raise ValueError(f"{path}: missing tensors {missing}, unused {unused}")
        self.model = model.to(device)

    @torch.no_grad()
    def greedy(
        self, prompt: Prompt, images: Sequence[Image.Image] = (), count: int = 16, raw: bool = False
    ) -> Greedy:
        """Exactly `count` tokens: the end-of-sequence token does not stop it."""
        inputs = self.inputs(prompt, images, raw)
        output = self.model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).float().log_softmax(-1).topk(2).values
        ids = output.sequences[0].tolist()
        return Greedy(
            ids[:-count], ids[-count:], best[:, 0].tolist(), (best[:, 0] - best[:, 1]).tolist()
        )

    @torch.no_grad()
    def score(
        self,
        prompt: Prompt,
        images: Sequence[Image.Image],
        continuation_ids: Sequence[int],
        raw: bool = False,
    ) -> torch.Tensor:
        """Log-probabilities, [prompt + continuation tokens, vocabulary]. Row i is for the token after token i."""
        logits = self.model(
            **self.inputs(prompt, images, raw, continuation_ids), use_cache=False
        ).logits
        return logits[0].float().log_softmax(-1).cpu()

    @contextlib.contextmanager
    def watching_positions(self) -> Iterator[list[list[int]]]:
        """[3, tokens], which grows with the positions that the decoder is really given."""
        seen: list[list[int]] = [[], [], []]

        def note(_: Any, arguments: tuple[torch.Tensor, torch.Tensor]) -> None:
            for axis, more in zip(
                seen, arguments[1][:, 0].expand(3, -1).long().tolist(), strict=True
            ):
                axis += more

        with self.model.get_decoder().rotary_emb.register_forward_pre_hook(note):
            yield seen

    @torch.no_grad()
    def score_at(
        self, prompt: dict[str, Any], token_ids: list[int], positions: list[list[int]]
    ) -> torch.Tensor:
        """As `score`, with only the media taken from `prompt`, so that every version of transformers agrees."""
        ids = torch.tensor([token_ids], device=self.model.device)
        given = dict(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            position_ids=ids.new_tensor(positions)[:, None],
        )
        return (
            self.model(**(self.inputs(prompt, []) | given), use_cache=False)
            .logits[0]
            .float()
            .log_softmax(-1)
            .cpu()
        )

    def inputs(
        self,
        prompt: Prompt,
        images: Sequence[Image.Image],
        raw: bool = False,
        continuation: Sequence[int] = (),
    ) -> dict[str, Any]:
        inputs = (
            self.processor(prompt)
            if isinstance(prompt, dict)
            else self._with_images(prompt, images, raw)
        )
        ids = inputs["input_ids"] = torch.cat(
            [inputs["input_ids"], torch.tensor([continuation]).long()], dim=1
        )
        inputs["attention_mask"] = torch.ones_like(ids)
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(
                inputs["mm_token_type_ids"], (0, len(continuation))
            )
        for owner in (self.model, self.model.model):
            if hasattr(
                owner, "rope_deltas"
            ):  # the model keeps the last prompt's, and would apply it to this
                owner.rope_deltas = None
        return {
            name: each.to(self.model.device) if torch.is_tensor(each) else each
            for name, each in inputs.items()
        }

    @functools.cached_property
    def processor(self) -> Any:
        from tests.support.processors import (
            Processor,
        )  # takes seconds, which most tests need not spend

        return Processor(self.path, self.family, self.tokenizer)

    def _with_images(
        self, prompt: str | Sequence[int], images: Sequence[Image.Image], raw: bool
    ) -> dict[str, Any]:
        ids = self._encode(prompt, len(images), raw) if isinstance(prompt, str) else list(prompt)
        inputs: dict[str, Any] = {}
        if images:
            placeholder = self.model.config.image_token_id
            if ids.count(placeholder) != len(images):
                raise ValueError("the prompt needs exactly one image placeholder per image")
            processor = hf.Qwen2VLImageProcessorPil.from_pretrained(self.path)
            inputs.update(processor(images=list(images), return_tensors="pt"))
            lengths = iter((inputs["image_grid_thw"].prod(-1) // processor.merge_size**2).tolist())
            ids = [
                token for token in ids for _ in range(next(lengths) if token == placeholder else 1)
            ]
            if (
                self.family != "qwen2_5_omni"
            ):  # without this, positions silently fall back to one dimension
                inputs["mm_token_type_ids"] = (torch.tensor([ids]) == placeholder).long()
        return dict(inputs, input_ids=torch.tensor([ids]))

    def _encode(self, text: str, images: int, raw: bool) -> list[int]:
        if not raw:
            legacy = (
                self.path / "chat_template.json"
            )  # where the published multimodal checkpoints keep it
            template = json.loads(legacy.read_text())["chat_template"] if legacy.exists() else None
            content = (
                [*[{"type": "image"}] * images, {"type": "text", "text": text}] if images else text
            )
            text = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": content}],
                chat_template=template,
                add_generation_prompt=True,
                tokenize=False,
            )
        return self.tokenizer.encode(text, add_special_tokens=raw)
