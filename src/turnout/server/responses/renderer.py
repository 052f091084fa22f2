"""Writes a reply as a Response object, or as the events that build one."""

import itertools
import time
from collections.abc import Iterable, Sequence

from turnout.outputs.processor import CompletionUpdate
from turnout.server.content_blocks import BlockEvent, BlockRenderer, ContentBlock
from turnout.server.encoding import encode_json, named_sse_event
from turnout.server.errors import ApiError
from turnout.server.output_collector import CompletionState
from turnout.server.responses import protocol
from turnout.server.responses.logprobs import TextLogprobs
from turnout.server.responses.output_items import (
    CALL_ITEMS,
    CustomToolCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from turnout.server.responses.tools import ToolSet
from turnout.server.schema import Json
from turnout.server.served_model import ServedModel

# A failed response has one of a few codes. Clients retry after any of these but `invalid_prompt`.
_FAILURE_CODES = {422: "invalid_prompt", 413: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesRenderer(BlockRenderer):
    """Makes an output item of each block of the one completion."""

    def __init__(
        self,
        model: ServedModel,
        request: protocol.ResponsesRequest,
        tools: ToolSet,
        request_id: str,
    ) -> None:
        super().__init__(reasoning="in_order" if request.include_reasoning else "left_out")
        self._request = request
        self._tools = tools
        self._has_metrics = model.config.enable_per_request_metrics
        self._items: list[OutputItem] = []
        self._sequence_numbers = itertools.count()
        self._has_encrypted_content = "reasoning.encrypted_content" in request.include
        self._logprobs = None
        if request.wants_logprobs:
            self._logprobs = TextLogprobs(model.vocabulary, request.top_logprobs)
        self._envelope = {
            "id": f"resp_{request.request_id or request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model.name,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **_echoed_fields(request),
        }

    def start(self, completions: Sequence[CompletionState]) -> bytes:
        self._echo_sampling(completions[0])
        response = self._response("in_progress")
        names = ("response.created", "response.in_progress")
        return self._encode({"type": name, "response": response} for name in names)

    def delta(self, completion: CompletionState, update: CompletionUpdate) -> bytes:
        if self._logprobs:
            self._logprobs.add(completion.output, update)
        return super().delta(completion, update)

    def collect(self, completion: CompletionState, update: CompletionUpdate) -> None:
        self.delta(completion, update)

    def block_event(self, event: BlockEvent) -> bytes:
        if event.type == "start":
            events = self._start_item(event.block)
        elif event.type == "delta":
            events = self._items[-1].add(event.text)
        else:
            events = self._finish_item(event.block)
        return self._encode(events) if self._request.stream else b""

    def finish(self, completions: Sequence[CompletionState]) -> bytes:
        response = self._final_response(completions[0])
        return self._encode([{"type": f"response.{response['status']}", "response": response}])

    def error(self, error: ApiError) -> bytes:
        """Returns `response.failed`. An open item is never done, so that no client runs it."""
        if self._items and self._items[-1].status == "in_progress":
            self._items[-1].status = "incomplete"
        code = _FAILURE_CODES.get(error.status, "server_error")
        response = self._response("failed") | {"error": {"code": code, "message": error.message}}
        return self._encode([{"type": "response.failed", "response": response}])

    def whole(self, completions: Sequence[CompletionState]) -> bytes:
        self._echo_sampling(completions[0])
        return encode_json(self._final_response(completions[0]))

    def _start_item(self, block: ContentBlock) -> list[Json]:
        item: OutputItem
        if block.kind == "reasoning":
            item = ReasoningItem(block.index, self._has_encrypted_content)
        elif block.kind == "text":
            item = MessageItem(block.index, self._logprobs)
        else:
            tool = self._tools.by_name[block.tool_name]
            item = CALL_ITEMS[tool.kind](block.index, tool)
        self._items.append(item)
        return [_item_event("added", item), *item.start()]

    def _finish_item(self, block: ContentBlock) -> list[Json]:
        item = self._items[-1]
        item.status = "incomplete" if block.is_cut_off else "completed"
        events = item.finish()
        # Codex runs a call when it is done, whatever its status, and a text shows no cut.
        if block.is_cut_off and isinstance(item, CustomToolCallItem):
            return [event for event in events if event["type"].endswith(".delta")]
        return [*events, _item_event("done", item)]

    def _echo_sampling(self, completion: CompletionState) -> None:
        """Notes the settings that are in effect, which may be the model's defaults."""
        params = completion.request.params
        self._envelope.update(temperature=params.temperature, top_p=params.top_p)

    def _final_response(self, completion: CompletionState) -> Json:
        if completion.output.finish_reason == "length":
            response = self._response("incomplete")
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response = self._response("completed")
            response["completed_at"] = int(time.time())
        response["usage"] = _usage(completion)
        if self._has_metrics:
            response["metrics"] = completion.metrics.timings(is_stream=self._request.stream)
        return response

    def _response(self, status: str) -> Json:
        output = [item.as_json() for item in self._items]
        return {**self._envelope, "status": status, "output": output}

    def _encode(self, events: Iterable[Json]) -> bytes:
        numbered = (event | {"sequence_number": next(self._sequence_numbers)} for event in events)
        return b"".join(map(named_sse_event, numbered))


def _item_event(name: str, item: OutputItem) -> Json:
    return {
        "type": f"response.output_item.{name}",
        "output_index": item.output_index,
        "item": item.as_json(),
    }


def _echoed_fields(request: protocol.ResponsesRequest) -> Json:
    """Returns the fields of a response that repeat its request."""
    choice = request.tool_choice
    is_mode = choice.type in ("none", "auto", "required")
    tool_choice = choice.type if is_mode else choice.model_dump(exclude_unset=True)
    if isinstance(tool_choice, dict) and choice.type == "allowed_tools":
        tool_choice["mode"] = choice.mode
    return {
        "instructions": request.instructions,
        "tools": [tool.model_dump(exclude_none=True) for tool in request.tools],
        "tool_choice": tool_choice,
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "text": request.text.model_dump(by_alias=True, exclude_none=True),
        "max_output_tokens": request.max_output_tokens,
        "max_tool_calls": request.max_tool_calls,
        "top_logprobs": request.top_logprobs,
        "metadata": request.metadata,
        "user": request.user,
        "safety_identifier": request.safety_identifier,
        "prompt_cache_key": request.prompt_cache_key,
        # These say what is in effect, whatever was asked for.
        "truncation": "disabled",
        "service_tier": "default",
        "store": False,
        "background": False,
        "previous_response_id": None,
    }


def _usage(completion: CompletionState) -> Json:
    num_input_tokens = len(completion.request_output.prompt_token_ids)
    num_output_tokens = len(completion.output.token_ids)
    return {
        "input_tokens": num_input_tokens,
        "input_tokens_details": {
            "cached_tokens": completion.request_output.num_cached_tokens or 0,
            "cache_write_tokens": 0,
        },
        "output_tokens": num_output_tokens,
        "output_tokens_details": {"reasoning_tokens": completion.output.num_reasoning_tokens},
        "total_tokens": num_input_tokens + num_output_tokens,
    }
