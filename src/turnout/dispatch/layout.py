"""The form in which a kernel holds an op's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from turnout.dispatch import failures
from turnout.dispatch.op import Op
from turnout.platforms.device import Device


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """Another form for an op's weights than the checkpoint's."""

    name: str
    # From the spec and the weights, to what the kernel takes in their place. It may overwrite them.
    arrange: Callable[..., tuple[Any, ...]]
    objection: Callable[[Any], str | None] = lambda weight: None  # why it cannot represent a weight
    extra_bytes: Callable[[Any], int] = lambda spec: 0  # what its padding adds to one layer

    def rearrange(self, spec: Any, weights: dict[str, Any]) -> str | None:
        """Replace one layer's weights, which may be overwritten, or say why that cannot be done."""
        try:
            for name in weights:
                if objection := self.objection(weights[name]):
                    return f"cannot represent {name}: {objection}"
            weights.update(zip(list(weights), self.arrange(spec, *weights.values()), strict=True))
        except Exception as error:
            return (
                f"raised {type(error).__name__} on {next(iter(weights))}: {failures.summary(error)}"
            )
        return None


def in_layout(
    layout: Layout | None, op: Op[Any], spec: Any, arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    """An op's arguments with their weights in a layout. The weights given may be overwritten."""
    if layout is None:
        return arguments
    arranged = layout.arrange(spec, *(arguments[index] for index in op.weight_arguments))
    by_index = dict(zip(op.weight_arguments, arranged, strict=True))
    return tuple(by_index.get(index, each) for index, each in enumerate(arguments))


def sample_in(
    layout: Layout | None, op: Op[Any], spec: Any, tokens: int, device: Device
) -> tuple[Any, ...]:
    return in_layout(layout, op, spec, op.sample(spec, tokens, device.torch))
