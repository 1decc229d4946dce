def oracle(q, k, v):
    """q is (B, Sq, H, D); k and v are (B, Sk, H, D). Returns (B, Sq, H, D) in float64."""
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))  # (B, H, S, D)
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return (scores.softmax(-1) @ v).transpose(1, 2)
