"""What `LLM` returns, under the module name that vLLM uses."""

from turnout.outputs.request_output import CompletionOutput, Logprob, RequestOutput, ToolCall

__all__ = ["CompletionOutput", "Logprob", "RequestOutput", "ToolCall"]
