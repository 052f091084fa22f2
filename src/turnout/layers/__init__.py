"""The layers that models are built from.

A layer is a plain callable, not a `torch.nn.Module`. Its constructor asks a `Builder` for weights,
by their names in the checkpoint, and for the kernels that the plan chose. A layer therefore never
asks what hardware it is on. `quantization/` decides the format of each linear layer's weight.
"""
