"""Renders gpt-oss's prompts in harmony, with the tokens that openai-harmony 0.0.8 gives.

The Jinja template that comes with gpt-oss only approximates that library, on whose output the model
was trained: it flattens nested schemas, and quotes tool results as JSON.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache

from turnout import validation
from turnout.config.vllm_switches import pinned_date
from turnout.prompts.conversation import INSTRUCTION_ROLES, ROLES, ChatMessage, Conversation, Json
from turnout.prompts.errors import FieldError
from turnout.prompts.harmony_tools import write_tools
from turnout.prompts.special_tokens import Escaper
from turnout.prompts.template import ChatTemplate

PUBLISHED_TEMPLATE_DIGEST = "9efe749cc1f2e5d5eac34c1464b3dad1f66b3551c3ca8e05f0f6bd1059c211b6"
_VARIABLES = ("tools", "reasoning_effort", "model_identity", "builtin_tools")
_BUILTIN_TOOLS = ("browser", "python")
_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_CHANNELS = (
    "# Valid channels: analysis, commentary, final. Channel must be included for every message."
)
_CALL_CHANNEL = "Calls to these tools must go to the commentary channel: 'functions'."


@lru_cache(maxsize=16)
def template_digest(source: str) -> str:
    """Returns a hash of a template that ignores its comments, indents and line endings."""
    words = re.sub(r"\{#.*?#\}", "", source, flags=re.DOTALL).split()
    return hashlib.sha256(" ".join(words).encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class _HarmonyMessage:
    """One message as harmony writes it. A chat message may become several."""

    author: str
    text: str
    channel: str | None = None
    recipient: str | None = None
    end: str = "<|end|>"

    def write(self, escape: Escaper) -> str:
        """Returns the marked text of the message."""
        header = escape(self.author)
        if self.recipient is not None:
            header += f" to={escape(self.recipient)}"
        if self.channel is not None:
            header += f"<|channel|>{self.channel}"
        return f"<|start|>{header}<|message|>{escape(self.text)}{self.end}"


class HarmonyRenderer:
    """Takes the place of gpt-oss's published chat template, and reads the same variables."""

    source = ""
    thinks = True
    writes_harmony = True

    def __init__(self, published: ChatTemplate | None) -> None:
        """Keeps the model's template, if it has one, for the text on the built-in tools."""
        self._published = published

    def reads(self, variable: str) -> bool:
        """Returns whether a template variable has an effect."""
        return variable in _VARIABLES

    def reads_field(self, key: str) -> bool:
        """Returns whether a message's extra field is shown, which none is."""
        return False

    def render(self, conversation: Conversation, variables: Json, escape: Escaper) -> str:
        """Returns the marked text of the prompt."""
        conversation = replace(conversation, tools=escape(conversation.tools))
        system = self._system_message(variables, has_tools=bool(conversation.tools))
        messages = [system, *_harmony_messages(conversation)]
        text = "".join(message.write(escape) for message in messages)
        if conversation.ending == "generation_prompt":
            text += "<|start|>assistant"
        return text

    def _system_message(self, variables: Json, has_tools: bool) -> _HarmonyMessage:
        identity = variables.get("model_identity")
        if not isinstance(identity, str | None):
            raise FieldError.at("chat_template_kwargs.model_identity", "it must be a string")
        current_date = pinned_date() or date.today()
        facts = [
            _IDENTITY if identity is None else identity,
            "Knowledge cutoff: 2024-06",
            f"Current date: {current_date}",
        ]
        effort = variables.get("reasoning_effort", "medium")
        sections = ["\n".join(facts), f"Reasoning: {effort}"]
        if variables.get("builtin_tools"):
            sections.append(self._builtin_tools(variables["builtin_tools"]))
        sections.append(f"{_CHANNELS}\n{_CALL_CHANNEL}" if has_tools else _CHANNELS)
        return _HarmonyMessage("system", "\n\n".join(sections))

    def _builtin_tools(self, names: object) -> str:
        """Returns OpenAI's fixed description of these tools, which the published template holds."""
        param = "chat_template_kwargs.builtin_tools"
        if not isinstance(names, list | tuple) or not all(name in _BUILTIN_TOOLS for name in names):
            choices = validation.listed(_BUILTIN_TOOLS, "or")
            raise FieldError.at(param, f"it must be a list of {choices}")
        if self._published is None:
            raise FieldError.at(param, "it needs gpt-oss's chat template, which this model lacks")
        text = self._published.render([{"role": "user", "content": ""}], {"builtin_tools": names})
        return text[text.index("# Tools") : text.index(_CHANNELS)].rstrip()


