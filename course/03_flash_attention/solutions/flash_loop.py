def flash(q, k, v, block_n):
    """q is (M, d); k and v are (keys, d). Returns (M, d)."""
    scale = q.shape[1] ** -0.5
    top = q.new_full((len(q), 1), -torch.inf)
    total = q.new_zeros(len(q), 1)
    out = torch.zeros_like(q)
    for k_tile, v_tile in zip(k.split(block_n), v.split(block_n), strict=True):
        scores = scale * q @ k_tile.T
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        correction, weights = (top - new_top).exp(), (scores - new_top).exp()
        total = total * correction + weights.sum(-1, keepdim=True)
        out = out * correction + weights @ v_tile
        top = new_top
    return out / total
