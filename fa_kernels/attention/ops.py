"""Attention as PyTorch sees it: autograd, and the operators in `torch.ops.fa_kernels`.

A Python operator costs more host time than the launch itself. So a plain eager call goes straight
to `dispatch`, and the operators serve whoever needs to see the call: torch.compile, export, fake
and meta tensors, and dispatch modes such as selective activation checkpointing.
"""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fa_kernels.attention import dispatch
from fa_kernels.attention.circumstances import repeatable
from fa_kernels.attention.interop import dtensor, flops, vmap
from fa_kernels.attention.problem import NO_EXTRAS, Extras, Options, Phase
from fa_kernels.jit.derivatives import eager_apply, refuse_tangents, without_gradient
from fa_kernels.jit.standins import TensorStandIn, as_step

_NO_SECOND_DERIVATIVE = (
    "fa_kernels' attention has no second derivative; reference_attention has one"
)
_NO_BACKWARD = (
    "flash_attn_with_kvcache has no backward pass: call it under torch.no_grad(), "
    "and train with flash_attn_func"
)
_NO_PROBABILITY_GRADIENT = "the probs of return_attn_probs have no gradient: use probs.detach()"

# While `explain_attention` has set this, calls on meta tensors leave their arguments in it.
recorded: ContextVar[list[tuple[Any, ...]] | None] = ContextVar("recorded", default=None)


def attention(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options
) -> tuple[Tensor, Tensor]:
    """(out, lse), both differentiable in q, k, v, a float mask and the sinks."""
    if forward_ad._current_level >= 0:
        refuse_tangents(q, k, v, *extras)
    if is_observed(q, k, v):
        if hasattr(q, "device_mesh"):
            return dtensor.on_shards(attention, q, k, v, extras, options, cached=False)
        if _is_transformed():
            if torch.compiler.is_compiling():
                _hide_from_dynamo()
            return _apply_transformed(q, k, v, *extras, *options)
        return _forward_op(q, k, v, *extras, *options)
    mask, sinks = extras.mask, extras.sinks
    if needs_gradient(q, k, v, mask, sinks):
        with torch.no_grad():
            results = dispatch.forward(q, k, v, extras, options)
        return _attach(q, k, v, mask, sinks, (results, extras, options))
    return dispatch.forward(q, k, v, extras, options)


def gradients(
    tensors: tuple[Any, ...], extras: Extras, options: Options, mask_gradient: bool
) -> Sequence[Tensor]:
    """See `dispatch.backward`. `tensors` are its first seven arguments."""
    if forward_ad._current_level >= 0:
        refuse_tangents(*tensors, *extras)
    if torch.is_grad_enabled():  # As under create_graph=True.
        call = functools.partial(gradients, tensors, extras, options, mask_gradient)
        return without_gradient(_NO_SECOND_DERIVATIVE, call, (*tensors, *extras))
    # The function that `torch.func.vjp` returns runs after the transform, on its wrapped tensors.
    if is_observed(tensors[0], *tensors[4:6]) or _is_wrapped(tensors[2]):
        if options.heads_first:
            dout, out, q, k, v = (tensors[i].transpose(1, 2) for i in (0, 2, 4, 5, 6))
            tensors = dout, tensors[1], out, tensors[3], q, k, v
            grads = gradients(tensors, extras, options._replace(heads_first=False), mask_gradient)
            return [*(x.transpose(1, 2) for x in grads[:3]), *grads[3:]]
        return _backward_op(*tensors, *extras, *options, mask_gradient)
    return _run_backward(tensors, extras, options, mask_gradient)


def decode(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options
) -> tuple[Tensor, Tensor]:
    """(out, lse) over the caches k and v, after the new rows of `extras` have been appended."""
    if forward_ad._current_level >= 0:
        refuse_tangents(q, k, v, *extras)
    # Inference may run outside `torch.no_grad()`, without a gradient ever going missing.
    if torch.is_grad_enabled() and (needs_gradient(q, k, v, *extras) or _is_transformed()):
        call = functools.partial(decode, q, k, v, extras, options)
        out, lse = without_gradient(_NO_BACKWARD, call, (q, k, v, *extras))
        return out, lse
    if is_observed(q, k, v):
        if hasattr(q, "device_mesh"):
            return dtensor.on_shards(decode, q, k, v, extras, options, cached=True)
        op = _decode_op if extras.new_k is None else _append_op
        return op(q, k, v, *extras, *options)
    results = dispatch.forward(q, k, v, extras, options, "decode")
    if extras.new_k is not None:
        _mark_as_written((k, v))
    return results


