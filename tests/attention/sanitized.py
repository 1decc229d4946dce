"""Launches each kernel of one family on ragged inputs, for compute-sanitizer to watch."""

import sys

import torch

import fa_kernels as fa

kernel, device = sys.argv[1], fa.device()
dtype = torch.float32 if kernel == "tiled" else torch.float16


def randn(*shape):
    return torch.randn(shape).to(device, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32).to(device)


def train(function, rows, head_dim, *args, **options):
    q, k, v = (randn(*rows, heads, head_dim).requires_grad_() for heads in (4, 2, 2))
    out = function(q, k, v, *args, kernel=kernel, **options)
    grads = torch.autograd.grad(out, (q, k, v), randn(*out.shape))
    assert all(x.cpu().isfinite().all() for x in (out, *grads))


offsets = ints([0, 70, 70, 333])
train(fa.flash_attn_varlen_func, (333,), 64, offsets, offsets, 263, 263, window_size=(100, 7))
train(fa.flash_attn_func, (2, 300), 128, causal=True)
train(fa.flash_attn_func, (1, 150), 40, dropout_p=0.2, softcap=9.0, deterministic=True)
if kernel == "sm90":
    train(fa.flash_attn_func, (1, 200), 256)
    train(fa.flash_attn_varlen_func, (333,), 200, offsets, offsets, 263, 263, window_size=(9, 7))
    train(fa.flash_attn_func, (20, 130), 256, causal=True)  # More jobs than pairs of SMs.
    train(fa.flash_attn_func, (40, 130), 64)  # More jobs than SMs.
else:
    fa.flash_attn_with_kvcache(
        randn(2, 1, 4, 64),
        *randn(2, 40, 16, 2, 64),
        *randn(2, 2, 1, 2, 64),
        cache_seqlens=ints([300, 17]),
        block_table=ints([list(range(20)), list(range(20, 40))]),
        kernel=kernel,
    ).cpu()
print("all launched")
