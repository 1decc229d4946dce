"""The Hopper kernels' own machinery. tests/attention/contract holds them to the contract."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fa_kernels as fa
from fa_kernels import jit
from fa_kernels.attention import bounds, choice, describe, schedule, sm90
from tests.attention.contract.targets import Target


@pytest.fixture(scope="module")
def hopper():
    return fa.device(needs="sm90")


def check(device, seqlen_q, seqlen_k, dims=(64, 64), dtype=torch.float16, backward=True, **options):
    """Six heads of two sequences: on the emulator's four SMs, each block takes several jobs."""
    q, dout = (torch.randn(2, seqlen_q, 6, width).to(device, dtype) for width in dims)
    k, v = (torch.randn(2, seqlen_k, 3, width).to(device, dtype) for width in dims)
    q, k, v = (x.requires_grad_(backward) for x in (q, k, v))
    out, lse, _ = fa.flash_attn_func(q, k, v, kernel="sm90", return_attn_probs=True, **options)
    gradients = (
        {"dout": dout, "grads": torch.autograd.grad(out, (q, k, v), dout)} if backward else {}
    )
    fa.check_accuracy(out, q, k, v, lse=lse, **gradients, **options)


@settings(max_examples=12)
@given(
    seqlen_q=st.integers(1, 450),
    seqlen_k=st.integers(1, 450),
    window=st.tuples(st.integers(-1, 300), st.integers(-1, 300)),
)
def test_any_lengths_and_window(hopper, seqlen_q, seqlen_k, window):
    check(hopper, seqlen_q, seqlen_k, window_size=window)


def in_full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    "dims",
    [
        *((128, 128), (104, 120), (72, 72), (192, 128), (256, 256), (200, 8)),
        *map(in_full, [(8, 24), (96, 88), (136, 160), (184, 168)]),
    ],
    ids=str,
)
@pytest.mark.parametrize(("seqlen_q", "seqlen_k", "causal"), [(330, 150, True), (70, 270, False)])
def test_each_width_of_tiles(hopper, dims, seqlen_q, seqlen_k, causal):
    check(hopper, seqlen_q, seqlen_k, dims, torch.bfloat16, causal=causal)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_pair_of_blocks_takes_jobs_of_no_step_one_step_and_more(hopper, persistent):
    """No query sees the first 128 keys. The last 20 keys leave the pair's second block none."""
    target = Target("sm90", torch.bfloat16)
    with sm90.customized("backward", persistent=persistent):
        target.flash(*target.qkv(150, 404, 256, heads=3), window_size=(30, 0))


@pytest.mark.full
def test_the_widest_heads_hand_their_options_from_one_warpgroup_to_the_other(hopper):
    target = Target("sm90")
    slopes = torch.rand(2, device=hopper) / 4
    options = {"softcap": 4.0, "alibi_slopes": slopes, "dropout_p": 0.2, "causal": True}
    target.flash(*target.qkv(150, 200, 256), **options)


