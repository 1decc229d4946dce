"""The rule passes a correct flash attention on any seed, and fails planted bugs.

The algorithm is written out in torch here, with a kernel's roundings, so that bugs can be planted
in it and hundreds of seeds cost nothing.
"""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fa_kernels as fa

TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TILE = 32


def flash(q, k, v, dout, causal=False, bug=None):
    """(out, lse, (dq, dk, dv)) by online softmax and recomputation."""
    dtype = q.dtype
    wide = torch.float32 if bug == "fp32 inside" else torch.promote_types(dtype, torch.float32)
    q, k, v, dout = (x.transpose(1, 2).to(wide) for x in (q, k, v, dout))
    seqlen_q, seqlen_k = q.shape[2], k.shape[2]
    scale = q.shape[-1] ** -0.5 * (1.05 if bug == "scale 5% off" else 1)

    def rounded(x):
        return x.to(torch.bfloat16 if bug == "bf16 inside" else dtype).to(wide)

    scores = q.flip(-1) @ k.flip(-1).mT * scale  # summed in another order than the reference's
    if causal:
        diagonal = seqlen_k - seqlen_q + (bug == "diagonal off by one")
        scores = scores.masked_fill(torch.ones_like(scores).tril(diagonal) == 0, -math.inf)
    if bug == "dropped key":
        scores[..., seqlen_k // 2] = -math.inf

    top = torch.full_like(q[..., :1], torch.finfo(wide).min)
    total, out = torch.zeros_like(top), torch.zeros_like(q)
    for s, v_tile in zip(scores.split(TILE, -1), v.split(TILE, -2), strict=True):
        new_top = torch.maximum(top, s.amax(-1, keepdim=True))
        p, rescale, top = (s - new_top).exp(), (top - new_top).exp(), new_top
        total = total * rescale + p.sum(-1, keepdim=True)
        out = out * (1 if bug == "missing rescale" else rescale) + rounded(p) @ v_tile
    out = rounded(torch.where(total > 0, out / total, 0))
    lse = top + total.log()

    p = (scores - lse).exp().nan_to_num(0)
    delta = 0 if bug == "missing delta" else (dout * out).sum(-1, keepdim=True)
    ds = rounded(p * (dout @ v.mT - delta))
    if bug == "dropped key in dq":
        k = k.index_fill(2, torch.tensor(seqlen_k // 2), 0)
    if bug == "dropped query in dk":
        q = q.index_fill(2, torch.tensor(seqlen_q // 2), 0)
    results = out, ds @ k * scale, ds.mT @ q * scale, rounded(p).mT @ dout
    out, *grads = (x.transpose(1, 2).to(dtype) for x in results)
    return out, lse[..., 0], grads


def judge(dtype, seqlen_q, seqlen_k, head_dim, seed=0, size=1.0, causal=False, bug=None):
    generator = torch.Generator().manual_seed(seed)
    q, k, v, dout = (
        (size * torch.randn(1, n, 1, head_dim, dtype=torch.float64, generator=generator)).to(dtype)
        for n in (seqlen_q, seqlen_k, seqlen_k, seqlen_q)
    )
    out, lse, grads = flash(q, k, v, dout, causal, bug)
    return fa.check_accuracy(out, q, k, v, lse=lse, dout=dout, grads=grads, causal=causal)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    seqlen_q=st.sampled_from([1, 2, 4, 9, 70]),
    seqlen_k=st.sampled_from([1, 2, 4, 9, 70]),
    head_dim=st.sampled_from([1, 4, 8, 64]),
    seed=st.integers(0, 2**31),
    size=st.sampled_from([0.1, 1.0, 3.0]),
    causal=st.booleans(),
)
def test_a_correct_kernel_passes(dtype, seqlen_q, seqlen_k, head_dim, seed, size, causal):
    report = judge(dtype, seqlen_q, seqlen_k, head_dim, seed, size, causal)
    assert list(report) == ["out", "lse", "dq", "dk", "dv"]
    assert all(accuracy.error <= accuracy.limit for accuracy in report.values())


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("bug", "result"),
    [
        ("dropped key", "out"),
        ("missing rescale", "out"),
        ("scale 5% off", "out"),
        ("missing delta", "dq"),
        ("dropped key in dq", "dq"),
        ("dropped query in dk", "dk"),
    ],
)
def test_a_planted_bug_fails(dtype, causal, bug, result):
    for seed in range(3):
        with pytest.raises(AssertionError, match=rf"^{result}\["):
            judge(dtype, 200, 200, 64, seed, causal=causal, bug=bug)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_shifted_diagonal_fails(dtype):
    with pytest.raises(AssertionError, match=r"^out\["):
        judge(dtype, 64, 200, 64, causal=True, bug="diagonal off by one")


@pytest.mark.parametrize(
    ("dtype", "bug"),
    [
        (torch.float64, "fp32 inside"),
        (torch.float32, "bf16 inside"),
        (torch.float16, "bf16 inside"),
    ],
)
def test_a_narrower_type_inside_fails(dtype, bug):
    with pytest.raises(AssertionError):
        judge(dtype, 200, 200, 64, causal=True, bug=bug)


def test_precision_names_the_type_that_was_computed_in():
    q, k, v = torch.randn(3, 1, 50, 2, 16, generator=torch.Generator().manual_seed(0))
    out = flash(q.half(), k.half(), v.half(), q.half())[0].float()
    fa.check_accuracy(out, q, k, v, precision="fp16")
    with pytest.raises(AssertionError):
        fa.check_accuracy(out, q, k, v)
    coarse = flash(q.bfloat16(), k.bfloat16(), v.bfloat16(), q.bfloat16())[0].float()
    with pytest.raises(AssertionError):
        fa.check_accuracy(coarse, q, k, v, precision="tf32")


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_one_bad_element_fails_and_is_named(poison):
    q, k, v = torch.randn(3, 1, 5, 2, 4, generator=torch.Generator().manual_seed(0))
    out = fa.reference_attention(q, k, v)
    out[0, 3, 1, 2] = poison
    with pytest.raises(AssertionError, match=r"out\[0, 3, 1, 2\] is .* \(1 of 40 elements"):
        fa.check_accuracy(out, q, k, v)


def test_an_overflow_in_plain_arithmetic_excuses_nothing():
    q = torch.full((1, 2, 1, 8), 200.0, dtype=torch.float16)  # q·k = 320,000 overflows fp16
    fa.check_accuracy(q, q, q, q)
    with pytest.raises(AssertionError):
        fa.check_accuracy(q * 1.1, q, q, q)


def test_a_wrong_shape_fails_instead_of_broadcasting():
    q = torch.ones(1, 4, 2, 8)
    with pytest.raises(AssertionError, match="shape"):
        fa.check_accuracy(q[:, :1], q, q, q)
