"""The ops and kernels that a plan may choose from."""

from dataclasses import dataclass, replace
from typing import Any

from turnout.dispatch.kernel import REFERENCE, Kernel, reference_kernel
from turnout.dispatch.op import Op
from turnout.dispatch.platform import Platform
from turnout.dispatch.plugins import KERNELS, load_plugins


@dataclass(frozen=True)
class Catalog:
    ops: tuple[Op[Any], ...]
    kernels: tuple[Kernel, ...]

    @property
    def libraries(self) -> set[str]:
        return {name for kernel in self.kernels for name in kernel.libraries}

    def candidates(self, op: Op[Any], spec: Any, platform: Platform | None = None) -> list[Kernel]:
        """By priority, the reference last. Of a provider's kernels for different chips, a platform gets its own."""
        kernels = [kernel for kernel in self.kernels if kernel.op is op]
        if platform:
            by_fit = sorted(kernels, key=lambda kernel: kernel.is_for(platform))
            kernels = list({kernel.provider: kernel for kernel in by_fit}.values())
        return [*sorted(kernels, key=lambda kernel: (-kernel.priority, kernel.provider)), reference_kernel(op)]

    def providers(self, op_name: str | None = None) -> list[str]:
        named = {kernel.provider for kernel in self.kernels if op_name in (None, kernel.op.name)}
        return [*sorted(named), REFERENCE]

    def with_plugins(self) -> "Catalog":
        def check(kernel: Kernel, earlier: list[Kernel]) -> None:
            if kernel.op not in self.ops:
                raise ValueError(f"its op must be one of those that turnout.ops exports, not {kernel.op.name}")
            if kernel.provider in Catalog(self.ops, (*self.kernels, *earlier)).providers(kernel.op.name):
                raise ValueError(f"{kernel.op.name} already has a provider named {kernel.provider}")

        added = (replace(each, declared_in=module) for each, module in load_plugins(KERNELS, Kernel, check).items())
        return Catalog(self.ops, (*self.kernels, *added))
