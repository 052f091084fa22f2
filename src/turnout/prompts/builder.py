"""Builds a checked `Prompt` from what a user sends.

Cheap checks come first, so that a huge request is refused quickly.
"""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from turnout import validation
from turnout.config.allowed_media import AllowedMedia
from turnout.errors import InputError, MediaError
from turnout.multimodal.image import ImageInput
from turnout.multimodal.processor import Media, MediaCache, MediaPlan, read_media
from turnout.multimodal.video import VideoInput
from turnout.prompts.chat import read_ending
from turnout.prompts.context_length import MediaTokens, check_prompt_length
from turnout.prompts.conversation import Conversation
from turnout.prompts.errors import FieldError, PromptTooLongError
from turnout.prompts.harmony import HarmonyRenderer
from turnout.prompts.limits import check_chat_limits, max_prompt_characters
from turnout.prompts.messages import MessageReader, read_tools
from turnout.prompts.prompt import Prompt
from turnout.prompts.special_tokens import ChatText
from turnout.prompts.template import ChatTemplate
from turnout.prompts.token_truncation import AddedTokens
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
# A long text is tokenized in chunks of this many characters, to see early whether it can fit.
_CHUNK_CHARACTERS = 1 << 16
_CHUNK_SLACK_TOKENS = 64  # far more than cutting a text in two adds to its token count
_MAX_USUAL_BYTES_PER_TOKEN = 6  # prose has about four
_MIN_LONG_PROMPT_TOKENS = 1 << 18


