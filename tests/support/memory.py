"""Counts the bytes that tensors hold, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakBytes(TorchDispatchMode):
    """Finds the `peak` bytes held at once by the tensors that PyTorch allocates in the block."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._live_bytes = {}  # by address

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        argument_addresses = {storage.data_ptr() for storage in _storages((args, kwargs))}
        result = function(*args, **(kwargs or {}))
        for storage in _storages(result):
            address = storage.data_ptr()
            if address and address not in argument_addresses and address not in self._live_bytes:
                self._live_bytes[address] = storage.nbytes()
                weakref.finalize(storage, self._live_bytes.pop, address)
                self.peak = max(self.peak, sum(self._live_bytes.values()))
        return result


def _storages(values):
    """Yields the storages that hold memory. A mapped file arrives as a bare one."""
    for leaf in tree_leaves(values):
        storage = leaf.untyped_storage() if isinstance(leaf, torch.Tensor) else leaf
        if isinstance(storage, torch.UntypedStorage) and storage.device.type != "meta":
            yield storage
