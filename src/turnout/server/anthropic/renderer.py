"""Writes a completion as a message of Anthropic's API, whole or as a stream of named events."""

import secrets
from collections.abc import Collection, Sequence

from pydantic_core import to_json

from turnout.outputs.processor import CompletionUpdate
from turnout.server.anthropic import protocol
from turnout.server.content_blocks import BlockEvent, BlockRenderer, ContentBlock, parse_arguments
from turnout.server.encoded_reasoning import encode_reasoning
from turnout.server.encoding import encode_json, named_sse_event
from turnout.server.errors import ApiError
from turnout.server.output_collector import CompletionState
from turnout.server.schema import Json
from turnout.server.served_model import ServedModel

# A call's input must be an object. Anthropic's guides wrap arguments that are none under this key.
_INVALID_JSON_KEY = "INVALID_JSON"


class MessagesRenderer(BlockRenderer):
    """The `Renderer` of /v1/messages."""

    def __init__(
        self, model: ServedModel, request: protocol.MessagesRequest, eager_tools: Collection[str]
    ) -> None:
        """Takes the names of the tools whose input is streamed before it is known to be JSON."""
        # A client that asks for JSON and not for thinking reads the answer from the first block.
        wants_only_json = request.answer_format and not request.thinking and not request.tools
        if not request.include_reasoning:
            super().__init__(reasoning="left_out")
        else:
            super().__init__(reasoning="last" if wants_only_json else "in_order")
        self._model = model
        self._request = request
        self._eager_tools = eager_tools
        self._omits_thinking = bool(request.thinking and request.thinking.display == "omitted")

    def start(self, completions: Sequence[CompletionState]) -> bytes:
        """Returns nothing: `message_start` has the cache hits, which come with the first token."""
        return b""

    def delta(self, completion: CompletionState, update: CompletionUpdate) -> bytes:
        events = super().delta(completion, update)
        if not update.is_first:
            return events
        usage = self._input_usage(completion) | {"output_tokens": 0}
        message = self._message([], usage) | {"stop_reason": None, "stop_sequence": None}
        return named_sse_event({"type": "message_start", "message": message}) + events

    def block_event(self, event: BlockEvent) -> bytes:
        block = event.block
        match event.type:
            case "start":
                return _block_event("start", block, content_block=_empty_block(block))
            case "delta":
                return self._more_of_block(block, event.text)
            case "stop":
                return self._rest_of_block(block) + _block_event("stop", block)

    def finish(self, completions: Sequence[CompletionState]) -> bytes:
        [completion] = completions
        last_delta = {
            "type": "message_delta",
            "delta": self._stop_fields(completion),
            "usage": self._usage(completion),
        }
        return named_sse_event(last_delta) + named_sse_event({"type": "message_stop"})

    def error(self, error: ApiError) -> bytes:
        return named_sse_event(error.as_anthropic_json())

    def whole(self, completions: Sequence[CompletionState]) -> bytes:
        [completion] = completions
        content = [self._whole_block(block) for block in self.blocks]
        message = self._message(content, self._usage(completion))
        return encode_json(message | self._stop_fields(completion))

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            # It is not the request's id, which may repeat: clients merge messages that share an id.
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._model.name,
            "content": content,
            "usage": usage,
        }

    def _whole_block(self, block: ContentBlock) -> Json:
        fields = _empty_block(block)
        if block.kind == "text":
            fields["text"] = block.text
        elif block.kind == "reasoning":
            fields["thinking"] = "" if self._omits_thinking else block.text
            fields["signature"] = self._signature(block)
        else:
            fields["input"] = _tool_input(block)
        return fields

    def _more_of_block(self, block: ContentBlock, text: str) -> bytes:
        """Returns the event for more of a block's text, or nothing if that is held back."""
        if block.kind == "text":
            return _delta_event(block, type="text_delta", text=text)
        if block.kind == "reasoning" and not self._omits_thinking:
            return _delta_event(block, type="thinking_delta", thinking=text)
        if block.kind == "tool_call" and block.tool_name in self._eager_tools:
            return _delta_event(block, type="input_json_delta", partial_json=text)
        return b""

    def _rest_of_block(self, block: ContentBlock) -> bytes:
        """Returns the event for what can be sent only once a block is complete.

        That includes a call's input, because Anthropic's SDKs raise an error at malformed JSON.
        """
        if block.kind == "reasoning":
            return _delta_event(block, type="signature_delta", signature=self._signature(block))
        if block.kind == "tool_call" and block.tool_name not in self._eager_tools:
            input_json = to_json(_tool_input(block), inf_nan_mode="null").decode()
            return _delta_event(block, type="input_json_delta", partial_json=input_json)
        return b""

    def _signature(self, block: ContentBlock) -> str:
        """Returns a thinking block's signature, which holds the text if the block does not."""
        return encode_reasoning(block.text if self._omits_thinking else "")

    def _stop_fields(self, completion: CompletionState) -> Json:
        output = completion.output
        stop_sequence = None
        if output.finish_reason == "length":
            was_clamped = completion.request.params.max_tokens != self._request.max_tokens
            stop_reason = "model_context_window_exceeded" if was_clamped else "max_tokens"
        elif output.tool_calls:
            stop_reason = "tool_use"
        elif output.stop_reason in self._request.stop_sequences:
            stop_reason = "stop_sequence"
            stop_sequence = output.stop_reason
        else:
            stop_reason = "end_turn"
        return {"stop_reason": stop_reason, "stop_sequence": stop_sequence}

    def _usage(self, completion: CompletionState) -> Json:
        output = completion.output
        return self._input_usage(completion) | {
            "output_tokens": len(output.token_ids),
            "output_tokens_details": {"thinking_tokens": output.num_reasoning_tokens},
        }

    def _input_usage(self, completion: CompletionState) -> Json:
        """Splits the prompt into what the prefix cache had, what it gains, and the rest."""
        num_tokens = len(completion.request.prompt.token_ids)
        num_read = completion.request_output.num_cached_tokens or 0
        num_written = 0
        block_size = self._model.prefix_block_size
        if block_size and self._model.config.enable_prompt_tokens_details:
            # The cache holds only full blocks, and a prompt's last token is always computed.
            num_cacheable = (num_tokens - 1) // block_size * block_size
            num_written = max(num_cacheable - num_read, 0)
        return {
            "input_tokens": num_tokens - num_read - num_written,
            "cache_creation_input_tokens": num_written,
            "cache_read_input_tokens": num_read,
        }


def _empty_block(block: ContentBlock) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": ""}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    call_id = f"toolu_{secrets.token_hex(12)}"
    return {"type": "tool_use", "id": call_id, "name": block.tool_name, "input": {}}


def _tool_input(block: ContentBlock) -> Json:
    """Returns a call's arguments as an object, which holds their text if they are none."""
    arguments = parse_arguments(block.text)
    return {_INVALID_JSON_KEY: block.text} if arguments is None else arguments


def _block_event(name: str, block: ContentBlock, **fields: Json) -> bytes:
    return named_sse_event({"type": f"content_block_{name}", "index": block.index, **fields})


def _delta_event(block: ContentBlock, **delta: str) -> bytes:
    return _block_event("delta", block, delta=delta)
