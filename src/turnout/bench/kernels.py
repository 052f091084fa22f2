"""Times the kernels of each op in a plan."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from turnout.config.rope import Frequencies
from turnout.dispatch import failures
from turnout.dispatch.candidates import OpUse, exclusion
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.choice import Choice
from turnout.dispatch.disturbance import Monitor
from turnout.dispatch.layout import Layout
from turnout.dispatch.op import Function
from turnout.dispatch.overrides import Overrides
from turnout.dispatch.plan import Plan
from turnout.dispatch.report import value_as_json
from turnout.dispatch.timing import alternate, measure_ceilings, rotating_inputs, timer
from turnout.distributed.devices import open_for
from turnout.distributed.rank_info import RankInfo
from turnout.ops.attention.op import ATTENTION, AttentionSpec
from turnout.ops.embedding.op import EMBEDDING, EmbeddingSpec
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec
from turnout.ops.norm.op import NORM, NormSpec
from turnout.ops.rope.op import ROPE, RopeSpec
from turnout.ops.sampling.op import SAMPLING, SamplingSpec
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec

# Calls rotate over inputs that together exceed any cache, up to a number that keeps a graph small.
_ROTATED_BYTES, _MAX_INPUTS = 256 << 20, 256


def standard_op_uses(dtype: torch.dtype, weight_dtype: torch.dtype | None = None) -> list[OpUse]:
    """Each op at the sizes of Qwen3-VL-4B, the experts at those of gpt-oss-20b, and the windows at Qwen2.5-VL's."""
    heads: dict[str, Any] = dict(dtype=dtype, heads=32, kv_heads=8, head_dim=128)
    rope = RopeSpec(
        **heads,
        rotary_dim=128,
        frequencies=Frequencies(5e6),
        sections=(24, 20, 20),
        interleaved=True,
    )
    attention = AttentionSpec(**heads, block_size=16)
    linear = LinearSpec(dtype=dtype, outputs=6144, inputs=2560, weight_dtype=weight_dtype)
    return [
        OpUse(ROPE, rope, "MRoPE"),
        OpUse(ROPE, replace(rope, norm_eps=1e-6, cache_block=16), "MRoPE, norm, cache write"),
        OpUse(ATTENTION, attention, "prefill"),
        OpUse(ATTENTION, replace(attention, decode=True), "decode"),
        OpUse(NORM, NormSpec(dtype=dtype, size=2560, eps=1e-6, residual=True), "decoder"),
        OpUse(LINEAR, linear, "qkv"),
        OpUse(LINEAR, replace(linear, outputs=2 * 9728, activation="swiglu"), "gate and up"),
        OpUse(
            MXFP4_MOE, MoeSpec(dtype=dtype, experts=32, top_k=4, hidden=2880, inner=2880), "experts"
        ),
        OpUse(EMBEDDING, EmbeddingSpec(dtype=dtype, vocab_size=151936, size=2560), "tokens"),
        OpUse(SAMPLING, SamplingSpec(dtype=dtype, vocab_size=151936), "logits"),
        OpUse(VISION_ATTENTION, VisionAttentionSpec(dtype=dtype, heads=16, head_dim=64), "vision"),
        OpUse(
            VISION_ATTENTION,
            VisionAttentionSpec(dtype=dtype, heads=16, head_dim=80, window=64),
            "vision windows",
        ),
    ]


class Contender(NamedTuple):
    name: str
    make: Callable[[], Function]
    capturable: bool
    layout: Layout | None = None


