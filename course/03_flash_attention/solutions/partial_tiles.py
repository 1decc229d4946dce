def is_partial(first, last, key, queries, keys, left, right, block_n):
    offset, last_column = keys - queries, key + block_n - 1
    past_the_end = last_column >= keys
    return past_the_end or last_column > first + offset + right or key < last + offset - left
