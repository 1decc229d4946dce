"""A repeated call runs a script in place of its function. The two must never differ."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import fa_kernels as fa
from fa_kernels.attention import dispatch
from fa_kernels.attention.api.huggingface import forward
from fa_kernels.attention.api.huggingface.forward import attention_forward
from fa_kernels.attention.api.huggingface.layouts import Band
from fa_kernels.attention.api.huggingface.lazy import LazyMask
from fa_kernels.jit import devices, repeats
from tests.attention.contract.targets import FP32, SM80, SM90, leaves, on


@pytest.fixture(autouse=True)
def _no_scripts():
    repeats.forget()


def only_scripts():
    return mock.patch.object(dispatch, "describe", side_effect=AssertionError("no script ran"))


def heads_first(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def flash(target, q, k, v):
    return fa.flash_attn_func(q, k, v, 0.0, 1 / len(q[0]), causal=True, kernel=target.kernel)


def dropout(target, q, k, v):
    torch.manual_seed(0)
    return fa.flash_attn_func(q, k, v, 0.25, kernel=target.kernel)


def sdpa(target, *qkv):
    return fa.scaled_dot_product_attention(
        *heads_first(*qkv), enable_gqa=True, kernel=target.kernel
    )


def masked(target, q, k, v):
    mask = (q[0, :, :1, 0] > k[0, :, 0, 0]).contiguous()
    return fa.scaled_dot_product_attention(
        *heads_first(q, k, v), mask, enable_gqa=True, kernel=target.kernel
    )


def packed(target, q, k, v):
    sizes = q.shape[1], k.shape[1]
    offsets = (target.ints([1, n // 2, n]) for n in sizes)
    return fa.flash_attn_varlen_func(q[0], k[0], v[0], *offsets, *sizes, kernel=target.kernel)


def cached(target, q, k, v):
    k, v, lengths = k.clone(), v.clone(), target.ints([k.shape[1] - 3] * len(q))
    out = fa.flash_attn_with_kvcache(
        q[:, :1], k, v, v[:, :1] + 1, k[:, :1] + 1, None, None, lengths
    )
    assert k._version == v._version == 1
    return out, k, v


def flex(target, q, k, v):
    table = q[:, None, :, :1, 0] > k[:, None, None, :, 0, 0]
    sizes = q.shape[1], k.shape[1]
    mask = create_block_mask(lambda b, h, i, j: table[b, h, i, j], len(q), 1, *sizes, q.device)
    return fa.flex_attention(
        *heads_first(q, k, v), block_mask=mask, enable_gqa=True, kernel=target.kernel
    )


def in_transformers(target, *qkv):
    return attention_forward(torch.nn.Module(), *heads_first(*qkv), None, is_causal=True)[0]


def trained(call):
    def step(target, *qkv):
        qkv = leaves(*qkv)
        out = call(target, *qkv)
        return out.detach(), *torch.autograd.grad(out, qkv, out.detach())

    step.__name__ = f"trained_{call.__name__}"
    return step


CALLS = [flash, sdpa, masked, packed, cached, flex, in_transformers]


@on(SM80, SM90)
@pytest.mark.parametrize("call", [*CALLS, *map(trained, [flash, sdpa, packed])])
def test_a_script_serves_lengths_that_it_has_not_seen(target, call):
    first, second = (
        target.qkv(*sizes, batch=2, heads=2, kv_heads=1) for sizes in [(20, 70), (45, 33)]
    )
    with repeats.switched_off():
        expected = call(target, *second)
    call(target, *first)
    with only_scripts():
        torch.testing.assert_close(call(target, *second), expected, atol=2e-3, rtol=2e-3)


def test_a_script_draws_dropouts_seed_as_the_function_does():
    first, second = FP32.qkv(5, 6), FP32.qkv(7, 4)
    with repeats.switched_off():
        expected = trained(dropout)(FP32, *second), torch.rand(1, device=first[0].device)
    trained(dropout)(FP32, *first)
    with only_scripts():
        results = trained(dropout)(FP32, *second), torch.rand(1, device=first[0].device)
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("top_left", [False, True])
def test_a_layer_takes_its_masks_short_way_only_where_the_mask_fits(top_left):
    q, k, v = (x.contiguous() for x in heads_first(*FP32.qkv(3, 5, batch=2, heads=2)))
    seen = torch.ones(2, 1, 3, 5, dtype=torch.bool, device=q.device).tril(0 if top_left else 2)

    def attend(q, k, v, **more):
        mask = LazyMask(
            seen.shape, seen.dtype, q.device, lambda: seen, None, Band(5, -1, 0, top_left)
        )
        return attention_forward(torch.nn.Module(), q, k, v, mask, scaling=0.3, **more)[0]

    def check(q, k, v, **more):
        out, mask = attend(q, k, v, **more), seen[..., : k.shape[2]]
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=0.3)
        torch.testing.assert_close(out, expected.transpose(1, 2), atol=1e-4, rtol=1e-4)
        assert out.is_contiguous()

    check(q, k, v)
    with only_scripts(), mock.patch.object(forward, "_refuse_what_we_lack") as long_way:
        check(q, k, v, use_cache=True)
    assert long_way.called == top_left
    check(q, k[:, :, :4], v[:, :, :4])
    check(q, k[:1], v[:1])
    with pytest.raises(ValueError, match="passes head_mask"):
        attend(q, k, v, head_mask=q)
    with pytest.raises(ValueError, match="Module has a head dim above"):
        attend(q, k, v.new_zeros(2, 2, 5, 520))


@pytest.mark.parametrize(
    ("gpu", "batch", "keys", "launches"),
    [(90, 1, 9, 1), (90, 1, 1100, 1), (90, 2, 2048, 1), (90, 2, 2049, 2), (80, 1, 1100, 2)],
)
def test_a_layer_on_hopper_decodes_a_short_cache_in_one_launch(gpu, batch, keys, launches):
    q, k, v = (x.cpu() for x in SM80.qkv(1, keys, batch=batch, heads=2, kv_heads=1))
    mask = LazyMask((batch, 1, 1, keys), q.dtype, q.device, None, None, Band(keys, -1, 0))
    with devices.emulating(gpu, 132), fa.profile() as counters:
        out, _ = attention_forward(torch.nn.Module(), *heads_first(q, k, v), mask)
    fa.check_accuracy(out, q, k, v)
    assert counters.launches == launches


def test_a_layers_short_step_still_has_gradients():
    q, k, v = leaves(*(x.cpu() for x in FP32.qkv(1, 9)))
    mask = LazyMask((1, 1, 1, 9), q.dtype, q.device, None, None, Band(9, -1, 0))
    with devices.emulating(90, 132):
        out, _ = attention_forward(torch.nn.Module(), *heads_first(q, k, v), mask)
        grads = torch.autograd.grad(out.sum(), (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first(q, k, v))
    torch.testing.assert_close(grads, torch.autograd.grad(expected.sum(), (q, k, v)))


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


CHANGES = [
    lambda x: x[:1],
    lambda x: x[:, :2],
    lambda x: x[:, :0],
    lambda x: x[:, :, :1],
    lambda x: x[..., :8],
    lambda x: x[0],
    lambda x: x.double(),
    lambda x: x.to("meta"),
    lambda x: x.to_sparse(),
    lambda x: x.cpu().numpy(),
    lambda x: x.mT.contiguous().mT,
    lambda x: x[:1].expand_as(x),
    lambda x: x.clone().requires_grad_(),
    lambda x: None,
    torch._neg_view,
    misaligned,
]
OTHER_VALUES = [
    {"softmax_scale": -0.5},
    {"softmax_scale": 1},
    {"softmax_scale": True},
    {"softmax_scale": float("nan")},
    {"dropout_p": 1.5},
    {"causal": False},
    {"window_size": (2, 0)},
    {"window_size": (1.0, 0)},
    {"window_size": [2, 0]},
    {"window_size": (1, 0, 0)},
    {"kernel": "none"},
]


def outcome(*arguments, **named):
    try:
        out = fa.flash_attn_func(*arguments, **named)
    except (TypeError, ValueError) as error:
        return repr(error)
    return out.dtype, out.stride(), out.requires_grad, out.tolist()


def test_no_script_hides_a_change_of_any_argument():
    qkv = FP32.qkv(3, 4, 16, batch=2)
    usual = {"dropout_p": 0.0, "softmax_scale": 0.5, "causal": True, "window_size": (1, 0)}
    usual["kernel"] = "tiled"
    calls = [(qkv, usual | other) for other in OTHER_VALUES]
    calls += [([*qkv[:i], f(qkv[i]), *qkv[i + 1 :]], usual) for i in range(3) for f in CHANGES]
    with repeats.switched_off():
        expected = [outcome(*tensors, **named) for tensors, named in calls]
    outcome(*qkv, **usual)
    with only_scripts():
        outcome(*qkv, **usual)
    for (tensors, named), wanted in zip(calls, expected, strict=True):
        assert outcome(*tensors, **named) == outcome(*tensors, **named) == wanted


def test_no_script_hides_autocast_or_the_mode_of_autograd():
    q, k, v = leaves(*FP32.qkv(3, 4))
    autocast = torch.autocast(q.device.type, torch.float16)
    for block, expected in 2 * [
        (contextlib.nullcontext(), (torch.float32, True)),
        (torch.no_grad(), (torch.float32, False)),
        (autocast, (torch.float16, True)),
    ]:
        with block:
            out = fa.flash_attn_func(q, k, v)
        assert (out.dtype, out.requires_grad) == expected


def test_a_script_checks_the_values_of_offsets_on_the_cpu():
    q, k, v = (x[0].cpu() for x in FP32.qkv(5, 5))
    good, bad = torch.tensor([[0, 2, 5], [0, 2, 6]], dtype=torch.int32)
    fa.flash_attn_varlen_func(q, k, v, good, good, 5, 5)
    with only_scripts(), pytest.raises(ValueError, match="has only 5 tokens"):
        fa.flash_attn_varlen_func(q, k, v, good, bad, 5, 5)


def test_writing_a_script_draws_no_random_number_and_keeps_no_tensor():
    q, k, v = FP32.qkv(5, 5)
    results = []
    for _ in range(3):
        torch.manual_seed(0)
        results.append((fa.flash_attn_func(q, k, v, 0.5), torch.rand(1, device=q.device)))
        fa.flash_attn_func(q, k, v)
    torch.testing.assert_close(results[1:], results[:-1], atol=0, rtol=0)
    gc.disable()  # A tensor must not wait for the collector: it may hold gigabytes.
    try:
        repeats.forget()
        fa.flash_attn_func(q, k, v), fa.flash_attn_func(q, k, v, 0.5)
        alive = weakref.ref(q)
        del q
        assert alive() is None
    finally:
        gc.enable()