class KernelBench:
    def __init__(self, plan: Plan, catalog: Catalog, overrides: Overrides, compiled: bool) -> None:
        self.plan, self.catalog, self.overrides, self.compiled = plan, catalog, overrides, compiled
        platform = replace(plan.platform, dependent_launch=False)  # each call is timed by itself
        self.device = open_for(RankInfo.first(1), platform)
        self._monitor = Monitor(self.device)
        with self.device.current():
            measure = partial(measure_ceilings, self.device, plan.choices[0].spec.dtype)
            self.ceilings, disturbance = self._monitor.watch(measure)
        self.ceilings_disturbed = disturbance.spoils_timing

    @torch.no_grad()
    def run(
        self, token_counts: list[int] | None, progress: Callable[[str, float], None]
    ) -> list[dict[str, Any]]:
        cases = [
            (choice, tokens)
            for choice in sorted(self.plan.choices, key=lambda choice: choice.kernel.op.name)
            for tokens in token_counts or self._usual_counts(choice)
            if tokens in choice.tokens
        ]
        results: list[dict[str, Any]] = []
        with self.device.current():
            for choice, tokens in cases:
                progress(f"Timing {choice.kernel.op.name}", len(results) / len(cases))
                results.append(self._measure(choice, tokens))
        return results

    def _usual_counts(self, choice: Choice) -> list[int]:
        op, on_cpu = choice.kernel.op, self.plan.platform.kind == "cpu"
        if op is SAMPLING or getattr(choice.spec, "decode", False):  # one token for each sequence
            return [1, 16] if on_cpu else [1, 64]
        if op in (ATTENTION, VISION_ATTENTION):
            return [256] if on_cpu else [512, 4096]
        if op is MXFP4_MOE:
            return [1, 16] if on_cpu else [1, 8, 64, 512, 4096]
        return [1, 256] if on_cpu else [1, 64, 2048, 16384]

    def _measure(self, choice: Choice, tokens: int) -> dict[str, Any]:
        op, spec = choice.kernel.op, choice.spec
        cost = op.cost(spec, tokens)
        inputs = cache(partial(self._inputs, choice, tokens))
        kernels: dict[str, dict[str, Any]] = {}
        timers = {}
        for name, make, capturable, layout in self._contenders(choice, tokens):
            note = "not in a graph" if self.plan.platform.graphs and not capturable else None
            try:
                function = make()
                timers[name] = timer(
                    self.device, [partial(function, *each) for each in inputs(layout)], capturable
                )
            except (
                Exception
            ) as error:  # such as no compiler, or no memory: the others are still worth timing
                note = f"failed: {failures.describe(error)}"
            kernels[name] = {"provider": name, "median_us": None, "spread": None, "note": note}
        timings, disturbance = self._monitor.watch(partial(alternate, list(timers.values())))
        for name, timing in zip(timers, timings, strict=True):
            kernels[name] |= dict(median_us=timing.median_us, spread=timing.spread)
        return {
            "op": op.name,
            "roles": list(choice.roles),
            "spec": value_as_json(spec),
            "tokens": tokens,
            "floor_us": self.ceilings.floor_us(cost),
            "disturbed": self.ceilings_disturbed or disturbance.spoils_timing,
            "planned": choice.kernel.provider,
            "kernels": list(kernels.values()),
        }

    def _inputs(self, choice: Choice, tokens: int, layout: Layout | None) -> list[tuple[Any, ...]]:
        op, spec = choice.kernel.op, choice.spec
        inputs = rotating_inputs(layout, op, spec, tokens, self.device, _ROTATED_BYTES, _MAX_INPUTS)
        return inputs * (
            _MAX_INPUTS // len(inputs)
        )  # a long round hides the cost of launching its graph

    def _contenders(self, choice: Choice, tokens: int) -> Iterator[Contender]:
        spec = choice.spec
        candidates = self.catalog.candidates(choice.kernel.op, spec, self.plan.platform)
        for kernel in candidates:
            if tokens in kernel.tokens and not exclusion(
                kernel, spec, self.plan.platform, self.overrides
            ):
                yield Contender(
                    kernel.provider,
                    partial(kernel.bind, spec, self.device),
                    kernel.capturable,
                    kernel.layout,
                )
        if (
            self.compiled and choice.kernel.op is not MXFP4_MOE
        ):  # which would compile again for every routing
            reference = candidates[-1]
            torch.compiler.reset()  # or it gives up on a function after a few shapes
            compiled = torch.compile(reference.bind(spec, self.device), dynamic=False)
            yield Contender("torch.compile", lambda: compiled, reference.capturable)
