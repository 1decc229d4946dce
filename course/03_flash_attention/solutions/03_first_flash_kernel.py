import torch
from torch.overrides import TorchFunctionMode

from fa_kernels.teach import Wrong, checks, exercise

from ._online import outcomes


class Shapes(TorchFunctionMode):
    """Collects the shape of every tensor that a torch function returns."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.seen.append(result.shape)
        return result


@exercise(
    hints=[
        "Start with a top of -inf and a total of 0, each (M, 1), and an out of zeros.",
        "A tile's scores are q @ k_tile.T / √d. Keep dimensions with amax(-1, keepdim=True).",
        "Compute the correction from the old top and the new one, before you replace top.",
        "Correct both sums. Then add weights.sum(...) to one, and weights @ v_tile to the other.",
    ],
    wrong=[
        Wrong("out * correction", "out", says="old output was not rescaled"),
        Wrong("total * correction", "total", says="old sum was not rescaled"),
        Wrong("split(block_n)", "split(len(k))", says="whole score matrix"),
    ],
    gpu=False,
)
def flash_loop(flash, device):
    """Flash attention in PyTorch"""
    q, (k, v) = checks.randn(24, 8), checks.randn(2, 100, 8, seed=1)
    for keys, block_n in [(k, 16), (k, 7), (60 * k, 16)]:
        with Shapes() as shapes:
            got = flash(q, keys, v, block_n)
        want, suspects = outcomes(q, keys, v, block_n)
        checks.same(got, want, "the output", atol=1e-4, suspects=suspects)
        checks.require(
            max((shape.numel() for shape in shapes.seen), default=0) < len(q) * len(k),
            "The result is right, but the whole score matrix was built. Take it in tiles.",
        )


@exercise(
    hints=[
        "First loop: s[j] is scale * dot(q_row, k_tile[j]), or -INFINITY past the last key.",
        "Between the loops: the correction is expf(old top - new top). Apply it to sum and o_row.",
        "Second loop: weight = expf(s[j] - top). Add it to sum, and use add_scaled on v_tile[j].",
    ],
    wrong=[
        Wrong("    scale_row(o_row, correction);\n", "", says="old output was not rescaled"),
        Wrong(": -INFINITY;", ": 0.0f;", says="missing keys"),
    ],
)
def fused_kernel(kernel, device):
    """Flash attention in plain CUDA"""
    for queries, keys, gain in [(128, 64, 1), (150, 37, 1), (5, 3, 1), (40, 50, 50)]:
        q = gain * checks.randn(2, queries, 16, device=device, dtype=torch.float16)
        k, v = checks.randn(2, 2, keys, 16, device=device, dtype=torch.float16, seed=1)
        out = checks.blank(2, queries, 16, device=device, dtype=torch.float16)
        kernel[(-(-queries // 128), 2), 128](q, k, v, out, queries, keys, 0.25)
        want, suspects = outcomes(q, k, v, 16)
        suspects["Every output is NaN. Was anything added to sum?"] = want * torch.nan
        checks.same(out, want, "the output", atol=1e-3, rtol=1e-3, suspects=suspects)
