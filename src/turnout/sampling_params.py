"""How a request is sampled, under the module name that vLLM uses."""

from turnout.config.sampling import SamplingParams
from turnout.config.structured import StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
