"""Random tensors for the tiny checkpoints, with the same bits on every machine."""

import math

import torch

_MXFP4_RMS = 3.9  # of a random code times the jitter of its scale


class Weights:
    """Random tensors by name. Each call draws from one generator, so their order matters."""

    def __init__(self, seed: int) -> None:
        self.rng = torch.Generator().manual_seed(seed)
        self.tensors: dict[str, torch.Tensor] = {}

    def add(self, name: str, *shape: int, std: float, mean: float = 0.0) -> None:
        """Adds one uniformly distributed tensor."""
        # Unlike those of randn, these bits do not depend on the CPU's vector units.
        integers = torch.randint(-4096, 4097, shape, generator=self.rng)
        unit_variance = integers.double() * (math.sqrt(3) / 4096)
        self.tensors[name] = (unit_variance * std + mean).bfloat16()

    def linear(
        self, name: str, outputs: int, *inputs: int, bias: bool = False, gain: float = 1.0
    ) -> None:
        """Adds a linear layer that maps unit variance to a standard deviation of `gain`."""
        self.add(f"{name}.weight", outputs, *inputs, std=gain / math.sqrt(math.prod(inputs)))
        if bias:
            self.add(f"{name}.bias", outputs, std=0.2 * gain)

    def norm(self, name: str, size: int, bias: bool = False, gain: float = 1.0) -> None:
        self.add(f"{name}.weight", size, std=0.25 * gain, mean=gain)
        if bias:
            self.add(f"{name}.bias", size, std=0.2)

    def gated_mlp(self, name: str, hidden_size: int, inner_size: int, bias: bool = False) -> None:
        self.linear(f"{name}.gate_proj", inner_size, hidden_size, bias=bias)
        self.linear(f"{name}.up_proj", inner_size, hidden_size, bias=bias)
        self.linear(f"{name}.down_proj", hidden_size, inner_size, bias=bias)

    def mxfp4(self, name: str, num_experts: int, outputs: int, inputs: int, gain: float) -> None:
        """Adds one linear layer of every expert, as MXFP4 blocks, scales and a bias."""
        shape = (num_experts, outputs, inputs // 32)
        middle_scale = 127 + round(math.log2(gain / (_MXFP4_RMS * math.sqrt(inputs))))
        blocks = torch.randint(256, (*shape, 16), generator=self.rng)
        scales = torch.randint(middle_scale - 1, middle_scale + 2, shape, generator=self.rng)
        self.tensors[f"{name}_blocks"] = blocks.byte()
        self.tensors[f"{name}_scales"] = scales.byte()
        self.add(f"{name}_bias", num_experts, outputs, std=0.3)

    def vocabulary(self, name: str, vocab_size: int, hidden_size: int, std: float) -> None:
        """Adds an embedding or a head. The special tokens' rows are small, to lose the argmax."""
        self.add(f"{name}.weight", vocab_size, hidden_size, std=std)
        self.tensors[f"{name}.weight"][256:] /= 4
