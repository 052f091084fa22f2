"""The formats of quantized checkpoints, with one file for each.

A file defines `FORMAT`, and is found by being in this folder. It reads its `quantization_config`
into schemes, and refuses by name every variant that they do not cover. `awq.py` is an example with
a scheme of its own, and `fp8.py` one with a common scheme.
"""

import importlib
import pkgutil

from turnout.layers.quantization.scheme import CheckpointFormat

FORMATS: list[CheckpointFormat] = [
    importlib.import_module(f"{__name__}.{module.name}").FORMAT
    for module in pkgutil.iter_modules(__path__)
]


def find_format(name: str) -> CheckpointFormat | None:
    """Returns the format that has this name, as `quant_method` or as a setting."""
    return next((known for known in FORMATS if name in known.names), None)
