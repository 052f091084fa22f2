"""Renders a conversation through a chat template, and refuses one that it cannot show in full."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from turnout.config.allowed_media import ONE
from turnout.prompts import rewrites
from turnout.prompts.conversation import INSTRUCTION_ROLES, ROLES, Conversation, Json, Message
from turnout.prompts.dropped_items import Item, Kind, Tracing
from turnout.prompts.errors import FieldError
from turnout.prompts.limits import MAX_RENDER_SECONDS
from turnout.prompts.special_tokens import THINK_TAGS, Escapers, shield
from turnout.prompts.template import ChatTemplate, TemplateFailedError
from turnout.prompts.template_forms import fit_to_template

Rewrite = Callable[[Conversation, Collection[int]], Conversation]


class TemplateRenderer:
    """Renders one request, within one allowance of processor time. `variables` are escaped."""

    def __init__(self, template: ChatTemplate, variables: Json, escapers: Escapers) -> None:
        self._template = template
        self._variables = variables
        self._escapers = escapers
        self._deadline = time.thread_time() + MAX_RENDER_SECONDS

    def render(
        self,
        conversation: Conversation,
        *,
        placeholders: Mapping[str, str],
        has_call_tags: bool,
        describe_tools: bool,
    ) -> str:
        """Returns the marked text of the prompt, or raises FieldError for what it would lack.

        `placeholders` has the token that stands for each kind of media. With `describe_tools`,
        tools that the template does not show are listed in a message.
        """
        candidates: list[tuple[Kind, Rewrite]] = [
            ("text", rewrites.join_text_parts),
            ("call", rewrites.split_calls),
            ("call", partial(rewrites.write_calls_as_text, tagged=has_call_tags)),
            ("text", rewrites.separate_text_from_calls),
            ("text", rewrites.write_results_as_user),
            ("name", rewrites.write_names_as_text),
        ]
        if describe_tools:
            candidates.append(("tool", rewrites.write_tools_as_text))
        messages = [self._escape(message) for message in conversation.messages]
        tools = self._escapers.text(conversation.tools)
        conversation = replace(conversation, messages=messages, tools=tools)
        try:
            rewritten = self._rewrite(conversation, candidates)
        except TemplateFailedError:
            self._check_instruction_roles(conversation)
            raise
        text = self._run(rewritten)
        self._check_media(rewritten, text, placeholders)
        return text

    def _rewrite(
        self, conversation: Conversation, candidates: list[tuple[Kind, Rewrite]]
    ) -> Conversation:
        """Applies each rewrite that makes the template lose less, until it loses nothing."""
        messages = conversation.messages
        tracing = Tracing(conversation)
        traced = tracing.conversation
        lost = tracing.lost(self._run(traced))
        for kind, rewrite in candidates:
            affected = {item.position for item in lost if item.kind == kind}
            attempt = rewrite(traced, affected) if affected else traced
            if attempt == traced:
                continue
            try:
                still_lost = tracing.lost(self._run(attempt))
            except TemplateFailedError:
                continue
            if len(still_lost) < len(lost):
                conversation = rewrite(conversation, affected)
                traced = attempt
                lost = still_lost
        if lost:
            raise _refusal(lost[0], {message.index: message.role for message in messages})
        return conversation

    def _run(self, conversation: Conversation) -> str:
        messages, tools = fit_to_template(conversation, self._template)
        variables = {
            "tools": tools or None,
            "add_generation_prompt": conversation.ending == "generation_prompt",
            **self._variables,
        }
        if conversation.ending == "continued":
            return self._template.render_unfinished(messages, variables, self._deadline)
        return self._template.render(messages, variables, self._deadline)

    def _escape(self, message: Message) -> Message:
        escape = self._escapers.text
        calls = [
            replace(
                call,
                name=escape(call.name),
                arguments=escape(call.arguments),
                fields=escape(call.fields),
            )
            for call in message.calls
        ]
        message = replace(
            message,
            role=escape(message.role),
            content=self._escapers.for_content(message.role)(message.content),
            name=escape(message.name),
            reasoning=escape(message.reasoning),
            calls=calls,
            fields=escape(message.fields),
        )
        if message.role == "assistant" and message.reasoning is None:
            return message.map_texts(self._shield_answer)
        return message.map_texts(partial(shield, tag=THINK_TAGS[1]))

    def _shield_answer(self, text: str) -> str:
        """Hides each </think> but the one that ends the reasoning.

        Templates take all that precedes the last one for reasoning, and drop it.
        """
        opening, closing = THINK_TAGS
        reasoning, tag, answer = text.partition(closing)
        if tag and (reasoning.lstrip().startswith(opening) or self._template.opens_reasoning()):
            return reasoning + tag + shield(answer, closing)
        return shield(text, closing)

    def _check_instruction_roles(self, conversation: Conversation) -> None:
        """Names the system message that made the template fail, if one did."""
        template = self._template
        if template.writes_harmony or not template.mentions("user", first=True):
            return  # its instructions were merged, or it fails on anything
        is_leading = True
        for message in conversation.messages:
            if message.role not in INSTRUCTION_ROLES:
                is_leading = False
            elif not any(
                template.mentions(role, first=is_leading) for role in ("system", message.role)
            ):
                raise _role_refusal(message.index, message.role)

    def _check_media(
        self, conversation: Conversation, text: str, placeholders: Mapping[str, str]
    ) -> None:
        """Refuses media for which the template wrote no placeholder."""
        for kind, placeholder in placeholders.items():
            holders = [
                message
                for message in conversation.messages
                for part in message.parts
                if part["type"] == kind
            ]
            written = text.count(placeholder)
            if written >= len(holders):
                continue
            # The role at fault is one whose media can be taken out at a loss of too few placeholders.
            for role, count in Counter(message.role for message in holders).items():
                messages = [_without(message, role, kind) for message in conversation.messages]
                remaining = self._run(replace(conversation, messages=messages)).count(placeholder)
                if written - remaining < count:
                    index = next(message.index for message in holders if message.role == role)
                    problem = f"this model's chat template does not show {ONE[kind]} in this {role} message"
                    raise FieldError.at(f"messages[{index}].content", problem)


def _without(message: Message, role: str, kind: str) -> Message:
    """Returns the message without its media of this kind, if it has this role."""
    if message.role != role or not message.has_media:
        return message
    return replace(message, content=[part for part in message.parts if part["type"] != kind])


def _refusal(item: Item, roles: Mapping[int, str]) -> FieldError:
    """Returns the error for a lost item. `roles` has each message's role by its index."""
    if item.kind == "tool" and item.param.endswith(".name"):
        return FieldError(
            "this model's chat template does not show tools to it; pass a template that does",
            "tools",
        )
    if item.kind == "text" and roles[item.position] not in ("user", "assistant", "tool"):
        return _role_refusal(item.position, roles[item.position])
    return FieldError.at(item.param, "this model's chat template would leave it out of the prompt")


def _role_refusal(index: int, role: str) -> FieldError:
    place = " after the first" if index and role in ROLES else ""
    problem = f"this model's chat template takes no {role[:60]} message{place}"
    return FieldError.at(f"messages[{index}].role", problem)
