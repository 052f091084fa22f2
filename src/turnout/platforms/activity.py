"""Records a model's kernel calls, so that another thread can tell a slow step from one that hangs."""

from collections.abc import Callable
from typing import Any

import torch


class KernelActivity:
    def __init__(self) -> None:
        self.calls = 0
        self.latest: tuple[Any, Any, int] | None = (
            None  # the op, the spec and the tokens of the latest call
        )

    def recorded(self, op: Any, spec: Any, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a bound op that records each of its calls. Replaying a graph records none."""

        def call(first: torch.Tensor, *rest: Any) -> Any:
            self.calls += 1
            self.latest = (op, spec, first.shape[0])
            return function(first, *rest)

        return call
