def step(top, total, tile):
    """top and total are (rows,), and tile is (rows, columns). Returns the new top and total."""
    new_top = torch.maximum(top, tile.amax(-1))
    correction = (top - new_top).exp()
    return new_top, total * correction + (tile - new_top[:, None]).exp().sum(-1)
