"""Attention as PyTorch sees it: autograd, and the operators in `torch.ops.fa_kernels`.

A Python operator costs more host time than the launch itself. So a plain eager call goes straight
to `dispatch`, and the operators serve whoever needs to see the call: torch.compile, export, fake
and meta tensors, and dispatch modes such as selective activation checkpointing.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fa_kernels.attention import dispatch
from fa_kernels.attention.call import NO_EXTRAS, Extras, Options
from fa_kernels.attention.problem import Cache
from fa_kernels.jit.recording import mark_written
from fa_kernels.jit.replay import is_watched, replayable

# While `explain_attention` has set this, calls on meta tensors leave their arguments in it.
recorded: ContextVar[list[tuple[Any, ...]] | None] = ContextVar("recorded", default=None)


def attention(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options
) -> tuple[Tensor, Tensor]:
    """(out, lse), differentiable in q, k, v and a float mask."""
    if _is_observed(q, k, v):
        return _forward_op(q, k, v, *extras, *options)
    mask = extras.mask
    if needs_gradient(q, k, v, mask) or forward_ad._current_level >= 0:  # where a tangent raises
        return _Attention.apply(q, k, v, mask, extras, options)
    return _run_forward(options, q, k, v, *_spread(extras))


def decode(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, cache: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    """(out, lse) over the caches k and v. `cache` holds the fields of `Cache`, in order."""
    new_k, new_v = cache[3:5]
    if needs_gradient(q, k, v, new_k, new_v):
        with torch.no_grad():
            out, lse = decode(q, k, v, extras, options, cache)
        return _NoBackward.apply(out, q, k, v, new_k, new_v), lse
    if _is_observed(q, k, v):
        op = _decode_op if new_k is None else _append_op
        return op(q, k, v, *extras, *options, *cache)
    results = dispatch.forward(q, k, v, extras, options, Cache(*cache))
    if new_k is not None:
        mark_written(k, v)
    return results


def probabilities(lse: Tensor, q: Tensor, k: Tensor, extras: Extras, options: Options) -> Tensor:
    """See `dispatch.probabilities`. Not differentiable."""
    q, k = q.detach(), k.detach()
    if _is_observed(lse, q, k):
        return _probabilities_op(lse, q, k, *extras, *options)
    return dispatch.probabilities(lse, q, k, extras, options)


def draw_rng(q: Tensor) -> Tensor:
    """Philox's seed and offset for one call with dropout.

    Drawing them on the device with torch's own generator is all it takes for `manual_seed`, CUDA
    graphs, torch.compile and checkpointing to treat our dropout as they treat torch's.
    """
    return torch.randint(2**63 - 1, (2,), dtype=torch.int64, device=q.device)


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


_PLAIN = (Tensor, torch.nn.Parameter)


def _is_observed(a: Tensor, b: Tensor, c: Tensor) -> bool:
    """Whether something traces, transforms or fakes this call."""
    return (
        is_watched()
        or not (type(a) in _PLAIN and type(b) in _PLAIN and type(c) in _PLAIN)
        or a.is_meta
    )


# The way into `dispatch`, with every tensor an argument of its own, as `replayable` needs.


def _spread(extras: Extras) -> tuple[Tensor | None, ...]:
    return () if extras is NO_EXTRAS else extras


@replayable
def _run_forward(
    options: Options, q: Tensor, k: Tensor, v: Tensor, *extras: Tensor | None
) -> tuple[Tensor, Tensor]:
    return dispatch.forward(q, k, v, Extras(*extras) if extras else NO_EXTRAS, options)


@replayable
def _run_backward(options: Options, mask_gradient: bool, *tensors: Any) -> list[Tensor]:
    dout, out, lse, q, k, v, *rest = tensors
    extras = Extras(*rest) if rest else NO_EXTRAS
    return dispatch.backward(dout, out, lse, q, k, v, extras, options, mask_gradient)


def _for_backward(options: Options) -> Options:
    if torch.are_deterministic_algorithms_enabled():
        return options._replace(deterministic=True)
    return options


# Autograd. The eager function and the operator share both halves.


def _save(ctx: Any, results: Any, inputs: Any, extras: Extras, options: Options) -> None:
    ctx.save_for_backward(*results, *inputs, *_spread(extras))
    ctx.mark_non_differentiable(results[1])
    ctx.set_materialize_grads(False)
    ctx.options = options


def _gradients(ctx: Any, dout: Tensor | None, total: int) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v and the mask, then None for the rest of `total` inputs."""
    if dout is None:
        return (None,) * total
    saved, mask_gradient = ctx.saved_tensors, ctx.needs_input_grad[3]
    # Under create_graph=True the operator makes a second derivative an error instead of zero.
    if torch.is_grad_enabled() or _is_observed(dout, *saved[2:4]):
        grads = _backward_op(dout, *saved[:5], *Extras(*saved[5:]), *ctx.options, mask_gradient)
    else:
        grads = _run_backward(_for_backward(ctx.options), mask_gradient, dout, *saved)
    return *grads, *(None,) * (total - len(grads))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,  # also in `extras`, where autograd would not see it
        extras: Extras,
        options: Options,
    ) -> tuple[Tensor, Tensor]:
        results = _run_forward(options, q, k, v, *_spread(extras))
        _save(ctx, results, (q, k, v), extras, options)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, dout, 6)


