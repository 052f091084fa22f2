"""Starts Turnout's modules in child processes, talks to them and supervises them.

The kernel trial, the tensor-parallel workers, the server's engine and its grammar check all use it.
"""
