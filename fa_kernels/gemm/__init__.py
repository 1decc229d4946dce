"""One GEMM kernel, assembled from five replaceable components. See docs/gemm.md."""

from fa_kernels.gemm.assembly import Plan
from fa_kernels.gemm.components import (
    Complex,
    Dual,
    Epilogue,
    Layout,
    Operator,
    Params,
    Transforms,
    bias,
    diagonal,
)
from fa_kernels.gemm.contraction import contract
from fa_kernels.gemm.orthogonal import givens, householder
from fa_kernels.gemm.product import matmul, plan

__all__ = [
    "Complex",
    "Dual",
    "Epilogue",
    "Layout",
    "Operator",
    "Params",
    "Plan",
    "Transforms",
    "bias",
    "contract",
    "diagonal",
    "givens",
    "householder",
    "matmul",
    "plan",
]
