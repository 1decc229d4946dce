import torch

import fa_kernels as fa
from fa_kernels import gemm
from fa_kernels.teach import Wrong, checks, exercise

SMALL = gemm.Params((32, 32, 32))


def halves(*shapes, device):
    return [
        checks.randn(*shape, device=device, dtype=torch.float16, seed=seed)
        for seed, shape in enumerate(shapes)
    ]


def planned(a, b, **components):
    out = checks.blank(a.shape[0], b.shape[1], device=b.device)
    return gemm.plan(a, b, out=out, operator="mma", params=SMALL, **components)


def layout_of(answer, shape):
    checks.require(isinstance(answer, gemm.Layout), "Return a gemm.Layout, not a matrix.")
    checks.require(answer.shape == shape, f"The layout's shape is {answer.shape}, not {shape}.")
    return answer


@exercise(
    hints=[
        "Read the element off the formula: row i, column j multiplies filters[j].",
        "For j > i the index is negative. The layout must give 0 there, without reading.",
        "C++ writes such a choice as `condition ? value : 0`.",
    ],
    wrong=[
        Wrong("j <= i ? signal[i - j] : 0", "signal[i - j]", says="out of bounds"),
        Wrong("j <= i", "j < i", says="first sample"),
    ],
    needs="sm80",
)
def windows(answer, device):
    """A convolution as a layout"""
    signal, filters = halves((75,), (20, 16), device=device)
    layout = layout_of(answer(signal, 20), (75, 20))
    held = sum(x.numel() for x in layout.variables.values() if torch.is_tensor(x))
    checks.require(held <= len(signal) + 20, "The layout should hold the signal, not its windows.")
    unfolded = torch.nn.functional.pad(signal.double(), (19, 0)).unfold(0, 20, 1).flip(1)
    suspects = {
        "Every column is the same: the element must depend on j.": signal[:, None].expand(-1, 20),
        "The first sample is missing: i - j may be 0.": unfolded.tril(-1),
        "Each row runs backwards: column j is j samples before i.": unfolded.flip(1),
    }
    suspects = {why: a.double() @ filters.double() for why, a in suspects.items()}
    got = planned(layout, filters)()
    checks.same(got, unfolded @ filters.double(), "y", atol=1e-4, suspects=suspects)


@exercise(
    hints=[
        "A condition in the code gives the right zeros, but the skeleton cannot see into it.",
        "band=(lowest, highest) keeps the elements with lowest <= j - i <= highest.",
        "On and under the diagonal, j - i runs from 1 - n to 0.",
    ],
    wrong=[
        Wrong("(-n, 0)", "(0, n)", says="upper triangle"),
        Wrong("(-n, 0)", "(-n, -1)", says="diagonal is missing"),
        Wrong(
            ('"p[i * n + j]"', "band=(-n, 0), "), ('"j <= i ? p[i * n + j] : 0"', ""), says="budget"
        ),
    ],
    needs="sm80",
)
def lower_triangle(answer, device):
    """Skip the tiles above the diagonal"""
    p, v = halves((128, 128), (128, 32), device=device)
    plan = planned(layout_of(answer(p), (128, 128)), v)
    p, v = p.double(), v.double()
    suspects = {
        "The whole of p was used.": p @ v,
        "That is the upper triangle.": p.triu() @ v,
        "The diagonal is missing: a query sees its own key.": p.tril(-1) @ v,
    }
    checks.same(plan(), p.tril() @ v, "P · V", atol=1e-4, suspects=suspects)
    with fa.profile() as counters:
        plan()
    advice = "Six of the sixteen tiles are empty. Tell the skeleton, with a band."
    checks.within(counters.tensor_flops, 10 * 2 * 32**3, "Tensor Core FLOPs", advice)


@exercise(
    hints=[
        "x is the sum at row i and column j. Tensors are flat arrays here.",
        "Name the biased sum first: `float z = x + bias[j];`. The exponential is expf.",
        "The residual's element is residual[i * columns + j], and it is added last.",
    ],
    wrong=[
        Wrong("bias[j]", "bias[i]", says="by row"),
        Wrong("expf(-z)", "expf(z)", says="sign"),
    ],
    needs="sm80",
)
def fused_layer(answer, device):
    """Bias, SiLU and a residual in one epilogue"""
    a, b, bias, residual = halves((40, 24), (24, 56), (56,), (40, 56), device=device)
    epilogue = answer(bias, residual)
    checks.require(isinstance(epilogue, gemm.Epilogue), "Return a gemm.Epilogue.")
    silu, product = torch.nn.functional.silu, a.double() @ b.double()
    z = product + bias
    suspects = {
        "That is the plain product: the epilogue returns x as it came.": product,
        "The bias was added by row. It belongs to column j.": silu(product + bias[:40, None])
        + residual,
        "The exponent has the wrong sign.": z * torch.sigmoid(-z) + residual,
        "The residual belongs after the activation.": silu(z + residual),
        "The residual is missing.": silu(z),
    }
    got = planned(a, b, epilogue=epilogue)()
    checks.same(got, silu(z) + residual, "the layer", atol=1e-4, suspects=suspects)
