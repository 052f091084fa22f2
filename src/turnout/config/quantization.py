"""What a checkpoint's config files say of its quantization. `layers/quantization/` reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class QuantizationConfig:
    """A checkpoint's `quantization_config`."""

    method: str  # `quant_method`
    source: str  # the files that have it, for messages
    values: Mapping[str, Any] = field(hash=False)
    # The KV cache that the checkpoint was calibrated for, if it was for a quantized one.
    kv_cache: Literal["fp8", "other"] | None = None

    @property
    def is_in_config_json(self) -> bool:
        """Whether config.json has it, and not only a file of the quantizer's own."""
        return self.source.startswith("config.json")