@dataclass(frozen=True)
class PromptBuilder:
    """Builds one model's prompts from texts, token ids, conversations and media.

    Whatever is wrong with a prompt raises an InputError of one line.
    """

    tokenizer: Tokenizer
    _: KW_ONLY
    vocab_size: int
    max_length: int  # the longest prompt
    cache_length: int  # the longest sequence that the KV cache holds; videos shrink to fit in it
    media: AllowedMedia
    allowed_local_media_path: str | None
    max_image_pixels: int | None = None  # of all of a prompt's images, before they are scaled
    max_video_pixels: int | None = None  # of all the frames that are decoded for a prompt

    def for_long_prompts(self) -> "PromptBuilder":
        """Returns a builder of prompts that are to be counted or truncated, and may be too long."""
        return replace(self, max_length=max(2 * self.max_length, _MIN_LONG_PROMPT_TOKENS))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the token ids of a text, unless it is plainly too long."""
        self._check_text_length(text)
        return self.tokenizer.encode(text, add_special_tokens)

    def build(
        self, prompt: object, media_cache: MediaCache | None = None, add_special_tokens: bool = True
    ) -> Prompt:
        """Returns the prompt for a text, token ids, a `TextPrompt` or a `TokensPrompt`.

        Special tokens in the text are recognised. Prompts that share a `media_cache` decode an
        item that they have in common only once.
        """
        fields = _read_prompt_fields(prompt)
        text = fields.get("prompt")
        token_ids = fields.get("prompt_token_ids")
        media = read_media(fields.get("multi_modal_data"))
        self.check_counts(media)
        if token_ids is None:
            if not text:  # this is checked here, because a start token could hide it
                raise InputError("the prompt is empty")
            token_ids = self.encode(text, add_special_tokens)
        mm_processor_kwargs = fields.get("mm_processor_kwargs")
        built = self._assemble(token_ids, text, media, mm_processor_kwargs, media_cache)
        cache_salt = fields.get("cache_salt")
        return built.salted(cache_salt.encode(errors="surrogatepass")) if cache_salt else built

    def raw(self, text: str, items: Sequence[tuple[str, object]]) -> Prompt:
        """Returns the prompt for a text with no chat template.

        Each (kind, item) goes before the text, unless the text has placeholders for its kind.
        """
        media: dict[str, list[object]] = {}
        for kind, item in items:
            media.setdefault(kind, []).append(item)
        self.check_counts(media)
        prefix = ""
        for kind, _ in items:
            if self._token_text(self.media.placeholders[kind]) not in text:
                prefix += self._marked_placeholder(kind)
        return self.build({"prompt": prefix + text, "multi_modal_data": media})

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
        media_cache: MediaCache | None = None,
        add_special_tokens: bool = False,
        **options: Any,
    ) -> Prompt:
        """Returns the prompt of one conversation. `options` are those of `render_chat`."""
        chat, media = self.render_chat(messages, **options)
        self._check_text_length(chat.text)
        token_ids = self.tokenizer._chat.encode(chat)  # the tokenizer's public names are for users
        if add_special_tokens:
            token_ids = AddedTokens.of(self.tokenizer.backend).around(token_ids)
        return self._assemble(token_ids, chat.text, media, mm_processor_kwargs, media_cache)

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
        reader = MessageReader(template.reads_field, self.allowed_local_media_path)
        chat_messages, media = reader.read(messages)
        self.check_counts(media)
        if ending == "continued" and chat_messages[-1].calls:
            problem = "the last message has tool calls, which follow its text"
            raise FieldError.at("continue_final_message", problem)
        placeholders = {kind: self._token_text(self.media.placeholders[kind]) for kind in media}
        conversation = Conversation(chat_messages, functions, ending)
        chat = self.tokenizer._chat.render_conversation(
            template, conversation, variables, placeholders, describe_tools
        )
        return chat, media

    def check_counts(self, media: Mapping[str, Sized]) -> None:
        """Raises InputError if a prompt has more items of some kind than are allowed."""
        for kind, items in media.items():
            self.media.check_count(kind, len(items))

    def _token_text(self, token_id: int) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(token_id))

    def _marked_placeholder(self, kind: str) -> str:
        """Returns the text of an item's placeholder, between its tower's start and end marks."""
        tower = self.media.audio if kind == "audio" else self.media.vision
        assert tower
        start_id, end_id = tower.marks
        return "".join(map(self._token_text, (start_id, self.media.placeholders[kind], end_id)))

    def _assemble(
        self,
        unchecked_ids: object,
        text: str | None,
        media: Media,
        mm_processor_kwargs: object,
        media_cache: MediaCache | None,
    ) -> Prompt:
        """Returns the prompt with its media decoded and their placeholders expanded.

        The limits are checked from the media's headers, before anything is decoded.
        """
        token_ids = self._check_token_ids(unchecked_ids)
        options = self.media.options_for(mm_processor_kwargs)
        plan = MediaPlan(token_ids, media, self.media, options, self.tokenizer, self.cache_length)
        kinds = [kind for kind, items in media.items() if items]
        if not kinds:
            return Prompt(token_ids, text)
        self._check_pixels(plan)
        media_tokens = MediaTokens(plan.media_tokens, kinds, plan.video_frames)
        check_prompt_length(plan.length, self.max_length, media_tokens)
        expanded = plan.decode(media_cache or MediaCache())
        check_prompt_length(len(expanded.token_ids), self.max_length)  # a header can be wrong
        return Prompt(
            token_ids=expanded.token_ids,
            text=text,
            placeholders=expanded.placeholders,
            positions=expanded.positions,
            position_delta=expanded.position_delta,
        )

    def _check_pixels(self, plan: MediaPlan) -> None:
        image_pixels = plan.decoded_pixels(ImageInput)
        if self.max_image_pixels and image_pixels > self.max_image_pixels:
            raise MediaError(
                f"the images have {image_pixels:,} pixels, "
                f"but max_request_pixels is {self.max_image_pixels:,}"
            )
        video_pixels = plan.decoded_pixels(VideoInput)
        if self.max_video_pixels and video_pixels > self.max_video_pixels:
            raise MediaError(
                f"the videos need {video_pixels:,} pixels decoded, "
                f"but max_request_video_pixels is {self.max_video_pixels:,}"
            )

    def _check_token_ids(self, ids: object) -> list[int]:
        """Returns the ids as a new list of Python integers, or raises InputError."""
        if not (isinstance(ids, list | tuple) or (isinstance(ids, np.ndarray) and ids.ndim == 1)):
            raise InputError(
                f"prompt_token_ids must be a flat list of integers, not {type(ids).__name__}"
            )
        if len(ids) == 0:
            raise InputError("the prompt is empty")
        check_prompt_length(len(ids), self.max_length)
        token_ids: list[int] = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
        largest_id = self.vocab_size - 1
        are_ints = set(map(type, token_ids)) == {int}
        if are_ints and min(token_ids) >= 0 and max(token_ids) <= largest_id:
            return token_ids  # this is the usual case, at a tenth of the cost
        return [validation.integer("a token id", token_id, 0, largest_id) for token_id in token_ids]

    def _check_text_length(self, text: str) -> None:
        """Raises PromptTooLongError as soon as a long text is seen not to fit.

        Tokenizing takes about a second for each megabyte, so it stops early.
        """
        num_bytes = len(text) if text.isascii() else len(text.encode(errors="replace"))
        if num_bytes <= max(_CHUNK_CHARACTERS, _MAX_USUAL_BYTES_PER_TOKEN * self.max_length):
            return
        # A token can be a run of 128 spaces, so the context alone would let in many megabytes.
        max_characters = max_prompt_characters(self.max_length)
        min_tokens = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            chunk_ids = self.tokenizer.encode(chunk, add_special_tokens=False)
            min_tokens += len(chunk_ids) - _CHUNK_SLACK_TOKENS
            if min_tokens > self.max_length:
                raise PromptTooLongError(
                    f"the prompt has at least {min_tokens} tokens ({len(text)} characters), "
                    f"but max_model_len is {self.max_length}"
                )
            if len(text) > max_characters:
                raise PromptTooLongError(
                    f"the prompt has {len(text):,} characters, "
                    f"but the most for a max_model_len of {self.max_length} is {max_characters:,}"
                )


def is_text_prompt(prompt: object) -> bool:
    """Returns whether `PromptBuilder.build` tokenizes a prompt, which has no token ids."""
    return _read_prompt_fields(prompt).get("prompt_token_ids") is None


def _read_prompt_fields(prompt: object) -> Mapping[str, Any]:
    """Returns a prompt in the form of a dict, with its keys, text and cache salt checked."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple | np.ndarray):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        raise InputError(
            f"a prompt must be a string, token ids or a dict, not {type(prompt).__name__}"
        )
    for key in prompt:
        validation.one_of("the prompt key", key, _PROMPT_KEYS)
    text = prompt.get("prompt")
    if text is None and prompt.get("prompt_token_ids") is None:
        raise InputError('a prompt dict needs "prompt" or "prompt_token_ids"')
    if not isinstance(text, str | None):
        raise InputError(f'"prompt" must be a string, not {type(text).__name__}')
    cache_salt = prompt.get("cache_salt")
    if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
        raise InputError('"cache_salt" must be a non-empty string')
    return prompt
