"""Translates a Messages request into a chat request, and the chat path's errors back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from turnout.errors import InputError, MediaError
from turnout.prompts.errors import PromptTooLongError
from turnout.server.anthropic import message_types, protocol
from turnout.server.anthropic.conversation import ChatMessages, clear_old_thinking
from turnout.server.anthropic.tools import offered_tools, tool_fields
from turnout.server.errors import ApiError
from turnout.server.field_names import FieldNames
from turnout.server.openai.protocol import ChatCompletionRequest
from turnout.server.schema import Json
from turnout.server.served_model import ServedModel

_PATHS = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
}
_PHRASES = {
    "response_format": "output_config.format",
    "continue_final_message": "a prefill (a last message of the role assistant)",
    "parallel_tool_calls=false": "disable_parallel_tool_use",
    "a required or named tool_choice": "a tool_choice of any or tool",
    "tool_choice is required": "tool_choice is any",
    "be required, or name a function": "be any, or name a tool",
}


class _ClampingChatRequest(ChatCompletionRequest):
    # Anthropic's API requires `max_tokens`, so clients send a large constant.
    clamps_max_tokens: ClassVar[bool] = True


class Translation:
    """The translation of one request. Its errors belong inside `reworded_errors`."""

    def __init__(self, model: ServedModel, request: protocol.CountTokensRequest) -> None:
        self._model = model
        self._request = request
        self._names = FieldNames(_PATHS, _PHRASES)
        if request.output_format:
            self._names.add("response_format", "output_format")
        # The tools whose input is streamed as the model writes it. `to_chat` finds them.
        self.eager_tools: set[str] = set()

    def to_chat(self) -> ChatCompletionRequest:
        """Returns the validated chat request."""
        request = self._request
        tools = offered_tools(request)
        self.eager_tools = {tool.name for _, tool in tools if tool.eager_input_streaming}
        fields: Json = {
            **request.chat_fields(),
            **self._message_fields(),
            **tool_fields(tools, request.tool_choice, self._names),
            **self._thinking_fields(tools),
            "parallel_tool_calls": not request.tool_choice.disable_parallel_tool_use,
        }
        if request.answer_format:
            json_schema = {"schema": request.answer_format.schema_}
            fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        if isinstance(request, protocol.MessagesRequest):
            fields["max_tokens"] = request.max_tokens
            fields["stop"] = request.stop_sequences or None
        return _ClampingChatRequest.from_json(fields)

    @contextmanager
    def reworded_errors(self) -> Iterator[None]:
        """Puts the refusals that are raised in the block into the words of the Messages API."""
        with self._names.rewording_errors():
            try:
                yield
            except PromptTooLongError as error:
                raise self._too_long_error(error) from None
            except InputError as error:
                if MediaError not in (type(error), type(error.__cause__)):
                    raise
                # At these words Claude Code drops the image. Otherwise it sends it in every turn.
                problem = self._names.reword(ApiError.from_exception(error))
                raise ApiError(400, f"Could not process image: {problem}") from None

    def _message_fields(self) -> Json:
        """Returns the chat's `messages`, and whether the last is a prefill to be continued."""
        messages = ChatMessages(self._request, self._names).messages
        edits = self._request.context_management.edits
        turn_limits = [edit.keep.value for edit in edits if edit.keep.type == "thinking_turns"]
        if turn_limits:
            clear_old_thinking(messages, min(turn_limits))
        is_prefill = False
        if messages and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
            is_prefill = bool(messages[-1]["content"])
            if not is_prefill and not messages[-1]["reasoning"]:
                messages.pop()
        return {"messages": messages, "continue_final_message": is_prefill}

    def _thinking_fields(self, tools: Sequence[object]) -> Json:
        """Returns the chat fields for `thinking` and the effort, in the form that the model has."""
        request = self._request
        thinking = request.thinking
        template = self._model.chat_template(tools)
        has_switch = template.reads("enable_thinking")
        variables: Json = {}
        if thinking and has_switch:
            variables["enable_thinking"] = thinking.is_on
        if request.context_management.edits and template.reads("preserve_thinking"):
            variables["preserve_thinking"] = True  # the edits have removed what is not to be kept
        variables |= request.chat_template_kwargs

        effort = self._effort()
        budget = request.thinking_token_budget
        if thinking and thinking.budget_tokens is not None:
            budget = thinking.budget_tokens
            self._names.add("thinking_token_budget", "thinking.budget_tokens")
        if thinking and not thinking.is_on and template.thinks and not has_switch:
            effort = "low"  # and the budget ends the reasoning as soon as it begins
            budget = 0
        # A chat's effort would also switch thinking on, which this API's does not.
        defaults = self._model.config.default_chat_template_kwargs or {}
        is_switched_off = has_switch and {**defaults, **variables}.get("enable_thinking") is False
        takes_effort = template.reads("reasoning_effort") and not is_switched_off
        return {
            "chat_template_kwargs": variables,
            "reasoning_effort": effort if takes_effort else None,
            "thinking_token_budget": budget,
        }

    def _effort(self) -> message_types.Effort | None:
        """Returns the effort that the last system message with one sets, or else the request's."""
        for message in reversed(self._request.messages):
            if message.role == "system" and message.output_config.effort:
                return message.output_config.effort
        return self._request.output_config.effort

    def _too_long_error(self, error: PromptTooLongError) -> ApiError:
        """Returns the error in Anthropic's words, at which Claude Code compacts a conversation."""
        detail = str(error)
        if error.num_tokens is not None:
            longest_prompt = self._model.max_model_len - 1  # a reply has a token at least
            detail = f"{error.num_tokens} tokens > {longest_prompt} maximum"
        return ApiError(400, f"prompt is too long: {detail}", code="context_length_exceeded")
