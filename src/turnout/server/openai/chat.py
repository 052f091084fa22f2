"""/v1/chat/completions: the translation of its request, and the renderer of its response."""

import secrets
from collections.abc import Iterator
from dataclasses import replace

from turnout.config.structured import read_schema
from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.parse_options import ParseOptions, Tool
from turnout.outputs.processor import CompletionUpdate
from turnout.prompts.template import ChatTemplate
from turnout.server.errors import ApiError
from turnout.server.ipc import EngineRequest
from turnout.server.openai import protocol
from turnout.server.openai.conversation import chat_prompt
from turnout.server.openai.logprobs import output_logprobs, prompt_logprobs_json
from turnout.server.openai.renderer import PROMPT_KEYS, OpenAIRenderer
from turnout.server.openai.sampling import to_sampling_params
from turnout.server.openai.tool_types import ToolChoice
from turnout.server.output_collector import CompletionState
from turnout.server.preprocessor import Downloads
from turnout.server.schema import Json
from turnout.server.served_model import ServedModel

_NO_TOKENS = range(0)


def translate_chat(
    model: ServedModel,
    request: protocol.ChatCompletionRequest,
    downloads: Downloads,
    *,
    cache_salt: bytes = b"",
) -> list[EngineRequest]:
    """Returns the one engine request that answers the conversation."""
    num_logprobs = _num_logprobs(request, model.validator.max_logprobs)
    params = to_sampling_params(
        request,
        model.sampling_defaults,
        logprobs=num_logprobs,
        prompt_logprobs=request.prompt_logprobs,
    )
    if _needs_budget_to_skip_reasoning(model, request):
        params = replace(params, thinking_token_budget=0)
    parse_options = _tool_options(model, request)
    # Qwen's Instruct models have the think tokens, but might never close a block that a mask leads
    # them into.
    parse_options = replace(parse_options, may_think=model.chat_template(request.tools).thinks)
    if request.continue_final_message and (params.structured_outputs or parse_options.must_call):
        message = "continue_final_message cannot be used with a constrained answer or a forced call"
        raise ApiError(400, message, "continue_final_message")

    truncation = request.truncation
    if truncation is None:
        prompt = chat_prompt(model, model.prompts, request, downloads)
    else:
        prompt = chat_prompt(model, model.long_prompt_builder, request, downloads)
        prompt = model.truncate(prompt, truncation, params, model.added_tokens.in_chat)
    return model.make_requests(
        [prompt],
        params,
        parse_options,
        cache_salt=cache_salt,
        priority=request.priority,
        clamp_max_tokens=request.clamps_max_tokens,
    )


def _needs_budget_to_skip_reasoning(
    model: ServedModel, request: protocol.ChatCompletionRequest
) -> bool:
    """Returns whether the effort is "none", but the template always opens a think block."""
    if request.reasoning_effort != "none" or request.thinking_token_budget is not None:
        return False
    template = model.chat_template(request.tools)
    if not isinstance(template, ChatTemplate) or not model.reply_format.parses_reasoning:
        return False
    return template.opens_reasoning(enable_thinking=False)


def _num_logprobs(request: protocol.ChatCompletionRequest, max_logprobs: int) -> int | None:
    """Returns the value of `SamplingParams.logprobs`."""
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs: true", "top_logprobs")
    if request.top_logprobs > max_logprobs:
        message = f"top_logprobs is {request.top_logprobs}, but --max-logprobs is {max_logprobs}"
        raise ApiError(400, message, "top_logprobs")
    return request.top_logprobs if request.logprobs else None


def _tool_options(model: ServedModel, request: protocol.ChatCompletionRequest) -> ParseOptions:
    """Returns which tools the reply may or must call, from `tools` and `tool_choice`."""
    tool_choice = request.tool_choice or ToolChoice(type="auto")
    tools = _chosen_tools(_tools_by_name(request), tool_choice)
    mode = tool_choice.mode
    if mode == "required" and not tools:
        raise ApiError(400, "tool_choice is required, but there are no tools", "tool_choice")
    if mode == "auto" and request.tools:
        _check_auto_tool_choice(model, request)
    if mode == "none" or not tools:
        return ParseOptions("chat", forbid_calls=bool(request.tools))
    return ParseOptions(
        "chat",
        tools=tools,
        shows_other_tools=len(tools) < len(request.tools),
        must_call=mode != "auto",
        parallel_calls=request.parallel_tool_calls and mode != "function",
    )


def _chosen_tools(tools: dict[str, Tool], tool_choice: ToolChoice) -> tuple[Tool, ...]:
    """Returns the tools that `tool_choice` names, or all of them if it is only a mode."""
    if tool_choice.function:
        names = [tool_choice.function.name]
    elif tool_choice.allowed_tools:
        names = [tool.function.name for tool in tool_choice.allowed_tools.tools]
    else:
        names = list(tools)
    for name in names:
        if name not in tools:
            message = f"tool_choice names {name[:128]!r}, which is not in tools"
            raise ApiError(400, message, "tool_choice")
    return tuple(tools[name] for name in dict.fromkeys(names))


