"""A provider's implementation of an op, and what it declares that it can do."""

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
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform
from turnout.platforms.plugins import Plugin, prints_to_stderr

REFERENCE = "reference"  # the provider name of every op's plain PyTorch implementation


class _Anything:
    def __contains__(self, value: object) -> bool:
        return True


ANY: Container[Any] = _Anything()
ANY_COUNT = range(1, sys.maxsize)  # every token count


@dataclass(frozen=True, kw_only=True, eq=False)
class Kernel:
    """The declaration of a kernel. It must not import the kernel's library: only `build` may.

    A kernel fails closed. It is given only the platforms and the spec values that it lists.
    """

    op: Op[Any]
    provider: str
    build: Callable[[Any, Device], Function]
    # The values that it supports for each spec field. A field left out must be at its default.
    handles: Mapping[str, Container[Any]]
    platforms: Container[str]
    archs: Container[str] = ANY
    requires: tuple[str, ...] = ()  # by import name, such as "triton>=3.6"
    tokens: range = ANY_COUNT
    priority: int = 0  # the highest wins, unless the trial finds another to be faster
    # Returns the token counts at which its priority holds. At others, it must be timed to win.
    fastest: Callable[[Any, Platform], range] = lambda spec, platform: ANY_COUNT
    # Returns token counts that between them run all the code that it compiles on first use.
    variants: Callable[[Any, Platform], Iterable[int]] = lambda spec, platform: ()
    layout: Layout | None = None  # of its weights; None for the checkpoint's
    capturable: bool = True  # in a CUDA graph
    opt_in: bool = False  # it changes the numbers, so it runs only when asked for
    # Returns a reason if its first use would compile for too long to be worth benchmarking.
    # It then runs only when asked for.
    slow_build: Callable[[Platform], str | None] = lambda platform: None
    # The relative error that it may make. None derives the bound from the reference's error.
    error_bound: float | None = None
    # Returns a sentence for users who could install its library or opt in.
    hint: Callable[[Platform], str | None] = lambda platform: None
    # The plugin that it came from, or None if it is built in.
    plugin: Plugin | None = dataclasses.field(default=None, init=False)

    def __post_init__(self) -> None:
        self._validate_names()
        self._validate_containers()
        self._validate_options()

    @property
    def name(self) -> str:
        return f"{self.op.name}.{self.provider}"

    @property
    def is_reference(self) -> bool:
        return self.provider == REFERENCE

    @functools.cached_property
    def libraries(self) -> list[str]:
        """The import names in `requires`."""
        return [Requirement(text).name for text in self.requires]

    def with_plugin(self, plugin: Plugin) -> "Kernel":
        """Returns a copy that is marked as coming from `plugin`."""
        copy = dataclasses.replace(self)
        object.__setattr__(copy, "plugin", plugin)
        return copy

    def is_for(self, platform: Platform) -> bool:
        """Returns whether it is made for the platform's kind and architecture."""
        return platform.kind in self.platforms and platform.arch in self.archs

    def is_interpreted(self, platform: Platform) -> bool:
        """Returns whether it would run in an interpreter, as with TRITON_INTERPRET=1."""
        return any(name in platform.interpreted for name in self.libraries)

    def objection(self, spec: Any, platform: Platform, forced: bool = False) -> str | None:
        """Returns why it cannot compute `spec` on `platform`, or None if it can."""
        return self.unsupported(spec, platform, forced) or self.unmet_requirement(platform)

    def unsupported(self, spec: Any, platform: Platform, forced: bool = False) -> str | None:
        """Returns why it does not support the device or the spec, whatever is installed."""
        # An interpreter is for debugging and far too slow to choose, so it counts only if forced.
        if not (forced and self.is_interpreted(platform)):
            if platform.kind not in self.platforms:
                return f"does not run on {platform.kind}"
            if platform.arch not in self.archs:
                return f"is not made for {platform.arch}"
        unhandled = self.unhandled_fields(self.implemented_spec(spec))
        if unhandled:
            values = ", ".join(f"{name}={getattr(spec, name)}" for name in unhandled)
            return f"does not handle {values}"
        return None

    def unmet_requirement(self, platform: Platform) -> str | None:
        """Returns which library is missing or has the wrong version, or None if none is."""
        for requirement in map(Requirement, self.requires):
            installed = platform.libraries.get(requirement.name)
            if installed is None:
                return f"needs {requirement}, which is not installed"
            try:
                version = Version(installed)
            except InvalidVersion:  # the trial finds out whether it works
                continue
            if not requirement.specifier.contains(version, prereleases=True):
                return f"needs {requirement}, but {installed} is installed"
        return None

    def implemented_spec(self, spec: Any) -> Any:
        """Returns the spec that it computes by itself.

        That is `spec` if it handles every fusion that is set, and otherwise `spec` with no fusions.
        """
        if set(self.unhandled_fields(spec)).isdisjoint(self.op.fusions):
            return spec
        defaults = {
            field.name: field.default
            for field in dataclasses.fields(spec)
            if field.name in self.op.fusions
        }
        return dataclasses.replace(spec, **defaults)

    def bind(self, spec: Any, device: Device) -> Function:
        """Builds the function for `spec`, and adds around it any fused steps that it lacks."""
        implemented = self.implemented_spec(spec)
        with prints_to_stderr():
            function = self.build(implemented, device)
        return function if implemented == spec else self.op.complete(spec, function)

    def unhandled_fields(self, spec: Any) -> list[str]:
        """Returns the names of the spec's fields whose values it does not handle."""
        unhandled = []
        for field in dataclasses.fields(spec):
            supported = self.handles.get(field.name, (field.default,))
            if getattr(spec, field.name) not in supported:
                unhandled.append(field.name)
        return unhandled

    def _validate_names(self) -> None:
        if not self.provider.isidentifier():  # the kernels setting could not name it
            raise ValueError(f"a provider's name must be one word, unlike {self.provider!r}")
        if isinstance(self.requires, str) or not all(map(str.isidentifier, self.libraries)):
            raise ValueError(
                f"{self.name}: requires must be a tuple of import names, such as ('triton>=3.6',)"
            )
        unknown = self.handles.keys() - {field.name for field in dataclasses.fields(self.op.spec)}
        if unknown:
            raise ValueError(
                f"{self.name} handles {min(unknown)}, which is no field of {self.op.spec.__name__}"
            )

    def _validate_containers(self) -> None:
        containers = {"platforms": self.platforms, "archs": self.archs, **self.handles}
        for name, values in containers.items():
            # A string would match its substrings: "sm_10" is in "sm_100".
            if isinstance(values, str) or not isinstance(values, Container):
                raise ValueError(
                    f"{self.name}: {name} must be ANY or a tuple of values, not {values!r}"
                )

    def _validate_options(self) -> None:
        valid_tokens = self.tokens and self.tokens.start >= 1 and self.tokens.step == 1
        if not valid_tokens or not isinstance(self.priority, int):
            raise ValueError(
                f"{self.name}: tokens must be a range of counts from 1, and priority an integer"
            )
        if self.error_bound is not None and not self.opt_in:
            raise ValueError(f"{self.name} has an error bound of its own, so it must be opt-in")
        if self.layout and not self.op.takes_layouts:
            raise ValueError(
                f"{self.name} has its own layout, "
                f"but the weights of {self.op.name} cannot be rearranged"
            )
        # The reference cannot read the layout, so it could not take the other token counts.
        if self.layout and self.tokens != ANY_COUNT:
            raise ValueError(
                f"{self.name} has its own layout, so it must take any number of tokens"
            )


def reference_kernel(op: Op[Any]) -> Kernel:
    """Returns the op's reference as a kernel. It handles everything, so a plan always exists."""
    names = [field.name for field in dataclasses.fields(op.spec)]
    return Kernel(
        op=op,
        provider=REFERENCE,
        build=op.reference,
        handles={name: ANY for name in names if name not in op.fusions},
        platforms=ANY,
        capturable=op.reference_capturable,
    )