@pytest.mark.parametrize(
    "switches",
    [
        {"consumers": 3, "block_n": 128},
        {"consumers": 4, "block_n": 64},
        {"persistent": False},
        pytest.param({"pingpong": False}, marks=pytest.mark.full),
        pytest.param({"consumers": 2, "block_n": 128, "overlap": True}, marks=pytest.mark.full),
        pytest.param({"lazy_rescale": False}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_each_forward_plan_and_switch(hopper, switches):
    with sm90.customized(**switches):
        check(hopper, 530, 400, backward=False, causal=True)


@pytest.mark.parametrize("parts", [0, 1, 2, 4])
@pytest.mark.parametrize("window", [(-1, -1), (40, 20)])
def test_one_key_head_is_shared_out_between_jobs(hopper, parts, window):
    """In a narrow window, a job takes its query heads in another order."""
    target = Target("sm90")
    with sm90.customized("backward", parts=parts):
        target.flash(*target.qkv(300, 400, heads=4, kv_heads=1), window_size=window)


@pytest.mark.parametrize(("head_dim", "persistent"), [(128, True), (128, False), (256, True)])
def test_a_deterministic_pass_adds_dq_in_the_order_of_the_keys(hopper, head_dim, persistent):
    """Four tiles of keys add 2²⁴, -2²⁴, 1 and 1. In fp32, most other orders lose a 1."""
    q, k, v, dout = torch.zeros(4, 1, 512, 3, head_dim, dtype=torch.bfloat16, device=hopper)
    dout[..., 0] = 1
    v[:, ::128, :, 0], v[:, 1::128, :, 0] = 512, -512  # So dS is 1 and -1 at these keys.
    k[:, ::128, :, ::64] = k.new_tensor([2.0**24, -(2.0**24), 1, 1])[:, None, None]
    q.requires_grad_()
    with sm90.customized("backward", persistent=persistent):
        out = fa.flash_attn_func(q, k, v, softmax_scale=1, deterministic=True, kernel="sm90")
        (dq,) = torch.autograd.grad(out, q, dout)
    assert (dq[..., ::64] == 2).all()


def test_a_long_sequence_does_not_multiply_the_jobs_of_short_ones():
    """Only the emulator counts instructions."""

    def instructions(max_seqlen):
        q = torch.randn(64, 1, 64, dtype=torch.float16, requires_grad=True)
        cu = torch.arange(0, 65, 8, dtype=torch.int32)
        with fa.profile() as p:
            out = fa.flash_attn_varlen_func(q, q, q, cu, cu, max_seqlen, max_seqlen, kernel="sm90")
            out.backward(out.detach())
        return p.instructions

    assert instructions(100_000) < 1.2 * instructions(8)


@pytest.mark.parametrize("offsets", [[5, 70, 70, 200], [5, 70, 200, -1, -1], [5, 70, 170, 0, 300]])
def test_rows_in_no_sequence_are_cleared(hopper, offsets, monkeypatch):
    """They lie at both ends, and beyond max_seqlen. An offset that falls ends the batch."""
    monkeypatch.setattr(bounds, "wanted", lambda q: False)
    q, dout = torch.randn(2, 340, 4, 64).to(hopper, torch.float16)
    k, v = torch.randn(2, 340, 2, 64).to(hopper, torch.float16)
    q, k, v = (x.requires_grad_() for x in (q, k, v))
    cu = torch.tensor(offsets, dtype=torch.int32, device=hopper)
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
    try:
        out, lse, _ = fa.flash_attn_varlen_func(
            q, k, v, cu, cu, 100, 100, return_attn_probs=True, kernel="sm90"
        )
        grads = torch.autograd.grad(out, (q, k, v), dout)
    finally:
        torch.use_deterministic_algorithms(False)
    used = torch.zeros(340, dtype=torch.bool, device=hopper)
    used[5:170] = True
    assert (lse[:, ~used] == -torch.inf).all() and lse[:, used].isfinite().all()
    for x in (out, *grads):
        assert (x[~used] == 0).all() and x[used].flatten(1).any(1).all()


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.float16), (200, torch.bfloat16)])
def test_a_sequence_neither_reads_nor_writes_its_neighbours(hopper, head_dim, dtype):
    """TMA copies whole tiles, and a weight of 0 times a neighbour's NaN would be NaN."""
    offsets = [0, 70, 200, 333, 340]
    q, k, v, dout = torch.randn(4, 340, 2, head_dim).to(hopper, dtype)
    for x in (q, k, v, dout):
        x[70:200] = x[333:] = torch.nan
    q, k, v = (x.requires_grad_() for x in (q, k, v))
    cu = torch.tensor(offsets, dtype=torch.int32, device=hopper)
    out = fa.flash_attn_varlen_func(q, k, v, cu, cu, 133, 133, kernel="sm90")
    grads = torch.autograd.grad(out, (q, k, v), dout)
    for start, end in list(itertools.pairwise(offsets))[::2]:
        o, d, *rest = (x.detach()[None, start:end] for x in (out, dout, q, k, v, *grads))
        fa.check_accuracy(o, *rest[:3], dout=d, grads=rest[3:])


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.float16), (128, torch.bfloat16)])
@pytest.mark.parametrize("level", [-40.0, 40.0, 6000.0])
@pytest.mark.parametrize("rise", [4.0, 12.0, 30.0, 200.0])
def test_a_late_maximum_moves_the_reference(hopper, head_dim, dtype, level, rise):
    """The weights that are tried first then stay in range, or outgrow fp16, bf16 or fp32."""
    q, k, v = torch.randn(3, 1, 400, 1, head_dim)
    q[..., 0], k[..., 0] = head_dim**0.5, level - rise
    k[:, 30, :, 0] = level  # The walk goes from the last keys to the first.
    q, k, v = (x.to(hopper, dtype) for x in (q, k, v))
    out, lse, _ = fa.flash_attn_func(q, k, v, kernel="sm90", return_attn_probs=True)
    fa.check_accuracy(out, q, k, v, lse=lse)


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.float16), (128, torch.bfloat16)])
def test_one_warp_may_guess_wrong_while_the_others_guess_right(hopper, head_dim, dtype):
    """Three queries each meet one huge score, in different tiles of keys."""
    q, k, v = torch.randn(3, 1, 800, 1, head_dim)
    q = q[:, :128]
    for query, key in ((5, 600), (40, 300), (100, 200)):
        k[0, key] = 6 * q[0, query]
    q, k, v = (x.to(hopper, dtype) for x in (q, k, v))
    out, lse, _ = fa.flash_attn_func(q, k, v, kernel="sm90", return_attn_probs=True)
    fa.check_accuracy(out, q, k, v, lse=lse)


