"""Rope, linear and the experts as layers for any PyTorch program.

Each layer calls one custom operator, with its tensors and a string of settings. The operator finds its kernel when it
runs, so a compiled or cached graph holds the question and never the answer.
"""
