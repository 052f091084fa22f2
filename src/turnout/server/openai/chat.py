"""/v1/chat/completions: a conversation to a job, and choices to JSON."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from turnout.config.structured import read_schema
from turnout.outputs.parse_options import ParseOptions, Tool
from turnout.outputs.readers import reads_tool_calls
from turnout.prompts.token_truncation import AddedTokens
from turnout.server import ipc
from turnout.server.errors import ApiError
from turnout.server.generation import Choice, Piece
from turnout.server.openai import protocol
from turnout.server.openai.conversation import Downloads, chat_prompt
from turnout.server.openai.logprobs import LogprobWriter, prompt_logprobs
from turnout.server.openai.protocol import Json
from turnout.server.response import Renderer
from turnout.server.served_model import ServedModel


def chat_job(
    model: ServedModel, request: protocol.ChatRequest, downloads: Downloads
) -> ipc.EngineRequest:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs: true", "top_logprobs")
    if request.top_logprobs > (most := model.admission.max_logprobs):
        raise ApiError(
            400,
            f"top_logprobs is {request.top_logprobs}, but --max-logprobs is {most}",
            "top_logprobs",
        )
    limits = {request.max_completion_tokens, request.max_tokens} - {None}
    if len(limits) > 1:
        raise ApiError(
            400, "max_tokens and max_completion_tokens differ; give one of them", "max_tokens"
        )
    top = request.top_logprobs if request.logprobs else None
    params = model.params(request, next(iter(limits), None), logprobs=top)
    # Qwen's Instruct models have the think tokens, but might never close a block that a mask leads them into.
    reading = replace(_reading(model, request), may_think=model.template(request).thinks)
    if request.continue_final_message and (params.structured_outputs or reading.must_call):
        message = "continue_final_message cannot be used with a constrained answer or a forced call"
        raise ApiError(400, message, "continue_final_message")
    builder = model.prompts if request.truncate_prompt_tokens is None else model.long_prompts
    prompt = chat_prompt(model, builder, request, downloads)
    # The template writes the start token that the tokenizer would add to a text.
    prompt = model.truncate(request, prompt, params, AddedTokens(before=model.added_tokens.before))
    return model.job(prompt, params, reading, usual=None)


def _reading(model: ServedModel, request: protocol.ChatRequest) -> ParseOptions:
    tools: dict[str, Tool] = {}
    for index, function in enumerate(tool.function for tool in request.tools):
        if function.name in tools:
            raise ApiError(400, f"two tools are named {function.name}", "tools")
        parameters = function.parameters and read_schema(
            f"tools[{index}].function.parameters", function.parameters
        )
        tools[function.name] = Tool(function.name, parameters, function.strict)
    choice = request.tool_choice or protocol.ToolChoice(type="auto")
    if (choice.type == "function") != (choice.function is not None):
        raise ApiError(
            400, "tool_choice must be none, auto, required, or name a function", "tool_choice"
        )
    if choice.function:
        if choice.function.name not in tools:
            raise ApiError(
                400,
                f"tool_choice names {choice.function.name[:128]!r}, which is not in tools",
                "tool_choice",
            )
        return ParseOptions(
            "chat", (tools[choice.function.name],), must_call=True, parallel_calls=False
        )
    if choice.type == "required" and not tools:
        raise ApiError(400, "tool_choice is required, but there are no tools", "tool_choice")
    if choice.type == "none" or not tools:
        return ParseOptions("chat", forbid_calls=bool(tools))
    if choice.type == "auto":
        cure = "; tool_choice can still be required, or name a function"
        if not model.template(request).reads("tools"):
            raise ApiError(
                400, f"this model's chat template does not show tools to it{cure}", "tools"
            )
        if not reads_tool_calls(model.tokenizer.backend):
            raise ApiError(
                400, f"Turnout cannot read this model's own way of calling tools{cure}", "tools"
            )
    return ParseOptions(
        "chat", tuple(tools.values()), choice.type == "required", request.parallel_tool_calls
    )


class ChatShape(Renderer):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    request: protocol.ChatRequest

    def whole(self, choice: Choice) -> Json:
        output = choice.output
        reasoning = output.reasoning if self.request.include_reasoning else None
        content = output.text or (None if output.tool_calls else "")
        message: Json = {
            "role": "assistant",
            "content": content,
            "refusal": None,
            "reasoning": reasoning,
        }
        if output.tool_calls:
            message["tool_calls"] = [
                _new_call(call.name, call.arguments) for call in output.tool_calls
            ]
        return self._entry(choice, range(len(output.token_ids)), last=True) | {"message": message}

    def chunks(self, piece: Piece) -> Iterator[Json]:
        choice, delta, tokens, last = piece
        if tokens.start == 0:
            yield self.entry(choice, range(0), last=False) | {
                "delta": {"role": "assistant", "content": ""}
            }
        news: Json = {}
        if delta.reasoning and self.request.include_reasoning:
            news["reasoning"] = delta.reasoning
        if delta.text:
            news["content"] = delta.text
        if call := delta.tool_call:
            more = {"function": {"arguments": call.arguments}}
            news["tool_calls"] = [
                {
                    "index": call.index,
                    **(_new_call(call.name, call.arguments) if call.name else more),
                }
            ]
        if news or last or self.request.logprobs or self.request.return_token_ids:
            yield self._entry(choice, tokens, last) | {"delta": news}

    def about_prompt(self, choice: Choice) -> Json:
        about: dict[str, Any] = {}
        if self.request.return_token_ids:
            about["prompt_token_ids"] = choice.job.prompt.token_ids
        if self.request.prompt_logprobs is not None:
            about["prompt_logprobs"] = prompt_logprobs(choice.request)
        return about

    def _entry(self, choice: Choice, tokens: range, last: bool) -> Json:
        entry, request, output = self.entry(choice, tokens, last), self.request, choice.output
        if output.logprobs is not None:
            writer = LogprobWriter(
                self.model.vocabulary, request.top_logprobs, request.return_tokens_as_token_ids
            )
            entry["logprobs"] = writer.for_chat(
                (output.token_ids[place], output.logprobs[place]) for place in tokens
            )
        return entry


def _new_call(name: str, arguments: str) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
