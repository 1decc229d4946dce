def judge(out, q, k, v):
    """Whether out is the attention of q, k and v, up to rounding in their type."""
    exact = fa.reference_attention(q.double(), k.double(), v.double())
    plain_error = (fa.reference_attention(q, k, v) - exact).abs().max()
    floor = torch.finfo(q.dtype).eps * exact.abs().max()
    return bool((out - exact).abs().max() <= 2 * plain_error + floor)  # False for a NaN.
