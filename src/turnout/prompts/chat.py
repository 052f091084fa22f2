"""Chooses a chat template, and turns a conversation into its text and tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from turnout import validation
from turnout.errors import InputError
from turnout.outputs.parsers.harmony import HarmonyFormat
from turnout.outputs.reply_format import ReplyFormat
from turnout.prompts import harmony
from turnout.prompts.conversation import Conversation, Json, PromptEnding
from turnout.prompts.harmony import HarmonyRenderer
from turnout.prompts.special_tokens import CALL_TAGS, ChatEncoder, ChatText, Escaper
from turnout.prompts.template import ChatTemplate
from turnout.prompts.template_renderer import TemplateRenderer

# A model has one chat template, several by name, or none.
ModelTemplates = str | Mapping[str, str] | None

_TOO_DEEP = "the messages or tools are nested too deeply"


class ChatFormat:
    """Renders and tokenizes conversations for one tokenizer."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        reply_format: ReplyFormat,
    ) -> None:
        self._special_tokens = special_tokens
        self._encoder = ChatEncoder(backend)
        self._is_harmony = isinstance(reply_format, HarmonyFormat)
        self._has_call_tags = all(backend.token_to_id(tag) is not None for tag in CALL_TAGS)

    def template(
        self, model_templates: ModelTemplates, choice: str | None, tools: object
    ) -> ChatTemplate:
        """Returns a request's chat template.

        `choice` is a template's source, or the name of one of the model's templates.
        """
        if isinstance(model_templates, str):
            model_templates = {"default": model_templates}
        templates = model_templates or {}
        if choice is None:
            choice = _default_template_name(templates, has_tools=tools is not None)
        if not isinstance(choice, str) or (choice not in templates and "{" not in choice):
            raise InputError(
                f"chat_template must be Jinja source or a template's name, not {str(choice)[:60]!r}"
            )
        source = templates.get(choice, choice)
        # open() leaves a byte order mark in a file's text.
        return ChatTemplate(source.removeprefix("\ufeff"), self._special_tokens)

    def renderer(
        self, model_templates: ModelTemplates, choice: str | None, tools: object
    ) -> ChatTemplate | HarmonyRenderer:
        """Returns what renders a request: the template, unless that is gpt-oss's published one.

        A template that the user chose is used whatever it is.
        """
        if not self._is_harmony or choice is not None:
            return self.template(model_templates, choice, tools)
        if not model_templates:
            return HarmonyRenderer(published=None)
        template = self.template(model_templates, choice, tools)
        is_published = harmony.template_digest(template.source) == harmony.PUBLISHED_TEMPLATE_DIGEST
        return HarmonyRenderer(published=template) if is_published else template

    def render_conversation(
        self,
        template: ChatTemplate | HarmonyRenderer,
        conversation: Conversation,
        variables: Json,
        placeholders: Mapping[str, str],
        describe_tools: bool,
    ) -> ChatText:
        """Returns a prompt that shows all of the conversation."""
        escapers = self._encoder.escapers(template.source)
        if template.writes_harmony:
            harmony.check_harmony_messages(conversation.messages)
        try:
            if isinstance(template, HarmonyRenderer):
                return ChatText.from_marked(template.render(conversation, variables, escapers.text))
            variables = self._escape_variables(variables, escapers.text)
            renderer = TemplateRenderer(template, variables, escapers)
            text = renderer.render(
                conversation,
                placeholders=placeholders,
                has_call_tags=self._has_call_tags,
                describe_tools=describe_tools,
            )
        except RecursionError:
            raise InputError(_TOO_DEEP) from None
        return ChatText.from_marked(text)

    def render(
        self,
        template: ChatTemplate,
        messages: Sequence[Json],
        tools: object,
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
    ) -> ChatText:
        """Returns what the template makes of the messages as they are, as transformers does."""
        ending = read_ending(add_generation_prompt, continue_final_message)
        escapers = self._encoder.escapers(template.source)
        try:
            escaped = escapers.text(messages)
            tools = escapers.tools(tools)
            variables = self._escape_variables(variables, escapers.text)
        except RecursionError:
            raise InputError(_TOO_DEEP) from None
        if not escaped or not _is_list_of_dicts(escaped):
            raise InputError(
                "messages must be a non-empty list of dicts, each with a role and content"
            )
        if tools is not None and not _is_list_of_dicts(tools):
            raise InputError("tools must be a list of dicts, each a function's JSON schema")
        for message, as_reply in zip(escaped, escapers.reply(messages), strict=True):
            if message.get("role") == "assistant" and "content" in message:
                message["content"] = as_reply["content"]
        variables = {"tools": tools, "add_generation_prompt": add_generation_prompt, **variables}
        render = template.render_unfinished if ending == "continued" else template.render
        return ChatText.from_marked(render(escaped, variables))

    def encode(self, chat: ChatText) -> list[int]:
        """Returns a rendered prompt's tokens. A marker that a user spelled stays text."""
        check_text(chat.text)
        return self._encoder.encode(chat)

    def _escape_variables(self, variables: Mapping[str, Any], escape: Escaper) -> Json:
        """Escapes all but those such as `eos_token`, which are meant to be special tokens."""
        special_tokens = {
            name: variables[name]
            for name in self._special_tokens
            if isinstance(variables.get(name), str)
        }
        return {**escape(variables), **special_tokens}


def _default_template_name(templates: Mapping[str, str], has_tools: bool) -> str:
    """Returns which of a model's templates is used if a request chooses none."""
    if has_tools and "tool_use" in templates:
        return "tool_use"
    if "default" in templates:
        return "default"
    others = f" by default, only {', '.join(templates)}" if templates else ""
    raise InputError(
        f"the model has no chat template{others}; pass chat_template, or send a raw prompt"
    )


def read_ending(add_generation_prompt: object, continue_final_message: object) -> PromptEnding:
    """Returns how a prompt with these two options ends."""
    opens_turn = validation.boolean("add_generation_prompt", add_generation_prompt)
    if not validation.boolean("continue_final_message", continue_final_message):
        return "generation_prompt" if opens_turn else "closed"
    if opens_turn:
        raise InputError("continue_final_message needs add_generation_prompt=False")
    return "continued"


def check_text(text: object) -> str:
    """Returns a prompt's text if the tokenizer can take it, and else raises InputError."""
    if not isinstance(text, str):
        raise InputError(f"a prompt's text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode: it holds the lone surrogate {text[error.start]!r}"
        ) from None
    return text


def _is_list_of_dicts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