def probabilities(lse: Tensor, q: Tensor, k: Tensor, extras: Extras, options: Options) -> Tensor:
    """See `dispatch.probabilities`. Not differentiable."""

    def call() -> list[Tensor]:
        if is_observed(lse, q, k):
            return [_probabilities_op(lse, q, k, *extras, *options)]
        return [dispatch.probabilities(lse, q, k, extras, options)]

    if torch.compiler.is_compiling() and not _is_transformed():
        return call()[0]  # See `_refuse_gradient`.
    return without_gradient(_NO_PROBABILITY_GRADIENT, call, (lse,))[0]


def draw_rng(q: Tensor) -> Tensor:
    """Philox's seed and offset for one call with dropout.

    Drawing them on the device with torch's own generator is all it takes for `manual_seed`, CUDA
    graphs, torch.compile and checkpointing to treat our dropout as they treat torch's.
    """
    return _draw_rng(q)[0]


_draw_rng = as_step(
    lambda q: (torch.randint(2**63 - 1, (2,), dtype=torch.int64, device=q.device),),
    like=lambda q: (q.new_empty_strided((2,), (1,), dtype=torch.int64),),
)


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


_PLAIN = (Tensor, torch.nn.Parameter, TensorStandIn)
_mark_as_written = as_step(torch.autograd.graph.increment_version)
_is_transformed = torch._C._are_functorch_transforms_active  # by torch.func
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor


def is_observed(a: Tensor, b: Tensor, c: Tensor) -> bool:
    """Whether something traces, transforms or fakes this call."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or _is_transformed()
        or torch._C._is_tracing()
        or not (type(a) in _PLAIN and type(b) in _PLAIN and type(c) in _PLAIN)
        or a.is_meta
    )


def _run_backward(
    tensors: tuple[Any, ...], extras: Extras, options: Options, mask_gradient: bool
) -> list[Tensor]:
    """`tensors` are (dout, dlse, out, lse, q, k, v)."""
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    dout, dlse, out, lse, q, k, v = tensors
    return dispatch.backward(dout, dlse, out, lse, q, k, v, extras, options, mask_gradient)


# Autograd. The eager function and the operator share both halves.


def _save(ctx: Any, results: Any, inputs: Any, extras: Extras, options: Options) -> None:
    ctx.save_for_backward(*results, *inputs, *(() if extras is NO_EXTRAS else extras))
    ctx.set_materialize_grads(False)
    ctx.options = options


def _save_operator(ctx: Any, inputs: Any, output: Any) -> None:
    _save(ctx, output, inputs[:3], *_gather(inputs[3:]))


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v, the mask and the sinks, then None for the other inputs."""
    needed = ctx.needs_input_grad
    if dout is None and dlse is None:
        return (None,) * len(needed)
    saved = ctx.saved_tensors
    dout = torch.zeros_like(saved[0]) if dout is None else dout
    return _from_saved(dout, dlse, saved, ctx.options, needed[3]) + (None,) * (len(needed) - 5)


@repeatable
def _from_saved(
    dout: Tensor, dlse: Tensor | None, saved: tuple[Any, ...], options: Options, mask_gradient: bool
) -> tuple[Tensor | None, ...]:
    extras = Extras(*saved[5:]) if len(saved) > 5 else NO_EXTRAS
    grads = gradients((dout, dlse, *saved[:5]), extras, options, mask_gradient)
    dmask = grads[3] if mask_gradient else None
    return *grads[:3], dmask, None if extras.sinks is None else grads[-1]


class _Attention(torch.autograd.Function):
    """Gives a backward pass to results that are already there, in one step of a script."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,  # These two are also in `call`, where autograd would not see them.
        sinks: Tensor | None,
        call: tuple[tuple[Tensor, Tensor], Extras, Options],
    ) -> tuple[Tensor, Tensor]:
        results, extras, options = call
        _save(ctx, results, (q, k, v), extras, options)
        return results

    backward = staticmethod(_gradients)


_attach = eager_apply(_Attention, like=lambda *arguments: arguments[-1][0])


class _Transformed(torch.autograd.Function):
    """The operator with its autograd, in the form that `torch.func` needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        return _forward_op(*arguments)

    setup_context = staticmethod(_save_operator)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[5:]):  # Under vmap, `checks.alibi` cannot see this.
            raise ValueError("alibi_slopes gets no gradient: pass alibi_slopes.detach()")
        return _gradients(ctx, dout, dlse)


