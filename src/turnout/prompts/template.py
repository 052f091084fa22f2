"""Runs a chat template, in the Jinja dialect that chat templates are written in."""

import json
import math
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from turnout.errors import InputError
from turnout.prompts.conversation import Json, text_part
from turnout.prompts.limits import MAX_RENDER_SECONDS
from turnout.validation import one_line

# A probe's content. Digits survive filters, and a template that merely prints a list escapes the
# newline.
_PROBE_TEXT = "271828\n314159"
_CHUNKS_PER_CLOCK_CHECK = 32


class TemplateFailedError(InputError):
    """The template raised an error of its own, or cannot be run."""


class ChatTemplate:
    """A Jinja chat template, and what can be found out about it.

    It runs in a sandbox, since a template is code that came with a download.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._defaults = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": False,
            **special_tokens,
        }
        self.writes_harmony = "<|channel|>" in source and "<|message|>" in source
        self.thinks = self.writes_harmony or "<think>" in source

    def render(
        self, messages: Sequence[Json], variables: Mapping[str, Any], deadline: float = math.inf
    ) -> str:
        """Returns the output, unless `time.thread_time()` passes `deadline` first."""
        context = {**self._defaults, **variables, "messages": messages}
        output: list[str] = []
        try:
            chunks = _compile(self.source).generate(context)
            while time.thread_time() <= deadline:
                batch = list(islice(chunks, _CHUNKS_PER_CLOCK_CHECK))
                if not batch:
                    return "".join(output)
                output += batch
        except Exception as error:  # a template's expressions can raise whatever Python's can
            reason = one_line(error)[:500]
            raise TemplateFailedError(f"the chat template failed: {reason}") from error
        raise InputError(
            f"the chat template takes over {MAX_RENDER_SECONDS} s "
            "to render these messages and tools"
        )

    def render_unfinished(
        self, messages: Sequence[Json], variables: Mapping[str, Any], deadline: float = math.inf
    ) -> str:
        """Returns the output up to the end of the last message's text, for the model to go on."""
        sentinel = secrets.token_hex(16)
        # The space shows whether the template trims the text.
        last_message = _append_text(messages[-1], f"{sentinel} ")
        output = self.render([*messages[:-1], last_message], variables, deadline)
        if sentinel not in output:
            raise InputError(
                "continue_final_message needs a last message whose text the chat template shows"
            )
        text, _, after = output.rpartition(sentinel)
        return text if after.startswith(" ") else text.rstrip()

    def shows_content(self, role: str, as_parts: bool) -> bool:
        """Returns whether a role's content comes out right as a list of parts, or as a string."""
        return _PROBE_TEXT in self._probe(role, as_parts, first=role in ("system", "user"))

    def shows_role(self, role: str, first: bool) -> bool:
        """Returns whether a role's content comes out at all, in the first or a later message."""
        first_line, _ = _PROBE_TEXT.split()
        return any(first_line in self._probe(role, as_parts, first) for as_parts in (False, True))

    def puts_tools_in_first_message(self) -> bool:
        """Returns whether, given tools, it shows the first message as the user's, whoever wrote it.

        Llama 3's templates do, to the first message after the system's.
        """
        return _puts_tools_in_first_message(self.source, tuple(self._defaults.items()))

    def reads(self, variable: str) -> bool:
        """Returns whether the source uses a variable."""
        return variable in _find_variables(self.source)

    def reads_field(self, key: str) -> bool:
        """Returns whether the source looks up `key`, as an attribute or in quotes."""
        return re.search(rf"""[.'"]{re.escape(key)}\b""", self.source) is not None

    def opens_reasoning(self, **switches: bool) -> bool:
        """Returns whether the generation prompt ends in <think>, which replies then lack."""
        variables = (*self._defaults.items(), *switches.items(), ("add_generation_prompt", True))
        output = _render_probe(self.source, variables, "user", as_parts=False, first=True)
        return output.rstrip().endswith("<think>")

    def accepts(self, **variables: bool | str) -> bool:
        """Returns whether a user's message can be rendered with these variables."""
        context = (*self._defaults.items(), *variables.items(), ("add_generation_prompt", True))
        return bool(_render_probe(self.source, context, "user", as_parts=False, first=True))

    def _probe(self, role: str, as_parts: bool, first: bool) -> str:
        return _render_probe(self.source, tuple(self._defaults.items()), role, as_parts, first)


def _append_text(message: Json, suffix: str) -> Json:
    """Returns the message with a suffix on its last text, if it has any text."""
    content = message.get("content")
    if isinstance(content, str):
        content += suffix
    elif isinstance(content, list):
        text_indices = [index for index, part in enumerate(content) if "text" in part]
        if text_indices:
            last = text_indices[-1]
            content = list(content)
            content[last] = {**content[last], "text": f"{content[last]['text']}{suffix}"}
    return {**message, "content": content}


@lru_cache(maxsize=16)
def _find_variables(source: str) -> set[str]:
    try:
        tree = _environment().parse(source)
    except jinja2.TemplateError as error:
        raise InputError(f"the chat template is not valid Jinja: {error}") from error
    return {node.name for node in tree.find_all(jinja2.nodes.Name) if node.ctx == "load"}


@lru_cache(maxsize=256)
def _render_probe(
    source: str, variables: tuple[tuple[str, Any], ...], role: str, as_parts: bool, first: bool
) -> str:
    """Returns a template's output for one message of a role, or nothing if the template fails.

    Many templates need a user's message too, which then comes second or first.
    """
    content = [text_part(_PROBE_TEXT)] if as_parts else _PROBE_TEXT
    messages: list[Json] = [{"role": role, "content": content}]
    if role != "user":
        messages.insert(1 if first else 0, {"role": "user", "content": "?"})
    try:
        return ChatTemplate(source, {}).render(messages, dict(variables))
    except InputError:
        return ""


@lru_cache(maxsize=16)
def _puts_tools_in_first_message(source: str, variables: tuple[tuple[str, Any], ...]) -> bool:
    template = ChatTemplate(source, {})
    function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}

    def ignores_first_role(tools: list[Json] | None) -> bool:
        context = dict(variables) | {"tools": tools}
        as_user = template.render([{"role": "user", "content": "?"}], context)
        return template.render([{"role": "assistant", "content": "?"}], context) == as_user

    try:
        tools = [{"type": "function", "function": function}]
        return ignores_first_role(tools) and not ignores_first_role(None)
    except InputError:
        return False


class _GenerationTag(Extension):
    """The tag `{% generation %}`, which marks text for training and leaves a prompt as it is."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Returns JSON for the `tojson` filter. Jinja's own sorts keys and escapes angle brackets."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    return _environment().from_string(source)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    return environment
