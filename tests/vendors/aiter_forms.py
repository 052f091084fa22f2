"""What makes Triton compile AITER's `gemm_a16w16` again, from its source."""

BOUNDS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def form(rows, tile_rows, version):
    """Returns what tells apart the kernels that AITER compiles for this many rows.

    `tile_rows` is BLOCK_SIZE_M, by the most rows that each setting takes. None stands for any
    number.
    """
    bound = next((bound for bound in BOUNDS if rows <= bound and bound in tile_rows), None)
    tile = tile_rows[bound]
    specialized = (rows == 1, rows % 16 == 0)  # Triton's own rule for an integer argument
    # EVEN_MN is a constant, and only the kernel that sums a split specializes.
    if version >= (0, 1, 12):
        return {("product", bound, rows % tile == 0), ("sum", bound, specialized)}
    return {("product", bound, -(-rows // tile), specialized)}  # GRID_MN is a constant


def forms(counts, tile_rows, version):
    return set().union(*(form(rows, tile_rows, version) for rows in counts))
