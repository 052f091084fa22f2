"""Rope, linear and the MXFP4 experts as `torch.nn.Module`s for any PyTorch program.

Each module calls one custom operator, with its tensors and a string of settings. The operator
looks up its kernel when it runs, so no compiled or cached graph holds a choice of kernel.
"""
