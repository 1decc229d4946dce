import torch

import fa_kernels as fa
from fa_kernels.teach import Work, Wrong, checks, exercise
from fa_kernels.teach.attention import forward, registers

from ._online import inputs, outcomes

TILE = forward.Tile(128, 64)
MEANINGS = {
    "missing wait": "A tile is used while its load is in flight. Is an await_loads() missing?",
    "race": "A load starts on a buffer that another warp may still be reading, or a tile is read "
    "before all of it has arrived. Where is the barrier between the two?",
    "uninitialised": "A tile is multiplied that nothing has loaded.",
}


def _build(header):
    return forward.build(f'#include "{header}"', 64, TILE)


def _judge(attention, device):
    try:
        _compare(attention, device)
    except fa.KernelFault as fault:  # Its lines are in the helpers, so say what they mean here.
        if fault.kind not in MEANINGS:
            raise
        raise checks.Mistake(f"{MEANINGS[fault.kind]}\n\n{fault}") from None


def _compare(attention, device):
    # Scores that rise along the row, steeply enough to move even a lagging reference.
    q, k, v = inputs(128, 192, 64, device=device)
    rising = q.abs(), k + torch.arange(192, device=device).div(64).floor().half().view(-1, 1, 1), v
    for tensors in (rising, inputs(150, 100, 64, heads=2, device=device)):
        want, suspects = outcomes(*(x.transpose(1, 2) for x in tensors), TILE.n)
        suspects["The output is zero. Is P V added to rO, after all three softmax calls?"] = (
            0 * want
        )
        got = attention(*tensors).transpose(1, 2)
        checks.same(got, want, "the output", atol=4e-3, rtol=4e-3, suspects=suspects)
    for queries, keys in [(256, 256), (200, 40)]:  # In the second, one block has no tiles at all.
        q, k, v = inputs(queries, keys, 64, device=device)
        want = fa.reference_attention(q.double(), k.double(), v.double(), causal=True)
        checks.same(attention(q, k, v, causal=True), want, "the causal output", atol=4e-3)


def _large(header, device):
    q, k, v = torch.randn(3, 4, 4096, 32, 64, device=device, dtype=torch.float16)
    attention = _build(header)
    return Work(lambda: attention(q, k, v), flops=4 * 4096 * q.numel())


@exercise(
    hints=[
        "tiles.load(gK(_, _, n), sK[0], band.keys - n * kN), the same for V, then await_loads().",
        "First multiply(sQ, sK[0], rS). Later, multiply(as_operand(rS), transposed(sV[0]), rO).",
        "observe and exponentiate take rS.rows(); rescale takes rO.rows().",
        "End the round with __syncthreads(), or the next loads overwrite tiles still in use.",
    ],
    wrong=[
        Wrong("  softmax.rescale(rO.rows());\n", "", says="old output was not rescaled"),
        Wrong("  __syncthreads();", "", says="may still be reading"),
    ],
    needs="sm80",
    timed=_large,
)
def main_loop(header, device):
    """The main loop of the library's kernel"""
    _judge(_build(header), device)


@exercise(
    hints=[
        "Start the first K before the loop, if the range is not empty.",
        "At the top of a round: wait for K, and then start this round's V.",
        "After the first product: wait for V, and then start the next K, if there is one.",
    ],
    wrong=[
        Wrong(
            "  load_v(n);\n  Scores rS;\n  multiply(sQ, sK[0], rS);\n",
            "  Scores rS;\n  multiply(sQ, sK[0], rS);\n  load_v(n);\n",
            says="no load in flight",
        )
    ],
    needs="sm80",
    timed=_large,
)
def staggered_loop(header, device):
    """Load V behind the first product, and K behind the second"""
    attention = _build(header)
    _judge(attention, device)
    q, k, v = inputs(128, 256, 64, device=device)
    with fa.profile(trace=True) as p:
        attention(q, k, v)
    bare = registers.schedule(p.trace).count(("multiply", False))
    checks.within(
        bare, 1, "turns of the Tensor Cores with no load in flight", "Start loads earlier."
    )
    checks.within(p.global_load_bytes, q.nbytes + k.nbytes + v.nbytes, "bytes of loads")
    checks.within(p.barriers // TILE.warps, 2 * 4 + 2, "barriers", "Two a tile are enough.")
