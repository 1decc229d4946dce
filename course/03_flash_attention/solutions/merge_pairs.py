def merge(out_a, lse_a, out_b, lse_b):
    """The outputs are (rows, d) and the LSEs are (rows,). Returns the merged out and lse."""
    lse = torch.logaddexp(lse_a, lse_b)
    safe = torch.where(lse == -torch.inf, 0, lse)  # -inf minus -inf would be NaN.
    share_a, share_b = (lse_a - safe).exp(), (lse_b - safe).exp()
    return share_a[:, None] * out_a + share_b[:, None] * out_b, lse
