"""The order in which the vision tower takes patches: those of a token together, and the tokens of a window too."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Grid = tuple[int, int]  # rows and columns of tokens


class PatchOrder(NamedTuple):
    tokens: NDArray[np.int64]  # for each token, where it stands when the pieces are read row by row
    positions: NDArray[np.int32]  # [2, patches]: the row and column in its piece
    pieces: tuple[int, ...]  # the patches in each
    windows: tuple[int, ...]  # likewise. Those at a piece's bottom and right edges may be smaller.


def patch_order(grids: Sequence[Grid], merge: int, window: int) -> PatchOrder:
    """`merge` is the patches on a token's side, and `window` the tokens on a window's, or 0 for no windows."""
    tokens, cells, windows, start = [], [], [], 0
    for grid in grids:
        side = window or max(grid)
        cell = np.indices(grid).reshape(2, -1)
        owner = cell[0] // side * -(-grid[1] // side) + cell[1] // side
        order = np.argsort(owner, kind="stable")
        tokens.append(start + order)
        cells.append(cell[:, order])
        windows += (np.bincount(owner) * merge**2).tolist()
        start += len(order)
    positions = np.concatenate(cells, axis=1)[..., None] * merge + np.indices(
        (merge, merge)
    ).reshape(2, 1, -1)
    pieces = tuple(rows * columns * merge**2 for rows, columns in grids)
    return PatchOrder(
        np.concatenate(tokens), positions.reshape(2, -1).astype(np.int32), pieces, tuple(windows)
    )
