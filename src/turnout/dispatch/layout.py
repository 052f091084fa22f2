"""Weight layouts: the forms that kernels repack an op's weights into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from turnout.dispatch import failures
from turnout.dispatch.op import Op
from turnout.platforms.device import Device


class UnsupportedLayoutError(Exception):
    """A layer's weights cannot be repacked into a layout. `reason` follows the layout's name."""

    def __init__(self, layout: "Layout", reason: str) -> None:
        super().__init__(f"the {layout.name} layout {reason}")
        self.layout = layout
        self.reason = reason


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """A form for an op's weights other than the checkpoint's."""

    name: str
    # Takes the spec and the weights, which it may overwrite, and returns what replaces them.
    arrange: Callable[..., tuple[Any, ...]]
    # Returns why the layout cannot represent a weight, or None if it can.
    objection: Callable[[Any], str | None] = lambda weight: None
    # Returns the bytes that its padding adds to one layer.
    extra_bytes: Callable[[Any], int] = lambda spec: 0

    def repack(self, spec: Any, weights: dict[str, Any]) -> None:
        """Replaces one layer's `weights` with their repacked forms.

        The old tensors may be overwritten, even if this raises UnsupportedLayoutError.
        """
        names = list(weights)
        try:
            reason = self._first_objection(weights)
            if reason is None:
                repacked = self.arrange(spec, *weights.values())
                weights.update(zip(names, repacked, strict=True))
        except Exception as error:
            # This is not chained to the error, whose traceback would keep the weights alive.
            reason = f"raised {type(error).__name__} on {names[0]}: {failures.summary(error)}"
        if reason is not None:
            raise UnsupportedLayoutError(self, reason)

    def _first_objection(self, weights: dict[str, Any]) -> str | None:
        for name, weight in weights.items():
            objection = self.objection(weight)
            if objection:
                return f"cannot represent {name}: {objection}"
        return None


def apply_layout(
    layout: Layout | None, op: Op[Any], spec: Any, arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Returns an op's arguments with their weights repacked. The old weights may be overwritten."""
    if layout is None:
        return arguments
    weights = [arguments[index] for index in op.weight_arguments]
    repacked = dict(zip(op.weight_arguments, layout.arrange(spec, *weights), strict=True))
    return tuple(repacked.get(index, argument) for index, argument in enumerate(arguments))


def sample_arguments(
    layout: Layout | None, op: Op[Any], spec: Any, tokens: int, device: Device
) -> tuple[Any, ...]:
    """Returns an op's sample arguments for a number of tokens, with their weights in `layout`."""
    return apply_layout(layout, op, spec, op.sample(spec, tokens, device.torch))
