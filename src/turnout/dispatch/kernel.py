"""A provider's implementation of an op, and what it declares that it can do."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from turnout.dispatch.layout import Layout
from turnout.dispatch.op import Function, Op
from turnout.dispatch.plugins import Plugin, prints_to_stderr
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

REFERENCE = "reference"


class _Anything:
    def __contains__(self, value: object) -> bool:
        return True


ANY: Container[Any] = _Anything()
ANY_COUNT = range(1, sys.maxsize)


@dataclass(frozen=True, kw_only=True, eq=False)
class Kernel:
    """Declaring one must not import its library: only `build` may."""

    op: Op[Any]
    provider: str
    build: Callable[[Any, Device], Function]
    handles: Mapping[
        str, Container[Any]
    ]  # the values of each spec field; one left out must be at its default
    platforms: Container[str]
    archs: Container[str] = ANY
    requires: tuple[str, ...] = ()  # such as "triton>=3.6", by import name
    tokens: range = ANY_COUNT
    priority: int = 0  # the highest wins, unless the trial finds another to be faster
    # The token counts at which its priority holds. At others, it must be timed to win.
    fastest: Callable[[Any, Platform], range] = lambda spec, platform: ANY_COUNT
    # Token counts that between them run all the code that it compiles on first use.
    variants: Callable[[Any, Platform], Iterable[int]] = lambda spec, platform: ()
    layout: Layout | None = None  # of its weights; None for the checkpoint's
    capturable: bool = True
    opt_in: bool = False  # it changes the numbers, so it runs only when asked for
    # Why its first use would compile for too long to be worth a race, if so. It then runs only when asked for.
    slow_build: Callable[[Platform], str | None] = lambda platform: None
    error_bound: float | None = (
        None  # relative; None for the bound that the reference's own error sets
    )
    hint: Callable[[Platform], str | None] = lambda platform: (
        None
    )  # for users who could install it or opt in
    plugin: Plugin | None = dataclasses.field(
        default=None, init=False
    )  # which brought it; None if it is built in

    def __post_init__(self) -> None:
        if not self.provider.isidentifier():  # the kernels setting could not name it
            raise ValueError(f"a provider's name must be one word, unlike {self.provider!r}")
        if isinstance(self.requires, str) or not all(
            name.isidentifier() for name in self.libraries
        ):
            raise ValueError(
                f"{self.name}: requires must be a tuple of import names, such as ('triton>=3.6',)"
            )
        if unknown := sorted(
            self.handles.keys() - {each.name for each in dataclasses.fields(self.op.spec)}
        ):
            raise ValueError(
                f"{self.name} handles {unknown[0]}, which is no field of {self.op.spec.__name__}"
            )
        for name, values in {
            "platforms": self.platforms,
            "archs": self.archs,
            **self.handles,
        }.items():
            if isinstance(values, str) or not isinstance(
                values, Container
            ):  # "sm_10" is in "sm_100"
                raise ValueError(
                    f"{self.name}: {name} must be ANY or a tuple of values, not {values!r}"
                )
        if (
            not self.tokens
            or self.tokens.start < 1
            or self.tokens.step != 1
            or not isinstance(self.priority, int)
        ):
            raise ValueError(
                f"{self.name}: tokens must be a range of counts from 1, and priority an integer"
            )
        if self.error_bound is not None and not self.opt_in:
            raise ValueError(f"{self.name} has an error bound of its own, so it must be opt-in")
        if self.layout and not self.op.takes_layouts:
            raise ValueError(
                f"{self.name} has its own layout, but the weights of {self.op.name} cannot be rearranged"
            )
        if (
            self.layout and self.tokens != ANY_COUNT
        ):  # the reference could not take the other counts
            raise ValueError(
                f"{self.name} has its own layout, so it must take any number of tokens"
            )

    @property
    def name(self) -> str:
        return f"{self.op.name}.{self.provider}"

    @functools.cached_property
    def libraries(self) -> list[str]:
        return [Requirement(text).name for text in self.requires]

    def brought_by(self, plugin: Plugin) -> "Kernel":
        marked = dataclasses.replace(self)
        object.__setattr__(marked, "plugin", plugin)
        return marked

    def is_for(self, platform: Platform) -> bool:
        return platform.kind in self.platforms and platform.arch in self.archs

    def is_interpreted(self, platform: Platform) -> bool:
        return any(name in platform.interpreted for name in self.libraries)

    def objection(self, spec: Any, platform: Platform, forced: bool = False) -> str | None:
        """Why this kernel cannot compute `spec` on `platform`, or None if it can."""
        # An interpreter is for checking kernels and far too slow to choose, so it counts only when asked for.
        interpreted = forced and self.is_interpreted(platform)
        if platform.kind not in self.platforms and not interpreted:
            return f"does not run on {platform.kind}"
        if platform.arch not in self.archs and not interpreted:
            return f"is not made for {platform.arch}"
        if unhandled := self._unhandled(self.own_part(spec)):
            return "does not handle " + ", ".join(
                f"{name}={getattr(spec, name)}" for name in unhandled
            )
        return self.unmet_requirement(platform)

    def unmet_requirement(self, platform: Platform) -> str | None:
        for requirement in map(Requirement, self.requires):
            version = platform.libraries.get(requirement.name)
            if version is None:
                return f"needs {requirement}, which is not installed"
            with contextlib.suppress(
                InvalidVersion
            ):  # the trial finds out about a version that has no meaning
                if not requirement.specifier.contains(Version(version), prereleases=True):
                    return f"needs {requirement}, but {version} is installed"
        return None

    def own_part(self, spec: Any) -> Any:
        """The spec that this kernel computes by itself: without the fusions, unless it handles all that are set."""
        if set(self._unhandled(spec)).isdisjoint(self.op.fusions):
            return spec
        defaults = {
            each.name: each.default
            for each in dataclasses.fields(spec)
            if each.name in self.op.fusions
        }
        return dataclasses.replace(spec, **defaults)

    def bind(self, spec: Any, device: Device) -> Function:
        own = self.own_part(spec)
        with prints_to_stderr():
            function = self.build(own, device)
        return function if own == spec else self.op.complete(spec, function)

    def _unhandled(self, spec: Any) -> list[str]:
        return [
            each.name
            for each in dataclasses.fields(spec)
            if getattr(spec, each.name) not in self.handles.get(each.name, (each.default,))
        ]


def reference_kernel(op: Op[Any]) -> Kernel:
    """The op's reference as a kernel. It handles everything, so a plan always exists."""
    handles = {
        each.name: ANY for each in dataclasses.fields(op.spec) if each.name not in op.fusions
    }
    return Kernel(
        op=op,
        provider=REFERENCE,
        build=op.reference,
        handles=handles,
        platforms=ANY,
        capturable=op.reference_capturable,
    )
