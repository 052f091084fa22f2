"""Times every kernel of each op in a plan, for `turnout bench kernels`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from turnout.config.rope import Frequencies
from turnout.dispatch import failures
from turnout.dispatch.candidates import OpUse, find_exclusion
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.choice import Choice
from turnout.dispatch.disturbance import Monitor
from turnout.dispatch.kernel import reference_kernel
from turnout.dispatch.layout import Layout
from turnout.dispatch.op import Function, Op
from turnout.dispatch.overrides import Overrides
from turnout.dispatch.plan import Plan
from turnout.dispatch.plan_file import value_as_json
from turnout.dispatch.timing import make_warm_timer, measure_ceilings, rotating_inputs, round_robin
from turnout.dispatch.verdict import Timing
from turnout.distributed.devices import open_rank_device
from turnout.distributed.rank_info import RankInfo
from turnout.ops.attention.op import ATTENTION, AttentionSpec
from turnout.ops.embedding.op import EMBEDDING, EmbeddingSpec
from turnout.ops.gated_delta.op import GATED_DELTA, GatedDeltaSpec
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import ExpertsSpec
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec
from turnout.ops.norm.op import NORM, NormSpec
from turnout.ops.quantize.format import FP8_GROUPS, ActivationFormat, ActivationType
from turnout.ops.quantize.op import QUANTIZE, QuantizeSpec
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR, QuantizedLinearSpec
from turnout.ops.rope.op import ROPE, RopeSpec
from turnout.ops.sampling.op import SAMPLING, SamplingSpec
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec
from turnout.ops.w8a8_linear.op import W8A8_LINEAR, W8A8_TOKENS, W8A8LinearSpec
from turnout.ops.w8a8_moe.op import W8A8_MOE, W8A8ExpertsSpec, find_w8a8_spec

# Calls rotate over inputs that together exceed any cache, up to a number that keeps a graph small.
_ROTATED_BYTES = 256 << 20
_MAX_INPUTS = 256
_QKV: dict[str, Any] = dict(outputs=6144, inputs=2560)
_EXPERT_OPS = (MOE, W8A8_MOE, MXFP4_MOE)
_EXPERTS: dict[str, Any] = dict(experts=128, top_k=8, hidden=2048, inner=768)
_GATE_UP: dict[str, Any] = dict(outputs=2 * 9728, inputs=2560, activation="swiglu")


def standard_op_uses(
    dtype: torch.dtype,
    weight_dtype: torch.dtype | None = None,
    activation_types: tuple[ActivationType, ...] = (),
) -> list[OpUse]:
    """Returns a use of each op at the sizes of Qwen3-VL-4B, for the fields of a `Precision`.

    MXFP4 experts have the sizes of gpt-oss-20b, other experts those of Qwen3-30B-A3B, the vision
    windows those of Qwen2.5-VL, and Gated DeltaNet the heads of Qwen3.5-35B-A3B.
    """
    heads: dict[str, Any] = dict(dtype=dtype, heads=32, kv_heads=8, head_dim=128)
    rope = RopeSpec(
        **heads,
        rotary_dim=128,
        frequencies=Frequencies(5e6),
        sections=(24, 20, 20),
        interleaved=True,
    )
    attention = AttentionSpec(**heads, block_size=16)
    linear = LinearSpec(dtype=dtype, weight_dtype=weight_dtype, **_QKV)
    experts = MoeSpec(dtype=dtype, experts=32, top_k=4, hidden=2880, inner=2880)
    delta = GatedDeltaSpec(dtype=dtype, key_heads=16, value_heads=32, key_dim=128, value_dim=128)
    vision = VisionAttentionSpec(dtype=dtype, heads=16, head_dim=64)
    return [
        OpUse(ROPE, rope, "MRoPE"),
        OpUse(ROPE, replace(rope, norm_eps=1e-6, cache_block=16), "MRoPE, norm, cache write"),
        OpUse(ATTENTION, attention, "prefill"),
        OpUse(ATTENTION, replace(attention, decode=True), "decode"),
        OpUse(GATED_DELTA, delta, "prefill"),
        OpUse(GATED_DELTA, replace(delta, decode=True), "decode", per_sequence=True),
        OpUse(NORM, NormSpec(dtype=dtype, size=2560, eps=1e-6, residual=True), "decoder"),
        OpUse(LINEAR, linear, "qkv"),
        OpUse(LINEAR, replace(linear, **_GATE_UP), "gate and up"),
        OpUse(MXFP4_MOE, experts, "experts"),
        OpUse(MOE, ExpertsSpec(dtype=dtype, weight_dtype=weight_dtype, **_EXPERTS), "experts"),
        OpUse(EMBEDDING, EmbeddingSpec(dtype=dtype, vocab_size=151936, size=2560), "tokens"),
        OpUse(SAMPLING, SamplingSpec(dtype=dtype, vocab_size=151936), "logits"),
        OpUse(VISION_ATTENTION, vision, "vision"),
        OpUse(VISION_ATTENTION, replace(vision, head_dim=80, window=64), "vision windows"),
        *_weight_only_uses(dtype),
        *(use for code_type in activation_types for use in _w8a8_uses(dtype, code_type)),
    ]


def _weight_only_uses(dtype: torch.dtype) -> list[OpUse]:
    fp8 = QuantizedLinearSpec(dtype=dtype, weight_type="fp8", shared_weight=True, **_QKV)
    int4 = QuantizedLinearSpec(
        dtype=dtype, weight_type="int4", group_size=128, scale_dtype=torch.bfloat16, **_GATE_UP
    )
    return [
        OpUse(QUANTIZED_LINEAR, fp8, "qkv, fp8"),
        OpUse(QUANTIZED_LINEAR, int4, "gate and up, int4"),
        OpUse(MOE, _fp8_experts(dtype).weight_only, "experts, block fp8"),
    ]


def _fp8_experts(dtype: torch.dtype) -> W8A8ExpertsSpec:
    return W8A8ExpertsSpec(dtype=dtype, block_scales=True, **_EXPERTS)


def _w8a8_uses(dtype: torch.dtype, code_type: ActivationType) -> list[OpUse]:
    by_token = ActivationFormat(code_type)
    qkv = W8A8LinearSpec(dtype=dtype, weight_type=code_type, **_QKV)
    if code_type != "fp8":
        return [OpUse(W8A8_LINEAR, qkv, f"qkv, {code_type}", tokens=W8A8_TOKENS)]
    norm = NormSpec(dtype=dtype, size=2560, eps=1e-6, residual=True, output_format=by_token)
    quantize = QuantizeSpec(dtype=dtype, size=4096, output_format=by_token)
    gate_up = replace(qkv, group_size=128, block_scales=True, output_format=FP8_GROUPS, **_GATE_UP)
    uses = [
        OpUse(NORM, norm, "decoder to fp8", tokens=W8A8_TOKENS),
        OpUse(QUANTIZE, quantize, "attention output", tokens=W8A8_TOKENS),
        OpUse(W8A8_LINEAR, qkv, "qkv, fp8", tokens=W8A8_TOKENS),
        OpUse(W8A8_LINEAR, gate_up, "gate and up, block fp8", tokens=W8A8_TOKENS),
    ]
    experts = find_w8a8_spec(_fp8_experts(dtype).weight_only)
    if experts:
        uses.append(OpUse(W8A8_MOE, experts, "experts, block fp8", tokens=experts.tokens))
    return uses


class _Implementation(NamedTuple):
    """A kernel, or the reference under torch.compile."""

    name: str
    build: Callable[[], Function]
    capturable: bool
    layout: Layout | None = None


class KernelBench:
    """Times all the kernels that could run each of a plan's ops, not only the chosen ones.

    With `compiled`, it also times each op's reference under torch.compile.
    """

    def __init__(self, plan: Plan, catalog: Catalog, overrides: Overrides, compiled: bool) -> None:
        self._plan = plan
        self._catalog = catalog
        self._overrides = overrides
        self._compiled = compiled
        platform = replace(plan.platform, dependent_launch=False)  # each call is timed by itself
        self._device = open_rank_device(RankInfo.driver(1), platform)
        self._monitor = Monitor(self._device)
        with self._device.current():
            measure = partial(measure_ceilings, self._device, plan.choices[0].spec.dtype)
            self.ceilings, disturbance = self._monitor.watch(measure)
        self._ceilings_disturbed = disturbance.spoils_timing

    @torch.no_grad()
    def run(
        self, token_counts: list[int] | None, progress: Callable[[str, float], None]
    ) -> list[dict[str, Any]]:
        """Returns a JSON result for each spec and token count. None picks counts to suit the op."""
        cases = []
        for choice in sorted(self._plan.choices, key=lambda choice: choice.kernel.op.name):
            counts = token_counts or self._default_counts(choice)
            cases += [(choice, tokens) for tokens in counts if tokens in choice.tokens]

        results: list[dict[str, Any]] = []
        with self._device.current():
            for choice, tokens in cases:
                progress(f"Timing {choice.kernel.op.name}", len(results) / len(cases))
                results.append(self._measure(choice, tokens))
        return results

    def _default_counts(self, choice: Choice) -> list[int]:
        op = choice.kernel.op
        on_cpu = self._plan.platform.kind == "cpu"
        if op is SAMPLING or getattr(choice.spec, "decode", False):  # one token for each sequence
            return [1, 16] if on_cpu else [1, 64]
        if op in (ATTENTION, GATED_DELTA, VISION_ATTENTION):
            return [256] if on_cpu else [512, 4096]
        if op in _EXPERT_OPS:
            return [1, 16] if on_cpu else [1, 8, 64, 512, 4096]
        return [1, 256] if on_cpu else [1, 64, 2048, 16384]

    def _measure(self, choice: Choice, tokens: int) -> dict[str, Any]:
        inputs: dict[Layout | None, list[tuple[Any, ...]]] = {}
        notes: dict[str, str | None] = {}
        timers = {}
        for name, build, capturable, layout in self._implementations(choice, tokens):
            notes[name] = None
            if self._plan.platform.graphs and not capturable:
                notes[name] = "not in a graph"
            try:
                function = build()
                if layout not in inputs:
                    inputs[layout] = self._make_inputs(choice, tokens, layout)
                calls = [partial(function, *arguments) for arguments in inputs[layout]]
                timers[name] = make_warm_timer(self._device, calls, capturable)
            except Exception as error:  # such as no compiler; the others are still worth timing
                notes[name] = f"failed: {failures.describe(error)}"
        timings, disturbance = self._monitor.watch(partial(round_robin, timers))

        op = choice.kernel.op
        return {
            "op": op.name,
            "roles": list(choice.roles),
            "spec": value_as_json(choice.spec),
            "tokens": tokens,
            "floor_us": self.ceilings.floor_us(op.cost(choice.spec, tokens)),
            "disturbed": self._ceilings_disturbed or disturbance.spoils_timing,
            "planned": choice.kernel.provider,
            "kernels": [_as_json(name, timings.get(name), note) for name, note in notes.items()],
        }

    def _make_inputs(
        self, choice: Choice, tokens: int, layout: Layout | None
    ) -> list[tuple[Any, ...]]:
        inputs = rotating_inputs(
            layout,
            choice.kernel.op,
            choice.spec,
            tokens,
            self._device,
            total_bytes=_ROTATED_BYTES,
            max_inputs=_MAX_INPUTS,
        )
        # A long round hides the cost of launching its graph.
        return inputs * (_MAX_INPUTS // len(inputs))

    def _implementations(self, choice: Choice, tokens: int) -> list[_Implementation]:
        op = choice.kernel.op
        spec = choice.spec
        platform = self._plan.platform
        implementations = []
        for kernel in self._catalog.candidates(op, spec, platform):
            exclusion = find_exclusion(kernel, spec, platform, self._overrides)
            if exclusion or tokens not in kernel.tokens:
                continue
            build = partial(kernel.bind, spec, self._device)
            implementations.append(
                _Implementation(kernel.provider, build, kernel.capturable, kernel.layout)
            )
        if self._compiled and op not in _EXPERT_OPS:  # which would compile again for every routing
            build = partial(self._compile_reference, op, spec)
            implementations.append(_Implementation("torch.compile", build, op.reference_capturable))
        return implementations

    def _compile_reference(self, op: Op[Any], spec: Any) -> Function:
        torch.compiler.reset()  # or it gives up on a function after a few shapes
        return torch.compile(reference_kernel(op).bind(spec, self._device), dynamic=False)


def _as_json(name: str, timing: Timing | None, note: str | None) -> dict[str, Any]:
    return {
        "provider": name,
        "median_us": timing.median_us if timing else None,
        "spread": timing.spread if timing else None,
        "note": note,
    }
