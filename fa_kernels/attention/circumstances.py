"""All that an attention call depends on beside its arguments. See `jit/repeats.py`."""

from collections.abc import Hashable

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_deterministic_algorithms,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad

from fa_kernels.attention import bounds, switches
from fa_kernels.jit import repeats


def _circumstances() -> Hashable:
    observed = _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing()
    if observed or forward_ad._current_level >= 0:
        return None
    autocast = _is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    )
    modes = is_grad_enabled(), autocast, _get_deterministic_algorithms()
    return modes, switches.current, switches.custom_mask, bounds.ON_GPUS


repeatable = repeats.repeatable(_circumstances)
