def fused_layer(bias, residual):
    code = "float z = x + bias[j]; return z / (1 + expf(-z)) + residual[i * columns + j];"
    return gemm.Epilogue(code, bias=bias, residual=residual, columns=len(bias))
