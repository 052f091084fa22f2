"""Records a model's kernel calls, so that another thread can tell a slow step from a hang."""

from collections.abc import Callable
from typing import Any

import torch


class KernelActivity:
    """The number of kernel calls so far, and the latest of them."""

    def __init__(self) -> None:
        self.calls = 0
        # The op, the spec and the token count. A plain tuple is quicker to make at every call.
        self.latest: tuple[Any, Any, int] | None = None

    def recorded(self, op: Any, spec: Any, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a bound op that records each of its calls. Replaying a graph records none."""

        def call(first: torch.Tensor, *rest: Any) -> Any:
            self.calls += 1
            self.latest = (op, spec, first.shape[0])
            return function(first, *rest)

        return call
