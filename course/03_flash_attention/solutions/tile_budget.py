def price(head_dim, m, n, warps, shared_per_sm):
    """Returns a block's bytes of shared memory, a thread's accumulator registers, and
    how many blocks fit in an SM with shared_per_sm bytes."""
    shared = 2 * head_dim * (m + 2 * n)
    accumulators = m * (n + head_dim) // (32 * warps)
    return shared, accumulators, shared_per_sm // (shared + 1024)
