"""Computes the roofline floor of a step of the decoder, from the costs of its ops."""

from collections import Counter

from turnout.bench.engine.workloads import GenerateCall, StepShape
from turnout.dispatch.candidates import OpUse
from turnout.dispatch.op import Cost
from turnout.dispatch.timing import Ceilings
from turnout.engine.startup.model_setup import ModelSetup
from turnout.models.decoder import Decoder
from turnout.ops.attention.op import ATTENTION, SAMPLE_CONTEXT
from turnout.ops.gated_delta.op import GATED_DELTA
from turnout.ops.moe.op import MOE
from turnout.ops.mxfp4_moe.op import MXFP4_MOE
from turnout.ops.w8a8_moe.op import W8A8_MOE


class DecoderCosts:
    """The bytes and FLOPs of one rank's shard of the decoder.

    The towers, sampling and all-reduces are left out.
    """

    def __init__(self, setup: ModelSetup) -> None:
        # Building the decoder once more lists its ops without those of the towers.
        builder = setup.requirements.fresh()
        Decoder(builder, setup.model_config)
        self._use_counts = Counter(builder.op_uses)

    def step_cost(self, step: StepShape) -> Cost:
        """Returns the bytes that a step must move and the FLOPs that it must do.

        Those of 8-bit tensor cores count half, as in the ops' own costs.
        """
        total_bytes = 0
        total_flops = 0
        for use, count in self._use_counts.items():
            is_mixer = use.op in (ATTENTION, GATED_DELTA)
            cost = _mixer_cost(use, step) if is_mixer else _op_cost(use, step)
            total_bytes += cost.bytes * count
            total_flops += cost.flops * count
        return Cost(total_bytes, total_flops)

    def floor_ms(self, step: StepShape, ceilings: Ceilings) -> float:
        """Returns the time of a step if it were one kernel.

        That kernel reads the weights and the caches once, and keeps activations on the chip.
        """
        return ceilings.floor_us(self.step_cost(step)) / 1e3

    def min_seconds(self, call: GenerateCall, ceilings: Ceilings) -> float:
        """Returns a rough lower bound on the time of a call, for a warning.

        It counts the FLOPs of prompts that are not cached, and the longest reply as if alone.
        """
        num_seqs = len(call.input_lens)
        prefill = StepShape(num_seqs, sum(call.input_lens) // num_seqs, is_decode=False)
        prefill_flops = 0 if call.cached else self.step_cost(prefill).flops
        prefill_seconds = prefill_flops / ceilings.flops_per_second
        step_ms = self.floor_ms(StepShape(1, min(call.input_lens), is_decode=True), ceilings)
        return prefill_seconds + (max(call.output_lens) - 1) * step_ms / 1e3


def _op_cost(use: OpUse, step: StepShape) -> Cost:
    """Returns the cost of any op but a mixer, without the bytes of its activations."""
    rows_per_seq = 1 if step.is_decode or use.per_sequence else step.seq_len
    num_rows = step.num_seqs * rows_per_seq
    if num_rows not in use.tokens:  # the layer has another op for steps of this size
        return Cost(0)
    cost = use.op.cost(use.spec, num_rows)
    if use.op in (MOE, W8A8_MOE, MXFP4_MOE):  # it is the rows that tell which experts are read
        return cost
    weight_bytes = use.op.cost(use.spec, 0).bytes  # with no rows, an op moves only its weights
    return Cost(weight_bytes, cost.flops)


def _mixer_cost(use: OpUse, step: StepShape) -> Cost:
    """Returns the cost of attention or Gated DeltaNet, which have a spec for each phase."""
    spec = use.spec
    if spec.decode != step.is_decode or spec.output_format:  # a layer that quantizes has both specs
        return Cost(0)
    if not step.is_decode:
        cost = use.op.cost(spec, step.seq_len)
        return Cost(cost.bytes * step.num_seqs, cost.flops * step.num_seqs)
    cost = use.op.cost(spec, step.num_seqs)
    if use.op is GATED_DELTA:
        return cost
    # Attention's cost is that of its sample inputs, whose sequences have another length.
    context = min(step.seq_len, spec.window or step.seq_len)
    sample_context = min(SAMPLE_CONTEXT, spec.window or SAMPLE_CONTEXT)
    return Cost(cost.bytes * context // sample_context, cost.flops * context // sample_context)