def _apply_transformed(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _Transformed.apply(*arguments)


def _hide_from_dynamo() -> None:
    """torch.compile's front end cannot follow `_Transformed`, but its back end can."""
    torch.compiler.allow_in_graph(_apply_transformed)


# It runs while the front end traces. As decorators, both marks would add seconds to our import.
_hide_from_dynamo._dynamo_marked_constant = True  # type: ignore[attr-defined]


# The operators. Each takes its leading tensors, then the fields of Extras and of Options.

_SCHEMA_TYPES = {
    Tensor | None: "Tensor?",
    float | None: "float?",
    str | None: "str?",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
}
_FIELDS = Extras.__annotations__ | Options.__annotations__
_SHARED = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in _FIELDS.items())


def _gather(arguments: tuple[Any, ...]) -> tuple[Extras, Options]:
    extras = len(Extras._fields)
    return Extras(*arguments[:extras]), Options(*arguments[extras : len(_FIELDS)])


def _define(name: str, schema: str, real: Any, fake: Any, mutates: tuple[str, ...] = ()) -> Any:
    op = torch.library.custom_op(f"fa_kernels::{name}", real, mutates_args=mutates, schema=schema)
    op.register_fake(fake)
    return op


def _define_forward(name: str, phase: Phase, appends: bool = False) -> Any:
    def real(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        return dispatch.forward(q, k, v, *_gather(rest), phase)

    def fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        extras, options = _gather(rest)
        if (calls := recorded.get()) is not None:
            calls.append((q, k, v, extras, options, phase))
        return dispatch.new_result(q, v.shape[-1], options), dispatch.new_lse(q, extras.mask)

    keys = "Tensor(a!) k, Tensor(b!) v" if appends else "Tensor k, Tensor v"
    schema = f"(Tensor q, {keys}, {_SHARED}) -> (Tensor, Tensor)"
    return _define(name, schema, real, fake, ("k", "v") if appends else ())


def _backward(*arguments: Any) -> list[Tensor]:
    return _run_backward(arguments[:7], *_gather(arguments[7:]), arguments[-1])


def _backward_fake(*arguments: Any) -> list[Tensor]:
    extras, options = _gather(arguments[7:])
    grads = [dispatch.new_result(x, x.shape[-1], options) for x in arguments[4:7]]
    others = extras.mask if arguments[-1] else None, extras.sinks
    return grads + [x.new_empty(x.shape) for x in others if x is not None]


def _probabilities(lse: Tensor, q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    return dispatch.probabilities(lse, q, k, *_gather(rest))


def _probabilities_fake(lse: Tensor, q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(dispatch.probabilities_shape(q, k, *_gather(rest)))


_forward_op = _define_forward("attention", "forward")
_decode_op = _define_forward("decode", "decode")
_append_op = _define_forward("append_and_decode", "decode", appends=True)
_backward_op = _define(
    "attention_backward",
    "(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
    f"{_SHARED}, bool mask_gradient) -> Tensor[]",
    _backward,
    _backward_fake,
)
_probabilities_op = _define(
    "attention_probabilities",
    f"(Tensor lse, Tensor q, Tensor k, {_SHARED}) -> Tensor",
    _probabilities,
    _probabilities_fake,
)


def _no_second_derivative(ctx: Any, grads: Any) -> None:
    raise RuntimeError(_NO_SECOND_DERIVATIVE)


@torch.library.custom_op(
    "fa_kernels::refuse_gradient", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _refuse_gradient(dprobs: Tensor, lse: Tensor) -> Tensor:
    """torch.compile traces every backward pass, and gives an unused result a gradient of zeros."""
    if dprobs.any():
        raise RuntimeError(_NO_PROBABILITY_GRADIENT)
    return torch.zeros_like(lse)


def _no_probability_gradient(ctx: Any, dprobs: Tensor) -> tuple[Tensor | None, ...]:
    return _refuse_gradient(dprobs, *ctx.saved_tensors), *(None,) * (len(ctx.needs_input_grad) - 1)


def _gradient_names(call: dict[str, Any]) -> list[str]:
    return (
        ["q", "k", "v"] + ["mask"] * call["mask_gradient"] + ["sinks"] * (call["sinks"] is not None)
    )


_forward_op.register_autograd(_gradients, setup_context=_save_operator)
_backward_op.register_autograd(_no_second_derivative)
_refuse_gradient.register_fake(lambda dprobs, lse: torch.empty_like(lse))
_probabilities_op.register_autograd(
    _no_probability_gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)

vmap.register(_forward_op, lambda call: ["out", "lse"])
vmap.register(_backward_op, _gradient_names)
vmap.register(_decode_op)
vmap.register(_probabilities_op)

for _op in (_forward_op, _decode_op, _append_op):
    flops.register(_op, key_products=1, value_products=1)
# The scores again, dQ and dK; then dP and dV.
flops.register(_backward_op, key_products=3, value_products=2)
