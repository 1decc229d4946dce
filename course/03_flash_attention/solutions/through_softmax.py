def softmax_gradient(p, dp):
    """dS from P and dP, which are (queries, keys)."""
    return p * (dp - (p * dp).sum(-1, keepdim=True))
