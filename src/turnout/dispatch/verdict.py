"""What the trial found out about one kernel on one spec."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from turnout.dispatch.kernel import Kernel
from turnout.platforms.platform import Platform


class Timing(NamedTuple):
    median_us: float
    spread: float  # the interquartile range, as a share of the median
    floor_us: float = 0.0


@dataclass(frozen=True)
class Verdict:
    failure: str | None = None  # what it did, such as "raised ..."
    cure: str | None = None
    transient: bool = False  # the failure may not come again, so it is not stored
    failed_at: int = 0  # tokens
    errors: Mapping[int, float] = field(
        default_factory=dict
    )  # relative, at each token count that it passed at
    timings: Mapping[int, Timing] = field(default_factory=dict)  # by token count

    def describe(self, kernel: Kernel, platform: Platform) -> str:
        """The failure, as a reason that follows the kernel's name."""
        found = "".join(f" with {name} {platform.libraries[name]}" for name in kernel.libraries[:1])
        after = "it will be tried again at the next start" if self.transient else self.cure
        what = (
            f"{self.failure}, at {self.failed_at} tokens"
            if self.errors and self.failed_at > 1
            else self.failure
        )
        return f"failed its trial{found}: it {what}; {after or '`turnout explain --retry` tries it again'}"

    def up_to(self, tokens: int) -> "Verdict":
        """A failure at a larger count does not hold against a kernel that will never be given so many."""
        return (
            Verdict(errors=self.errors, timings=self.timings) if self.failed_at > tokens else self
        )


Verdicts = Mapping[tuple[str, Any], Verdict]  # by kernel name and spec
