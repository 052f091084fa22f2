"""TRANSITIONAL: import from turnout.config.towers."""

from turnout.config.towers import AudioConfig, audio_tokens

__all__ = ["AudioConfig", "audio_tokens"]
