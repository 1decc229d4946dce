def wavefronts(m, n, d, warps, q_in_registers):
    """For a block of m queries, one tile of n keys and values, and a head dim of d."""
    written = 2 * n * d  # K and V, once
    read = warps * 2 * n * d  # every warp reads all of both
    if not q_in_registers:
        read += m * d  # each warp reads only its own queries
    return (written + read) * 2 // 128
