def key_range(first, last, queries, keys, left, right, block_n):
    offset = keys - queries
    lowest = max(first + offset - left, 0)
    highest = min(last + offset + right, keys - 1)
    return range(lowest // block_n, highest // block_n + 1) if lowest <= highest else range(0)