@pytest.mark.parametrize("head_dim", [64, in_full(128), in_full(256)])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("softcap", "level", "outlier"),
    [
        (50, 0, 0),
        (50, 19, 19),
        (50, -19, -19),
        (50, 19, 32),
        (4, 0, -12),
        (50, 70, 70),
        (1e9, 0, 9),
    ],
)
def test_softcap_by_polynomial_and_beyond_its_range(
    hopper, head_dim, sign, softcap, level, outlier
):
    """The polynomial serves for scores up to half the cap. One tile has keys at `outlier`."""
    q, k, v = torch.randn(3, 1, 640, 1, head_dim)
    q = q[:, :64] / 4
    q[..., 0], k[..., 0] = sign * head_dim**0.5, level
    k[:, 260:380, :, 0] = outlier
    q, k, v = (x.to(hopper, torch.float16).requires_grad_() for x in (q, k, v))
    options = {"softcap": softcap, "softmax_scale": sign * head_dim**-0.5}
    out, lse, _ = fa.flash_attn_func(q, k, v, kernel="sm90", return_attn_probs=True, **options)
    dout = torch.randn_like(out)
    grads = torch.autograd.grad(out, (q, k, v), dout)
    fa.check_accuracy(out, q, k, v, lse=lse, dout=dout, grads=grads, **options)


def test_scores_far_below_the_cap_need_tanh_only_in_the_first_and_last_tile():
    """Only the emulator counts instructions. There are eight tiles of keys."""

    def tanhs(softcap):
        q, k, v = torch.randn(3, 1, 1024, 1, 64).half()
        with fa.profile() as p:
            fa.flash_attn_func(q[:, :128], k, v, softcap=softcap, kernel="sm90")
        return sum(x.instructions for line, x in p.lines.items() if "tanh.approx" in line.text)

    assert 0 < 4 * tanhs(50.0) == tanhs(1.0)


