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
from turnout.prompts.conversation import INSTRUCTION_ROLES, ROLES, Conversation, Json, Message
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
    author: str
    text: str
    channel: str | None = None
    recipient: str | None = None
    end: str = "<|end|>"

    def write(self, escape: Escaper) -> str:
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
        self._published = published

    def reads(self, variable: str) -> bool:
        return variable in _VARIABLES

    def reads_field(self, key: str) -> bool:
        return False

    def render(self, conversation: Conversation, variables: Json, escape: Escaper) -> str:
        """Returns the marked text of the prompt."""
        conversation = replace(conversation, tools=escape(conversation.tools))
        system = self._system_message(variables, has_tools=bool(conversation.tools))
        messages = [system, *_harmony_messages(conversation)]
        text = "".join(message.write(escape) for message in messages)
        return text + "<|start|>assistant" if conversation.ending == "generation_prompt" else text

    def _system_message(self, variables: Json, has_tools: bool) -> _HarmonyMessage:
        identity = variables.get("model_identity")
        if not isinstance(identity, str | None):
            raise FieldError.at("chat_template_kwargs.model_identity", "it must be a string")
        facts = [
            _IDENTITY if identity is None else identity,
            "Knowledge cutoff: 2024-06",
            f"Current date: {date.today()}",
        ]
        sections = ["\n".join(facts), f"Reasoning: {variables.get('reasoning_effort', 'medium')}"]
        if variables.get("builtin_tools"):
            sections.append(self._builtin_tools(variables["builtin_tools"]))
        sections.append(f"{_CHANNELS}\n{_CALL_CHANNEL}" if has_tools else _CHANNELS)
        return _HarmonyMessage("system", "\n\n".join(sections))

    def _builtin_tools(self, names: object) -> str:
        """Returns OpenAI's fixed description of these tools, which the published template holds."""
        param = "chat_template_kwargs.builtin_tools"
        if not isinstance(names, list | tuple) or not all(name in _BUILTIN_TOOLS for name in names):
            raise FieldError.at(
                param, f"it must be a list of {validation.listed(_BUILTIN_TOOLS, 'or')}"
            )
        if self._published is None:
            raise FieldError.at(param, "it needs gpt-oss's chat template, which this model lacks")
        text = self._published.render([{"role": "user", "content": ""}], {"builtin_tools": names})
        return text[text.index("# Tools") : text.index(_CHANNELS)].rstrip()


def check_harmony_messages(messages: Sequence[Message]) -> None:
    """Refuses what harmony has no header for: another role, or the result of an unknown tool."""
    for message in messages:
        param = f"messages[{message.index}]"
        if message.role not in ROLES:
            raise FieldError.at(f"{param}.role", f"it must be {validation.listed(ROLES, 'or')}")
        if message.role == "tool" and not message.answers and not message.fields.get("name"):
            problem = "this result answers none of the tool calls before it"
            raise FieldError.at(f"{param}.tool_call_id", problem)


def _harmony_messages(conversation: Conversation) -> list[_HarmonyMessage]:
    """Returns the messages that follow harmony's system message."""
    messages = conversation.messages
    ending = conversation.ending
    # Reasoning is dropped once an answer has followed it, unless the prompt ends with that answer.
    finished = messages if ending == "generation_prompt" else messages[:-1]
    answers = [place for place, message in enumerate(finished) if _is_answer(message)]
    written = []
    for place, message in enumerate(messages):
        if answers and place <= answers[-1]:
            message = replace(message, reasoning=None)
        if message.role == "assistant":
            is_continued = ending == "continued" and place == len(messages) - 1
            written += _assistant_messages(message, is_continued)
        else:
            written.append(_input_message(message))

    if ending == "continued":
        written[-1] = replace(written[-1], end="")
    elif ending == "closed" and _is_answer(messages[-1]):
        written[-1] = replace(written[-1], end="<|return|>")

    if conversation.tools:
        if messages[0].role not in INSTRUCTION_ROLES:
            written.insert(0, _HarmonyMessage("developer", ""))
        sections = filter(None, [written[0].text, write_tools(conversation.tools)])
        written[0] = replace(written[0], text="\n\n".join(sections))
    return [message for message in written if message != _HarmonyMessage("developer", "")]


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.calls and any(message.texts)


def _input_message(message: Message) -> _HarmonyMessage:
    text = "\n".join(message.texts)
    if message.role == "tool":
        name = message.answers.name if message.answers else message.fields["name"]
        return _HarmonyMessage(f"functions.{name}", text, "commentary", "assistant")
    if message.role == "user":
        return _HarmonyMessage(_author("user", message.name), text)
    instructions = f"# Instructions\n\n{text}" if text else ""
    return _HarmonyMessage(_author("developer", message.name), instructions)


def _assistant_messages(message: Message, is_continued: bool) -> list[_HarmonyMessage]:
    # The reply's parser reads the header of a continued message, and expects no name there.
    author = _author("assistant", None if is_continued else message.name)
    written = []
    if message.reasoning:
        written.append(_HarmonyMessage(author, message.reasoning, "analysis"))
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
