import math

import torch

from fa_kernels.teach import Wrong, checks, exercise


def _pair(result, names):
    checks.require(isinstance(result, tuple) and len(result) == 2, f"Return two tensors: {names}.")
    return result


@exercise(
    hints=[
        "The new maximum is the larger of the old one and the tile's: torch.maximum.",
        "The old total is relative to the old maximum. Multiply it by exp(old - new).",
        "The tile's weights are exp(tile - new_top[:, None]).",
    ],
    wrong=[
        Wrong("total * correction", "total", says="not rescaled"),
        Wrong("torch.maximum(top, tile.amax(-1))", "tile.amax(-1)", says="this tile's alone"),
        Wrong("(top - new_top)", "(new_top - top)", says="upside down"),
    ],
    gpu=False,
)
def running_sum(step, device):
    """One step of the online softmax"""
    plain = checks.randn(6, 23)
    for scores in (plain, plain + torch.arange(23), plain - 300, checks.peaked(6, 23, height=200)):
        top, total = torch.full((6,), -torch.inf), torch.zeros(6)
        for end in range(5, 28, 5):
            tile, seen = scores[:, end - 5 : end], scores[:, :end]
            got = _pair(step(top.clone(), total.clone(), tile.clone()), "the top and the total")
            new_top = seen.amax(-1)
            suspects = {
                "The maximum is this tile's alone. It must cover all so far.": tile.amax(-1)
            }
            checks.same(got[0], new_top, "the maximum", suspects=suspects)
            fresh = (tile - new_top[:, None]).exp().sum(-1)
            new_total = (seen - new_top[:, None]).exp().sum(-1)
            suspects = {
                "The old sum was not rescaled when the maximum moved.": total + fresh,
                "The correction is upside down. A larger maximum must shrink the old weights.": (
                    total * (new_top - top).exp() + fresh
                ),
                "The new tile's weights were rescaled too. Correct first, and then add.": (
                    (total + fresh) * (top - new_top).exp()
                ),
            }
            checks.same(got[1], new_total, "the total", rtol=1e-4, suspects=suspects)
            top, total = new_top, new_total


def _attend(scores, v):
    return scores.softmax(-1).nan_to_num() @ v, scores.logsumexp(-1)


@exercise(
    hints=[
        "The merged LSE is torch.logaddexp(lse_a, lse_b). Part A's share is exp(lse_a - lse).",
        "If both parts are empty, that is exp(-inf + inf), which is NaN.",
        "Where the merged LSE is -inf, subtract 0 in its place. Both shares are then 0.",
    ],
    wrong=[
        Wrong("torch.where(lse == -torch.inf, 0, lse)", "lse", says="both parts are empty"),
        Wrong(
            "torch.logaddexp(lse_a, lse_b)", "(lse_a.exp() + lse_b.exp()).log()", says="overflows"
        ),
        Wrong("torch.logaddexp(", "torch.logaddexp2(", says="base 2"),
    ],
    gpu=False,
)
def merge_pairs(merge, device):
    """Merge two (output, LSE) pairs"""
    plain, v = checks.randn(6, 20), checks.randn(20, 4, seed=1)
    one_empty, both_empty = plain.clone(), plain.clone()
    one_empty[0, :5] = one_empty[1, 5:] = both_empty[2] = -torch.inf
    for scores, advice in [
        (plain, ""),
        (plain + 300, "The LSEs are near 300 here, and exp(300) overflows."),
        (plain - 300, "The LSEs are near -300 here, and exp(-300) is 0."),
        (one_empty, "In rows 0 and 1, one part is empty."),
        (both_empty, "In row 2, both parts are empty."),
    ]:
        (out_a, lse_a), (out_b, lse_b) = (
            _attend(scores[:, :5], v[:5]),
            _attend(scores[:, 5:], v[5:]),
        )
        want, want_lse = _attend(scores, v)
        in_base_2 = torch.sigmoid((lse_a - lse_b) * math.log(2))[:, None]
        wrong_lses = {
            "These LSEs are natural logarithms, and you merged them in base 2.": (
                torch.logaddexp2(lse_a, lse_b)
            ),
            "The LSEs were added. It is the sums inside the logarithms that add.": lse_a + lse_b,
        }
        wrong_outs = {
            "The parts were given equal shares. Weigh each by its LSE.": (out_a + out_b) / 2,
            "The shares were computed in base 2.": torch.lerp(out_b, out_a, in_base_2),
        }
        result = merge(out_a.clone(), lse_a.clone(), out_b.clone(), lse_b.clone())
        out, lse = _pair(result, "the output and the LSE")
        try:
            checks.same(lse, want_lse, "the LSE", suspects=None if advice else wrong_lses)
            checks.same(out, want, "the output", atol=2e-4, suspects=None if advice else wrong_outs)
        except checks.Mistake as mistake:
            raise checks.Mistake(f"{mistake} {advice}".strip()) from None
