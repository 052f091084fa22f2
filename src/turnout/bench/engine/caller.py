from turnout.bench.engine.runner import prompt_tokens

__all__ = ["prompt_tokens"]
