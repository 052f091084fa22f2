"""The least work that a step of the decoder takes, from the costs of its ops."""

from collections import Counter
from dataclasses import replace

from turnout.bench.engine.workloads import Call, Step
from turnout.dispatch.candidates import OpUse
from turnout.dispatch.op import Cost
from turnout.dispatch.timing import Ceilings
from turnout.engine.setup import ModelSetup
from turnout.models.decoder import Decoder
from turnout.ops.attention.op import ATTENTION, SAMPLE_CONTEXT
from turnout.ops.mxfp4_moe.op import MXFP4_MOE


class DecoderCosts:
    """Of one rank's share. The towers, sampling and the ranks' sums are left out."""

    def __init__(self, setup: ModelSetup) -> None:
        builder = replace(setup.requirements, op_uses=[], params={}, repackable=[])
        Decoder(builder, setup.model)
        self._uses = Counter(builder.op_uses)

    def of(self, step: Step) -> Cost:
        costs = [(_cost(need, step), uses) for need, uses in self._uses.items()]
        return Cost(
            sum(cost.bytes * uses for cost, uses in costs),
            sum(cost.flops * uses for cost, uses in costs),
        )

    def floor_ms(self, step: Step, ceilings: Ceilings) -> float:
        """As if the step were one kernel, which reads weights and the KV cache once and keeps activations on chip."""
        return ceilings.floor_us(self.of(step)) / 1e3

    def least_seconds(self, call: Call, ceilings: Ceilings) -> float:
        """A rough bound, for a warning: the FLOPs of the prompts, and the longest reply as if it ran alone."""
        flops = self.of(
            Step(len(call.prompts), sum(call.prompts) // len(call.prompts), decodes=False)
        ).flops
        step_ms = self.floor_ms(Step(1, min(call.prompts), decodes=True), ceilings)
        return flops / ceilings.flops_per_second + (max(call.replies) - 1) * step_ms / 1e3


def _cost(need: OpUse, step: Step) -> Cost:
    op, spec = need.op, need.spec
    if op is not ATTENTION:
        rows = step.sequences * (1 if step.decodes or need.per_sequence else step.tokens)
        # With no rows, an op moves only its weights. But it is the rows that tell which experts are read.
        return Cost(op.cost(spec, rows if op is MXFP4_MOE else 0).bytes, op.cost(spec, rows).flops)
    if spec.decode != step.decodes:
        return Cost(0)
    if step.decodes:  # the op's cost is that of its sample, whose sequences have another length
        seen, sampled = (
            min(tokens, spec.window or tokens) for tokens in (step.tokens, SAMPLE_CONTEXT)
        )
        return Cost(*(each * seen // sampled for each in op.cost(spec, step.sequences)))
    return Cost(*(each * step.sequences for each in op.cost(spec, step.tokens)))
