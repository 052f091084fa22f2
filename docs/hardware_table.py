"""Rewrites the table in hardware.md from the plans of `turnout explain --platform`: python docs/hardware_table.py"""

import re
from pathlib import Path

from turnout.bench.kernels import standard_op_uses
from turnout.dispatch.overrides import Overrides
from turnout.dispatch.plan import make_plan
from turnout.engine.precision import choose_precision
from turnout.ops.catalog import built_in_catalog
from turnout.platforms.platform import Platform
from turnout.platforms.presets import PRESETS, preset_platform

PAGE = Path(__file__).with_name("hardware.md")
COLUMNS = ("rope", "attention", "linear", "mxfp4_moe")
VENDORS = ("flashinfer", "aiter", "torch_npu")


def providers(platform: Platform) -> dict[str, str]:
    """By op, from few tokens to many."""
    needs = standard_op_uses(*choose_precision("auto", platform))
    found: dict[str, dict[str, None]] = {}
    for choice in make_plan(needs, platform, built_in_catalog(), Overrides()).choices:
        found.setdefault(choice.kernel.op.name, {})[f"`{choice.kernel.provider}`"] = None
    return {op: ", ".join(names) for op, names in found.items()}


def table() -> str:
    rows = [
        ["Platform", "Chip", *(f"`{op}`" for op in COLUMNS), "Graphs", "With the vendor's library"]
    ]
    rows.append(["---"] * len(rows[0]))
    for name, platform in PRESETS.items():
        plain, full = providers(platform), providers(preset_platform(name, VENDORS))
        changes = "; ".join(f"`{op}`: {full[op]}" for op in full if full[op] != plain[op])
        rows.append(
            [
                f"`{name}`",
                platform.arch,
                *map(plain.get, COLUMNS),
                "yes" if platform.graphs else "no",
                changes,
            ]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page() -> str:
    return re.sub(r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)", table(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
