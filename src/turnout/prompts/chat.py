"""From a conversation to its text and tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from turnout.config import checks
from turnout.prompts.literal import ChatText, LiteralText
from turnout.prompts.template import ChatTemplate, Message


class ChatFormat:
    """Renders and tokenizes conversations for one tokenizer."""

    def __init__(self, backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        self._literal = LiteralText(backend)

    def template(self, own: str | Mapping[str, str] | None, choice: str | None, tools: object) -> ChatTemplate:
        """`own` is what the model came with. `choice` is a template's source, or the name of one of those."""
        templates = {"default": own} if isinstance(own, str) else own or {}
        if choice is None:
            choice = "tool_use" if tools is not None and "tool_use" in templates else "default"
            if choice not in templates:
                named = f" by default, only {', '.join(templates)}" if templates else ""
                raise ValueError(f"the model has no chat template{named}; pass chat_template, or send a raw prompt")
        if not isinstance(choice, str) or (choice not in templates and "{" not in choice):
            raise ValueError(f"chat_template must be Jinja source or a template's name, not {str(choice)[:60]!r}")
        return ChatTemplate(templates.get(choice, choice), self._special_tokens)

    def render(
        self,
        template: ChatTemplate,
        messages: Sequence[Message],
        tools: object,
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
    ) -> ChatText:
        checks.boolean("add_generation_prompt", add_generation_prompt)
        if checks.boolean("continue_final_message", continue_final_message) and add_generation_prompt:
            raise ValueError("continue_final_message needs add_generation_prompt=False")
        try:
            messages, tools, marked = self._literal.mark([messages, tools, variables])
        except RecursionError:
            raise ValueError("the messages or tools are nested too deeply") from None
        if not messages or not _is_list_of_dicts(messages):
            raise ValueError("messages must be a non-empty list of dicts, each with a role and content")
        if tools is not None and not _is_list_of_dicts(tools):
            raise ValueError("tools must be a list of dicts, each a function's JSON schema")
        # Variables such as eos_token are meant to be special tokens.
        marked |= {name: variables[name] for name in self._special_tokens if isinstance(variables.get(name), str)}
        marked = {"tools": tools, "add_generation_prompt": add_generation_prompt} | marked
        render = template.render_unfinished if continue_final_message else template.render
        return ChatText.from_marked(render(messages, marked))

    def encode(self, chat: ChatText) -> list[int]:
        check_text(chat.text)
        return self._literal.encode(chat)


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise ValueError(f"a prompt's text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode: it holds the lone surrogate {text[error.start]!r}") from None
    return text


def _is_list_of_dicts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
