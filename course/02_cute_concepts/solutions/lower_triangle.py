def lower_triangle(p):
    n = len(p)
    return gemm.Layout("p[i * n + j]", (n, n), band=(-n, 0), p=p, n=n)