@pytest.mark.parametrize("slope", [-0.2, 0.2])
def test_scores_that_keep_climbing_cost_no_second_softmax(slope):
    """Every guess would be wrong. The exact steps alone cost little more than right guesses."""

    def instructions(slope):
        q, k, v = torch.randn(3, 1, 1024, 1, 64)
        q[..., 0], k[0, :, 0, 0] = 8, slope * torch.arange(1024)
        q, k, v = q[:, :128].half(), k.half(), v.half()
        with fa.profile() as p:
            out = fa.flash_attn_func(q, k, v, kernel="sm90")
        fa.check_accuracy(out, q, k, v)
        return p.instructions

    assert instructions(slope) < 1.6 * instructions(0)


@pytest.mark.parametrize("heads_in_l2", [1, 5])
def test_every_section_of_heads_is_visited(hopper, monkeypatch, heads_in_l2):
    """The last section is wider than the others, and five heads do not divide twelve."""
    monkeypatch.setattr(schedule, "L2_BYTES", heads_in_l2 * 2 * 140 * 64)
    monkeypatch.setattr(schedule, "LAST_WAVES", 1)
    monkeypatch.setattr(jit, "multiprocessors", lambda device: 3)
    monkeypatch.setattr(describe, "_spec", describe._spec.__wrapped__)
    monkeypatch.setattr(choice, "offers", choice.offers.__wrapped__)
    check(hopper, 140, 140, causal=True)


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.float16), (256, torch.bfloat16)])
def test_the_kernels_have_no_bank_conflicts(head_dim, dtype):
    with fa.profile() as p:
        check(torch.device("cpu"), 128, 128, (head_dim, head_dim), dtype)
    assert p.flops > 0 and p.bank_conflicts == 0


@pytest.mark.parametrize(
    ("shape", "options", "forward", "backward"),
    [
        ((4, 4096, 16, 128), {}, "sm90", "sm90"),
        ((4, 4096, 16, 128), {"deterministic": True}, "sm90", "sm90"),
        ((4, 4096, 16, 128), {"softcap": 30.0}, "sm90", "sm90"),
        ((4, 4096, 16, 96), {}, "sm90", "sm90"),
    ],
)
def test_hopper_gets_it_by_default_where_it_applies(shape, options, forward, backward):
    q = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    found = fa.explain_attention(fa.flash_attn_func, q, q, q, arch="sm90", **options)
    assert (found.forward.kernel, found.backward.kernel) == (forward, backward)


@pytest.mark.parametrize(
    ("batch", "seqlen", "block_m"), [(16, 1024, 256), (4, 4096, 192), (1, 256, 128)]
)
def test_the_job_size_leaves_few_rows_and_sms_idle(batch, seqlen, block_m):
    q = torch.empty(batch, seqlen, 32, 64, dtype=torch.float16, device="meta")
    found = fa.explain_attention(fa.flash_attn_func, q, q, q, arch="sm90")
    assert found.forward.tiles.block_m == block_m


def test_an_unknown_switch_is_refused():
    with pytest.raises(ValueError, match="pingpong"), sm90.customized(ping_pong=False):
        pass


@pytest.mark.parametrize("scale", [1e-20, 1 / 8, 3.0])
def test_backward_subtracts_a_large_lse_to_the_precision_of_fp32(hopper, scale):
    """The Tensor Cores get it in three bf16 pieces. With two, weights would be up to 1% off."""
    q, k, v, dout = torch.zeros(4, 1, 64, 1, 64)
    q[0, :, 0, 0], k[..., 0] = torch.linspace(100, 200, 64), min(12.3 / scale, 6e4)
    dout[0, :, 0] = 64 * torch.eye(64)  # A row's scores are equal, so every entry of dV is 1.
    q, k, v, dout = (x.to(hopper, torch.float16) for x in (q, k, v, dout))
    out = fa.flash_attn_func(q, k, v.requires_grad_(), softmax_scale=scale, kernel="sm90")
    (dv,) = torch.autograd.grad(out, v, dout)
    assert (dv - 1).abs().max() < 2e-3
