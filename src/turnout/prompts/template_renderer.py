"""Renders a conversation through a chat template, and refuses one that it cannot show in full."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations

from turnout.config.allowed_media import SINGULAR
from turnout.prompts import rewrites
from turnout.prompts.conversation import INSTRUCTION_ROLES, ROLES, ChatMessage, Conversation, Json
from turnout.prompts.dropped_items import ItemKind, TracedConversation, TracedItem
from turnout.prompts.errors import FieldError
from turnout.prompts.fitting import fit_to_template, place_messages
from turnout.prompts.instructions import needs_stand_in, restore_system_headers
from turnout.prompts.limits import MAX_RENDER_SECONDS
from turnout.prompts.special_tokens import THINK_TAGS, Escapers, shield
from turnout.prompts.template import ChatTemplate, TemplateFailedError

Rewrite = Callable[[Conversation, Collection[int]], Conversation]
Repair = Callable[[Conversation], Conversation]  # a rewrite for a template that fails


class TemplateRenderer:
    """Renders one request, within one allowance of processor time."""

    def __init__(self, template: ChatTemplate, variables: Json, escapers: Escapers) -> None:
        """Starts the clock. `variables` must be escaped already."""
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
        candidates: list[tuple[ItemKind, Rewrite]] = [
            ("text", rewrites.join_text_parts),
            ("text", rewrites.merge_instructions),
            ("call", rewrites.split_calls),
            ("call", partial(rewrites.write_calls_as_text, tagged=has_call_tags)),
            ("text", rewrites.separate_text_from_calls),
            ("text", rewrites.write_results_as_user),
            ("name", rewrites.write_names_as_text),
        ]
        if describe_tools:
            candidates.append(("tool", rewrites.write_tools_as_text))
        messages = [self._escape_message(message) for message in conversation.messages]
        tools = self._escapers.tools(conversation.tools)
        conversation = replace(conversation, messages=messages, tools=tools)
        if not self._template.writes_harmony:
            conversation = place_messages(conversation, self._template)
        try:
            rewritten = self._apply_rewrites(conversation, candidates)
            text = self._run_template(rewritten)
        except TemplateFailedError:
            repaired = self._repair(conversation, has_call_tags)
            if repaired is None:
                self._check_instruction_roles(conversation)
                raise
            rewritten = self._apply_rewrites(repaired, candidates)
            text = self._run_template(rewritten)
        self._check_media(rewritten, text, placeholders)
        return text

    def _repair(self, conversation: Conversation, has_call_tags: bool) -> Conversation | None:
        """Returns the conversation with the fewest repairs after which the template runs."""
        callers = [message for message in conversation.messages if message.calls]
        with_several_calls = {message.index for message in callers if len(message.calls) > 1}
        with_malformed_calls = {
            message.index
            for message in callers
            if any(isinstance(call.arguments, str) for call in message.calls)
        }
        known_repairs: list[Repair] = [
            partial(rewrites.split_calls, affected=with_several_calls),
            partial(
                rewrites.write_calls_as_text, affected=with_malformed_calls, tagged=has_call_tags
            ),
            rewrites.complete_tools,
            rewrites.open_with_user,
        ]
        repairs = [repair for repair in known_repairs if repair(conversation) != conversation]
        for count in range(1, len(repairs) + 1):
            for chosen in combinations(repairs, count):
                attempt = conversation
                for repair in chosen:
                    attempt = repair(attempt)
                with suppress(TemplateFailedError):
                    self._run_template(attempt)
                    return attempt
        return None

    def _apply_rewrites(
        self, conversation: Conversation, candidates: list[tuple[ItemKind, Rewrite]]
    ) -> Conversation:
        """Applies each rewrite that makes the template drop less, until it drops nothing."""
        roles = {message.index: message.role for message in conversation.messages}
        tracing = TracedConversation(conversation)
        traced = tracing.conversation
        dropped = tracing.dropped_items(self._run_template(traced))
        for kind, rewrite in candidates:
            affected = {item.position for item in dropped if item.kind == kind}
            attempt = rewrite(traced, affected) if affected else traced
            if attempt == traced:
                continue
            try:
                still_dropped = tracing.dropped_items(self._run_template(attempt))
            except TemplateFailedError:
                continue
            if len(still_dropped) < len(dropped):
                conversation = rewrite(conversation, affected)
                traced = attempt
                dropped = still_dropped
        if dropped:
            raise _dropped_item_error(dropped[0], roles)
        return conversation

    def _run_template(self, conversation: Conversation) -> str:
        messages, tools = fit_to_template(conversation, self._template)
        variables = {
            "tools": tools or None,
            "add_generation_prompt": conversation.ending == "generation_prompt",
            **self._variables,
        }
        is_continued = conversation.ending == "continued"
        render = self._template.render_unfinished if is_continued else self._template.render
        return restore_system_headers(render(messages, variables, self._deadline))

    def _escape_message(self, message: ChatMessage) -> ChatMessage:
        """Returns a message with its markers marked, and any stray </think> hidden."""
        escape = self._escapers.text
        calls = [
            replace(
                call,
                name=escape(call.name),
                arguments=escape(call.arguments),
                extra_fields=escape(call.extra_fields),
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
            extra_fields=escape(message.extra_fields),
        )
        if message.role == "assistant" and message.reasoning is None:
            return message.map_texts(self._shield_answer)
        _, closing = THINK_TAGS
        return message.map_texts(partial(shield, tag=closing))

    def _shield_answer(self, text: str) -> str:
        """Hides each </think> but the one that ends the reasoning.

        Templates take all that precedes the last one for reasoning, and drop it.
        """
        opening, closing = THINK_TAGS
        reasoning, tag, answer = text.partition(closing)
        if tag and (reasoning.lstrip().startswith(opening) or self._may_open_reasoning()):
            return reasoning + tag + shield(answer, closing)
        return shield(text, closing)

    def _may_open_reasoning(self) -> bool:
        """Returns whether earlier prompts may have ended in <think>, by default or on request."""
        if self._template.opens_reasoning():
            return True
        asks_to_think = self._variables.get("enable_thinking") is True
        return asks_to_think and self._template.opens_reasoning(enable_thinking=True)

    def _check_instruction_roles(self, conversation: Conversation) -> None:
        """Names the system message that made the template fail, if one did."""
        template = self._template
        if template.writes_harmony or not template.shows_role("user", first=True):
            return  # its instructions were merged, or it fails on anything
        is_leading = True
        for message in conversation.messages:
            if message.role not in INSTRUCTION_ROLES:
                is_leading = False
                continue
            if not is_leading and needs_stand_in(message, template):
                continue
            roles = ("system", message.role)
            if not any(template.shows_role(role, first=is_leading) for role in roles):
                raise _role_error(message.index, message.role)

    def _check_media(
        self, conversation: Conversation, text: str, placeholders: Mapping[str, str]
    ) -> None:
        """Refuses media for which the template wrote no placeholder."""
        for kind, placeholder in placeholders.items():
            owners = [  # the message of each item
                message
                for message in conversation.messages
                for part in message.parts
                if part["type"] == kind
            ]
            num_written = text.count(placeholder)
            if num_written >= len(owners):
                continue
            # A role is at fault if taking its media out takes out too few placeholders.
            for role, num_items in Counter(message.role for message in owners).items():
                without_media = self._run_template(_remove_media(conversation, role, kind))
                if num_written - without_media.count(placeholder) < num_items:
                    index = next(message.index for message in owners if message.role == role)
                    raise FieldError.at(
                        f"messages[{index}].content",
                        f"this model's chat template does not show {SINGULAR[kind]} "
                        f"in this {role} message",
                    )


def _remove_media(conversation: Conversation, role: str, kind: str) -> Conversation:
    """Returns the conversation without one role's media of one kind."""
    messages = []
    for message in conversation.messages:
        if message.role == role and message.has_media:
            parts = [part for part in message.parts if part["type"] != kind]
            message = replace(message, content=parts)
        messages.append(message)
    return replace(conversation, messages=messages)


def _dropped_item_error(item: TracedItem, roles: Mapping[int, str]) -> FieldError:
    """Returns the error for a dropped item. `roles` has each message's role by its index."""
    if item.is_tool_name:
        return FieldError(
            "this model's chat template does not show tools to it; pass a template that does",
            "tools",
        )
    if item.kind == "text" and roles[item.position] not in ("user", "assistant", "tool"):
        return _role_error(item.position, roles[item.position])
    return FieldError.at(item.param, "this model's chat template would leave it out of the prompt")


def _role_error(index: int, role: str) -> FieldError:
    """Returns the error for a message whose role the template does not show there."""
    where = " after the first" if index and role in ROLES else ""
    problem = f"this model's chat template takes no {role[:60]} message{where}"
    return FieldError.at(f"messages[{index}].role", problem)
