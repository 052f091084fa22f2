"""TRANSITIONAL: import from turnout.config.towers."""

from turnout.config.towers import Normalization, VideoConfig, VisionConfig

__all__ = ["Normalization", "VideoConfig", "VisionConfig"]
