"""The registry of ops and kernels that a plan may choose from."""

from dataclasses import dataclass
from typing import Any

from turnout.dispatch.kernel import REFERENCE, Kernel, reference_kernel
from turnout.dispatch.op import Op
from turnout.platforms.platform import Platform
from turnout.platforms.plugins import KERNELS_GROUP, load_plugins


@dataclass(frozen=True)
class Catalog:
    """All known ops and their kernels. The references are not listed, since every op has one."""

    ops: tuple[Op[Any], ...]
    kernels: tuple[Kernel, ...]

    @property
    def libraries(self) -> set[str]:
        """The import names of all the libraries that any kernel requires."""
        return {name for kernel in self.kernels for name in kernel.libraries}

    def candidates(self, op: Op[Any], spec: Any, platform: Platform | None = None) -> list[Kernel]:
        """Returns the op's kernels in order of priority, with the reference last.

        Given a platform, only the kernel that fits it best is kept for each provider.
        """
        kernels = [kernel for kernel in self.kernels if kernel.op is op]
        if platform:
            worst_first = sorted(kernels, key=lambda kernel: _fit(kernel, spec, platform))
            best_by_provider = {kernel.provider: kernel for kernel in worst_first}
            kernels = list(best_by_provider.values())
        kernels.sort(key=lambda kernel: (-kernel.priority, kernel.provider))
        return [*kernels, reference_kernel(op)]

    def providers(self, op_name: str | None = None) -> list[str]:
        """Returns the names of an op's providers, or of all providers, with the reference last."""
        names = {kernel.provider for kernel in self.kernels if op_name in (None, kernel.op.name)}
        return [*sorted(names), REFERENCE]

    def with_plugins(self) -> "Catalog":
        """Returns the catalog with the kernels of the installed plugins added."""
        loaded = load_plugins(KERNELS_GROUP, Kernel, self._validate_plugin_kernel)
        added = [kernel.with_plugin(plugin) for kernel, plugin in loaded.items()]
        return Catalog(self.ops, (*self.kernels, *added))

    def _validate_plugin_kernel(self, kernel: Kernel, earlier: list[Kernel]) -> None:
        op = kernel.op
        if op not in self.ops:
            raise ValueError(f"its op must be one of those that turnout.ops exports, not {op.name}")
        taken = Catalog(self.ops, (*self.kernels, *earlier)).providers(op.name)
        if kernel.provider in taken:
            raise ValueError(f"{op.name} already has a provider named {kernel.provider}")


def _fit(kernel: Kernel, spec: Any, platform: Platform) -> tuple[bool, bool, int]:
    """Returns a sort key that is highest for a kernel that can run here, if only interpreted.

    If none can, the one that comes closest to the spec gives the provider's reason.
    """
    try:
        can_run = kernel.objection(spec, platform, forced=True) is None
        unhandled = kernel.unhandled_fields(kernel.implemented_spec(spec))
        return kernel.is_for(platform), can_run, -len(unhandled)
    except Exception:  # the plan reports this as a faulty declaration
        return False, False, 0
