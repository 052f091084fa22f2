"""Rewrites the tables in hardware.md from the plans of `turnout explain --platform`.

Run it as `python docs/hardware_table.py`.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from turnout.bench.kernels import standard_op_uses
from turnout.dispatch.overrides import Overrides
from turnout.dispatch.plan import make_plan
from turnout.engine.startup.precision import choose_precision
from turnout.ops.catalog import built_in_catalog
from turnout.platforms.platform import Platform
from turnout.platforms.presets import PRESETS, preset_platform

PAGE = Path(__file__).with_name("hardware.md")
COLUMNS = ("rope", "attention", "linear", "mxfp4_moe")
QUANTIZED_COLUMNS = ("quantized_linear", "w8a8_linear")
VENDORS = ("flashinfer", "aiter", "torch_npu")


def providers(platform: Platform) -> dict[str, str]:
    """Returns the providers that each op gets on a platform, from few tokens to many."""
    op_uses = standard_op_uses(*choose_precision("auto", platform))
    plan = make_plan(op_uses, platform, built_in_catalog(), Overrides())
    names_by_op: dict[str, list[str]] = {}
    for choice in plan.choices:
        names_by_op.setdefault(choice.kernel.op.name, []).append(f"`{choice.kernel.provider}`")
    return {op: ", ".join(dict.fromkeys(names)) for op, names in names_by_op.items()}


def row(preset: str) -> list[str]:
    """Returns the cells of one preset's row."""
    platform = PRESETS[preset]
    default = providers(platform)
    with_vendors = providers(preset_platform(preset, VENDORS))
    changes = [f"`{op}`: {names}" for op, names in with_vendors.items() if names != default[op]]
    op_cells = [default[op] for op in COLUMNS]
    graphs = "yes" if platform.graphs else "no"
    return [f"`{preset}`", platform.arch, *op_cells, graphs, "; ".join(changes)]


def quantized_row(preset: str) -> list[str]:
    """Returns the cells of one preset's row for quantized layers."""
    platform = PRESETS[preset]
    default = providers(platform)
    activation_types = choose_precision("auto", platform).activation_types
    op_cells = [default.get(op, "") for op in QUANTIZED_COLUMNS]
    return [f"`{preset}`", *op_cells, ", ".join(activation_types) or "none"]


def markdown(headers: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def table() -> str:
    """Returns the table of 16-bit layers, and then that of quantized ones."""
    op_headers = [f"`{op}`" for op in COLUMNS]
    headers = ["Platform", "Chip", *op_headers, "Graphs", "With the vendor's library"]
    quantized_headers = ["Platform", *(f"`{op}`" for op in QUANTIZED_COLUMNS), "8-bit activations"]
    first = markdown(headers, map(row, PRESETS))
    second = markdown(quantized_headers, map(quantized_row, PRESETS))
    return f"{first}\n{second}"


def page() -> str:
    """Returns the text of hardware.md with new tables."""
    return re.sub(r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)", table(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
