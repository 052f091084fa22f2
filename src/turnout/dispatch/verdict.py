"""Verdicts: what the trial found out about one kernel on one spec."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from turnout.dispatch.kernel import Kernel
from turnout.platforms.platform import Platform


class Timing(NamedTuple):
    """The time of one call, summarised over several rounds."""

    median_us: float
    spread: float  # the interquartile range, as a fraction of the median
    floor_us: float = 0.0  # the roofline time, which no kernel can beat


@dataclass(frozen=True)
class Verdict:
    """A kernel's errors and timings, and its failure if it had one. It is empty if untried."""

    failure: str | None = None  # what the kernel did, such as "raised ..."
    cure: str | None = None  # what the user can do about it
    transient: bool = False  # the failure may not recur, so it is not stored
    failed_at: int = 0  # the token count of the failure
    # The relative error at each token count where it passed.
    errors: Mapping[int, float] = field(default_factory=dict)
    timings: Mapping[int, Timing] = field(default_factory=dict)  # by token count

    def describe(self, kernel: Kernel, platform: Platform) -> str:
        """Returns the failure as a reason, worded to follow the kernel's name."""
        with_library = ""
        if kernel.libraries:
            library = kernel.libraries[0]
            with_library = f" with {library} {platform.libraries[library]}"
        failure = self.failure
        if self.errors and self.failed_at > 1:
            failure = f"{failure}, at {self.failed_at} tokens"
        if self.transient:
            next_step = "it will be tried again at the next start"
        else:
            next_step = self.cure or "`turnout explain --retry` tries it again"
        return f"failed its trial{with_library}: it {failure}; {next_step}"

    def up_to(self, max_tokens: int) -> "Verdict":
        """Returns the verdict without its failure, if that took more than `max_tokens` tokens."""
        if self.failed_at > max_tokens:
            return Verdict(errors=self.errors, timings=self.timings)
        return self


Verdicts = Mapping[tuple[str, Any], Verdict]  # by kernel name and spec