def _tools_by_name(request: protocol.ChatCompletionRequest) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for index, tool in enumerate(request.tools):
        function = tool.function
        if function.name in tools:
            raise ApiError(400, f"two tools are named {function.name}", "tools")
        parameters = function.parameters
        if parameters:
            parameters = read_schema(f"tools[{index}].function.parameters", parameters)
        tools[function.name] = Tool(function.name, parameters, function.strict)
    return tools


def _check_auto_tool_choice(model: ServedModel, request: protocol.ChatCompletionRequest) -> None:
    """Raises ApiError unless the model is shown the tools, and its calls can be parsed."""
    hint = "tool_choice can still be required, or name a function"
    if not model.chat_template(request.tools).reads("tools"):
        message = f"this model's chat template does not show tools to it; {hint}"
        raise ApiError(400, message, "tools")
    if not model.reply_format.parses_tool_calls:
        message = f"Turnout cannot read this model's own way of calling tools; {hint}"
        raise ApiError(400, message, "tools")


class ChatRenderer(OpenAIRenderer):
    """Writes each completion as a choice with a `message`, or in a stream with a `delta`."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    request: protocol.ChatCompletionRequest

    def whole_choice(self, completion: CompletionState) -> Json:
        output = completion.output
        content = self._echo() + output.text
        message: Json = {
            "role": "assistant",
            "content": content,
            "refusal": None,
            "reasoning": output.reasoning if self.request.include_reasoning else None,
        }
        if output.tool_calls:
            message["content"] = content or None
            message["tool_calls"] = [
                _new_tool_call(call.name, call.arguments) for call in output.tool_calls
            ]
        choice = self._choice(completion, range(len(output.token_ids)), is_last=True)
        choice["message"] = message
        choice.setdefault("token_ids", None)
        return choice

    def opening_choice(self, completion: CompletionState) -> Json:
        choice = self.base_choice(completion, _NO_TOKENS, is_last=False)
        return choice | {"delta": {"role": "assistant", "content": self._echo()}}

    def chunk_choices(
        self, completion: CompletionState, update: CompletionUpdate
    ) -> Iterator[Json]:
        message_delta = self._message_delta(update.delta)
        token_range = update.token_range
        for call in update.delta.tool_calls[1:]:  # a chunk holds one tool call at most
            yield self._choice(completion, token_range, is_last=False) | {"delta": message_delta}
            message_delta = {"tool_calls": [_tool_call_delta(call)]}
            token_range = _NO_TOKENS

        is_last = update.finish_reason is not None
        if message_delta or is_last or self.request.logprobs or self.request.return_token_ids:
            choice = self._choice(completion, token_range, is_last=is_last)
            choice["delta"] = message_delta
            yield choice

    def prompt_fields(self, completion: CompletionState) -> Json:
        prompt = completion.request.prompt
        fields: Json = {} if self.request.stream else dict.fromkeys(PROMPT_KEYS)
        if self.request.return_token_ids:
            fields["prompt_token_ids"] = prompt.token_ids
        if self.request.return_prompt_text:
            fields["prompt_text"] = self.prompt_text(prompt)
        if self.request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs_json(completion.request_output)
        return fields

    def _echo(self) -> str:
        """Returns the text that `echo` puts before the answer: an assistant's last message."""
        message = self.request.messages[-1]
        if not self.request.echo or message.role != "assistant":
            return ""
        if isinstance(message.content, list):
            return "\n".join(part.text for part in message.content if part.text is not None)
        return message.content or ""

    def _choice(self, completion: CompletionState, token_range: range, *, is_last: bool) -> Json:
        choice = self.base_choice(completion, token_range, is_last=is_last)
        if self.request.logprobs:
            writer = self.make_logprob_writer()
            tokens = output_logprobs(completion.output, token_range)
            num_top = None if self.request.logprob_token_ids else self.request.top_logprobs
            choice["logprobs"] = writer.for_chat(tokens, num_top)
        return choice

    def _message_delta(self, delta: Delta) -> Json:
        """Returns the reasoning, the text and the first tool call of a delta."""
        message_delta: Json = {}
        if delta.reasoning and self.request.include_reasoning:
            message_delta["reasoning"] = delta.reasoning
        if delta.text:
            message_delta["content"] = delta.text
        if delta.tool_calls:
            message_delta["tool_calls"] = [_tool_call_delta(delta.tool_calls[0])]
        return message_delta


def _tool_call_delta(call: ToolCallDelta) -> Json:
    if call.name:
        return {"index": call.index, **_new_tool_call(call.name, call.arguments)}
    return {"index": call.index, "function": {"arguments": call.arguments}}


def _new_tool_call(name: str, arguments: str) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
