"""Counts the bytes that tensors hold, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakBytes(TorchDispatchMode):
    """`peak` is the most that was held at once by tensors that PyTorch's operations allocated inside the block."""

    def __init__(self):
        super().__init__()
        self.peak, self._held = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = {each.data_ptr() for each in self._storages((args, kwargs))}
        result = function(*args, **(kwargs or {}))
        for storage in self._storages(result):
            if (
                (address := storage.data_ptr())
                and address not in given
                and address not in self._held
            ):
                self._held[address] = storage.nbytes()
                weakref.finalize(storage, self._held.pop, address)
                self.peak = max(self.peak, sum(self._held.values()))
        return result

    def _storages(self, values):
        """A mapped file arrives as a bare storage."""
        leaves = (
            each.untyped_storage() if isinstance(each, torch.Tensor) else each
            for each in tree_leaves(values)
        )
        return [
            each
            for each in leaves
            if isinstance(each, torch.UntypedStorage) and each.device.type != "meta"
        ]
