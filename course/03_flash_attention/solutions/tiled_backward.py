def backward(q, k, v, out, lse, dout, scale, tile):
    """lse is (queries,), and the others are (queries, d) or (keys, d). Returns dq, dk, dv."""
    dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    delta = (dout * out).sum(-1)
    for first_key in range(0, len(k), tile):
        j = slice(first_key, first_key + tile)
        for first_query in range(0, len(q), tile):
            i = slice(first_query, first_query + tile)
            p = (scale * q[i] @ k[j].T - lse[i, None]).exp()
            dp = dout[i] @ v[j].T
            ds = p * (dp - delta[i, None])
            dv[j] += p.T @ dout[i]
            dk[j] += scale * ds.T @ q[i]
            dq[i] += scale * ds @ k[j]
    return dq, dk, dv
