"""From what a user sends to a checked `Prompt`. Cheap checks come first, so that a huge request is refused quickly."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from turnout import validation
from turnout.config.allowed_media import SEVERAL, AllowedMedia
from turnout.errors import InputError
from turnout.multimodal.cache import MediaCache
from turnout.multimodal.image import ImageInput
from turnout.multimodal.processor import Media, MediaPlan, read_media
from turnout.multimodal.video import VideoInput
from turnout.prompts.chat import read_ending
from turnout.prompts.conversation import Conversation
from turnout.prompts.errors import FieldError, PromptTooLongError
from turnout.prompts.harmony import HarmonyRenderer
from turnout.prompts.limits import check_chat_limits, max_prompt_characters
from turnout.prompts.messages import MessageReader, read_tools
from turnout.prompts.prompt import Prompt
from turnout.prompts.special_tokens import ChatText
from turnout.prompts.template import ChatTemplate
from turnout.prompts.tokenizer import Tokenizer
from turnout.prompts.variables import read_variables

_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "mm_processor_kwargs",
    "multi_modal_uuids",
    "cache_salt",
)
_SLICE = 1 << 16  # characters that are tokenized at a time to see whether a long text can fit
_CUT_TOKENS = 64  # far more than cutting a text in two adds to its count
_CURES = {
    "image": "; a lower max_pixels in mm_processor_kwargs makes images smaller",
    "video": "; num_frames or a lower fps in mm_processor_kwargs takes fewer than these {frames} frames",
}


@dataclass(frozen=True)
class PromptBuilder:
    """Whatever is wrong with a prompt is an InputError of one line."""

    tokenizer: Tokenizer
    _: KW_ONLY
    vocab_size: int
    max_length: int
    context: int  # the tokens that videos shrink to fit in
    media: AllowedMedia
    allowed_local_media_path: str | None
    max_image_pixels: int | None = (
        None  # of all of a prompt's images together, before they are scaled
    )
    max_video_pixels: int | None = None  # of all the frames that are decoded for a prompt

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._refuse_far_too_long(text)
        return self.tokenizer.encode(text, add_special_tokens)

    def build(self, prompt: object, shared: MediaCache | None = None) -> Prompt:
        """Text, token ids, or a `TextPrompt` or `TokensPrompt`. Special tokens in the text are recognised."""
        if not isinstance(prompt, Mapping):
            if not isinstance(prompt, str | list | tuple | np.ndarray):
                raise InputError(
                    f"a prompt must be a string, token ids or a dict, not {type(prompt).__name__}"
                )
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for key in prompt:
            validation.one_of("the prompt key", key, _PROMPT_KEYS)
        text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if text is None and ids is None:
            raise InputError('a prompt dict needs "prompt" or "prompt_token_ids"')
        if not isinstance(text, str | None):
            raise InputError(f'"prompt" must be a string, not {type(text).__name__}')
        salt = prompt.get("cache_salt")
        if salt is not None and not (isinstance(salt, str) and salt):
            raise InputError('"cache_salt" must be a non-empty string')
        media = read_media(prompt.get("multi_modal_data"))
        self.check_counts(media)
        if ids is None:
            if not text:  # checked here, because a start token could hide it
                raise InputError("the prompt is empty")
            ids = self.encode(text)
        built = self._assemble(ids, text, media, prompt.get("mm_processor_kwargs"), shared)
        return built.salted(salt.encode(errors="surrogatepass")) if salt else built

    def raw(self, text: str, items: Sequence[tuple[str, object]]) -> Prompt:
        """Text with no chat template. Each (kind, item) goes first, unless the text has placeholders for its kind."""
        media = {kind: [item for own, item in items if own == kind] for kind, _ in items}
        self.check_counts(media)
        before = ""
        for kind, _ in items:
            tower = self.media.audio if kind == "audio" else self.media.vision
            assert tower
            ids = tower.marks[0], self.media.placeholders[kind], tower.marks[1]
            start, placeholder, end = (
                str(self.tokenizer.convert_ids_to_tokens(each)) for each in ids
            )
            before += "" if placeholder in text else start + placeholder + end
        return self.build({"prompt": before + text, "multi_modal_data": media})

    def template(
        self, choice: str | None = None, tools: object = None
    ) -> ChatTemplate | HarmonyRenderer:
        """Returns what renders a chat. `choice` is a template's source, or the name of one."""
        return self.tokenizer._chat.renderer(self.tokenizer.chat_template, choice, tools)

    def chat(
        self,
        messages: object,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        shared: MediaCache | None = None,
        **options: Any,
    ) -> Prompt:
        """Returns the prompt of one conversation. `options` are those of `render_chat`."""
        chat, media = self.render_chat(messages, **options)
        self._refuse_far_too_long(chat.text)
        ids = self.tokenizer._chat.encode(chat)  # the tokenizer's public names are kept for users
        return self._assemble(ids, chat.text, media, mm_processor_kwargs, shared)

    def render_chat(
        self,
        messages: object,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        describe_tools: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        default_chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
    ) -> tuple[ChatText, Media]:
        """Returns a text that shows the model all of the conversation, and the media in it.

        Tools that the template does not show are refused, since the model would not know how to
        call them. A caller that settles the calls itself, by a grammar, sets `describe_tools`.
        """
        check_chat_limits(messages, tools, chat_template_kwargs)
        ending = read_ending(add_generation_prompt, continue_final_message)
        functions = read_tools(tools)
        template = self.template(chat_template, functions or None)
        variables = read_variables(
            template, chat_template_kwargs, reasoning_effort, default_chat_template_kwargs
        )
        read, media = MessageReader(template.reads_field, self.allowed_local_media_path).read(
            messages
        )
        self.check_counts(media)
        if ending == "continued" and read[-1].calls:
            raise FieldError.at(
                "continue_final_message", "the last message has tool calls, which follow its text"
            )
        placeholders = {
            kind: self.tokenizer.convert_ids_to_tokens(self.media.placeholders[kind])
            for kind in media
        }
        conversation = Conversation(read, functions, ending)
        chat = self.tokenizer._chat.render_conversation(
            template, conversation, variables, placeholders, describe_tools
        )
        return chat, media

    def check_counts(self, media: Mapping[str, Sized]) -> None:
        for kind, items in media.items():
            self.media.check_count(kind, len(items))

    def _assemble(
        self,
        given_ids: object,
        text: str | None,
        media: Media,
        options: object,
        shared: MediaCache | None,
    ) -> Prompt:
        ids = self._check_ids(given_ids)
        plan = MediaPlan(
            ids, media, self.media, self.media.options_for(options), self.tokenizer, self.context
        )
        if not any(media.values()):
            return Prompt(ids, text)
        if (most := self.max_image_pixels) and (pixels := plan.decoded_pixels(ImageInput)) > most:
            raise InputError(
                f"the images have {pixels:,} pixels, but max_request_pixels is {most:,}"
            )
        if (pixels := plan.decoded_pixels(VideoInput)) > (most := self.max_video_pixels or pixels):
            raise InputError(
                f"the videos need {pixels:,} pixels decoded, but max_request_video_pixels is {most:,}"
            )
        self._check_length(plan.length, plan.media_tokens, media, plan.video_frames)
        prompt = plan.expand(text, shared or MediaCache())
        self._check_length(len(prompt.token_ids))  # a header can be wrong
        return prompt

    def _check_ids(self, ids: object) -> list[int]:
        if not (isinstance(ids, list | tuple) or (isinstance(ids, np.ndarray) and ids.ndim == 1)):
            raise InputError(
                f"prompt_token_ids must be a flat list of integers, not {type(ids).__name__}"
            )
        if not len(ids):
            raise InputError("the prompt is empty")
        self._check_length(len(ids))
        listed: list[int] = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
        if set(map(type, listed)) == {int} and min(listed) >= 0 and max(listed) < self.vocab_size:
            return listed  # the usual case, at a tenth of the cost
        return [
            validation.integer("a token id", token_id, 0, self.vocab_size - 1)
            for token_id in listed
        ]

    def _check_length(
        self, length: int, media_tokens: int = 0, media: Media | None = None, frames: int = 0
    ) -> None:
        if length > self.max_length:
            kinds = [kind for kind, items in (media or {}).items() if items]
            share = (
                f", {media_tokens} of them for {' and '.join(map(SEVERAL.__getitem__, kinds))}"
                if kinds
                else ""
            )
            cure = "".join(_CURES.get(kind, "") for kind in kinds).format(frames=frames)
            raise PromptTooLongError(
                f"the prompt has {length} tokens{share}, but max_model_len is {self.max_length}{cure}"
            )

    def _refuse_far_too_long(self, text: str) -> None:
        """Tokenizing takes about a second a megabyte, so stop as soon as a long text cannot fit."""
        size = len(text) if text.isascii() else len(text.encode(errors="replace"))
        if size <= max(_SLICE, 6 * self.max_length):  # prose has about four bytes to a token
            return
        # A token can be a run of 128 spaces, so the context alone would let in many megabytes.
        limit = max_prompt_characters(self.max_length)
        count = 0
        for start in range(0, len(text), _SLICE):
            count += (
                len(self.tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False))
                - _CUT_TOKENS
            )
            if count > self.max_length:
                raise PromptTooLongError(
                    f"the prompt has at least {count} tokens ({len(text)} characters), "
                    f"but max_model_len is {self.max_length}"
                )
            if len(text) > limit:
                raise PromptTooLongError(
                    f"the prompt has {len(text):,} characters, "
                    f"but the most for a max_model_len of {self.max_length} is {limit:,}"
                )