def check_harmony_messages(messages: Sequence[ChatMessage]) -> None:
    """Refuses what harmony has no header for: another role, or the result of an unknown tool."""
    for message in messages:
        param = f"messages[{message.index}]"
        if message.role not in ROLES:
            raise FieldError.at(f"{param}.role", f"it must be {validation.listed(ROLES, 'or')}")
        names_its_tool = message.answered_call or message.extra_fields.get("name")
        if message.role == "tool" and not names_its_tool:
            problem = "this result answers none of the tool calls before it"
            raise FieldError.at(f"{param}.tool_call_id", problem)


def _harmony_messages(conversation: Conversation) -> list[_HarmonyMessage]:
    """Returns the messages that follow harmony's system message."""
    messages = _drop_old_reasoning(conversation)
    ending = conversation.ending
    written = []
    for position, message in enumerate(messages):
        if message.role == "assistant":
            is_continued = ending == "continued" and position == len(messages) - 1
            written += _assistant_messages(message, is_continued)
        else:
            written.append(_input_message(message))

    if ending == "continued":
        written[-1] = replace(written[-1], end="")
    elif ending == "closed" and _is_answer(messages[-1]):
        written[-1] = replace(written[-1], end="<|return|>")

    no_instructions = _HarmonyMessage("developer", "")
    if conversation.tools:  # they follow the first instructions
        if messages[0].role not in INSTRUCTION_ROLES:
            written.insert(0, no_instructions)
        sections = filter(None, [written[0].text, write_tools(conversation.tools)])
        written[0] = replace(written[0], text="\n\n".join(sections))
    return [message for message in written if message != no_instructions]


def _drop_old_reasoning(conversation: Conversation) -> list[ChatMessage]:
    """Returns the messages without the reasoning that an answer has followed.

    An answer that the prompt ends with keeps its reasoning.
    """
    messages = conversation.messages
    finished = messages if conversation.ending == "generation_prompt" else messages[:-1]
    answer_ends = [index + 1 for index, message in enumerate(finished) if _is_answer(message)]
    num_old = max(answer_ends, default=0)
    old = [replace(message, reasoning=None) for message in messages[:num_old]]
    return [*old, *messages[num_old:]]


def _is_answer(message: ChatMessage) -> bool:
    return message.role == "assistant" and not message.calls and any(message.texts)


def _input_message(message: ChatMessage) -> _HarmonyMessage:
    """Returns a message of any role but the assistant's."""
    text = "\n".join(message.texts)
    if message.role == "tool":
        call = message.answered_call
        name = call.name if call else message.extra_fields["name"]
        return _HarmonyMessage(
            f"functions.{name}", text, channel="commentary", recipient="assistant"
        )
    if message.role == "user":
        return _HarmonyMessage(_author("user", message.name), text)
    instructions = f"# Instructions\n\n{text}" if text else ""
    return _HarmonyMessage(_author("developer", message.name), instructions)


def _assistant_messages(message: ChatMessage, is_continued: bool) -> list[_HarmonyMessage]:
    """Returns an assistant's reasoning, text and calls, as a message each."""
    # The reply's parser reads the header of a continued message, and expects no name there.
    author = _author("assistant", None if is_continued else message.name)
    written = []
    if message.reasoning:
        written.append(_HarmonyMessage(author, message.reasoning, channel="analysis"))
    if any(message.texts) or is_continued:
        channel = "commentary" if message.calls else "final"
        written.append(_HarmonyMessage(author, "\n".join(message.texts), channel))
    for call in message.calls:
        written.append(
            _HarmonyMessage(
                author,
                call.arguments_text,
                channel="commentary json",  # the channel and the content type
                recipient=f"functions.{call.name}",
                end="<|call|>",
            )
        )
    return written


def _author(role: str, name: str | None) -> str:
    return role if name is None else f"{role}:{name}"