class _NoBackward(torch.autograd.Function):
    """Lets inference run outside `torch.no_grad()`, without a gradient ever going missing."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> None:
        raise RuntimeError(
            "flash_attn_with_kvcache has no backward pass: call it under torch.no_grad(), "
            "and train with flash_attn_func"
        )


# The operators. Each takes its leading tensors, then Extras and Options spread out.

_EXTRAS = len(Extras._fields)
_SHARED = _EXTRAS + len(Options._fields)
_SHARED_SCHEMA = ", ".join(f"Tensor? {name}" for name in Extras._fields) + (
    ", float? scale, SymInt left, SymInt right, bool top_left, float softcap, float dropout_p, "
    "bool deterministic, bool tf32, str? kernel, SymInt max_seqlen_q, SymInt max_seqlen_k"
)
_CACHE_SCHEMA = (
    "Tensor? seqlens, Tensor? batch_idx, Tensor? leftpad, Tensor? new_k, Tensor? new_v, "
    "Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved, SymInt num_splits"
)


def _gather(arguments: tuple[Any, ...]) -> tuple[Extras, Options]:
    return Extras(*arguments[:_EXTRAS]), Options(*arguments[_EXTRAS:_SHARED])


def _cache(arguments: tuple[Any, ...]) -> Cache | None:
    return Cache(*arguments[_SHARED:]) if arguments[_SHARED:] else None


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    extras, options = _gather(rest)
    if (cache := _cache(rest)) is not None:
        return dispatch.forward(q, k, v, extras, options, cache)
    return _run_forward(options, q, k, v, *extras)


def _forward_fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    extras, options = _gather(rest)
    if (calls := recorded.get()) is not None:
        calls.append((q, k, v, extras, options, _cache(rest)))
    return dispatch.new_result(q, v.shape[-1], options), dispatch.new_lse(q, extras.mask)


def _backward(*arguments: Any) -> list[Tensor]:
    extras, options = _gather(arguments[6:])
    return _run_backward(_for_backward(options), arguments[-1], *arguments[:6], *extras)


def _backward_fake(*arguments: Any) -> list[Tensor]:
    extras, options = _gather(arguments[6:])
    grads = [dispatch.new_result(x, x.shape[-1], options) for x in arguments[3:6]]
    if arguments[-1] and extras.mask is not None:
        grads.append(extras.mask.new_empty(extras.mask.shape))
    return grads


def _probabilities(lse: Tensor, q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    return dispatch.probabilities(lse, q, k, *_gather(rest))


def _probabilities_fake(lse: Tensor, q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(dispatch.probabilities_shape(q, k, *_gather(rest)))


def _define(name: str, schema: str, real: Any, fake: Any, mutates: tuple[str, ...] = ()) -> Any:
    op = torch.library.custom_op(f"fa_kernels::{name}", real, mutates_args=mutates, schema=schema)
    op.register_fake(fake)
    return op


_forward_op = _define(
    "attention",
    f"(Tensor q, Tensor k, Tensor v, {_SHARED_SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _forward_fake,
)
_backward_op = _define(
    "attention_backward",
    "(Tensor dout, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
    f"{_SHARED_SCHEMA}, bool mask_gradient) -> Tensor[]",
    _backward,
    _backward_fake,
)
_probabilities_op = _define(
    "attention_probabilities",
    f"(Tensor lse, Tensor q, Tensor k, {_SHARED_SCHEMA}) -> Tensor",
    _probabilities,
    _probabilities_fake,
)
_decode_op = _define(
    "decode",
    f"(Tensor q, Tensor k, Tensor v, {_SHARED_SCHEMA}, {_CACHE_SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _forward_fake,
)
_append_op = _define(
    "append_and_decode",
    f"(Tensor q, Tensor(a!) k, Tensor(b!) v, {_SHARED_SCHEMA}, {_CACHE_SCHEMA}) "
    "-> (Tensor, Tensor)",
    _forward,
    _forward_fake,
    mutates=("k", "v"),
)


def _no_second_derivative(ctx: Any, grads: Any) -> None:
    raise RuntimeError(
        "fa_kernels' attention has no second derivative; reference_attention has one"
    )


_forward_op.register_autograd(
    lambda ctx, dout, dlse: _gradients(ctx, dout, len(ctx.needs_input_grad)),
    setup_context=lambda ctx, inputs, output: _save(ctx, output, inputs[:3], *_gather(inputs[3:])),
)
_backward_op.register_autograd(_no_second_derivative)
