"""The ops and kernels that a plan may choose from."""

from dataclasses import dataclass
from typing import Any

from turnout.dispatch.kernel import REFERENCE, Kernel, reference_kernel
from turnout.dispatch.op import Op
from turnout.dispatch.plugins import KERNELS, load_plugins
from turnout.platforms.platform import Platform


@dataclass(frozen=True)
class Catalog:
    ops: tuple[Op[Any], ...]
    kernels: tuple[Kernel, ...]

    @property
    def libraries(self) -> set[str]:
        return {name for kernel in self.kernels for name in kernel.libraries}

    def candidates(self, op: Op[Any], spec: Any, platform: Platform | None = None) -> list[Kernel]:
        """By priority, the reference last. Of a provider's several kernels, a platform gets the one that fits best."""
        kernels = [kernel for kernel in self.kernels if kernel.op is op]
        if platform:
            by_fit = sorted(kernels, key=lambda kernel: _fit(kernel, spec, platform))
            kernels = list({kernel.provider: kernel for kernel in by_fit}.values())
        return [
            *sorted(kernels, key=lambda kernel: (-kernel.priority, kernel.provider)),
            reference_kernel(op),
        ]

    def providers(self, op_name: str | None = None) -> list[str]:
        named = {kernel.provider for kernel in self.kernels if op_name in (None, kernel.op.name)}
        return [*sorted(named), REFERENCE]

    def with_plugins(self) -> "Catalog":
        def check(kernel: Kernel, earlier: list[Kernel]) -> None:
            if kernel.op not in self.ops:
                raise ValueError(
                    f"its op must be one of those that turnout.ops exports, not {kernel.op.name}"
                )
            if kernel.provider in Catalog(self.ops, (*self.kernels, *earlier)).providers(
                kernel.op.name
            ):
                raise ValueError(f"{kernel.op.name} already has a provider named {kernel.provider}")

        added = (
            each.brought_by(plugin) for each, plugin in load_plugins(KERNELS, Kernel, check).items()
        )
        return Catalog(self.ops, (*self.kernels, *added))


def _fit(kernel: Kernel, spec: Any, platform: Platform) -> tuple[bool, bool]:
    try:
        return kernel.is_for(platform), kernel.objection(spec, platform) is None
    except Exception:  # which the plan reports as a faulty declaration
        return False, False
