"""Turnout: an inference engine that takes vLLM's calls and explains its choice of kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from turnout.engine.arg_utils import EngineArgs
from turnout.inputs import PromptType, TextPrompt, TokensPrompt
from turnout.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from turnout.sampling_params import SamplingParams, StructuredOutputsParams
from turnout.version import __version__

if TYPE_CHECKING:
    from turnout.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "Logprob",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "__version__",
]


def __getattr__(name: str) -> Any:
    if name == "LLM":  # on first use, so that `turnout --help` does not wait for PyTorch
        return importlib.import_module("turnout.llm").LLM
    raise AttributeError(f"module 'turnout' has no attribute {name!r}")
