"""The one setting that overrides the choice of kernels."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from turnout.config.vllm_switches import Switch
from turnout.dispatch import disk_cache
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.kernel import REFERENCE
from turnout.dispatch.once import warn_once

VARIABLE = "TURNOUT_KERNELS"


@dataclass(frozen=True)
class Overrides:
    forced: dict[str, str] = field(default_factory=dict)  # provider, by op
    banned: frozenset[tuple[str, str]] = frozenset()  # (op, provider)
    preferred: frozenset[tuple[str, str]] = frozenset()  # each wins wherever it can run

    def over(self, weaker: "Overrides") -> "Overrides":
        """Both, with this one deciding wherever they disagree."""
        wanted = self.preferred | self.forced.items()
        decided = {op for op, _ in wanted}
        forced = {
            op: each
            for op, each in weaker.forced.items()
            if op not in decided and (op, each) not in self.banned
        }
        preferred = {pair for pair in weaker.preferred - self.banned if pair[0] not in decided}
        return Overrides(
            forced | self.forced, self.banned | (weaker.banned - wanted), self.preferred | preferred
        )


def read_overrides(
    setting: str | None, catalog: Catalog, switches: Iterable[Switch] = ()
) -> Overrides:
    """None reads the environment. The setting overrules vLLM's switches."""
    for name in os.environ:
        if name.startswith("TURNOUT_") and name not in (VARIABLE, disk_cache.VARIABLE):
            warn_once(
                f"{name} has no effect: Turnout's only variables are {VARIABLE} and {disk_cache.VARIABLE}"
            )
    own = _parse(os.environ.get(VARIABLE, "") if setting is None else setting, catalog)
    return own.over(_parse(",".join(switch.kernels for switch in switches), catalog))


def _parse(setting: str, catalog: Catalog) -> Overrides:
    """A comma list of OP=PROVIDER or PROVIDER to force, -[OP.]PROVIDER to ban and +[OP.]PROVIDER to prefer."""
    ops = [op.name for op in catalog.ops]
    everywhere: dict[str, str] = {}
    by_op: dict[str, str] = {}
    signed: dict[str, set[tuple[str, str]]] = {"-": set(), "+": set()}
    for item in filter(None, map(str.strip, setting.split(","))):
        sign = item[0] if item[0] in signed else ""
        op, separator, provider = map(
            str.strip, item.removeprefix(sign).rpartition("." if sign else "=")
        )
        if separator:
            _check_name(item, "op", op, ops)
        _check_name(
            item, f"provider of {op}" if op else "provider", provider, catalog.providers(op or None)
        )
        if sign == "-" and provider == REFERENCE:
            raise ValueError(
                f"kernels: {item!r} is not possible, because the reference is every op's last resort"
            )
        if (
            sign == "-" and not op
        ):  # a library is banned because it is broken, so all that needs it goes too
            signed[sign] |= {
                (each.op.name, each.provider)
                for each in catalog.kernels
                if provider in each.libraries
            }
        for target in [op] if op else [name for name in ops if provider in catalog.providers(name)]:
            if sign:
                signed[sign].add((target, provider))
            else:
                chosen = by_op if op else everywhere
                chosen[target] = _one_of(target, chosen.get(target, provider), provider, catalog)
    banned = frozenset(signed["-"])
    # What names an op wins over what does not: "triton,-rope.triton" and "reference,rope=triton" both work.
    forced = {
        op: provider for op, provider in everywhere.items() if (op, provider) not in banned
    } | by_op
    if conflicts := sorted(banned & by_op.items()):
        raise ValueError("kernels: {}.{} is both forced and banned".format(*conflicts[0]))
    if overruled := set(everywhere.values()) - {
        provider for op, provider in everywhere.items() - banned
    }:
        raise ValueError(f"kernels: {overruled.pop()} is both forced and banned")
    return Overrides(forced, banned, frozenset(signed["+"] - banned))


def _one_of(op: str, first: str, second: str, catalog: Catalog) -> str:
    """Of two providers that are both forced, a library's opt-in one wins over its default one."""
    for kernel in catalog.kernels:
        if (
            kernel.opt_in
            and kernel.op.name == op
            and {first, second} - {*kernel.libraries} == {kernel.provider}
        ):
            return kernel.provider
    if first != second:
        raise ValueError(f"kernels: both {first} and {second} are forced for {op}")
    return first


def _check_name(item: str, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ValueError(
            f"kernels: in {item!r}, {name!r} is not a known {kind}; choose from {', '.join(known)}"
        )
