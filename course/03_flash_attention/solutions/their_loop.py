def fa2_visits(m_block, queries, keys, block_m, block_n):
    """A list of (n_block, whether the masking loop takes it), in the order of the visits."""
    seen = min(keys, (m_block + 1) * block_m + keys - queries)  # by the tile's last row
    even = queries % block_m == 0 and keys % block_n == 0
    masking_steps = -(-block_m // block_n) + (0 if even else 1)
    tiles = reversed(range(-(-seen // block_n)))
    return [(n, step < masking_steps) for step, n in enumerate(tiles)]
