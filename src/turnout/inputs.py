"""The forms of a prompt, under the module name that vLLM uses."""

from turnout.prompts.inputs import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
