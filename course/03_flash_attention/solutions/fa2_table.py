def choose(head_dim, shared_per_sm, dropout):
    shortlist = [(128, 128, 4), (128, 64, 4), (128, 32, 4), (64, 64, 4), (128, 64, 8)]
    for m, n, warps in shortlist:
        accumulators = m * (n + head_dim) // (32 * warps)
        blocks = shared_per_sm // (2 * head_dim * (m + 2 * n) + 1024)
        if accumulators <= (160 if dropout else 192) and blocks * warps >= 8:
            return m, n, warps
    return 64, 64, 4
