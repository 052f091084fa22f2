"""Random tensors for the tiny checkpoints, with the same bits on every machine."""

import math

import torch


class Weights:
    """Random tensors by name. A linear layer maps unit variance to a standard deviation of `gain`."""

    def __init__(self, seed: int) -> None:
        self.rng = torch.Generator().manual_seed(seed)
        self.tensors: dict[str, torch.Tensor] = {}

    def add(self, name: str, *shape: int, std: float, mean: float = 0.0) -> None:
        # Uniform from integers: unlike randn, the bits do not depend on the CPU's vector units.
        unit = torch.randint(-4096, 4097, shape, generator=self.rng).double() * (
            math.sqrt(3) / 4096
        )
        self.tensors[name] = (unit * std + mean).bfloat16()

    def linear(
        self, name: str, out: int, *inputs: int, bias: bool = False, gain: float = 1.0
    ) -> None:
        self.add(f"{name}.weight", out, *inputs, std=gain / math.sqrt(math.prod(inputs)))
        if bias:
            self.add(f"{name}.bias", out, std=0.2 * gain)

    def norm(self, name: str, size: int, bias: bool = False, gain: float = 1.0) -> None:
        self.add(f"{name}.weight", size, std=0.25 * gain, mean=gain)
        if bias:
            self.add(f"{name}.bias", size, std=0.2)

    def gated_mlp(self, name: str, size: int, inner: int, bias: bool = False) -> None:
        for part, shape in dict(gate=(inner, size), up=(inner, size), down=(size, inner)).items():
            self.linear(f"{name}.{part}_proj", *shape, bias=bias)

    def mxfp4(self, name: str, experts: int, out: int, inputs: int, gain: float) -> None:
        shape = (experts, out, inputs // 32)
        middle = 127 + round(
            math.log2(gain / (3.9 * math.sqrt(inputs)))
        )  # 3.9 is the RMS of a code times its jitter
        self.tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=self.rng).byte()
        self.tensors[f"{name}_scales"] = torch.randint(
            middle - 1, middle + 2, shape, generator=self.rng
        ).byte()
        self.add(f"{name}_bias", experts, out, std=0.3)

    def vocabulary(self, name: str, rows: int, size: int, std: float) -> None:
        self.add(f"{name}.weight", rows, size, std=std)
        self.tensors[f"{name}.weight"][256:] /= 4
