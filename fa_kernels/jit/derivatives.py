"""Turns a derivative that a kernel cannot give into an error. Left alone, torch would make it 0."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from fa_kernels.jit.eager import outside_graphs
from fa_kernels.jit.standins import as_step


def refuse_tangents(*values: Any) -> None:
    """Raise NotImplementedError if forward-mode differentiation follows one of the tensors."""
    if forward_ad._current_level >= 0:  # Also inside torch.func.jvp and jacfwd.
        _probe(*(x for x in values if isinstance(x, Tensor)))


def without_gradient(
    message: str, function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """The results of `function`, which reads `inputs`. Backward through them raises `message`."""
    with torch.no_grad():
        results = function()
    return _NoGradient.apply(message, len(results), *results, *inputs)


def eager_apply(
    function: type[torch.autograd.Function], like: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """`function.apply` for calls that `torch.func` does not transform, at less cost.

    All that is left of `Function.apply` then is to unwrap tensors that outlived a transform. In a
    script it is one step: see `as_step` for `like`.
    """
    apply = as_step(super(torch.autograd.Function, function).apply, like)  # type: ignore[misc]
    unwrap = _functorch.unwrap_if_dead
    return lambda *values: apply(*[unwrap(x) if type(x) is Tensor else x for x in values])


@outside_graphs
def _probe(*tensors: Tensor) -> None:
    _NoTangent.apply(*tensors)


class _NoTangent(torch.autograd.Function):
    """torch calls `jvp` only if an input has a tangent, however deep in transforms it is hidden."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*tensors: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(
            "fa_kernels' kernels have no forward-mode derivative (jvp, jacfwd, dual tensors): use "
            "plain PyTorch there, such as reference_attention"
        )


class _NoGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(ctx.message)
